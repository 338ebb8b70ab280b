// The request of an unstored turn, while this tab streams its reply.

import { chunksOf, request, UNREACHABLE } from "./api.js";
import { refusesImages, toMessage } from "./messages.js";
import { Reply } from "./reply.js";

const STREAMING = {
  stream: true,
  stream_options: { include_usage: true, continuous_usage_stats: true },
  return_progress: true,
};

export class LiveTurn {
  #abort = new AbortController();
  #original;
  #body;

  /** `original` is the stored turn that `turn.resends` names. Throws if the turn cannot be sent. */
  constructor(turn, original, fields) {
    if (turn.resends && !original) throw new Error("The message to send again is no longer stored");
    this.turn = turn;
    this.model = fields.model;
    this.reply = new Reply(turn.continues && original.reply);
    this.#original = original;
    // A continued reply keeps its tools and sampling.
    const { model, max_tokens, logprobs, top_logprobs } = fields;
    this.#body = turn.continues
      ? { model, max_tokens, logprobs, top_logprobs }
      : { ...fields, messages: original?.messages ?? turn.drafts.map(toMessage) };
  }

  get isStopped() {
    return this.#abort.signal.aborted;
  }

  stop() {
    this.#abort.abort();
  }

  /** Adds each chunk to `reply`, and then yields it. */
  async *stream(sessionId) {
    const { parent, resends, continues } = this.turn;
    const session = continues ? { id: sessionId, rid: resends } : { id: sessionId, rid: parent ?? "root", carry_over: true };
    const response = await request("POST", "v1/chat/completions", { ...this.#body, ...STREAMING, session }, this.#abort.signal);
    this.reply.hasBegun = true;
    for await (const chunk of chunksOf(response)) {
      this.reply.add(chunk);
      yield chunk;
    }
  }

  /** Returns the turn as the server has stored it, once its stream has ended without an error. */
  asStored() {
    const { rid, parent, resends, continues } = this.turn;
    const { message, finishReason, usage, extras } = this.reply;
    const before = continues ? this.#original : { prompt_tokens: usage.prompt_tokens, total_tokens: usage.prompt_tokens };
    return {
      rid,
      parent: continues ? resends : parent,
      resumes: continues,
      model: this.model,
      messages: this.#body.messages,
      reply: message,
      finish_reason: finishReason,
      warnings: extras?.warnings,
      prompt_tokens: before.prompt_tokens,
      total_tokens: before.total_tokens + usage.completion_tokens,
    };
  }

  /** Rewords the errors that the server writes for programs. */
  explain({ message, code }) {
    if (code === "tokenizer_mismatch") return "Only the model that began this reply can continue it. Regenerate it instead.";
    if (code === "context_length_exceeded" && this.turn.continues) return "This chat fills the model's context, so the reply cannot go on. Start a new chat.";
    if (message.includes("takes no images")) return refusesImages(this.model);
    // A failed turn keeps its error, so the text has to stay true when the server is back.
    if (message === UNREACHABLE) return "The connection to the server was lost.";
    return message;
  }
}
