// The stored sessions, newest first, or those that match the search. It follows changes from other tabs and clients.

import { announce, call, request, server } from "./api.js";
import { ChatEntry } from "./chat_entry.js";
import { arrange, byId, el } from "./dom.js";

const PAGE = 20;
const MAX_LIMIT = 1000; // This and the next are the route's limits.
const MAX_QUERY = 200;
const TYPING_MS = 200;

export class ChatList {
  #list = byId("chat-list");
  #search = byId("chat-search");
  #more = byId("more-chats");
  #status = el("p", { id: "chat-status", class: "hint", "aria-live": "polite" });
  #entries = new Map();
  #shown = { query: "", sessions: [] };
  #deleted = new Set();
  #wanted = PAGE;
  #current = null;
  #reading = new AbortController();
  #onDeleted;
  #tipOf;

  /** `onDeleted(id)` is called once for a chat. `tipOf(id)` gives the last stored turn in view, if that chat is open. */
  constructor(onDeleted, tipOf) {
    this.#onDeleted = onDeleted;
    this.#tipOf = tipOf;
    this.#list.after(this.#status);
    this.#more.onclick = () => {
      this.#wanted *= 2;
      this.refresh();
    };
    let typing;
    this.#search.oninput = () => {
      this.#reading.abort();
      this.#wanted = PAGE;
      clearTimeout(typing);
      typing = setTimeout(() => this.refresh(), TYPING_MS);
    };
    this.#search.onkeydown = (event) => {
      if (event.key !== "Escape" || event.isComposing || !this.#search.value) return;
      event.stopPropagation(); // Escape also stops a reply.
      this.#search.value = "";
      this.#search.oninput();
    };
    addEventListener("focus", () => this.refresh());
    server.addEventListener("reachable", () => this.refresh());
    new BroadcastChannel("stoker").onmessage = ({ data: { type, id } }) => {
      if (type === "deleted") this.#drop(id);
      if (type === "deleted" || type === "changed") this.refresh();
    };
  }

  set current(id) {
    if (id === this.#current) return;
    this.#current = id;
    this.#render();
  }

  get titles() {
    return [...this.#entries.values()].map((entry) => entry.title);
  }

  titleOf(id) {
    return this.#entries.get(id)?.title;
  }

  /** Cancels any earlier request, so that an old answer cannot replace a newer one. It never rejects. */
  async refresh() {
    this.#reading.abort();
    const { signal } = (this.#reading = new AbortController());
    const query = this.#search.value.trim();
    try {
      await this.#read(query, signal);
    } catch (error) {
      if (signal.aborted) return;
      if (query !== this.#shown.query) this.#show(query, [], false);
      const reason = error.status || query ? ` ${error.message}.` : "";
      this.#status.textContent = (query ? "The search failed." : "This list may be out of date.") + reason;
    }
    await this.#checkCurrent();
  }

  async #read(query, signal) {
    if ([...query].length > MAX_QUERY) throw new Error(`It can have at most ${MAX_QUERY} characters`);
    const isNewSearch = query && query !== this.#shown.query;
    if (isNewSearch) this.#status.textContent = "Searching…";
    const found = new Map();
    const damaged = new Set();
    // A page can be short, since a search stops at its budget and sessions with neither turn nor title are left out.
    let page = { has_more: true };
    while (page.has_more && found.size < this.#wanted) {
      if (isNewSearch && page.data) this.#show(query, [...found.values()], false);
      const fields = new URLSearchParams({ limit: Math.min(this.#wanted, MAX_LIMIT) });
      if (query) fields.set("q", query);
      if (page.last_id) fields.set("after", page.last_id);
      page = await (await request("GET", `v1/sessions?${fields}`, undefined, signal)).json();
      signal.throwIfAborted();
      for (const session of page.data) if (session.newest || session.title) found.set(session.id, session);
      for (const id of page.damaged ?? []) damaged.add(id);
    }
    this.#show(query, [...found.values()], page.has_more);
    const notes = [query && !found.size && "No chat matches.", damaged.size && "Damaged parts of chats were not searched."];
    this.#status.textContent = notes.filter(Boolean).join(" ");
  }

  /** An open chat that is not listed may just be older. Listing from its id shows whether it exists, without downloading it. */
  async #checkCurrent() {
    const id = this.#current;
    if (!id || this.#deleted.has(id) || this.#shown.sessions.some((session) => session.id === id)) return;
    const failure = await call("GET", `v1/sessions?limit=1&after=${encodeURIComponent(id)}`).catch((error) => error);
    if (failure.status === 404) this.#drop(id);
  }

  #show(query, sessions, hasMore) {
    this.#shown = { query, sessions };
    if (!hasMore && document.activeElement === this.#more) this.#list.querySelector("li:last-child a")?.focus();
    this.#more.hidden = !hasMore;
    this.#render();
  }

  #drop(id) {
    if (this.#deleted.has(id)) return;
    this.#deleted.add(id);
    this.#render();
    this.#onDeleted(id);
  }

  #render() {
    const { query, sessions } = this.#shown;
    const listed = sessions.filter(({ id }) => !this.#deleted.has(id));
    // An entry stays for as long as a title is being typed into it.
    const kept = [...this.#entries].filter(([id, entry]) => entry.isRenaming && !listed.some((one) => one.id === id));
    const updated = listed.map((session) => {
      const entry = this.#entries.get(session.id) ?? this.#newEntry(session.id);
      entry.show(session, query, session.id === this.#current);
      return [session.id, entry];
    });
    this.#entries = new Map([...kept, ...updated]);
    const hadFocus = this.#list.contains(document.activeElement);
    arrange(this.#list, [...this.#entries.values()].map((entry) => entry.node));
    if (hadFocus && !this.#list.contains(document.activeElement)) byId("new-chat").focus();
  }

  #newEntry(id) {
    return new ChatEntry({
      tipInView: () => this.#tipOf(id),
      closeActions: () => this.#entries.forEach((entry) => entry.closeActions()),
      onRenameEnded: () => this.#render(),
      onGone: () => {
        this.#drop(id);
        announce("deleted", id);
      },
    });
  }
}
