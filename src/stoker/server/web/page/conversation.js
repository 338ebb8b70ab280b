// One chat: its stored session, the branch in view, and the turn in progress. It does not touch the DOM.

import { call, chunksOf, request, sessionPath } from "./api.js";
import { Reply } from "./reply.js";

/** A session's turns as the page shows them: a continued reply replaces the unfinished one. */
export class Tree {
  #turns = new Map();

  constructor(stored = []) {
    for (const turn of stored) {
      const resumed = turn.resumes && this.#turns.get(turn.parent);
      const messages = turn.prompt == null ? turn.messages : [{ role: "user", content: String(turn.prompt) }];
      this.#turns.set(turn.rid, { ...turn, messages: resumed ? resumed.messages : messages, parent: (resumed || turn).parent });
    }
    const parents = new Set([...this.#turns.values()].map((turn) => turn.parent));
    for (const { resumes, parent, offset } of stored) {
      if (resumes && !offset && !parents.has(parent)) this.#turns.delete(parent);
    }
  }

  has(rid) {
    return this.#turns.has(rid);
  }

  /** Returns the turns from the first one to this one. */
  path(rid) {
    const path = [];
    for (let turn = this.#turns.get(rid); turn; turn = this.#turns.get(turn.parent)) {
      path.unshift({ ...turn, reply: path[0]?.parent_reply ?? turn.reply });
    }
    return path;
  }

  /** Returns the oldest first. A `rid` of null gives the root turns. */
  children(rid) {
    return [...this.#turns.values()].filter((turn) => turn.parent === rid);
  }

  /** Returns the last turn of this branch, following the newest child at each step. */
  end(rid) {
    const child = this.children(rid).at(-1);
    return child ? this.end(child.rid) : rid;
  }
}

const STREAMING = {
  stream: true,
  stream_options: { include_usage: true, continuous_usage_stats: true },
  return_progress: true,
};
const MAX_POLLS = 8;

/** Emits "change", "progress" while a reply streams, and "ended". */
export class Conversation extends EventTarget {
  tree = new Tree();
  tip = null;
  pending = null; // The turn in progress, or a failed one, which has `error`.
  replies = new Map(); // The replies that streamed into this page, by rid.
  #abort = null;

  constructor(id = null) {
    super();
    this.id = id;
  }

  get busy() {
    return this.#abort !== null;
  }

  /** The stored turns in view. The pending turn follows them. */
  get path() {
    return this.tree.path(this.pending ? this.pending.parent : this.tip);
  }

  /** Shows the branch that ends at `tip`, or else the newest turn's. */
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
    this.pending = null;
    this.#emit("change");
  }

  stop() {
    this.#abort?.abort();
  }

  /** Adds a turn after `parent`. If `resumed` is a turn, continues its unfinished reply instead. */
  async send({ parent, messages, resumed }, fields) {
    const reply = new Reply(resumed?.reply, this.replies.get(resumed?.rid)?.tokens);
    const pending = { parent, messages, resumed, reply };
    this.pending = pending;
    const isNew = !this.id;
    this.#abort = new AbortController();
    this.#emit("change");
    try {
      this.id ??= (await call("POST", "v1/sessions", {})).id;
      const rid = await this.#generate(pending, fields);
      this.replies.set(rid, reply);
      await this.load(rid);
      this.pending = null;
    } catch (error) {
      pending.error = this.#abort.signal.aborted ? "Stopped before the reply began" : error.message;
      if (isNew && this.id && !reply.usage) {
        await call("DELETE", sessionPath(this.id)).catch(() => {}); // Show the original failure instead.
        this.id = null;
      }
    }
    this.#abort = null;
    this.#emit("change");
    this.#emit("ended", pending);
  }

  async #generate({ parent, messages, resumed, reply }, fields) {
    const { signal } = this.#abort;
    const session = { id: this.id, rid: resumed?.rid ?? parent ?? "root" };
    // A continued reply keeps its original tools and sampling.
    const { model, max_tokens, logprobs, top_logprobs } = fields;
    const body = resumed ? { model, max_tokens, logprobs, top_logprobs } : { ...fields, messages };
    reply.started = performance.now();
    const response = await request("POST", "v1/chat/completions", { ...body, ...STREAMING, session }, signal);
    try {
      for await (const chunk of chunksOf(response)) {
        reply.add(chunk);
        this.#emit("progress");
      }
    } catch (error) {
      if (!signal.aborted) throw error;
    }
    return reply.extras?.session.rid ?? this.#stoppedTurn(resumed?.rid ?? parent);
  }

  /** Polls for a stopped reply's rid, because the server stores it only after the connection has closed. */
  async #stoppedTurn(parent) {
    for (let poll = 0; poll < MAX_POLLS; poll++) {
      await new Promise((resolve) => setTimeout(resolve, 40 * 2 ** poll));
      const newest = (await call("GET", sessionPath(this.id))).turns.at(-1);
      if (newest?.parent === parent && !this.tree.has(newest.rid)) return newest.rid;
    }
    throw new Error("The reply was not stored");
  }

  #emit(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }
}
