// The live charts. /metrics is scraped only while they can be seen, so that an idle server stays idle.

import { request } from "./api.js";
import { Chart } from "./chart.js";
import { byId } from "./dom.js";
import { Scrape } from "./metrics.js";
import { duration } from "./reply.js";

const INTERVAL_MS = 1000;
const CLASSES = ["interactive", "completion", "agent", "background"];

const whole = (value) => String(Math.round(value));
const percent = (share) => `${Math.round(100 * share)}%`;
const pages = (name) => (now) => now.level(name) / now.level("kv_capacity_pages");

// `tokens_total` grows only when a request ends. These two count each token as it is delivered.
const DELIVERED = ["first_token_seconds_count", "inter_token_seconds_count"];
const generated = (now) => DELIVERED.reduce((sum, name) => sum + now.growth(name), 0);

const CHARTS = [
  {
    title: "Tokens per second",
    format: whole,
    series: { generated: (now) => generated(now) / now.seconds },
  },
  {
    title: "First token",
    format: duration,
    dots: true,
    series: { mean: (now) => (1000 * now.growth("first_token_seconds_sum")) / now.growth("first_token_seconds_count") },
  },
  {
    title: "Queue by class",
    format: whole,
    series: Object.fromEntries([
      ["running", (now) => now.level("requests_running")],
      ...CLASSES.map((name) => [name, (now) => now.level("requests_waiting", `priority="${name}"`)]),
    ]),
  },
  {
    title: "Cache use",
    format: percent,
    top: 1,
    series: { active: pages("kv_active_pages"), cached: pages("kv_cached_pages") },
  },
  {
    title: "Cache hits",
    format: percent,
    top: 1,
    dots: true,
    series: {
      "of prompt tokens": (now) => now.growth("tokens_total", 'kind="cached"') / now.growth("tokens_total", 'kind="prompt"'),
    },
  },
  {
    title: "Draft acceptance",
    format: percent,
    top: 1,
    dots: true,
    series: { kept: (now) => now.growth("accepted_tokens_total") / now.growth("drafted_tokens_total") },
  },
];

export async function watchActivity() {
  const charts = CHARTS.map((spec) => new Chart(spec));
  byId("charts").append(...charts.map((chart) => chart.node));
  for (let last = null; ; await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS))) {
    last = document.hidden || byId("activity").hidden ? null : await scrape(last);
    if (last) for (const chart of charts) chart.add(last);
  }
}

async function scrape(before) {
  const state = byId("activity-state");
  try {
    const text = await (await request("GET", "metrics")).text();
    state.textContent = "The last minute, for all models and clients";
    return new Scrape(text, before);
  } catch (error) {
    state.textContent = error.message;
    return null;
  }
}
