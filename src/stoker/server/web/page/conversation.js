// One chat's state. It does not touch the DOM.
//
// The server's session is the truth for turns. Everything else is kept in the browser until the session has it or the
// user discards it: the draft, the open forms, and the turns that were sent and are not stored. `reconcile` matches the two.

import { announce, call, sessionPath, UNREACHABLE } from "./api.js";
import { Kept, newId } from "./kept.js";
import { LiveTurn } from "./live_turn.js";
import { EMPTY_DRAFT, isEmpty, joined, outlineOf, titleOf, toDraft } from "./messages.js";
import { Tree } from "./tree.js";

const SAVE_MS = 1000; // How often a streaming reply is saved.
const STORE_MS = 15_000; // How long the server may take to store a reply whose stream was closed.
const NO_SESSION = ["not_found", "invalid_value"]; // A bare 404 may be a proxy's, and must erase nothing.
const POLL_MS = { first: 40, longest: 2000 };

/**
 * Emits "change"; "progress" while a reply streams; "ended" with the reply, if it came whole; "reconciled" with the
 * error, if the session could not be read; and "gone" if the session does not exist.
 *
 * An unstored turn has:
 * - `id`, `sent` and `parent`, and `after`, the last turn that was in view.
 * - `drafts`, or else `repeats`: the turn whose messages it sends again, or whose reply it `continues`.
 * - `rid`, once the server has named it, and `known`, the turns that could otherwise be mistaken for it.
 * - `reply`, as far as it was shown.
 * - `until`, the time up to which the server may still store it, and `error`, if it failed.
 */
export class Conversation extends EventTarget {
  tree = new Tree();
  tip = null;
  isLoaded = false;
  replies = new Map(); // The replies that streamed into this page, by rid.
  live = null; // The turn that this tab is streaming.
  refusal = null; // The `message` and `status` of the error with which the draft came back unsent.
  #kept;
  #reconciling = null;
  #poll = { timer: null, ms: POLL_MS.first };

  constructor(id = null) {
    super();
    this.id = id;
    this.isLoaded = !id;
    this.#kept = new Kept(id);
    this.#kept.read(false);
  }

  get draft() {
    return this.#kept.get("draft") ?? EMPTY_DRAFT;
  }

  set draft(draft) {
    if (draft.text || draft.attachments.length) return this.#kept.set("draft", draft);
    this.#kept.delete("draft");
    this.refusal = null;
  }

  /** The open forms, as `[name, form]`. A form has the `drafts` of a turn to send after `parent`. */
  get forms() {
    return this.#kept.entries("form/").map(([name, form]) => [name.slice("form/".length), form]);
  }

  form(name) {
    return this.#kept.get(`form/${name}`);
  }

  /** A form of null closes it. */
  setForm(name, form) {
    const wasOpen = Boolean(this.form(name));
    if (form) this.#kept.set(`form/${name}`, form);
    else this.#kept.delete(`form/${name}`);
    if (wasOpen !== Boolean(form)) this.#emit("change");
  }

  get unstored() {
    return this.#kept.entries("turn/").map(([, turn]) => turn).sort((one, other) => one.sent - other.sent);
  }

  /** The unstored turn that is streaming, here or in another tab, or that the server is about to store. */
  get pending() {
    return this.live?.turn ?? this.unstored.find(({ until, error }) => !error && until > Date.now());
  }

  get busy() {
    return Boolean(this.pending);
  }

  /** The stored turns in view. The pending turn follows them. */
  get path() {
    const { pending } = this;
    return this.tree.path(pending ? pending.parent : this.tip);
  }

  /** Everything that the user wrote and the server does not have, as one draft. */
  get typed() {
    const turns = [...this.unstored, ...this.forms.map(([, form]) => form)];
    return joined([...turns.flatMap((turn) => turn.drafts ?? []).filter(({ role }) => role !== "system"), this.draft]);
  }

  /** Shows the branch that goes through `rid`, or else the newest turn's. */
  showBranch(rid) {
    this.tip = rid ?? null;
    if (this.isLoaded) this.#findTip();
    this.#emit("change");
  }

  discard({ id }) {
    this.#kept.delete(`turn/${id}`);
    this.#emit("change");
  }

  stop() {
    if (this.live) this.live.stop();
    else if (this.pending) announce("stop", this.id); // Another tab may be streaming it.
  }

  /** Saves the reply so far, for a page that is closing. Closing its stream makes the server store it. */
  suspend() {
    if (this.live) this.#saveLive({ until: deadline(this.live.turn) });
  }

  /** Deletes what the browser kept. */
  erase() {
    this.live?.stop();
    this.live = this.#reconciling = null;
    clearTimeout(this.#poll.timer);
    this.#kept.clear();
  }

  /** Follows another tab's write. A removal can mean that the chat was deleted, so the server is asked first. */
  onStorage(event) {
    if (!this.#kept.isAffectedBy(event)) return;
    if (event.newValue === null) this.reconcile();
    else this.#readKept();
  }

  /** Reads the session, and drops the unstored turns that it now has. The latest call wins. */
  reconcile() {
    const reading = this.id ? call("GET", sessionPath(this.id)) : Promise.resolve({ turns: [] });
    const ifLatest = (step) => (outcome) => (this.#reconciling === done ? step(outcome) : this.#reconciling);
    const done = reading.then(
      ifLatest(({ turns }) => {
        this.tree = new Tree(turns);
        this.isLoaded = true;
        this.#emit("reconciled");
        return this.#readKept();
      }),
      ifLatest((error) => {
        if (NO_SESSION.includes(error.code)) return this.#kept.readAttachments().then(() => this.#emit("gone"));
        this.#emit("reconciled", error);
        return this.#readKept();
      }));
    return (this.#reconciling = done);
  }

  async #readKept() {
    const before = this.unstored; // Another tab may have dropped one that this tab is following.
    this.#kept.read(Boolean(this.id) && this.isLoaded);
    for (const turn of [...before, ...this.unstored]) {
      const stored = turn.id !== this.live?.turn.id && this.#storedAs(turn);
      if (!stored) continue;
      if (!turn.error || this.tip === turn.after) this.tip = stored.rid;
      this.#kept.delete(`turn/${turn.id}`);
      announce("changed", this.id);
    }
    if (this.isLoaded) this.#findTip();
    this.#pollWhileAwaited();
    await this.#kept.readAttachments();
    this.#emit("change");
  }

  /** A page that closed before the response began never learned the rid. */
  #storedAs({ rid, parent, known, repeats, drafts }) {
    if (rid) return this.tree.get(rid);
    const sent = outlineOf(drafts ?? this.tree.get(repeats)?.messages.map(toDraft) ?? []);
    return this.tree.children(parent).find((turn) => !known.includes(turn.rid) && outlineOf(turn.messages.map(toDraft)) === sent);
  }

  #findTip() {
    const turn = this.tree.get(this.tip) ?? this.tree.stored.at(-1);
    this.tip = turn ? this.tree.end(turn.rid) : null;
  }

  /** The server stores a reply whose connection was closed or lost only once it has noticed. */
  #pollWhileAwaited() {
    const poll = this.#poll;
    if (this.live || !this.unstored.some(({ until }) => until > Date.now())) poll.ms = POLL_MS.first;
    else {
      poll.timer ??= setTimeout(() => {
        Object.assign(poll, { timer: null, ms: Math.min(2 * poll.ms, POLL_MS.longest) });
        this.reconcile();
      }, poll.ms);
    }
  }

  /** Sends the draft, after the `system` drafts if it starts the chat. If it is refused, it becomes the draft again. */
  sendDraft(system, fields) {
    const { draft, tip: parent } = this;
    this.send({ parent, drafts: [...(parent ? [] : system), draft] }, fields, draft);
  }

  /**
   * Sends a new turn, or an unstored one again. Throws if it cannot be sent, and then changes nothing. The reply of an
   * earlier try stays until the new one has text.
   */
  send({ id = newId(), parent, drafts, repeats, continues, reply }, fields, draft = null) {
    const known = this.tree.children(parent).map(({ rid }) => rid);
    const turn = { id, sent: Date.now(), parent, after: this.tip, drafts, repeats, continues, known, reply };
    this.live = new LiveTurn(turn, this.tree.get(repeats), fields);
    if (draft) this.draft = EMPTY_DRAFT;
    this.#saveLive();
    this.#emit("change");
    this.#run(this.live, draft);
  }

  async #run(live, draft) {
    const saving = setInterval(() => this.live === live && this.#saveLive(), SAVE_MS);
    const error = await this.#stream(live).catch((failure) => failure);
    clearInterval(saving);
    if (this.live !== live) return; // The chat was deleted.
    if (!error) this.#addStored(live);
    else if (live.isStopped) this.suspend();
    else if (draft && !live.reply.hasBegun && isEmpty(this.draft)) {
      this.#kept.delete(`turn/${live.turn.id}`);
      this.draft = draft;
      this.refusal = { message: live.explain(error), status: error.status };
    } else {
      // This text is kept with the turn, so it has to stay true when the server is back.
      const text = error.message === UNREACHABLE ? "The connection to the server failed." : live.explain(error);
      this.#saveLive({ until: deadline(live.turn), error: text });
    }
    this.live = null;
    this.#emit("change");
    this.#emit("ended", error ? null : live.reply);
    this.reconcile();
  }

  async #stream(live) {
    if (!this.id) await this.#create(titleOf(live.turn.drafts.at(-1)));
    for await (const { session } of live.stream(this.id)) {
      if (session && this.live === live) {
        this.replies.set(session.rid, live.reply);
        this.#saveLive({ rid: session.rid });
      }
      this.#emit("progress");
    }
  }

  async #create(title) {
    const { id } = await call("POST", "v1/sessions", { title });
    this.id = id;
    this.#kept = this.#kept.moveTo(id);
    announce("changed", id);
    this.#emit("change");
  }

  #saveLive(changes) {
    const { live } = this;
    const reply = live.reply.hasText ? live.reply.message : live.turn.reply;
    live.turn = { ...live.turn, reply, until: Date.now() + STORE_MS, ...changes };
    this.#kept.set(`turn/${live.turn.id}`, live.turn);
  }

  /** The server stores a turn before it ends the stream, so the turn counts even if the session cannot be read now. */
  #addStored(live) {
    const { id, rid } = live.turn;
    if (!this.tree.has(rid)) this.tree = new Tree([...this.tree.stored, live.asStored()]);
    this.tip = rid;
    this.#kept.delete(`turn/${id}`);
    announce("changed", this.id);
  }

  #emit(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }
}

/** A request that the server has not named has most likely not reached the model. */
const deadline = ({ rid }) => Date.now() + (rid ? STORE_MS : SAVE_MS);
