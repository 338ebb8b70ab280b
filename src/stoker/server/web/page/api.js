// The server's public routes. Paths are relative, so the page also works under a proxy's prefix.

import { askForKey, currentKey } from "./key.js";

export async function request(method, path, body, signal) {
  for (;;) {
    const key = currentKey();
    const headers = { "x-stoker-priority": "interactive", "content-type": "application/json" };
    if (key) headers.authorization = `Bearer ${key}`;
    const response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) }).catch(lost);
    if (response.ok) return response;
    const refusal = await response.json().catch(() => null);
    if (response.status !== 401) throw new Error(refusal?.error?.message ?? `The server answered ${response.status}`);
    if (key === currentKey()) await askForKey();
  }
}

export const call = async (method, path, body) => (await request(method, path, body)).json();

export const sessionPath = (id) => `v1/sessions/${encodeURIComponent(id)}`;

/** The chunks of a streamed reply. */
export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(lost);
    if (done) lost();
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

function lost() {
  throw new Error("The server cannot be reached");
}
