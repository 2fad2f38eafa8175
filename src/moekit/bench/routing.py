"""From fp16 logits to weights and a plan, beside plain torch."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import moekit_routing
from moekit.bench.ops import Op
from moekit.bench.peers import torch_plan, torch_top_k
from moekit.bench.report import Record, Table, progress
from moekit.bench.workload import Settings

BLOCK_M = 128
CASES = {  # T, E, K
    "one token": (1, 128, 8),
    "decode": (64, 128, 8),
    "prompt": (1024, 128, 4),
    "batch": (8192, 128, 4),
    "more experts": (8192, 256, 8),
    "large batch": (65536, 128, 8),
    "most experts": (8192, 1500, 8),
}


def suite(settings: Settings) -> Iterator[Table]:
    for case, (T, E, K) in CASES.items():
        progress(f"routing, {case}")
        sizes = settings.fit(T=T, E=E, K=K)
        yield Table(case, sizes, _measure(settings, **sizes))


def _measure(settings: Settings, T: int, E: int, K: int) -> list[Record]:
    # Shuffled ranks, since torch has no rule for ties. fp16 holds 2048 of them exactly.
    logits = (torch.rand(T, E, device=settings.device).argsort() / 8).half()
    ours, theirs = partial(moekit_routing.top_k, k=K), partial(torch_top_k, k=K)
    ops = [
        Op("route", partial(moekit_routing.route, k=K), partial(_torch_route, k=K), (logits,)),
        Op("routing and metadata", partial(_routing, k=K), partial(_torch_routing, k=K), (logits,)),
        Op("top_k", ours, theirs, (logits,)),
        Op("top_k", lambda logits: ours(logits)[0], lambda logits: theirs(logits)[0], (logits,)).backward(),
        Op("plan", lambda ids: moekit_routing.plan(ids, E), partial(torch_plan, E=E), (ours(logits)[1],)),
    ]
    return [record for op in ops for record in op.beside_torch()]


def _torch_route(logits: Tensor, k: int) -> tuple[Tensor, ...]:
    weights, ids = torch_top_k(logits, k)
    return weights, ids, *torch_plan(ids, logits.shape[1])


def _routing(logits: Tensor, k: int) -> tuple[Tensor | None, ...]:
    data, gather, _ = moekit_routing.routing(logits, k)
    tiles = moekit_routing.compute_metadata(data, logits.shape[0] * k, BLOCK_M)
    return data.gate_scal, gather.src_indx, gather.dst_indx, tiles.offs, tiles.blocks


def _torch_routing(logits: Tensor, k: int) -> tuple[Tensor, ...]:
    """Unlike `routing_torch`, this never waits for the device, so it can be timed in a graph."""
    (T, E), ids = logits.shape, logits.topk(k).indices.sort().values
    counts, offsets, slot_of_row, row_of_slot = torch_plan(ids, E)
    gates = logits.gather(1, ids).softmax(1).flatten()[slot_of_row]
    tiles = (counts + BLOCK_M - 1) // BLOCK_M
    ends = tiles.cumsum(0)
    tile = torch.arange(moekit_routing.RoutingData(gates, counts, E, k).n_blocks(T * k, BLOCK_M), device=ids.device)
    expert = torch.searchsorted(ends[:-1], tile, right=True)
    blocks = ((tile - (ends - tiles)[expert]) << 16) + expert
    return gates, slot_of_row, row_of_slot.flatten(), offsets, blocks.where(tile < ends[-1], -1)
