"""Measures time, in microseconds per call, and memory, in MiB."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Call = Callable[[], Any]


def burst_us(call: Call, device: torch.device, calls: int = 1) -> float:
    """Wall time of calls made back to back: the device's or the host's, whichever is slower."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize()
    return (time.perf_counter() - start) / calls * 1e6


def steady_us(calls: Sequence[Call], device: torch.device, seconds: float) -> list[float]:
    """Each call's median over three turns. A turn runs for `seconds` untimed, and then times three halves of that.

    A GPU lowers its clock after a fraction of a second of matrix work, so the ratio of two short bursts moves by 10%.
    Calls that take long turns meet the same conditions, apart from a dip about once a second, which the median skips.
    """
    turn_us = seconds * 1e6 if device.type == "cuda" else 1000
    counts = [math.ceil(turn_us / min(burst_us(call, device), burst_us(call, device, 3))) for call in calls]
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(3):
        for call, count, turns in zip(calls, counts, times, strict=True):
            burst_us(call, device, count)
            turns += [burst_us(call, device, math.ceil(count / 2)) for _ in range(3)]
    return [statistics.median(turns) for turns in times]


def eager_us(call: Call, device: torch.device) -> float:
    """For work that draws too little power to slow the clock."""
    return steady_us([call], device, seconds=0.01)[0]


def graph_us(bind: Callable[..., Call], inputs: Sequence[Tensor]) -> float:
    """Device time of the call `bind(*inputs)`, from a CUDA graph.

    The graph goes through copies of the inputs, with an output each, so that none is still in the L2 cache when its
    turn comes. At most 32 copies are made: inputs of under a few MB do stay cached, as they would in a model.
    """
    device = inputs[0].device
    copies = min(32, 2 + 4 * torch.cuda.get_device_properties(device).L2_cache_size // sum(t.nbytes for t in inputs))
    return replay_us(lambda: [bind(*(t.clone() for t in inputs)) for _ in range(copies)])


def replay_us(prepare: Callable[[], Sequence[Call]]) -> float:
    """Mean device time of the calls that `prepare` returns, from a CUDA graph of them all."""
    graph, stream, reads = torch.cuda.CUDAGraph(), torch.cuda.Stream(), _RememberedReads()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # a backward runs on its forward's stream, so that must be the one captured
        calls = prepare()
        with reads:
            for call in calls:
                call()
        with torch.cuda.graph(graph, stream=stream), reads:
            _outputs = [call() for call in calls]
    return eager_us(graph.replay, stream.device) / len(calls)


class _RememberedReads(TorchDispatchMode):
    """Answers a repeated `.item()` from memory, so that an op that must read a size back can be captured."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[int, Any] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not torch.ops.aten._local_scalar_dense.default:
            return op(*args, **(kwargs or {}))
        address = args[0].data_ptr()
        if address not in self.values:
            self.values[address] = op(*args)
        return self.values[address]


@functools.cache
def copy_rate(device: torch.device) -> float:
    """Bytes read and written per microsecond by a plain copy."""
    source, out = torch.rand(2, 2**28 if device.type == "cuda" else 2**20, device=device)
    return 2 * source.nbytes / eager_us(lambda: out.copy_(source), device)


def memory_mib(call: Call) -> tuple[float, float]:
    """GPU memory that `call` leaves held, and its peak, both beyond what was held before and the tensors returned."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    results = call()
    exempt = before + sum(t.nbytes for t in tree_leaves(results))
    return (torch.cuda.memory_allocated() - exempt) / 2**20, (torch.cuda.max_memory_allocated() - exempt) / 2**20
