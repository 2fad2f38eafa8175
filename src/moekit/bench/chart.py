"""Draws the layer suite's ratios to the bound."""

from pathlib import Path
from typing import Any

from moekit.bench.report import Table

_COLOURS = {"moekit": "#0b6bcb", "torch": "#9aa5b1", "transformers": "#e0a030"}
_LONGEST = 4  # a peer that is limited by the host would flatten every other bar


def draw(path: Path, conditions: dict[str, Any], tables: list[Table]) -> None:
    from matplotlib.figure import Figure  # optional

    ratios = {(r.op, r.implementation, table.case): r.ratio for table in tables for r in table.records if r.ratio}
    names = [name for name in _COLOURS if any(name == key[1] for key in ratios)]
    thickness = 0.8 / len(names)
    figure = Figure(figsize=(9, 1.5 + len(tables) * (0.15 + 0.17 * len(names))), layout="constrained")
    for axes, op in zip(figure.subplots(1, 2, sharex=True, sharey=True), ("training step", "forward"), strict=True):
        for place, name in enumerate(names):
            values = [ratios.get((op, name, table.case), 0) for table in tables]
            centres = [row - 0.4 + (place + 0.5) * thickness for row in range(len(tables))]
            bars = axes.barh(centres, [min(v, _LONGEST) for v in values], thickness, color=_COLOURS[name], label=name)
            labels = [f"{v:.2f}{' →' * (v > _LONGEST)}" if v else "" for v in values]
            axes.bar_label(bars, labels, padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set(title=op, xlabel="time / time of the bare matrix products", ylim=(len(tables) - 0.5, -0.5))
        axes.set_yticks(range(len(tables)), [table.case for table in tables])
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(names), frameon=False)
    figure.suptitle("{device}, {kernels} kernels, {dtype}, {routing} routing. Lower is faster.".format(**conditions))
    figure.savefig(path, dpi=150)
