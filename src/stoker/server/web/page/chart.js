// A small chart of the last minute. Its legend gives the latest values as text.

import { el, svg } from "./dom.js";

const SPAN_MS = 60_000;
const HEIGHT = 100;

export class Chart {
  #points = [];
  #plot = svg("svg", { viewBox: `${-SPAN_MS} 0 ${SPAN_MS} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" });
  #scale = el("span", { class: "hint", "aria-hidden": "true" });
  #legend = el("dl");
  #spec;

  /** `series` maps a name to its reading of a scrape, which is NaN if nothing happened. `top` fixes the scale. */
  constructor(spec) {
    this.#spec = spec;
    const caption = el("figcaption", {}, spec.title, this.#scale);
    this.node = el("figure", { class: "chart", "aria-label": spec.title }, caption, this.#plot, this.#legend);
  }

  add(scrape) {
    const { series, format, dots } = this.#spec;
    const values = Object.values(series).map((read) => read(scrape));
    this.#points = [...this.#points.filter(({ at }) => at >= scrape.at - SPAN_MS), { at: scrape.at, values }];
    const lines = values.map((_, index) =>
      this.#points.map((point) => [point.at - scrape.at, point.values[index]]).filter(([, y]) => Number.isFinite(y)));
    const top = this.#spec.top ?? roundUp(Math.max(1, ...lines.flat().map(([, y]) => y)));

    this.#scale.textContent = `up to ${format(top)}`;
    this.#plot.replaceChildren(...lines.map((line, index) => shape(line, top, index, dots)).reverse());
    const entries = Object.keys(series).map((name, index) => {
      const latest = lines[index].at(-1);
      return el("div", { class: `series-${index}` }, el("dt", {}, name), el("dd", {}, latest ? format(latest[1]) : "–"));
    });
    this.#legend.replaceChildren(...entries);
  }
}

function shape(line, top, index, dots) {
  const places = line.map(([x, y]) => `${Math.round(x)},${(HEIGHT * (1 - y / top)).toFixed(1)}`);
  const group = (...paths) => svg("g", { class: `series-${index}` }, paths);
  if (dots || !line.length) return group(svg("path", { class: "dots", d: places.map((place) => `M${place}h1`).join("") }));
  const d = `M${places.join("L")}`;
  return group(svg("path", { class: "area", d: `${d}V${HEIGHT}H${line[0][0]}Z` }), svg("path", { class: "line", d }));
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 5, 10].find((step) => step * unit >= value);
}
