"""Every permute and its gradient, beside the memory floor."""

from collections.abc import Iterator

import torch

import moekit_permute as permute
from moekit.bench.layout import Layout
from moekit.bench.ops import Function, Op
from moekit.bench.report import Record, Table, progress
from moekit.bench.workload import Settings
from moekit_routing import get_fused_mapping, histogram, inclusive_cumsum, round_up, sort

CASES = {  # T, H, E, K, and the share of slots that get a row
    "narrow": (16384, 768, 128, 4, 1.0),
    "wide": (16384, 2048, 128, 8, 1.0),
    "odd width": (8192, 2880, 32, 4, 1.0),
    "mostly empty": (16384, 2560, 32, 8, 0.15),
}


def suite(settings: Settings) -> Iterator[Table]:
    for case, (T, H, E, K, filled) in CASES.items():
        progress(f"permute, {case}")
        sizes = settings.fit(T=T, H=H, E=E, K=K)
        yield Table(case, sizes, [*_megablocks(settings, filled, **sizes), *_expand(settings, filled, **sizes)])


def _megablocks(settings: Settings, filled: float, T: int, H: int, E: int, K: int) -> Iterator[Record]:
    weights, ids = settings.choices(T, E, K)
    x = settings.randn(T, H)
    weights = weights.flatten().to(x.dtype)
    bin_ids, indices = sort(ids.flatten().int())
    counts = histogram(bin_ids, E)
    padded_counts, capacity = round_up(counts, 128), int(filled * T * K / E)
    bins, padded_bins = inclusive_cumsum(counts, 0), inclusive_cumsum(padded_counts, 0)

    def pair(prefix: str, layout: Layout, gather: Function, scatter: Function) -> Iterator[Record]:
        y = torch.randn_like(gather(x))
        there = Op(f"{prefix}gather", gather, lambda x: layout.gather(x).view_as(y), (x,))
        back = Op(f"{prefix}scatter", scatter, layout.scatter, (y, weights))
        yield there.beside_floor(layout.gather_traffic() * x[0].nbytes)
        yield there.backward().beside_floor(layout.scatter_traffic() * x[0].nbytes)
        yield back.beside_floor(layout.scatter_traffic() * x[0].nbytes)
        yield back.backward().beside_floor(layout.scatter_backward_traffic() * x[0].nbytes)

    if filled == 1:  # these two layouts have a row for every slot
        yield from pair(
            "",
            Layout.of(ids, counts),
            lambda x: permute.gather(x, indices, bin_ids, bins, K),
            lambda y, weights: permute.scatter(y, indices, bin_ids, weights, bins, K),
        )
        yield from pair(
            "padded_",
            Layout.of(ids, padded_counts),
            lambda x: permute.padded_gather(x, indices, bin_ids, bins, padded_bins, K),
            lambda y, weights: permute.padded_scatter(y, indices, bin_ids, weights, bins, padded_bins, K),
        )
    yield from pair(
        "binned_",
        Layout.of(ids, torch.full_like(counts, capacity)),
        lambda x: permute.binned_gather(x, indices, bins, capacity, K),
        lambda y, weights: permute.binned_scatter(y, indices, weights, bins, K),
    )


def _expand(settings: Settings, filled: float, T: int, H: int, E: int, K: int) -> Iterator[Record]:
    expert_of_row, _, _, row_of_slot, *_ = get_fused_mapping(settings.choices(T, E, K, filled)[1], E, 0, 16)
    layout, x = Layout(row_of_slot, len(expert_of_row)), settings.randn(T, H)
    op = Op("expand_to_fused", lambda x: permute.expand_to_fused(x, row_of_slot, expert_of_row), layout.gather, (x,))
    yield op.beside_floor(layout.gather_traffic() * x[0].nbytes)
    yield op.backward().beside_floor(layout.scatter_traffic() * x[0].nbytes)

    scaled = x.to(torch.float8_e4m3fn), torch.rand(T, -(-H // 128), device=x.device)
    yield Op(
        "expand_to_fused_with_sf",
        lambda *scaled: permute.expand_to_fused_with_sf(scaled, 128, row_of_slot, expert_of_row),
        lambda *scaled: tuple(map(layout.gather, scaled)),
        scaled,
    ).beside_floor(layout.gather_traffic() * sum(t[0].nbytes for t in scaled))
