// Prometheus's text format, and what changed between two scrapes.

const SAMPLE = /^stoker_(\w+)(\{.*\})? (\S+)$/gm;

export class Scrape {
  at = performance.now();
  #samples = new Map();
  #before;

  constructor(text, before) {
    for (const [, name, labels = "", value] of text.matchAll(SAMPLE)) {
      if (!this.#samples.has(name)) this.#samples.set(name, new Map());
      this.#samples.get(name).set(labels, Number(value));
    }
    this.#before = (before ?? this).#samples;
    this.seconds = before ? (this.at - before.at) / 1000 : Infinity;
  }

  /** The sum over all models. `label` is written as in the text: `kind="prompt"`. */
  level(name, label) {
    return this.#sum(name, label, (value) => value);
  }

  /** A counter that fell has started again from zero, with its engine. */
  growth(name, label) {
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
