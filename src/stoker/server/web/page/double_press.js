// Drops the second half of a double click or a double Enter. It would act again, or on whatever has taken the first
// control's place or focus. A control with `data-repeatable`, such as a branch arrow, gets every press.

const REPEAT_MS = 500;
const CONTROLS = ":is(button, a, summary):not([data-repeatable])";
let actedAt = -Infinity; // When a key last activated a control or submitted a form.
let pressedAt = -Infinity;

const listen = (type, listener) => addEventListener(type, listener, { capture: true });

function drop(event) {
  event.preventDefault();
  event.stopImmediatePropagation();
}

listen("click", (event) => {
  if (!event.target.closest(CONTROLS)) return;
  if (event.detail > 1) drop(event);
  else actedAt = pressedAt;
});
listen("submit", () => (actedAt = pressedAt));
listen("keydown", (event) => {
  const activates = (event.key === "Enter" && !event.shiftKey) || (event.key === " " && event.target.closest(CONTROLS));
  if (!activates) return reset();
  pressedAt = event.timeStamp;
  if (event.timeStamp - actedAt > REPEAT_MS) return;
  if (event.repeat) actedAt = pressedAt;
  drop(event);
});
listen("input", reset);
listen("pointerdown", reset);

function reset() {
  actedAt = pressedAt = -Infinity;
}
