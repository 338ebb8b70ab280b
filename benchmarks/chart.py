"""Draws the medians that `benchmarks.speed --json` wrote: one panel for each workload, scaled to the better peer."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

COLOURS = ["#d9480f", "#868e96", "#ced4da"]


def draw_panel(axes, rows):
    for place, rates in enumerate(rows.values()):
        best_peer = max(rate for engine, rate in rates.items() if engine != "Stoker")
        for index, (engine, rate) in enumerate(rates.items()):
            label = engine if place == 0 else None
            bar = axes.barh(place + (index - 1) * 0.27, rate / best_peer, 0.25, color=COLOURS[index], label=label)
            axes.bar_label(bar, [f"{rate:.1f}" if rate < 100 else f"{rate:.0f}"], padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), rows)
    axes.axvline(1, color="black", linewidth=0.5, zorder=0)
    axes.margins(x=0.2)
    axes.spines[["top", "right"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    workloads = list(next(iter(results.values())))

    figure = Figure(figsize=(11, 1.4 + 0.7 * len(results)), layout="constrained")
    panels = figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
    for axes, workload in zip(panels, workloads, strict=True):
        draw_panel(axes, {model: rates[workload] for model, rates in results.items()})
        axes.set_title(workload)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel("Speed as a multiple of the better peer's; the labels are tokens per second", fontsize=9)
    figure.savefig(arguments.image, dpi=110)


if __name__ == "__main__":
    main()
