// Calls the server's public routes with the API key. Paths are relative, so the page works under a proxy's prefix.

import { byId, onSubmit } from "./dom.js";

const STORAGE_KEY = "stoker.key";
let asking = null;

const currentKey = () => sessionStorage.getItem(STORAGE_KEY);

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
    });
    dialog.onclose = () => asking && !dialog.open && dialog.showModal(); // Nothing works without a key.
    dialog.showModal();
  }));
}

export async function request(method, path, body, signal) {
  for (;;) {
    const key = currentKey();
    const headers = { "x-stoker-priority": "interactive", "content-type": "application/json" };
    if (key) headers.authorization = `Bearer ${key}`;
    const response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) }).catch(offline);
    if (response.ok) return response;
    const failure = await response.json().catch(() => null);
    if (response.status !== 401) throw new Error(failure?.error?.message ?? `The server answered ${response.status}`);
    if (key === currentKey()) await askForKey();
  }
}

export const call = async (method, path, body) => (await request(method, path, body)).json();

export const sessionPath = (id) => `v1/sessions/${encodeURIComponent(id)}`;

/** Yields the chunks of a streamed reply. */
export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(offline);
    if (done) offline();
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function offline() {
  throw new Error("The server cannot be reached");
}
