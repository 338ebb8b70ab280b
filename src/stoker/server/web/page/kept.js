// What the browser keeps for a chat until the server stores it.
//
// An item is JSON in localStorage, which is written at once and so survives a reload right after a keystroke. Its
// attachments' data is in IndexedDB, because one photo can fill localStorage.

import { keyHash } from "./api.js";
import { clearWarning, warn } from "./dom.js";

const PREFIX = "stoker.kept/";
const unsaved = new Set(); // The storage keys and attachment ids whose last write failed.

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("stoker");
  opening.onupgradeneeded = () => opening.result.createObjectStore("attachments");
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

addEventListener("beforeunload", (event) => unsaved.size > 0 && event.preventDefault());

/** `crypto.randomUUID` is missing on plain HTTP from another machine. */
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** Returns the ids of the chats for which something is kept under this API key. */
export function keptChats() {
  const keys = keysUnder(PREFIX).filter((key) => JSON.parse(localStorage.getItem(key)).owner === keyHash());
  return new Set(keys.map((key) => key.split("/")[1]).filter((id) => !id.startsWith("new-")));
}

/** One chat's items, by name. An item lists its attachments in arrays named `attachments`. */
export class Kept {
  #items = new Map(); // Each has `value`, and the `json` that storage had for it.
  #prefix;

  constructor(chatId) {
    this.#prefix = `${PREFIX}${chatId ?? `new-${keyHash()}`}/`;
  }

  isAffectedBy({ key }) {
    return key?.startsWith(this.#prefix);
  }

  get(name) {
    return this.#items.get(name)?.value;
  }

  /** Returns `[name, value]` for each name that starts so. */
  entries(start = "") {
    return [...this.#items].filter(([name]) => name.startsWith(start)).map(([name, { value }]) => [name, value]);
  }

  set(name, value) {
    const key = this.#prefix + name;
    const before = localStorage.getItem(key) ?? "";
    for (const { id, data } of attachmentsIn(value)) {
      if (before.includes(id) || data === undefined) continue;
      inDatabase("readwrite", (store) => store.put(data, id)).then(() => report(id, true), () => report(id, false));
    }
    const json = JSON.stringify({ owner: keyHash(), value }, (field, one) => (field === "data" ? undefined : one));
    const had = attachmentsIn(this.get(name));
    this.#items.set(name, { value, json });
    save(key, json);
    if (had.some(({ id }) => !json.includes(id))) sweep();
  }

  delete(name) {
    localStorage.removeItem(this.#prefix + name);
    report(this.#prefix + name, true);
    if (attachmentsIn(this.get(name)).length) sweep();
    this.#items.delete(name);
  }

  clear() {
    for (const name of this.#items.keys()) this.delete(name);
  }

  /** Returns the same items, kept for a chat that now has an id. */
  moveTo(chatId) {
    const moved = new Kept(chatId);
    for (const [name, value] of this.entries()) {
      this.delete(name);
      moved.set(name, value);
    }
    return moved;
  }

  /**
   * Takes in what an earlier page or another tab has written. What another API key wrote is read only if the server has
   * shown the chat to this one, as it does when a key's secret was changed.
   */
  read(isOwnChat) {
    const known = new Map(attachmentsIn(this.entries()).map((attachment) => [attachment.id, attachment]));
    const revive = (field, one) => (field === "attachments" ? one.map((found) => known.get(found.id) ?? found) : one);
    const names = keysUnder(this.#prefix).map((key) => key.slice(this.#prefix.length));
    for (const name of new Set([...this.#items.keys(), ...names])) {
      const json = localStorage.getItem(this.#prefix + name);
      if (unsaved.has(this.#prefix + name) || json === this.#items.get(name)?.json) continue;
      const item = JSON.parse(json, revive);
      if (item && (isOwnChat || item.owner === keyHash())) this.#items.set(name, { value: item.value, json });
      else this.#items.delete(name);
    }
  }

  /** Fills in the `data` of the attachments that `read` found. It stays undefined if the browser has lost it. */
  async readAttachments() {
    for (const attachment of attachmentsIn(this.entries())) {
      attachment.data ??= await inDatabase("readonly", (store) => store.get(attachment.id)).catch(() => undefined);
    }
  }
}

/** Writes to localStorage, and warns for as long as something could not be written. */
export function save(key, json) {
  try {
    localStorage.setItem(key, json);
    report(key, true);
  } catch {
    report(key, false);
  }
}

function report(key, isSaved) {
  if (!isSaved) {
    unsaved.add(key);
    warn("The browser has no room to save what you wrote. It stays in this tab, but a reload would lose it.", "storage");
  } else if (unsaved.delete(key) && !unsaved.size) clearWarning("storage");
}

const keysUnder = (prefix) => Object.keys(localStorage).filter((key) => key.startsWith(prefix));

function attachmentsIn(value) {
  if (value === null || typeof value !== "object") return [];
  return value.attachments ?? Object.values(value).flatMap(attachmentsIn);
}

/** Deletes the data of the attachments that no item names any more. */
async function sweep() {
  const ids = await inDatabase("readonly", (store) => store.getAllKeys()).catch(() => []);
  const named = keysUnder(PREFIX).map((key) => localStorage.getItem(key)).join();
  for (const id of unsaved) if (!id.startsWith("stoker.") && !named.includes(id)) report(id, true);
  for (const id of ids) if (!named.includes(id)) inDatabase("readwrite", (store) => store.delete(id));
}

async function inDatabase(mode, action) {
  const transaction = (await database).transaction("attachments", mode);
  const request = action(transaction.objectStore("attachments"));
  transaction.commit(); // A reload would abort a transaction that is still open.
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

sweep();
