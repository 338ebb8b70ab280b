// A reply as it streams in, with what a session does not store: its timing and its tokens' probabilities.

import { mapThatOutlastsReloads } from "./storage.js";

const EMPTY = { content: "", reasoning_content: "", tool_calls: [] };

/** The replies that streamed into this tab, by rid. */
export const replies = mapThatOutlastsReloads("stoker.replies");

export class Reply {
  started = performance.now();
  hasBegun = false; // The server has accepted the request.
  hasText = false;
  firstAt = null;
  firstCount = null;
  lastAt = null;
  usage = null;
  progress = null;
  finishReason = null;
  extras = null; // The last `stoker` object.
  tokens = [];

  /** `start` is the unfinished reply that this one continues. */
  constructor(start) {
    this.message = structuredClone({ ...EMPTY, ...start });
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
    const { content, reasoning_content: reasoning, tool_calls: calls = [] } = choice.delta;
    this.finishReason ??= choice.finish_reason;
    this.hasText ||= Boolean(content || reasoning || calls.length);
    this.tokens.push(...(choice.logprobs?.content ?? []));
    this.message.content += content ?? "";
    this.message.reasoning_content += reasoning ?? "";
    for (const { index, id, function: delta } of calls) {
      const call = (this.message.tool_calls[index] ??= { id, function: { name: delta.name, arguments: "" } });
      if (typeof call.function.arguments !== "string") call.function.arguments = "";
      call.function.arguments += delta.arguments ?? "";
    }
  }
}

/** Describes a whole reply, which Continue may have written in several parts. */
export function figuresOf({ parts, total_tokens: total, prompt_tokens: prompt }) {
  const [first, ...rest] = parts.map(({ rid }) => replies.get(rid));
  const timed = [first, ...rest].filter((reply) => reply?.firstAt);
  const sum = (read) => timed.reduce((all, reply) => all + (read(reply) ?? 0), 0);
  const seconds = sum((reply) => reply.lastAt - reply.firstAt) / 1000;
  const drafted = timed.length === parts.length && timed.every((reply) => reply.finishReason) &&
    sum((reply) => reply.extras?.speculation?.drafted);
  return [
    countOfTokens(total - prompt),
    seconds > 0.01 && `${(sum((reply) => reply.usage.completion_tokens - reply.firstCount) / seconds).toFixed(1)} tokens/s`,
    first?.firstAt && `first after ${duration(first.firstAt - first.started)}`,
    first?.firstAt && `${first.usage.prompt_tokens_details.cached_tokens} of ${first.usage.prompt_tokens} cached`,
    drafted && `${sum((reply) => reply.extras?.speculation?.accepted)} of ${drafted} drafts accepted`,
  ].filter(Boolean);
}

/**
 * Lists a whole reply's tokens. Those that never reached this page, as just after Stop, become one entry with
 * their number as `missing`, and their `text`.
 */
export function tokensOf({ parts }) {
  const flat = (message) => (message?.reasoning_content ?? "") + (message?.content ?? "");
  return parts.flatMap((part, index) => {
    const before = parts[index - 1];
    const reply = replies.get(part.rid);
    const tokens = reply?.tokens ?? [];
    const missing = part.total_tokens - (before?.total_tokens ?? part.prompt_tokens) - tokens.length;
    const text = flat(part.reply).slice(flat(tokens.length ? reply.message : before?.reply).length);
    return missing > 0 ? [...tokens, { missing, text }] : tokens;
  });
}

export const countOfTokens = (count) => `${count} token${count === 1 ? "" : "s"}`;

export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
