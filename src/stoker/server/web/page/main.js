// The page's entry point. The URL fragment names the chat and the branch in view.

import { watchActivity } from "./activity.js";
import { announce, call, isDeletedHere, otherTabs, server, sessionPath, UNREACHABLE } from "./api.js";
import { ChatList } from "./chat_list.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { byId, clearWarning, warn } from "./dom.js";
import { keptChats } from "./kept.js";
import { isEmpty, joined } from "./messages.js";
import { allModels, modelNamed, models, pickedModel, pickModel, refreshModels } from "./model_picker.js";
import { openPanel, revealChat } from "./panels.js";
import "./repeats.js";
import { requestFields, systemDrafts } from "./settings.js";
import { Transcript } from "./transcript.js";

const PROGRESS_MS = 500;
const opened = new Set(); // A reply keeps streaming while another chat is shown.
const transcript = new Transcript({ send, fork });
const composer = new Composer(sendDraft);
const chatList = new ChatList((id) => onGone(conversation(id)), (id) => (id === current.id ? current.tip : null));
const listing = refreshModels().catch((error) => warn(error.message));
let current = null;
let address = null;
let opening = null; // It resolves once the chat in view has been read and its model chosen.
let lastModel = null;
let isForking = false;

/** An id of null gives the chat that has no session yet. */
function conversation(id = null) {
  const known = [...opened].find((chat) => chat.id === id);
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
  chat.addEventListener("ended", () => refreshModels().catch(() => {})); // A loaded model says whether it takes images.
  chat.addEventListener("gone", () => onGone(chat));
  opened.add(chat);
  return chat;
}

function show(chat) {
  current = chat;
  transcript.show(chat);
  composer.show(chat);
  chatList.current = chat.id;
  // The user may have gone to another address whose event has not come yet.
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
  opening = Promise.all([chat.reconcile(), listing]).then(() => chat === current && pickModel(chat.path.at(-1)?.model));
}

function openAddress() {
  const [id, rid] = location.hash.slice(1).split("/");
  open(id || null, rid);
}

async function sendDraft() {
  const chat = current;
  await opening;
  if (!chat.isLoaded || chat.unstored.length) await chat.reconcile();
  if (chat === current && !isEmpty(chat.draft)) attempt((fields) => chat.sendDraft(systemDrafts(), fields));
}

/** A reply is continued by the model that began it, if that is still offered. */
function send(turn) {
  const author = turn.continues && modelNamed(current.tree.get(turn.repeats)?.model);
  return attempt((fields) => current.send(turn, fields), author?.id);
}

/** Calls `action` with the request's fields, and returns whether it sent a turn. */
function attempt(action, model = pickedModel()) {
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
    if (!live.reply.hasBegun) await refreshModels().catch(() => {}); // The turn reports a failure.
    transcript.showProgress();
  }
}

async function fork(rid) {
  if (isForking) return;
  isForking = true;
  try {
    const { id: source, replies } = current;
    const { id } = await call("POST", `${sessionPath(source)}/fork`, { rid, title: forkTitle(source) });
    conversation(id).replies = new Map(replies);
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
  opened.delete(chat);
  if (chat === current) open(null);
}

/** If the chat in view was deleted elsewhere, what was typed in it moves to a new chat. */
function onGone(chat) {
  if (chat !== current || isDeletedHere(chat.id)) return forget(chat);
  const { typed, isLoaded } = chat;
  const fresh = conversation();
  fresh.draft = joined([fresh.draft, typed]);
  forget(chat);
  const cause = isLoaded ? "This chat was deleted elsewhere." : "This chat was deleted, or it belongs to another API key.";
  warn(isEmpty(typed) ? cause : `${cause} What you typed is in the message box, ready for a new chat.`, "gone");
}

addEventListener("unhandledrejection", (event) => warn(event.reason.message));
addEventListener("hashchange", openAddress);
addEventListener("focus", () => current.reconcile());
document.addEventListener("visibilitychange", () => document.hidden || current.reconcile());
addEventListener("storage", (event) => opened.forEach((chat) => chat.onStorage(event)));
addEventListener("pagehide", () => opened.forEach((chat) => chat.suspend()));
otherTabs.onmessage = ({ data: { type, id } }) => {
  const chat = [...opened].find((one) => one.id === id);
  if (type === "stop") chat?.live?.stop();
  else chat?.reconcile();
};
server.addEventListener("reachable", () => {
  clearWarning(UNREACHABLE);
  // An error that blames the request still holds.
  for (const chat of opened) if (!(chat.refusal?.status < 500)) chat.refusal = null;
  current.reconcile();
});
server.addEventListener("key", () => {
  opened.clear();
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
await listing;
for (const id of keptChats()) if (id !== current.id) conversation(id).reconcile(); // Some may have been deleted.
