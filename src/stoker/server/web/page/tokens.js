// A reply's tokens, coloured by probability, with the alternatives to the selected one.

import { el } from "./dom.js";
import { countOfTokens } from "./reply.js";

const BANDS = [[0.9, "90% or more"], [0.6, "60%"], [0.3, "30%"], [0.1, "10%"], [0, "less"]];
const STEPS = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -10, ArrowDown: 10, Home: -Infinity, End: Infinity };

const bandOf = ({ logprob }) => `band-${BANDS.findIndex(([min]) => Math.exp(logprob) >= min)}`;
const visible = ({ token }) => token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");

function percent({ logprob }) {
  const share = 100 * Math.exp(logprob);
  return share < 0.1 ? "<0.1%" : `${share.toFixed(1)}%`;
}

export function tokenView(tokens, name) {
  const decoder = new TextDecoder();
  const options = tokens.map((entry, index) => {
    const { text, style, label } = appearance(entry, decoder);
    return el("span", {
      id: `${name}-${index}`,
      role: "option",
      class: style,
      "aria-label": label,
      onpointermove: () => pick(index),
      onclick: () => pick(index),
    }, text.replaceAll("\n", "↵\n"));
  });
  const strip = el("div", { role: "listbox", "aria-label": "Tokens", tabindex: 0, onkeydown: move }, options);
  const alternatives = el("tbody");
  let picked = null;

  function pick(index) {
    if (index === picked) return;
    options[picked]?.removeAttribute("aria-selected");
    picked = index;
    options[index].setAttribute("aria-selected", "true");
    strip.setAttribute("aria-activedescendant", options[index].id);
    alternatives.replaceChildren(...alternativeRows(tokens[index]));
  }

  function move(event) {
    if (!(event.key in STEPS)) return;
    event.preventDefault();
    pick(Math.max(0, Math.min(tokens.length - 1, picked + STEPS[event.key])));
    options[picked].scrollIntoView({ block: "nearest" });
  }

  pick(tokens.findIndex((entry) => !entry.missing));
  const legend = BANDS.map(([, label], band) => el("span", { class: `band-${band}` }, label));
  if (tokens.some((entry) => entry.missing)) legend.push(el("span", { class: "unknown" }, "not received"));
  return el("div", { class: "tokens" }, strip,
    el("div", { class: "alternatives" }, el("table", { "aria-label": "Alternatives", "aria-live": "polite" }, alternatives)),
    el("p", { class: "legend hint" }, legend, "Point at a token, or use the arrow keys"));
}

const unreceived = ({ missing }) => `${countOfTokens(missing)} whose probabilities did not reach this page`;

function appearance(entry, decoder) {
  if (entry.missing) {
    decoder.decode(); // The text has the character that the last bytes may have begun.
    return { text: entry.text || "…", style: "unknown", label: unreceived(entry) };
  }
  const label = `${entry.token}, ${percent(entry)}`;
  if (!entry.bytes.length) return { text: entry.token, style: `${bandOf(entry)} control`, label };
  return { text: decoder.decode(new Uint8Array(entry.bytes), { stream: true }), style: bandOf(entry), label };
}

function alternativeRows(chosen) {
  if (chosen.missing) return [el("tr", {}, el("td", {}, unreceived(chosen)))];
  const isChosen = (entry) => entry.token === chosen.token;
  const entries = chosen.top_logprobs.some(isChosen) ? chosen.top_logprobs : [...chosen.top_logprobs, chosen];
  return entries.map((entry) => {
    const bar = el("span", { class: "bar" });
    bar.style.width = `${100 * Math.exp(entry.logprob)}%`;
    return el("tr", { "aria-current": isChosen(entry) && "true" },
      el("th", { scope: "row" }, visible(entry)), el("td", {}, percent(entry), bar));
  });
}
