// Calls the server's public routes with the API key. Paths are relative, so the page works under a proxy's prefix.

import { byId, onSubmit } from "./dom.js";

const STORAGE_KEY = "stoker.key";
const PROBE_MS = 1000;
let asking = null;
let probing = null;
const deleting = new Set(); // The paths that this tab has asked to delete.

export const UNREACHABLE = "The server cannot be reached";

/** Emits "reachable" when the server answers again after it could not be reached, and "key" when one was entered. */
export const server = new EventTarget();

export const otherTabs = new BroadcastChannel("stoker");

const currentKey = () => sessionStorage.getItem(STORAGE_KEY);

/** Identifies the API key, and the server if a proxy has several. The 32 bits of FNV-1a are too few to reveal a key. */
export function keyHash() {
  const step = (hash, character) => Math.imul(hash ^ character.charCodeAt(0), 16777619);
  return ([...`${location.pathname} ${currentKey() ?? ""}`].reduce(step, 2166136261) >>> 0).toString(36);
}

/** Resolves once the user has entered a key. Concurrent callers share one dialog. */
function askForKey() {
  const dialog = byId("key-dialog");
  return (asking ??= new Promise((resolve) => {
    byId("key-refused").hidden = !currentKey();
    byId("key-form").reset();
    byId("key-form").onsubmit = onSubmit(() => {
      sessionStorage.setItem(STORAGE_KEY, byId("key").value.trim());
      asking = null;
      dialog.close();
      resolve();
      server.dispatchEvent(new Event("key"));
    });
    dialog.onclose = () => asking && !dialog.open && dialog.showModal(); // Nothing works without a key.
    dialog.showModal();
  }));
}

/** A failure has the response's `status`, and the error's `code` if it has one. */
export async function request(method, path, body, signal) {
  if (method === "DELETE") deleting.add(path);
  const isForm = body instanceof FormData;
  const content = isForm ? body : body && JSON.stringify(body);
  for (;;) {
    const key = currentKey();
    const headers = { "x-stoker-priority": "interactive" };
    if (!isForm) headers["content-type"] = "application/json";
    if (key) headers.authorization = `Bearer ${key}`;
    const response = await fetch(path, { method, headers, signal, body: content }).catch(throwUnreachable);
    if (response.ok) return response;
    const failure = await response.json().catch(() => null);
    if (response.status >= 502 && !failure) throwUnreachable(); // A proxy has answered for the server.
    if (response.status === 503 && (await health()) === "draining") probing ??= probe();
    if (response.status !== 401) throw errorOf(failure?.error ?? `The server answered ${response.status}`, response.status);
    if (key === currentKey()) await askForKey();
  }
}

export const call = async (method, path, body) => (await request(method, path, body)).json().catch(throwUnreachable);

export const sessionPath = (id) => `v1/sessions/${encodeURIComponent(id)}`;

/** Whether this tab has asked to delete a session. A read can get its 404 before the deletion is answered. */
export const isDeletedHere = (id) => deleting.has(sessionPath(id));

/** Tells the other tabs and this tab's chat list that a session was "changed" or "deleted", or to "stop" its reply. */
export const announce = (type, id) => otherTabs.postMessage({ type, id });

/** Yields the chunks of a streamed reply. */
export async function* chunksOf(response) {
  for await (const event of piecesOf(response, "\n\n")) {
    if (event === "data: [DONE]") return;
    yield parsed(event.slice("data: ".length));
  }
  throwUnreachable();
}

/** Yields the objects of an NDJSON stream, and throws the error that it may end with. */
export async function* linesOf(response) {
  for await (const line of piecesOf(response, "\n")) yield parsed(line);
}

async function* piecesOf(response, separator) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(throwUnreachable);
    if (done) return;
    const pieces = (rest + value).split(separator);
    rest = pieces.pop();
    yield* pieces;
  }
}

function parsed(json) {
  const value = JSON.parse(json);
  if (value.error) throw errorOf(value.error);
  return value;
}

/** OpenAI's errors are objects, and Ollama's are text. */
const errorOf = (error, status) => Object.assign(new Error(error.message ?? error), { status, code: error.code });

function throwUnreachable(cause) {
  if (cause?.name === "AbortError") throw cause;
  probing ??= probe();
  throw new Error(UNREACHABLE);
}

const health = () => fetch("health").then((response) => response.json()).then(({ status }) => status, () => null);

async function probe() {
  for (let status; !status || status === "draining"; ) {
    await new Promise((resolve) => setTimeout(resolve, PROBE_MS));
    if (!document.hidden) status = await health();
  }
  probing = null;
  server.dispatchEvent(new Event("reachable"));
}
