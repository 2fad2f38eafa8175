"""The results: their record, the printed tables and the JSON file."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import rich.box
import rich.table
import torch
from rich.console import Console

from moekit._runtime import target
from moekit.bench.workload import Settings
from moekit.info import versions

FORMAT = 1  # fields may be added; one that changes its name or meaning needs a new number


class Record(NamedTuple):
    """One implementation's figures for one op. What was not measured is None."""

    op: str
    implementation: str
    time_us: float | None = None
    floor_us: float | None = None
    eager_us: float | None = None
    tflops: float | None = None
    baseline: str | None = None
    ratio: float | None = None  # of time_us to the baseline's: lower is faster
    kept_mib: float | None = None
    peak_mib: float | None = None
    note: str | None = None

    def against(self, baseline: str, baseline_us: float | None) -> "Record":
        return self._replace(baseline=baseline, ratio=self.time_us and baseline_us and self.time_us / baseline_us)


class Table(NamedTuple):
    case: str
    sizes: dict[str, int]
    records: list[Record]


def conditions(settings: Settings) -> dict[str, Any]:
    """The machine, the settings and the versions of whatever is installed."""
    gpu = settings.device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name() if gpu else "CPU",
        "kernels": target(torch.empty(0, device=settings.device).device).family,
        "dtype": settings.dtype,
        "routing": settings.routing,
        "transposed": settings.transposed,
        **versions(),
    }


def save(path: Path, conditions: dict[str, Any], results: list[tuple[str, Table]]) -> None:
    rows = [
        {"suite": suite, "case": table.case, **table.sizes, **record._asdict()}
        for suite, table in results
        for record in table.records
    ]
    measured = [{name: value for name, value in row.items() if value is not None} for row in rows]
    path.write_text(json.dumps({"format": FORMAT, **conditions, "results": measured}, indent=1) + "\n")


def progress(text: str) -> None:
    _print(f"{text} ...", stderr=True, style="dim")


def show_conditions(conditions: dict[str, Any]) -> None:
    _print(", ".join(f"{name}: {value}" for name, value in conditions.items()))
    if conditions["device"] == "CPU":
        _print("No GPU in use: running small shapes on the CPU. These times say nothing about moekit's kernels.")


def show(suite: str, table: Table) -> None:
    """Print the columns that have figures, and the notes below them."""
    headers = {
        "op": "",
        "implementation": "",
        "time_us": "µs",
        "floor_us": "floor µs",
        "ratio": f"/ {table.records[0].baseline}",
        "eager_us": "eager µs",
        "tflops": "TFLOP/s",
        "kept_mib": "kept MiB",
        "peak_mib": "peak MiB",
    }
    fields = [field for field in headers if any(getattr(record, field) is not None for record in table.records)]
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for field in fields:
        grid.add_column(headers[field], justify="right" if headers[field] else "left", overflow="fold")
    for record in table.records:
        grid.add_row(*(_cell(getattr(record, field)) for field in fields))
    _print(f"\n{suite}, {table.case}", *(f"{name}={size}" for name, size in table.sizes.items()), style="bold")
    _print(grid)
    for record in table.records:
        if record.note:
            _print(f"{record.implementation}, {record.op}: {record.note}")


def _cell(value: str | float | None) -> str:
    """Figures get at least three significant digits."""
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value) or 100)))}f}"


def _print(*things: Any, stderr: bool = False, style: str | None = None) -> None:
    Console(stderr=stderr, markup=False, highlight=False).print(*things, style=style)
