// The live charts. They are kept current while their panel is closed too, since on a phone it is closed during a reply.

import { request, server } from "./api.js";
import { byId, el, svg } from "./dom.js";
import { duration } from "./reply.js";

const SPAN_MS = 60_000;
const HEIGHT = 100;

/** A small chart of the last minute. Its legend gives the latest values as text. */
class Chart {
  #points = [];
  #plot = svg("svg", { viewBox: `${-SPAN_MS} 0 ${SPAN_MS} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" });
  #scale = el("span", { class: "hint", "aria-hidden": "true" });
  #legend = el("dl");
  #spec;

  /** `series` maps names to functions of a scrape, which return NaN for no data. `top` fixes the scale. */
  constructor(spec) {
    this.#spec = spec;
    const caption = el("figcaption", {}, spec.title, this.#scale);
    this.node = el("figure", { class: "chart", "aria-label": spec.title }, caption, this.#plot, this.#legend);
  }

  /** Without a scrape, it adds a gap. */
  add(scrape) {
    const { series, format, dots } = this.#spec;
    const now = Date.now();
    const values = Object.values(series).map((read) => (scrape ? read(scrape) : NaN));
    this.#points = [...this.#points.filter(({ at }) => at >= now - SPAN_MS), { at: now, values }];
    const lines = values.map((_, index) => this.#points.map((point) => [point.at - now, point.values[index]]));
    const top = this.#spec.top ?? roundUp(Math.max(1, ...lines.flat().filter(hasValue).map(([, y]) => y)));

    this.#scale.textContent = `up to ${format(top)}`;
    this.#plot.replaceChildren(...lines.map((line, index) => shape(line, top, index, dots)).reverse());
    const entries = Object.keys(series).map((name, index) => {
      // A dot is an event, which stays true. A line's old value would pass for the present one.
      const latest = lines[index].slice(dots ? 0 : -1).findLast(hasValue);
      return el("div", { class: `series-${index}` }, el("dt", {}, name), el("dd", {}, latest ? format(latest[1]) : "–"));
    });
    this.#legend.replaceChildren(...entries);
  }
}

const hasValue = ([, y]) => Number.isFinite(y);

function shape(line, top, index, dots) {
  const place = ([x, y]) => `${Math.round(x)},${(HEIGHT * (1 - y / top)).toFixed(1)}`;
  const group = (paths) => svg("g", { class: `series-${index}` }, paths);
  if (dots) return group(svg("path", { class: "dots", d: line.filter(hasValue).map((point) => `M${place(point)}h1`).join("") }));
  const runs = [[]];
  for (const point of line) hasValue(point) ? runs.at(-1).push(point) : runs.push([]);
  return group(runs.filter((run) => run.length).map((run) => {
    const d = `M${run.map(place).join("L")}`;
    return [svg("path", { class: "area", d: `${d}V${HEIGHT}H${run[0][0]}Z` }), svg("path", { class: "line", d })];
  }));
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 5, 10].find((step) => step * unit >= value);
}

const SAMPLE = /^stoker_(\w+)(\{.*\})? (\S+)$/gm;

/** Parses Prometheus's text format, and compares it with the scrape before. */
class Scrape {
  at = Date.now(); // Unlike performance.now(), it goes on while a phone sleeps.
  inBackground = document.hidden;
  #samples = new Map();
  #before;

  constructor(text, before) {
    for (const [, name, labels = "", value] of text.matchAll(SAMPLE)) {
      if (!this.#samples.has(name)) this.#samples.set(name, new Map());
      this.#samples.get(name).set(labels, Number(value));
    }
    // What happened since an older scrape may not belong to the last minute.
    const isRecent = before && this.at - before.at <= SPAN_MS;
    this.seconds = isRecent ? (this.at - before.at) / 1000 : Infinity;
    this.#before = this.#samples;
    if (isRecent) this.#before = this.#scrapes > before.#scrapes ? before.#samples : new Map();
  }

  /** The number of scrapes so far. If it has not grown, the server has restarted and reset its counters. */
  get #scrapes() {
    return this.value("requests_total", 'route="/metrics"');
  }

  get isBusy() {
    return this.value("requests_running") + this.value("requests_waiting") > 0;
  }

  /** The sum over all models. `label` is written as in the text: `kind="prompt"`. */
  value(name, label) {
    return this.#sum(name, label, (value) => value);
  }

  /** A counter that decreased was reset to zero by an engine restart. */
  increase(name, label) {
    return this.#sum(name, label, (value, labels) => {
      const was = this.#before.get(name)?.get(labels) ?? 0;
      return value < was ? value : value - was;
    });
  }

  #sum(name, label = "", read) {
    const samples = [...(this.#samples.get(name) ?? [])].filter(([labels]) => labels.includes(label));
    return samples.reduce((sum, [labels, value]) => sum + read(value, labels), 0);
  }
}

const INTERVAL_MS = 1000;
const HIDDEN_INTERVAL_MS = 5000;
const PRIORITIES = ["interactive", "completion", "agent", "background"];

const whole = (value) => String(Math.round(value));
const SHARE = { format: (share) => `${Math.round(100 * share)}%`, top: 1 };
const shareOfKv = (name) => (now) => now.value(name) / now.value("kv_capacity_pages");
const tokens = (now, kind) => now.increase("tokens_total", `kind="${kind}"`);

// `tokens_total` grows only when a request ends. These two count each token as it is delivered.
const generated = (now) => now.increase("first_token_seconds_count") + now.increase("inter_token_seconds_count");

const CHARTS = [
  {
    title: "Tokens per second",
    format: whole,
    series: { generated: (now) => generated(now) / now.seconds },
  },
  {
    title: "Time to first token",
    format: duration,
    dots: true,
    series: { mean: (now) => (1000 * now.increase("first_token_seconds_sum")) / now.increase("first_token_seconds_count") },
  },
  {
    title: "Queue by priority",
    format: whole,
    series: Object.fromEntries([
      ["running", (now) => now.value("requests_running")],
      ...PRIORITIES.map((name) => [name, (now) => now.value("requests_waiting", `priority="${name}"`)]),
    ]),
  },
  {
    title: "Cache use",
    ...SHARE,
    series: { active: shareOfKv("kv_active_pages"), cached: shareOfKv("kv_cached_pages") },
  },
  {
    title: "Cache hits",
    ...SHARE,
    dots: true,
    series: { "of prompt tokens": (now) => tokens(now, "cached") / tokens(now, "prompt") },
  },
  {
    title: "Draft acceptance",
    ...SHARE,
    dots: true,
    series: { accepted: (now) => now.increase("accepted_tokens_total") / now.increase("drafted_tokens_total") },
  },
];

export async function watchActivity() {
  const charts = CHARTS.map((spec) => new Chart(spec));
  byId("charts").append(...charts.map((chart) => chart.node));
  let last = null;
  let failure = null;
  for (const type of ["reachable", "key"]) server.addEventListener(type, () => (failure = null));
  for (; ; await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS))) {
    const isInView = !document.hidden && !byId("activity").hidden;
    const isRefused = failure?.status === 403; // The key is not an admin's, so asking again would not help.
    if (isRefused || (!isInView && (failure || !isDueWhileHidden(last)))) continue;
    failure = null;
    const now = await scrape(last).catch((error) => void (failure = error));
    byId("activity-state").textContent = failure?.message ?? "The last minute, for all models and clients";
    byId("charts").hidden = failure?.status === 403;
    for (const chart of charts) chart.add(now);
    last = now ?? last;
  }
}

/** A tab in the background stops reading once it has found the server idle. */
function isDueWhileHidden(last) {
  if (!last || last.isBusy) return true;
  return document.hidden ? !last.inBackground : Date.now() - last.at >= HIDDEN_INTERVAL_MS;
}

async function scrape(before) {
  return new Scrape(await (await request("GET", "metrics")).text(), before);
}
