"""The three grouped products, through both of moekit's interfaces, beside `torch._grouped_mm`."""

from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean

import torch
from torch import Tensor
from torch.nn import functional as F

from moekit.bench.check import check, widen
from moekit.bench.measure import Call, steady_us
from moekit.bench.peers import reason
from moekit.bench.report import Record, Table, progress
from moekit.bench.workload import Settings
from moekit_gemm import backend, grouped_mm, grouped_weight_grad


def suite(settings: Settings) -> Iterator[Table]:
    def routed(T: int) -> Tensor:
        return settings.choices(T, 128, 8)[1].flatten().bincount(minlength=128)

    cases = {  # rows of each group, and the two widths
        "uneven groups": (torch.tensor([219, 2246, 5, 8103, 1, 1117, 4693, 0]), 4096, 14336),
        "large groups": (routed(16384), 2048, 1536),
        "small groups": (routed(4096), 2048, 1536),
        "host-bound": (torch.full((16,), 128), 256, 512),
    }
    records: list[Record] = []
    for case, (counts, inner, outer) in cases.items():
        progress(f"gemm, {case}")
        sizes = settings.fit(rows=int(counts.sum()), E=len(counts), inner=inner, outer=outer)
        counts = counts[: sizes["E"]].to(settings.device)
        counts = counts * sizes["rows"] // counts.sum()
        sizes["rows"] = int(counts.sum())
        table = Table(case, sizes, list(_measure(settings, counts, **sizes)))
        records += table.records
        yield table

    ratios = {name: [r.ratio for r in records if r.ratio and r.implementation == name] for name in ("moekit", "gmm")}
    means = [Record("all", name, baseline="torch", ratio=geometric_mean(rs)) for name, rs in ratios.items() if rs]
    if means:
        yield Table("geometric mean", {}, means)


def _measure(settings: Settings, counts: Tensor, rows: int, E: int, inner: int, outer: int) -> Iterator[Record]:
    x, dy, w = settings.randn(rows, inner), settings.randn(rows, outer), settings.expert_weights(E, outer, inner).mT
    offsets = F.pad(counts.cumsum(0), (1, 0)).int()
    xs, dys = x.split(counts.tolist()), dy.split(counts.tolist())

    def compare(op: str, native: Call, gmm: Call, peer: Call, want: Tensor) -> Iterator[Record]:
        calls = {"moekit": native, "gmm": gmm}
        for name, call in calls.items():
            check(f"{name}'s {op}", call(), want)
        try:
            check("its result", peer(), want)
            calls["torch"] = peer
        except Exception as error:
            yield Record(op, "torch", baseline="torch", note=reason(error))
        times = dict(zip(calls, steady_us(list(calls.values()), settings.device, seconds=0.07), strict=True))
        for name, us in times.items():
            yield Record(op, name, us, tflops=2 * rows * inner * outer / us / 1e6).against("torch", times.get("torch"))

    yield from compare(
        "forward",
        partial(grouped_mm, x, w, offsets),
        partial(backend.gmm, x, w, counts),
        partial(torch._grouped_mm, x, w, offsets[1:]),
        torch.cat(list(map(_product, xs, w))),
    )
    yield from compare(
        "input gradient",
        partial(grouped_mm, dy, w.mT, offsets),
        partial(backend.gmm, dy, w, counts, trans_b=True),
        partial(torch._grouped_mm, dy, w.mT, offsets[1:]),
        torch.cat(list(map(_product, dys, w.mT))),
    )
    yield from compare(
        "weight gradient",
        partial(grouped_weight_grad, x, dy, offsets),
        partial(backend.gmm, x, dy, counts, trans_a=True),
        partial(torch._grouped_mm, x.T, dy, offsets[1:]),
        torch.stack([_product(a.T, b) for a, b in zip(xs, dys, strict=True)]),
    )


def _product(a: Tensor, b: Tensor) -> Tensor:
    return widen(a) @ widen(b)
