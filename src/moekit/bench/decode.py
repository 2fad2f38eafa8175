"""`moekit.experts` on a few tokens, beside the time that it takes to read the chosen experts' weights once."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import mean

from torch import nn

import moekit
from moekit import reference
from moekit.bench.check import check, widen
from moekit.bench.measure import Call, copy_rate, eager_us, replay_us
from moekit.bench.peers import reason, transformers
from moekit.bench.report import Record, Table, progress
from moekit.bench.workload import STANDARD, Settings

MODELS = ("qwen3-30b", "qwen3-next", "mixtral")
TOKENS = (1, 3, 8, 24, 64, 65, 200, 512, 1500, 4096)


def suite(settings: Settings) -> Iterator[Table]:
    for model in MODELS:
        progress(f"decode, {model}")
        sizes = settings.fit(**STANDARD[model]._asdict())
        _, H, I, E, K = sizes.values()
        gate_up, down = (nn.Parameter(settings.expert_weights(E, *shape), False) for shape in [(2 * I, H), (H, I)])
        del sizes["T"]
        tokens = [T for T in TOKENS if T == settings.fit(T=T)["T"]]
        yield Table(model, sizes, [record for T in tokens for record in _measure(settings, gate_up, down, T, K)])


def _measure(settings: Settings, gate_up: nn.Parameter, down: nn.Parameter, T: int, K: int) -> Iterator[Record]:
    (E, H, _), device = down.shape, settings.device
    x = settings.randn(T, H)
    # Each call finds other weights than the last one left in L2.
    draws = [settings.choices(T, E, K) for _ in range(16 if T <= 8 else 4)]
    weights, ids = draws[0]
    hit, local_ids = ids.unique(return_inverse=True)
    want = reference.experts(widen(x), widen(gate_up[hit]), widen(down[hit]), local_ids, weights)
    floor_us = mean(len(ids.unique()) for _, ids in draws) * (gate_up[0].nbytes + down[0].nbytes) / copy_rate(device)

    def time(name: str, calls: Sequence[Call]) -> Record:
        check(f"{name}'s output for {T} tokens", calls[0](), want)
        eager = eager_us(lambda: [call() for call in calls], device) / len(calls)
        time_us = replay_us(lambda: calls) if device.type == "cuda" else eager
        return Record(f"T={T}", name, time_us, floor_us, eager).against("floor", floor_us)

    yield time("moekit", [partial(moekit.experts, x, gate_up, down, ids, weights) for weights, ids in draws])
    if "transformers" in settings.peers and T in (1, 8):  # it copies an expert's weights for every slot
        try:
            yield time("transformers", [transformers(x, gate_up, down, ids, w, "batched_mm") for w, ids in draws[:4]])
        except Exception as error:
            yield Record(f"T={T}", "transformers", note=reason(error))
