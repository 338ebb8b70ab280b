// The composer's microphone button. It records speech, and has the server's speech model transcribe it.

import { request } from "./api.js";
import { byId, clearWarning, warn } from "./dom.js";
import { models, speechModel } from "./model_picker.js";

const CAUSE = "dictation";
const BITS_PER_SECOND = 48_000;
const STATES = {
  idle: { label: "Dictate", status: "" },
  asking: { label: "Dictate", status: "Waiting for the microphone", isBusy: true },
  recording: { label: "Finish dictating", status: "Recording" },
  transcribing: { label: "Dictate", status: "Transcribing", isBusy: true },
  failed: { label: "Transcribe again", status: "Not transcribed" },
};
const MICROPHONE_ERRORS = {
  NotAllowedError: "The microphone is blocked. Allow it for this page in the browser, and for the browser in the system's settings.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone cannot be opened. Another program may be using it.",
};
const INSECURE = "Browsers allow the microphone only over HTTPS or on localhost. Start the server with --tls-cert and --tls-key, or reach it through an SSH tunnel.";
const NO_SPEECH = "No speech was heard. Check that the browser uses the right microphone.";

export class Dictation {
  #button = byId("dictate");
  #state = "idle";
  #cancelled = null; // The AbortController of the current dictation.
  #next = null; // What a press does while recording, and after a failure.
  #destination;

  /** `destination` is called when a recording ends, and returns the function that takes its text. */
  constructor(destination) {
    this.#destination = destination;
    this.#button.onclick = () => {
      if (this.#state === "idle") this.#record();
      else if (!STATES[this.#state].isBusy) this.#next();
    };
    byId("cancel-dictation").onclick = () => this.cancel();
    addEventListener("pagehide", () => this.cancel());
    models.addEventListener("change", () => this.#show());
    this.#show();
  }

  /** Drops the recording, and returns whether there was one. */
  cancel() {
    if (this.#state === "idle") return false;
    this.#cancelled.abort();
    clearWarning(CAUSE);
    this.#show("idle");
    byId("spoken").textContent = "Dictation cancelled";
    return true;
  }

  async #record() {
    clearWarning(CAUSE);
    if (!isSecureContext) return warn(INSECURE, CAUSE);
    const { signal } = (this.#cancelled = new AbortController());
    let stream, recording;
    this.#show("asking");
    try {
      stream = await navigator.mediaDevices.getUserMedia({ audio: true });
      signal.throwIfAborted();
      recording = await this.#capture(stream, signal);
    } catch (error) {
      if (!signal.aborted) this.#fail("idle", MICROPHONE_ERRORS[error.name] ?? `The browser cannot record: ${error.message}`);
      return;
    } finally {
      for (const track of stream?.getTracks() ?? []) track.stop();
    }
    if (signal.aborted) return;
    if (!recording.size) return this.#fail("idle", NO_SPEECH);
    const insert = this.#destination();
    this.#next = () => this.#transcribe(recording, insert, signal);
    this.#next();
  }

  /** Resolves to the recording once it is finished or cancelled, or the microphone is gone. */
  #capture(stream, signal) {
    const recorder = new MediaRecorder(stream, { audioBitsPerSecond: BITS_PER_SECOND });
    recorder.start();
    this.#next = signal.onabort = () => recorder.stop();
    this.#show("recording");
    const started = performance.now();
    const showTime = () => {
      const seconds = Math.round((performance.now() - started) / 1000);
      byId("dictation-time").textContent = `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
    };
    showTime();
    const timer = setInterval(showTime, 1000);
    return new Promise((resolve) => (recorder.ondataavailable = ({ data }) => resolve(data))).finally(() => clearInterval(timer));
  }

  async #transcribe(recording, insert, signal) {
    clearWarning(CAUSE);
    this.#show("transcribing");
    const form = new FormData();
    form.set("file", recording, "dictation");
    if (speechModel()) form.set("model", speechModel().id);
    let reply;
    try {
      reply = await (await request("POST", "v1/audio/transcriptions", form, signal)).json();
    } catch (error) {
      if (!signal.aborted) this.#fail("failed", `The recording was not transcribed: ${error.message}`);
      return;
    }
    const text = reply.text.trim();
    if (!text) return this.#fail("idle", NO_SPEECH);
    insert(text);
    this.#show("idle");
    byId("spoken").textContent = `Dictated: ${text}`;
    if (reply.stoker?.warnings?.length) warn(reply.stoker.warnings.map(({ message }) => message).join(" "), CAUSE);
  }

  #fail(state, message) {
    this.#show(state);
    warn(message, CAUSE);
  }

  #show(state = this.#state) {
    this.#state = state;
    const { label, status, isBusy } = STATES[state];
    const [button, cancel] = [this.#button, byId("cancel-dictation")];
    if (state === "idle" && document.activeElement === cancel) button.focus();
    byId("composer").dataset.dictation = state;
    button.hidden = state === "idle" && !speechModel();
    button.title = label;
    button.setAttribute("aria-label", label);
    button.setAttribute("aria-disabled", Boolean(isBusy)); // Disabling it would drop the focus.
    cancel.hidden = state === "idle";
    byId("dictation-time").hidden = state !== "recording";
    if (byId("dictation-status").textContent !== status) byId("dictation-status").textContent = status;
  }
}
