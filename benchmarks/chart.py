"""Draws what `benchmarks.speed --json` wrote: one panel for each workload, scaled to the best peer."""

import argparse
import json
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from stoker.workloads import WORKLOADS

_GROUP_HEIGHT = 0.84  # The bars of one model fill this much of its row.


def engine_colours(results):
    cells = [cell for workloads in results.values() for cell in workloads.values()]
    peers = list(dict.fromkeys(engine for cell in cells for engine in cell["rates"] if engine != "Stoker"))
    shades = {peer: colormaps["bone"](0.2 + 0.65 * index / max(1, len(peers) - 1)) for index, peer in enumerate(peers)}
    return {"Stoker": "#d9480f"} | shades


def draw_panel(axes, cells, colours):
    """`cells` has each model's result, or None if the model has none for this workload."""
    height = _GROUP_HEIGHT / len(colours)
    for place, cell in enumerate(cells):
        rates = cell["rates"] if cell else {}
        for index, (engine, colour) in enumerate(colours.items()):
            length, label = 0, "n/a"
            if rate := rates.get(engine):
                length, label = rate / rates[cell["best_peer"] or "Stoker"], f"{rate:.{int(rate < 100)}f}"
            bar = axes.barh(place + (index + 0.5) * height - _GROUP_HEIGHT / 2, length, 0.9 * height, color=colour)
            axes.bar_label(bar, [label], padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.5, zorder=0)
    axes.margins(x=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results):
    workloads = [name for name in WORKLOADS if any(name in cells for cells in results.values())]
    colours = engine_colours(results)
    figure = Figure(figsize=(12, 1.4 + 0.2 * len(colours) * len(results)), layout="constrained")
    panels = figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
    for axes, workload in zip(panels, workloads, strict=True):
        draw_panel(axes, [cells.get(workload) for cells in results.values()], colours)
        axes.set_title(workload)
    panels[0].set_yticks(range(len(results)), results)
    panels[0].invert_yaxis()
    handles = [Patch(color=colour, label=engine) for engine, colour in colours.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=min(len(handles), 6), frameon=False)
    figure.supxlabel("Speed as a multiple of the best peer's; the labels are tokens per second", fontsize=9)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "results", nargs="+", type=Path, help="a later file replaces a model's workload in an earlier one"
    )
    parser.add_argument("image", type=Path)
    arguments, results = parser.parse_args(), {}
    for file in arguments.results:
        for model, cells in json.loads(file.read_text()).items():
            results.setdefault(model, {}).update(cells)
    draw(results).savefig(arguments.image, dpi=110)


if __name__ == "__main__":
    main()
