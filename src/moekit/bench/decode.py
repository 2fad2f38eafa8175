"""`moekit.experts` on a few tokens, beside the time that it takes to read the chosen experts' weights once."""

from collections.abc import Iterator
from functools import partial
from statistics import mean

from torch import Tensor

import moekit
from moekit import reference
from moekit.bench.check import check, widen
from moekit.bench.measure import copy_rate, eager_us, replay_us
from moekit.bench.report import Record, Table, progress
from moekit.bench.workload import STANDARD, Settings

MODELS = ("qwen3-30b", "qwen3-next", "mixtral")
TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 512)


def suite(settings: Settings) -> Iterator[Table]:
    for model in MODELS:
        progress(f"decode, {model}")
        sizes = settings.fit(**STANDARD[model]._asdict())
        _, H, I, E, K = sizes.values()
        gate_up, down = settings.expert_weights(E, 2 * I, H), settings.expert_weights(E, H, I)
        del sizes["T"]
        yield Table(model, sizes, [_measure(settings, gate_up, down, T, K) for T in TOKENS])


def _measure(settings: Settings, gate_up: Tensor, down: Tensor, T: int, K: int) -> Record:
    (E, H, _), device = down.shape, settings.device
    x = settings.randn(T, H)
    draws = [settings.choices(T, E, K) for _ in range(16)]  # each call finds other weights than the last left in L2
    calls = [partial(moekit.experts, x, gate_up, down, ids, weights) for weights, ids in draws]
    weights, ids = draws[0]
    hit, local_ids = ids.unique(return_inverse=True)
    want = reference.experts(widen(x), widen(gate_up[hit]), widen(down[hit]), local_ids, weights)
    check(f"the output for {T} tokens", calls[0](), want)

    eager = eager_us(lambda: [call() for call in calls], device) / len(calls)
    time_us = replay_us(lambda: calls) if device.type == "cuda" else eager
    floor_us = mean(len(ids.unique()) for _, ids in draws) * (gate_up[0].nbytes + down[0].nbytes) / copy_rate(device)
    return Record(f"T={T}", "moekit", time_us, floor_us, eager).against("floor", floor_us)
