// The page's entry point. The URL fragment names the chat and the branch in view.

import { watchActivity } from "./activity.js";
import { announce, call, isDeletedHere, otherTabs, server, sessionPath, UNREACHABLE } from "./api.js";
import { ChatList } from "./chat_list.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { byId, clearWarning, warn } from "./dom.js";
import "./double_press.js";
import { isEmpty, joined } from "./messages.js";
import { allModels, modelNamed, models, pickedModel, pickModel, refreshModels, refreshQuietly } from "./model_picker.js";
import { openPanel, revealChat } from "./panels.js";
import { requestFields, systemDrafts } from "./settings.js";
import { savedChatIds } from "./storage.js";
import { Transcript } from "./transcript.js";

const PROGRESS_MS = 500;
const chats = new Set(); // Every chat that was opened, so that a reply keeps streaming while another is shown.
const transcript = new Transcript({ send, fork });
const composer = new Composer(sendDraft);
const chatList = new ChatList(onDeleted, (id) => (id === current.id ? current.tip : null));
const modelsListed = refreshModels().catch((error) => warn(error.message));
let current = null;
let address = null; // The URL fragment as the page last read or wrote it.
let chatOpened = null; // It resolves once the chat in view has been read and its model chosen.
let lastModel = null;
let isForking = false;

/** An id of null gives the chat that has no session yet. */
function conversation(id = null) {
  const known = [...chats].find((chat) => chat.id === id);
  if (known) return known;
  const chat = new Conversation(id);
  const whileShown = (type, listener) => chat.addEventListener(type, ({ detail }) => chat === current && listener(detail));
  whileShown("change", () => show(chat));
  whileShown("progress", () => transcript.showProgress());
  whileShown("reconciled", (error) => (error ? warn(error.message, "session") : clearWarning("session")));
  whileShown("ended", (reply) => {
    if (!reply) return;
    byId("spoken").textContent = reply.message.content || "The reply has ended"; // For screen readers.
    if (isEmpty(chat.draft)) document.querySelector("[aria-label='Tool results'] textarea")?.focus();
  });
  chat.addEventListener("ended", refreshQuietly); // A loaded model says whether it takes images.
  chat.addEventListener("gone", () => chats.has(chat) && onGone(chat));
  chats.add(chat);
  return chat;
}

function show(chat) {
  current = chat;
  transcript.show(chat);
  composer.show(chat);
  chatList.current = chat.id;
  // The user may have gone to another address, whose hashchange event is still to come.
  if (location.hash !== address) return;
  address = chat.id ? `#${[chat.id, chat.tip].filter(Boolean).join("/")}` : "";
  if (location.hash !== address) history.replaceState(null, "", address || location.pathname);
}

function open(id, rid) {
  const chat = conversation(id);
  for (const cause of ["session", "message", "gone"]) clearWarning(cause);
  current = chat;
  address = location.hash;
  chat.showBranch(rid);
  revealChat();
  composer.focus();
  chatOpened = Promise.all([chat.reconcile(), modelsListed]).then(() => chat === current && pickModel(chat.path.at(-1)?.model));
}

function openAddress() {
  const [id, rid] = location.hash.slice(1).split("/");
  open(id || null, rid);
}

async function sendDraft() {
  const chat = current;
  await chatOpened;
  if (!chat.isLoaded || chat.unstored.length) await chat.reconcile();
  if (chat === current && !isEmpty(chat.draft)) trySend((fields) => chat.sendDraft(systemDrafts(), fields));
}

/** A reply is continued by the model that began it, if that is still offered. */
function send(turn) {
  const author = turn.continues && modelNamed(current.tree.get(turn.resends)?.model);
  return trySend((fields) => current.send(turn, fields), author?.id);
}

/** Calls `action` with the request's fields, and returns whether it sent a turn. */
function trySend(action, model = pickedModel()) {
  if (current.busy || !current.isLoaded) return false;
  try {
    // A server with one model would answer any name with that model.
    if (allModels() && !modelNamed(model)) throw new Error(model ? `${model} is not offered. Choose another model.` : "No chat model is offered.");
    action({ ...requestFields(), model });
  } catch (error) {
    if (error.cause === "settings") openPanel("settings");
    warn(error.message, error.cause ?? "message");
    return false;
  }
  for (const cause of ["settings", "message", "gone"]) clearWarning(cause);
  composer.focus();
  watchProgress(current);
  return true;
}

/** Shows progress until the reply has text. Only the list of models tells that one is loading. */
async function watchProgress(chat) {
  const { live } = chat;
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, PROGRESS_MS));
    if (chat.live !== live || live.reply.hasText) return;
    if (!live.reply.hasBegun) await refreshQuietly(); // The turn reports a failure.
    transcript.showProgress();
  }
}

async function fork(rid) {
  if (isForking) return;
  isForking = true;
  try {
    const source = current.id;
    const { id } = await call("POST", `${sessionPath(source)}/fork`, { rid, title: forkTitle(source) });
    announce("changed", id);
    location.hash = id;
  } catch (error) {
    if (error.status !== 404) throw error;
    await current.reconcile();
  } finally {
    isForking = false;
  }
}

function forkTitle(id) {
  const base = [...(chatList.titleOf(id) ?? "Chat").replace(/ \(fork( \d+)?\)$/, "")].slice(0, 80).join("");
  for (let number = 1; ; number++) {
    const title = `${base} (fork${number > 1 ? ` ${number}` : ""})`;
    if (!chatList.titles.includes(title)) return title;
  }
}

function forget(chat) {
  chat.erase();
  chats.delete(chat);
  if (chat === current) open(null);
}

/** The chat list calls this for a deletion in any tab. */
function onDeleted(id) {
  if (id === current.id) onGone(current);
  else forget(conversation(id));
}

/** What was typed in a chat moves to a new one, unless this tab deleted it. A server with another STOKER_HOME lacks it too. */
function onGone(chat) {
  if (isDeletedHere(chat.id)) return forget(chat);
  const { typed } = chat;
  const wasShown = chat === current;
  const fresh = conversation();
  fresh.draft = joined([fresh.draft, typed]);
  forget(chat);
  if (wasShown) {
    const cause = "This chat was deleted elsewhere, or belongs to another server or API key.";
    warn(isEmpty(typed) ? cause : `${cause} What you typed is in the message box, ready for a new chat.`, "gone");
  } else if (!isEmpty(typed)) {
    show(current);
    warn("A chat with unsent text is no longer on the server. That text is now in the message box of New chat.", "gone");
  }
}

addEventListener("unhandledrejection", (event) => warn(event.reason.message));
addEventListener("hashchange", openAddress);
addEventListener("focus", () => current.reconcile());
document.addEventListener("visibilitychange", () => document.hidden || current.reconcile());
addEventListener("storage", (event) => chats.forEach((chat) => chat.onStorage(event)));
addEventListener("pagehide", () => chats.forEach((chat) => chat.saveInterrupted()));
otherTabs.onmessage = ({ data: { type, id } }) => {
  const chat = [...chats].find((one) => one.id === id);
  if (type === "stop") chat?.live?.stop();
  else chat?.reconcile();
};
server.addEventListener("reachable", () => {
  clearWarning(UNREACHABLE);
  current.reconcile();
});
server.addEventListener("key", () => {
  for (const chat of chats) {
    if (chat === current || chat.live) chat.onNewKey();
    else chats.delete(chat); // It is out of view, and the new key may be another person's.
  }
  openAddress();
});
models.addEventListener("change", () => {
  if (lastModel !== pickedModel()) {
    clearWarning("message");
    current.refusal = null;
  }
  lastModel = pickedModel();
  show(current);
});
byId("new-chat").onclick = (event) => {
  event.preventDefault();
  history.pushState(null, "", location.pathname);
  open(null);
};

watchActivity();
openAddress();
chatList.refresh();
await modelsListed;
for (const id of savedChatIds()) if (id !== current.id) conversation(id).reconcile(); // Some may be gone from the server.
