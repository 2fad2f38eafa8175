"""`reduce_fused` in every dtype, and its gradient, beside the memory floor."""

from collections.abc import Iterator

import torch

from moekit.bench.layout import Layout
from moekit.bench.ops import Op
from moekit.bench.report import Record, Table, progress
from moekit.bench.workload import DTYPES, Settings
from moekit_reduce import reduce_fused

CASES = {  # T, H, E, K, and the share of slots that have a row
    "narrow": (16384, 768, 128, 4, 1.0),
    "wide": (16384, 2048, 128, 8, 1.0),
    "odd width": (8192, 2880, 32, 4, 1.0),
    "mostly empty": (16384, 7168, 32, 9, 0.15),
}


def suite(settings: Settings) -> Iterator[Table]:
    for case, (T, H, E, K, filled) in CASES.items():
        progress(f"reduce, {case}")
        sizes = settings.fit(T=T, H=H, E=E, K=K)
        yield Table(case, sizes, list(_measure(settings, filled, **sizes)))


def _measure(settings: Settings, filled: float, T: int, H: int, E: int, K: int) -> Iterator[Record]:
    weights, ids = settings.choices(T, E, K, filled)
    layout = Layout.of(ids, ids[ids >= 0].bincount(minlength=E))
    row_of_slot = layout.row_of_slot
    row_scales, scale = torch.rand(layout.rows, device=ids.device), torch.full((1,), 2.0, device=ids.device)
    for name, dtype in DTYPES.items():
        y = torch.randn(layout.rows, H, dtype=dtype, device=ids.device)
        op = Op(name, lambda y, weights: reduce_fused(y, weights, row_of_slot), layout.scatter, (y, weights))
        yield op.beside_floor(layout.scatter_traffic() * y[0].nbytes)
        yield op.backward().beside_floor(layout.scatter_backward_traffic() * y[0].nbytes)
        yield Op(
            f"{name} to e4m3, scaled",
            lambda y, weights: reduce_fused((y, row_scales), weights, row_of_slot, "e4m3", scale),
            lambda y, weights: layout.scatter(y * row_scales[:, None], weights) * scale,
            (y, weights),
        ).beside_floor(y.nbytes + T * H)
