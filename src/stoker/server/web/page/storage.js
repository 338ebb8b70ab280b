// Saves in the browser what the server does not have yet, such as a chat's draft.
//
// An item is JSON in localStorage, which is written at once and so survives a reload right after a keystroke. Its
// attachments' data is in IndexedDB, because one photo can fill localStorage.

import { keyHash } from "./api.js";
import { clearWarning, warn } from "./dom.js";

const PREFIX = "stoker.chat/";
const unsaved = new Set(); // The storage keys and attachment ids whose last write failed.

try {
  localStorage.getItem(PREFIX);
} catch (error) {
  warn("This page cannot work, because the browser blocks its storage. Allow site data for this address, and reload.");
  throw error;
}

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("stoker");
  opening.onupgradeneeded = () => opening.result.createObjectStore("attachments");
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

addEventListener("beforeunload", (event) => unsaved.size > 0 && event.preventDefault());

/** `crypto.randomUUID` is missing on plain HTTP from another machine. */
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** Returns the ids of the chats for which something is saved under this API key. */
export function savedChatIds() {
  const keys = keysUnder(PREFIX).filter((key) => JSON.parse(localStorage.getItem(key)).owner === keyHash());
  return new Set(keys.map((key) => key.split("/")[1]).filter((id) => !id.startsWith("new-")));
}

/** One chat's items, by name. An item lists its attachments in arrays named `attachments`. */
export class ChatStorage {
  #items = new Map(); // Each has its `value`, and that value's `json` as last read or written.
  #prefix;

  constructor(chatId) {
    this.#prefix = prefixOf(chatId);
  }

  isAffectedBy({ key }) {
    return key?.startsWith(this.#prefix);
  }

  get(name) {
    return this.#items.get(name)?.value;
  }

  /** Returns `[name, value]` for each name that has this start. */
  entries(start = "") {
    return [...this.#items].filter(([name]) => name.startsWith(start)).map(([name, { value }]) => [name, value]);
  }

  set(name, value) {
    const key = this.#prefix + name;
    const before = localStorage.getItem(key) ?? "";
    for (const { id, data } of attachmentsIn(value)) {
      if (before.includes(id) || data === undefined) continue;
      inDatabase("readwrite", (store) => store.put(data, id)).then(() => noteWrite(id, true), () => noteWrite(id, false));
    }
    const json = JSON.stringify({ owner: keyHash(), value }, (field, one) => (field === "data" ? undefined : one));
    const had = attachmentsIn(this.get(name));
    this.#items.set(name, { value, json });
    save(key, json);
    if (had.some(({ id }) => !json.includes(id))) deleteUnusedAttachments();
  }

  delete(name) {
    localStorage.removeItem(this.#prefix + name);
    noteWrite(this.#prefix + name, true);
    if (attachmentsIn(this.get(name)).length) deleteUnusedAttachments();
    this.#items.delete(name);
  }

  clear() {
    for (const name of this.#items.keys()) this.delete(name);
  }

  /** Moves the items to a chat that now has an id, or to the new chat of the current API key. */
  moveTo(chatId) {
    const items = this.entries();
    this.clear();
    this.#prefix = prefixOf(chatId);
    for (const [name, value] of items) this.set(name, value);
  }

  /**
   * Reads what an earlier page or another tab has written. Items written under another API key are skipped, unless
   * `isOwnChat` says that the server lets this key open the chat. That happens after a key's secret is changed.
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

/** Returns a Map that is in sessionStorage only between two pages. If it does not fit, its newest entries are saved. */
export function mapThatOutlastsReloads(key) {
  const map = new Map(JSON.parse(sessionStorage.getItem(key)));
  sessionStorage.removeItem(key);
  addEventListener("pagehide", () => {
    for (let newest = [...map]; newest.length; newest = newest.slice(Math.ceil(newest.length / 2))) {
      try {
        sessionStorage.setItem(key, JSON.stringify(newest));
        return;
      } catch {}
    }
  });
  return map;
}

/** Writes to localStorage, and warns for as long as something could not be written. */
export function save(key, json) {
  try {
    localStorage.setItem(key, json);
    noteWrite(key, true);
  } catch {
    noteWrite(key, false);
  }
}

/** `key` is a storage key or an attachment's id. */
function noteWrite(key, isSaved) {
  if (!isSaved) {
    unsaved.add(key);
    warn("The browser's storage is full or failing. What you wrote stays in this tab, but a reload would lose it.", "storage");
  } else if (unsaved.delete(key) && !unsaved.size) clearWarning("storage");
}

/** The server checks who may open a chat. A new chat has no session yet, so each API key has its own. */
const prefixOf = (chatId) => `${PREFIX}${chatId ?? `new-${keyHash()}`}/`;

const keysUnder = (prefix) => Object.keys(localStorage).filter((key) => key.startsWith(prefix));

function attachmentsIn(value) {
  if (value === null || typeof value !== "object") return [];
  return value.attachments ?? Object.values(value).flatMap(attachmentsIn);
}

/** Deletes the data of the attachments that no item lists any more, and stops warning about them. */
async function deleteUnusedAttachments() {
  const ids = await inDatabase("readonly", (store) => store.getAllKeys()).catch(() => []);
  const listed = keysUnder(PREFIX).map((key) => localStorage.getItem(key)).join();
  for (const id of unsaved) if (!id.startsWith("stoker.") && !listed.includes(id)) noteWrite(id, true);
  for (const id of ids) if (!listed.includes(id)) inDatabase("readwrite", (store) => store.delete(id));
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

deleteUnusedAttachments();
