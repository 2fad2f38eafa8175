"""`moekit bench`. A suite is a function that yields one table of records for each case, checked and then timed."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from moekit.bench import chart, decode, gates, gemm, layer, lora, model, permute, reduce, report, routing
from moekit.bench.report import Table
from moekit.bench.workload import Settings

SUITES: dict[str, Callable[[Settings], Iterator[Table]]] = {
    "layer": layer.suite,
    "gates": gates.suite,
    "decode": decode.suite,
    "routing": routing.suite,
    "permute": permute.suite,
    "gemm": gemm.suite,
    "reduce": reduce.suite,
    "model": model.suite,
    "lora": lora.suite,
}
NEEDS = {"model": ("transformers", "hf"), "lora": ("peft", "lora")}  # a package, and moekit's extra that installs it


def run(suites: list[str], settings: Settings, json_path: Path | None, chart_path: Path | None) -> None:
    """Run `suites`. Each table is printed and saved as it ends, so a later failure loses none."""
    conditions = report.conditions(settings)
    report.show_conditions(conditions)
    results: list[tuple[str, Table]] = []
    for suite in suites:
        torch.manual_seed(0)
        for table in SUITES[suite](settings):
            results.append((suite, table))
            report.show(suite, table)
            if json_path:
                report.save(json_path, conditions, results)
        if chart_path and suite == "layer":
            chart.draw(chart_path, conditions, [table for name, table in results if name == "layer"])
