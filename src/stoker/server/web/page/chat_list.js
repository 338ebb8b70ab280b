// The stored sessions, newest first, each named by its first message.

import { call, sessionPath } from "./api.js";
import { Tree } from "./conversation.js";
import { button, byId, el, rebuild } from "./dom.js";
import { textOf } from "./message_view.js";

const PAGE = 20;
const MAX_LIMIT = 1000; // The route accepts no larger limit.
const DAY = { month: "short", day: "numeric" };
const TIME = { hour: "numeric", minute: "2-digit" };

export class ChatList {
  #sessions = [];
  #titles = new Map(); // Keyed by the rid of a session's newest turn.
  #limit = PAGE;
  #current = null;
  #onDeleted;

  constructor(onDeleted) {
    this.#onDeleted = onDeleted;
    byId("more-chats").onclick = () => {
      this.#limit = Math.min(2 * this.#limit, MAX_LIMIT);
      return this.refresh();
    };
  }

  set current(id) {
    if (id === this.#current) return;
    this.#current = id;
    this.#render();
  }

  async refresh() {
    const { data, has_more: hasMore } = await call("GET", `v1/sessions?limit=${this.#limit}`);
    this.#sessions = data.filter((session) => session.newest);
    byId("more-chats").hidden = !hasMore || this.#limit === MAX_LIMIT;
    this.#render();
    for (const { id, newest } of this.#sessions) {
      if (this.#titles.has(newest)) continue;
      const session = await call("GET", sessionPath(id)).catch(() => null); // It may have been deleted.
      if (session) this.#titles.set(newest, titleOf(session));
      this.#render();
    }
  }

  #render() {
    rebuild(byId("chat-list"), this.#sessions.map((session) => this.#item(session)));
  }

  #item({ id, newest, updated, forked_at: forkedAt }) {
    const title = this.#titles.get(newest) ?? "…";
    const link = el("a", { href: `#${id}`, "aria-current": id === this.#current && "page", "data-focus": id },
      el("span", {}, title), el("span", { class: "hint" }, when(updated), forkedAt && " · fork"));
    const names = { "aria-label": `Delete ${title}`, title: "Delete", "data-focus": `delete-${id}` };
    return el("li", {}, link, button("×", () => this.#delete(id, title), names));
  }

  async #delete(id, title) {
    if (!confirm(`Delete “${title}” and all its branches?`)) return;
    await call("DELETE", sessionPath(id));
    byId("new-chat").focus();
    this.#onDeleted(id);
    await this.refresh();
  }
}

function titleOf({ turns, newest }) {
  const first = new Tree(turns).path(newest)[0]?.messages.find((message) => message.role === "user");
  return (first && textOf(first).trim().slice(0, 80)) || "Untitled";
}

function when(seconds) {
  const date = new Date(1000 * seconds);
  return date.toLocaleString([], date.toDateString() === new Date().toDateString() ? TIME : { ...DAY, ...TIME });
}
