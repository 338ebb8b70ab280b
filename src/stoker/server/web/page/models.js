// The Models dialog, and the view that replaces the chat while there is no chat model.

import { call, server } from "./api.js";
import { button, byId, clearWarning, el, onSubmit, warn } from "./dom.js";
import { mayDownload, ModelList, PullList, redraw } from "./model_lists.js";
import { allModels, chooseModel, models, refreshModels, speechModel } from "./model_picker.js";
import { revealChat } from "./panels.js";
import { pulls } from "./pulls.js";

const POLL_MS = 2000;
const dialog = byId("models");
const opener = byId("open-models");
let suggestions = null; // The reply of /v1/suggested_models.
let mustReadSuggestions = true;

const list = new ModelList({ use, say });
const [dialogPulls, welcomePulls] = [new PullList(), new PullList()];
const spoken = el("p", { class: "sr-only", role: "status" }); // The open dialog hides the page's live region.
const problem = el("p", { class: "error", role: "alert" });
const note = el("p", { class: "hint" });
const typed = el("input", {
  placeholder: "org/name or org/name:Q4_K_M", required: true, maxlength: 1024,
  autocomplete: "off", autocapitalize: "none", spellcheck: "false",
});
const form = el("form", { onsubmit: onSubmit(pullTyped), hidden: true },
  el("label", {}, "Name or address on Hugging Face", typed), el("button", {}, "Pull"));

dialog.setAttribute("aria-labelledby", "models-title");
dialog.append(
  el("div", { class: "row" }, el("h2", { id: "models-title" }, "Models"), button("Close", () => dialog.close())),
  el("div", { class: "sections" }, problem,
    el("section", { tabindex: -1, "aria-label": "On this server" }, el("h3", {}, "On this server"), note, list.node),
    el("section", { tabindex: -1, "aria-label": "Get a model" }, el("h3", {}, "Get a model"), form, dialogPulls.node)),
  spoken);

const intro = el("p");
const another = button("Pull a model by name", () => open(typed), { class: null, hidden: true });
const welcome = el("section", { class: "no-model", tabindex: -1, "aria-label": "Get a model to start" },
  el("h2", {}, "Get a model to start"), intro, welcomePulls.node, another);

/** Always returns the same node, which updates itself. */
export function noModelView() {
  if (!welcome.isConnected) setTimeout(refresh);
  return welcome;
}

function open(focused) {
  mustReadSuggestions = true;
  list.clearErrors();
  spoken.textContent = "";
  clearWarning(pulls); // The dialog shows the same error.
  show();
  dialog.showModal();
  focused?.focus();
  refresh();
}

function use(id) {
  chooseModel(id);
  dialog.close();
  revealChat();
  byId("message").focus();
}

function say(text) {
  (dialog.open ? spoken : byId("spoken")).textContent = text;
}

/** Users may paste a whole command from a model's web page. */
const nameIn = (text) => text.trim().replace(/^(stoker|ollama) (pull|run) +/, "");

function pullTyped() {
  const name = nameIn(typed.value);
  if (!name) return;
  // A name that failed before its first byte was probably misspelt, and this is its correction.
  for (const pull of pulls.all) if (pull.error && !pull.total) pulls.dismiss(pull.name);
  pulls.start(name);
}

function show() {
  const forGuests = suggestions?.admin === false ? ["A model loads when you use it. Loading and unloading here need an admin key."] : [];
  redraw(note, allModels()?.length === 0 ? ["None yet."] : forGuests);
  const noneFits = suggestions?.data.length === 0 ? ", and no suggested one fits its memory and disk" : "";
  const canDictate = speechModel() ? " It has a speech model, so the microphone button below turns speech into text." : "";
  redraw(intro, [`This server has no chat model yet${noneFits}.${canDictate}`]);
  list.show(suggestions ?? {});
  if (!suggestions) return;
  form.hidden = another.hidden = !mayDownload(suggestions);
  dialogPulls.show(suggestions);
  welcomePulls.show(suggestions);
}

/** Asks the server only while something is in view. Suggestions are not polled, since they would vary with free memory. */
async function refresh() {
  if (document.hidden || !(dialog.open || welcome.isConnected)) return;
  try {
    await refreshModels();
    if (mustReadSuggestions) {
      mustReadSuggestions = false;
      suggestions = await call("GET", "v1/suggested_models");
    }
    problem.textContent = "";
  } catch (error) {
    mustReadSuggestions = true;
    if (problem.textContent !== error.message) problem.textContent = error.message;
  }
  show();
}

/** The header's button shows the pulls' progress while the dialog is closed. */
function showProgress() {
  const running = pulls.all.filter((pull) => pull.running);
  const sum = (field) => running.reduce((bytes, pull) => bytes + pull[field], 0);
  const percent = `${Math.floor((100 * sum("completed")) / (sum("total") || 1))}%`;
  opener.classList.toggle("pulling", running.length > 0);
  opener.style.setProperty("--done", percent);
  opener.title = running.length ? `Pulling: ${percent}` : "";
}

pulls.addEventListener("progress", showProgress);
pulls.addEventListener("change", () => {
  showProgress();
  show();
});
pulls.addEventListener("ended", ({ detail: { name, error } }) => {
  if (error) return dialog.open || welcome.isConnected ? say(error) : warn(`Pulling ${name} failed: ${error}`, pulls);
  say(`Pulled ${name}`);
  if (nameIn(typed.value) === name) typed.value = "";
  if (document.activeElement === document.body) byId("message").focus(); // The view that had the focus has gone.
});
models.addEventListener("change", () => {
  mustReadSuggestions = true;
  show();
  refresh();
});
server.addEventListener("reachable", () => {
  mustReadSuggestions = true; // It may have restarted with other flags.
  list.clearErrors();
  spoken.textContent = "";
  refresh();
});
dialog.onkeydown = (event) => event.stopPropagation(); // Esc closes the dialog, and must not stop a reply too.
opener.onclick = () => open();

(async () => {
  for (;;) await new Promise((resolve) => setTimeout(resolve, POLL_MS)).then(refresh);
})();
