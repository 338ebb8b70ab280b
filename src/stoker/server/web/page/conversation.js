// One chat: its stored session, the branch in view, and the turn that is being made. It knows nothing of the page.

import { call, chunksOf, request, sessionPath } from "./api.js";
import { Reply } from "./reply.js";
import { Tree } from "./tree.js";

const STREAMING = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
const LOOKS_AFTER_STOP = 8;

/** Its events: "change", "progress" while a reply grows, and "ended". */
export class Conversation extends EventTarget {
  tree = new Tree();
  tip = null;
  draft = null; // the turn that is being made, or that failed and has `error`
  replies = new Map(); // by rid, those that streamed into this page
  #stopper = null;

  constructor(id = null) {
    super();
    this.id = id;
  }

  get busy() {
    return this.#stopper !== null;
  }

  /** The stored turns in view. A draft follows them. */
  get path() {
    return this.tree.path(this.draft ? this.draft.parent : this.tip);
  }

  /** Without `tip`, the newest turn's branch comes into view. */
  async load(tip) {
    const session = await call("GET", sessionPath(this.id));
    this.tree = new Tree(session.turns);
    this.tip = this.tree.has(tip) ? tip : session.newest;
  }

  showBranch(rid) {
    this.tip = this.tree.end(rid);
    this.discard();
  }

  discard() {
    this.draft = null;
    this.#tell("change");
  }

  stop() {
    this.#stopper?.abort();
  }

  /** Add a turn after `parent`. With `cut`, which is a turn, go on with its reply instead. */
  async send({ parent, messages, cut }, fields) {
    const reply = new Reply(cut?.reply, this.replies.get(cut?.rid)?.tokens);
    const draft = (this.draft = { parent, messages, cut, reply });
    const isNew = !this.id;
    this.#stopper = new AbortController();
    this.#tell("change");
    try {
      this.id ??= (await call("POST", "v1/sessions", {})).id;
      const rid = await this.#generate(draft, fields);
      this.replies.set(rid, reply);
      await this.load(rid);
      this.draft = null;
    } catch (error) {
      draft.error = this.#stopper.signal.aborted ? "Stopped before the reply began" : error.message;
      if (isNew && this.id && !reply.usage) await this.#dropSession();
    }
    this.#stopper = null;
    this.#tell("change");
    this.dispatchEvent(new CustomEvent("ended", { detail: draft }));
  }

  async #generate({ parent, messages, cut, reply }, fields) {
    const { signal } = this.#stopper;
    const session = { id: this.id, rid: cut?.rid ?? parent ?? "root" };
    // The tools and the sampling of a cut reply stay what they were.
    const { model, max_tokens, logprobs, top_logprobs } = fields;
    const body = cut ? { model, max_tokens, logprobs, top_logprobs } : { ...fields, messages };
    reply.started = performance.now();
    const response = await request("POST", "v1/chat/completions", { ...body, ...STREAMING, session }, signal);
    try {
      for await (const chunk of chunksOf(response)) {
        reply.add(chunk);
        this.#tell("progress");
      }
    } catch (error) {
      if (!signal.aborted) throw error;
    }
    return reply.extras?.session.rid ?? this.#stoppedTurn(cut?.rid ?? parent);
  }

  /** The server stores a reply whose client left, a moment later, and has nobody to tell its rid to. */
  async #stoppedTurn(parent) {
    for (let look = 0; look < LOOKS_AFTER_STOP; look++) {
      await new Promise((resolve) => setTimeout(resolve, 40 * 2 ** look));
      const newest = (await call("GET", sessionPath(this.id))).turns.at(-1);
      if (newest?.parent === parent && !this.tree.has(newest.rid)) return newest.rid;
    }
    throw new Error("The reply was not stored");
  }

  async #dropSession() {
    await call("DELETE", sessionPath(this.id)).catch(() => {}); // the failure that led here is the one to show
    this.id = null;
  }

  #tell(type) {
    this.dispatchEvent(new Event(type));
  }
}
