// The page's entry point. The URL fragment names the chat and the branch in view.

import { watchActivity } from "./activity.js";
import { call, sessionPath } from "./api.js";
import { ChatList } from "./chat_list.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { byId, clearWarning, warn } from "./dom.js";
import { mayTakeImages, pickModel, refreshModels } from "./model_picker.js";
import { openPanel, revealChat } from "./panels.js";
import { requestFields, systemMessages } from "./settings.js";
import { Transcript } from "./transcript.js";

const opened = new Set(); // A reply keeps streaming while another chat is shown.
let current = conversation();

const transcript = new Transcript({ send, fork });
const composer = new Composer({ send: sendMessage, stop: () => current.stop(), mayTakeImages });
const chatList = new ChatList(forget);

function conversation(id) {
  const known = id && [...opened].find((chat) => chat.id === id);
  if (known) return known;
  const chat = new Conversation(id || null);
  chat.addEventListener("change", () => chat === current && show(chat));
  chat.addEventListener("progress", () => chat === current && transcript.showProgress());
  chat.addEventListener("ended", ({ detail: pending }) => {
    if (pending.error) return;
    byId("spoken").textContent = pending.reply.message.content || "The reply has ended"; // For screen readers.
    if (chat === current && composer.isEmpty) document.querySelector("[aria-label='Tool results'] textarea")?.focus();
    chatList.refresh();
    refreshModels();
  });
  opened.add(chat);
  return chat;
}

function show(chat) {
  current = chat;
  transcript.show(chat);
  composer.busy = chat.busy;
  chatList.current = chat.id;
  history.replaceState(null, "", chat.tip ? `#${chat.id}/${chat.tip}` : location.pathname);
}

async function openAddress() {
  const address = location.hash;
  const [id, rid] = address.slice(1).split("/");
  let chat = conversation(id);
  try {
    if (id && !chat.busy) await chat.load(rid);
  } catch (error) {
    warn(error.message);
    chat = conversation();
  }
  if (address !== location.hash) return;
  pickModel(chat.path.at(-1)?.model);
  enter(chat);
}

function enter(chat) {
  revealChat();
  show(chat);
  composer.focus();
}

function sendMessage(content) {
  const parent = current.path.at(-1)?.rid ?? null;
  return send({ parent, messages: [...(parent ? [] : systemMessages()), { role: "user", content }] });
}

function send(turn) {
  try {
    current.send(turn, requestFields());
  } catch (error) {
    openPanel("settings");
    warn(error.message);
    return false;
  }
  clearWarning();
  composer.focus();
  return true;
}

async function fork(rid) {
  const { replies } = current;
  const { id } = await call("POST", `${sessionPath(current.id)}/fork`, { rid });
  conversation(id).replies = new Map(replies);
  location.hash = id;
  await chatList.refresh();
}

function forget(id) {
  const chat = conversation(id);
  chat.stop();
  opened.delete(chat);
  if (chat === current) show(conversation());
}

addEventListener("unhandledrejection", (event) => warn(event.reason.message));
addEventListener("hashchange", openAddress);
byId("new-chat").onclick = (event) => {
  event.preventDefault();
  history.pushState(null, "", location.pathname);
  enter(conversation());
};

watchActivity();
await refreshModels().catch((error) => warn(error.message));
if (!current.pending) await openAddress();
chatList.refresh();
