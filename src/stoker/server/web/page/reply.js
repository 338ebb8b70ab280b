// A reply as it streams in, with what a session does not store: its timing, warnings and tokens' probabilities.

const EMPTY = { content: "", reasoning_content: "", tool_calls: [] };
const QUIET_MS = 500;

export class Reply {
  started = performance.now();
  firstAt = null;
  firstCount = null;
  lastAt = null;
  usage = null;
  progress = null;
  extras = null; // The last chunk's `stoker` object.

  /** `start` and `tokens` come from the unfinished reply that this one continues. */
  constructor(start = {}, tokens = []) {
    this.message = structuredClone({ ...EMPTY, ...start });
    this.tokens = [...tokens];
  }

  add({ choices: [choice], usage, stoker, prompt_progress: progress }) {
    if (usage?.completion_tokens > (this.usage?.completion_tokens ?? 0)) {
      this.lastAt = performance.now();
      this.firstAt ??= this.lastAt;
      this.firstCount ??= usage.completion_tokens;
    }
    this.usage = usage ?? this.usage;
    this.progress = progress ?? this.progress;
    this.extras = stoker ?? this.extras;
    if (!choice) return;
    this.tokens.push(...(choice.logprobs?.content ?? []));
    for (const field of ["content", "reasoning_content"]) this.message[field] += choice.delta[field] ?? "";
    for (const { index, function: delta } of choice.delta.tool_calls ?? []) {
      const call = (this.message.tool_calls[index] ??= { function: { name: delta.name, arguments: "" } });
      if (typeof call.function.arguments !== "string") call.function.arguments = "";
      call.function.arguments += delta.arguments ?? "";
    }
  }

  /** It is empty unless a prefill is under way and has lasted more than a moment. */
  get progressText() {
    const { processed, total, time_ms: ms } = this.progress ?? {};
    return processed < total && ms >= QUIET_MS ? `Prefill: ${processed} of ${total} tokens` : "";
  }

  /** The times are measured in the browser. */
  stats() {
    if (this.firstAt === null) return [];
    const { completion_tokens: count, prompt_tokens: prompt, prompt_tokens_details: details } = this.usage;
    const seconds = (this.lastAt - this.firstAt) / 1000;
    const drafts = this.extras?.speculation;
    return [
      countOfTokens(count),
      seconds > 0.01 && `${((count - this.firstCount) / seconds).toFixed(1)} tokens/s`,
      `first after ${duration(this.firstAt - this.started)}`,
      `${details.cached_tokens} of ${prompt} cached`,
      drafts && `${drafts.accepted} of ${drafts.drafted} drafts accepted`,
    ].filter(Boolean);
  }
}

export const countOfTokens = (count) => `${count} token${count === 1 ? "" : "s"}`;

export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
