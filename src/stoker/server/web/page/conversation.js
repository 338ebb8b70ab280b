// One chat's state. It does not touch the DOM.
//
// The server's session holds the finished turns. The browser's storage holds the rest: the draft, the open forms, and the
// unstored turns, which were sent but are not in the session. `reconcile` drops an unstored turn once the session has it.

import { announce, call, sessionPath } from "./api.js";
import { LiveTurn } from "./live_turn.js";
import { EMPTY_DRAFT, isEmpty, joined, fingerprintOf, titleOf, toDraft } from "./messages.js";
import { replies } from "./reply.js";
import { ChatStorage, newId } from "./storage.js";
import { Tree } from "./tree.js";

const SAVE_MS = 1000; // How often a streaming reply is saved.
const STORE_MS = 15_000; // How long the server may take to store a reply whose stream was closed.
const UNNAMED_MS = 1000; // The same for a request without a rid, which has most likely not reached the model.
const NO_SESSION = ["not_found", "invalid_value"]; // A 404 without these codes may be a proxy's, and must erase nothing.
const POLL_MS = { first: 40, longest: 2000 };

/**
 * Its events are:
 * - "change", when it must be drawn again, and "progress", for each chunk of a reply.
 * - "ended", with the reply, or with null if that was stopped or failed.
 * - "reconciled", with the error if the session could not be read, and "gone" if the session does not exist.
 *
 * An unstored turn has:
 * - `id`, `parent`, the time when it was `sent`, and `after`, the rid of the turn below which it is shown if it fails.
 * - Its messages as `drafts`, or else `resends`, the rid of the turn to regenerate, or to continue if `continues` is set.
 * - `rid`, once the server has sent it, and `siblings`, the rids of the turns that `parent` already had.
 * - `reply`, as far as it was shown, and `error`, if it failed.
 * - `until`, the time up to which the chat waits for the server to store it.
 */
export class Conversation extends EventTarget {
  tree = new Tree();
  tip = null; // The rid of the last stored turn in view.
  isLoaded = false;
  live = null; // The turn that this tab is streaming.
  refusal = null; // Why the server refused the draft, if it did.
  #storage;
  #reconciling = null;
  #poll = { timer: null, ms: POLL_MS.first };

  constructor(id = null) {
    super();
    this.id = id;
    this.isLoaded = !id;
    this.#storage = new ChatStorage(id);
    this.#storage.read(false);
  }

  get draft() {
    return this.#storage.get("draft") ?? EMPTY_DRAFT;
  }

  set draft(draft) {
    if (draft.text || draft.attachments.length) return this.#storage.set("draft", draft);
    this.#storage.delete("draft");
    this.refusal = null;
  }

  /** The open forms, as `[name, form]`. A form has the `drafts` of a turn to send after `parent`. */
  get forms() {
    return this.#storage.entries("form/").map(([name, form]) => [name.slice("form/".length), form]);
  }

  form(name) {
    return this.#storage.get(`form/${name}`);
  }

  /** Opens or changes a form, or closes it if `form` is null. */
  setForm(name, form) {
    const wasOpen = Boolean(this.form(name));
    if (form) this.#storage.set(`form/${name}`, form);
    else this.#storage.delete(`form/${name}`);
    if (wasOpen !== Boolean(form)) this.#emit("change");
  }

  get unstored() {
    return this.#storage.entries("turn/").map(([, turn]) => turn).sort((one, other) => one.sent - other.sent);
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
    this.#storage.delete(`turn/${id}`);
    this.#emit("change");
  }

  stop() {
    if (this.live) this.live.stop();
    else if (this.pending) announce("stop", this.id); // Another tab may be streaming it.
  }

  /** Saves the reply so far when its stream is closed, by Stop or with the page. The server then stores it too. */
  saveInterrupted() {
    if (this.live) this.#saveLive({ until: Date.now() + (this.live.turn.rid ? STORE_MS : UNNAMED_MS) });
  }

  /** Reads what was saved under the API key that was just entered. A new chat moves to that key, with its draft. */
  onNewKey() {
    if (this.id) return this.#storage.read(false);
    const { draft } = this;
    this.draft = EMPTY_DRAFT;
    this.#storage.moveTo(null);
    this.#storage.read(false);
    this.draft = joined([this.draft, draft]);
  }

  /** Deletes everything that the browser has for this chat. */
  erase() {
    this.live?.stop();
    this.live = this.#reconciling = null;
    clearTimeout(this.#poll.timer);
    this.#storage.clear();
  }

  /** Follows another tab's write. A removal can mean that the chat was deleted, so the server is asked first. */
  onStorage(event) {
    if (!this.#storage.isAffectedBy(event)) return;
    if (event.newValue === null) this.reconcile();
    else this.#readStorage();
  }

  /** Reads the session, and drops the unstored turns that it now has. If calls overlap, only the last one's answer is used. */
  reconcile() {
    const reading = this.id ? call("GET", sessionPath(this.id)) : Promise.resolve({ turns: [] });
    const ifLatest = (step) => (outcome) => (this.#reconciling === done ? step(outcome) : this.#reconciling);
    const done = reading.then(
      ifLatest(({ turns }) => {
        this.tree = new Tree(turns);
        this.isLoaded = true;
        this.#emit("reconciled");
        return this.#readStorage();
      }),
      ifLatest((error) => {
        if (NO_SESSION.includes(error.code)) return this.#storage.readAttachments().then(() => this.#emit("gone"));
        this.#emit("reconciled", error);
        return this.#readStorage();
      }));
    return (this.#reconciling = done);
  }

  async #readStorage() {
    const before = this.unstored; // Another tab may have dropped one that this tab is following.
    this.#storage.read(Boolean(this.id) && this.isLoaded);
    for (const turn of [...before, ...this.unstored]) {
      const stored = turn.id !== this.live?.turn.id && this.#storedAs(turn);
      if (!stored) continue;
      if (!turn.error || this.tip === turn.after) this.tip = stored.rid;
      this.#onStored(turn);
    }
    if (this.isLoaded) this.#findTip();
    this.#pollForUnstored();
    await this.#storage.readAttachments();
    this.#emit("change");
  }

  /**
   * Finds the stored turn that an unstored one became. If its rid never arrived, that is a new sibling with the same
   * messages. This is a guess, so it is not made where a wrong one would drop the reply of an earlier try.
   */
  #storedAs({ rid, parent, siblings, resends, drafts, reply }) {
    if (rid || reply) return this.tree.get(rid);
    const sent = fingerprintOf(drafts ?? this.tree.get(resends)?.messages.map(toDraft) ?? []);
    return this.tree.children(parent).find((turn) => !siblings.includes(turn.rid) && fingerprintOf(turn.messages.map(toDraft)) === sent);
  }

  #findTip() {
    const turn = this.tree.get(this.tip) ?? this.tree.stored.at(-1);
    this.tip = turn ? this.tree.end(turn.rid) : null;
  }

  /** The server stores an interrupted reply only once it notices the closed connection, which may be after `until`. */
  #pollForUnstored() {
    const poll = this.#poll;
    if (this.live || !this.unstored.some(({ until }) => until + STORE_MS > Date.now())) poll.ms = POLL_MS.first;
    else {
      poll.timer ??= setTimeout(() => {
        Object.assign(poll, { timer: null, ms: Math.min(2 * poll.ms, POLL_MS.longest) });
        this.reconcile();
      }, poll.ms);
    }
  }

  /** Sends the draft, after the `system` drafts if it starts the chat. If the server refuses it, it becomes the draft again. */
  sendDraft(system, fields) {
    const { draft, tip: parent } = this;
    this.send({ parent, drafts: [...(parent ? [] : system), draft] }, fields, draft);
  }

  /**
   * Sends a new turn, or an unstored one again. Throws if it cannot be sent, and then changes nothing. The reply of an
   * earlier try stays until the new one has text.
   */
  send({ id = newId(), parent, drafts, resends, continues, reply }, fields, draft = null) {
    const siblings = this.tree.children(parent).map(({ rid }) => rid);
    const turn = { id, sent: Date.now(), parent, after: this.tip, drafts, resends, continues, siblings, reply };
    this.live = new LiveTurn(turn, this.tree.get(resends), fields);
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
    else if (live.isStopped) this.saveInterrupted();
    else this.#fail(live, error, draft);
    this.live = null;
    this.#emit("change");
    this.#emit("ended", error ? null : live.reply);
    this.reconcile();
  }

  /** Only a refusal returns a draft to the box. After any other failure, the server may yet store the turn. */
  #fail(live, error, draft) {
    const isRefused = error.status < 500;
    if (isRefused && draft && isEmpty(this.draft)) {
      this.#storage.delete(`turn/${live.turn.id}`);
      this.draft = draft;
      this.refusal = live.explain(error);
    } else this.#saveLive({ until: isRefused ? 0 : Date.now(), error: live.explain(error) });
  }

  async #stream(live) {
    if (!this.tree.stored.length) await this.#prepareSession(titleOf(live.turn.drafts.at(-1)));
    for await (const { session } of live.stream(this.id)) {
      if (session && this.live === live) {
        replies.set(session.rid, live.reply);
        this.#saveLive({ rid: session.rid });
      }
      this.#emit("progress");
    }
  }

  /** The title comes from the first message. If that fails and another is sent, the title follows, unless it was renamed. */
  async #prepareSession(title) {
    const earlier = this.#storage.get("title");
    if (!this.id) await this.#create(title);
    else if (!earlier || earlier === title || (await call("GET", sessionPath(this.id))).title !== earlier) return;
    else await call("PATCH", sessionPath(this.id), { title });
    this.#storage.set("title", title);
    announce("changed", this.id);
  }

  async #create(title) {
    const { id } = await call("POST", "v1/sessions", { title });
    this.id = id;
    this.#storage.moveTo(id);
    this.#emit("change");
  }

  #saveLive(changes) {
    const { live } = this;
    const reply = live.reply.hasText ? live.reply.message : live.turn.reply;
    live.turn = { ...live.turn, reply, until: Date.now() + STORE_MS, ...changes };
    this.#storage.set(`turn/${live.turn.id}`, live.turn);
  }

  /** The server stores a turn before it ends the stream, so the turn counts even if the session cannot be read now. */
  #addStored(live) {
    const { rid } = live.turn;
    if (!this.tree.has(rid)) this.tree = new Tree([...this.tree.stored, live.asStored()]);
    this.tip = rid;
    this.#onStored(live.turn);
  }

  #onStored({ id }) {
    this.#storage.delete(`turn/${id}`);
    this.#storage.delete("title");
    announce("changed", this.id);
  }

  #emit(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }
}
