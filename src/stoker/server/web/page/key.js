// The API key, which is asked for when the server refuses a request.

import { byId, onSubmit } from "./dom.js";

const NAME = "stoker.key";
let asking = null;

export const currentKey = () => sessionStorage.getItem(NAME);

/** Settles once there is a key to try. Requests that are refused together share one question. */
export function askForKey() {
  const dialog = byId("key-dialog");
  return (asking ??= new Promise((resolve) => {
    byId("key-refused").hidden = !currentKey();
    byId("key-form").reset();
    byId("key-form").onsubmit = onSubmit(() => {
      sessionStorage.setItem(NAME, byId("key").value.trim());
      asking = null;
      dialog.close();
      resolve();
    });
    dialog.onclose = () => asking && !dialog.open && dialog.showModal(); // nothing works without it
    dialog.showModal();
  }));
}
