"""What the grouped products and both forms of the layer all promise, tried on each, forward and backward."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from torch.utils.checkpoint import checkpoint
from triton.runtime import _allocation

import moekit
from moekit_gemm import gmm, grouped_mm, grouped_weight_grad
from testing.layer import draw

OPS = {
    "experts": lambda x, gate_up, down, ids, weights, offsets: moekit.experts(x, gate_up, down, ids, weights),
    "sorted_experts": lambda x, gate_up, down, ids, weights, offsets: moekit.sorted_experts(x, gate_up, down, offsets),
    "grouped_mm": lambda x, gate_up, down, ids, weights, offsets: grouped_mm(x, down, offsets),
    "grouped_weight_grad": lambda x, gate_up, down, ids, weights, offsets: grouped_weight_grad(x, x, offsets),
    "gmm": lambda x, gate_up, down, ids, weights, offsets: gmm(x, gate_up, offsets.diff().to(x.device), True),
}


def arguments(T, device, dtype=torch.bfloat16):
    offsets = torch.randint(T, (4,), device=device).sort().values.int()
    return [*draw(T, 80, 144, 3, 2, device, dtype).values(), offsets]


def results(op, args):
    """The output and the gradients, by a `backward` that reentrant checkpointing allows."""
    args = [t.detach().requires_grad_(t.is_floating_point()) for t in args]
    out = op(*args)
    out.backward(out.detach())
    return [out.detach(), *(t.grad for t in args if t.grad is not None)]


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(name, reentrant, device):
    op, args = OPS[name], arguments(20, device)
    assert_same(results(lambda *a: checkpoint(op, *a, use_reentrant=reentrant), args), results(op, args))


@pytest.mark.parametrize("name", [name for name in OPS if name != "gmm"])
def test_autocast_casts_as_a_linear_layer_does(name):
    args = arguments(20, "cpu")
    got = results(torch.autocast("cpu")(OPS[name]), [args[0].float(), args[1], args[2].float(), *args[3:]])
    assert (got[0].dtype, got[1].dtype) == (torch.bfloat16, torch.float32)
    assert_same([t.bfloat16() for t in got], [t.bfloat16() for t in results(OPS[name], args)])


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_cuda_graph_outlasts_a_larger_batch(name, dtype, device, family):
    torch.use_deterministic_algorithms(False)
    op, args, graph = OPS[name], arguments(100, device, dtype), torch.cuda.CUDAGraph()
    results(op, args)
    with torch.cuda.graph(graph):  # any read back to the host would fail here
        captured = results(op, args)
    results(op, arguments(3000, device, dtype))
    for tensor, later in zip(args, arguments(100, device, dtype), strict=True):
        tensor.copy_(later)
    graph.replay()
    assert_same(captured, results(op, args))


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_a_new_thread_a_side_stream_and_tritons_allocator(name, device, family):
    op, args = OPS[name], arguments(100, device)
    want = [t.cpu() for t in results(op, args)]

    def refuse(*_):
        raise AssertionError("no kernel should need Triton's allocator")

    def work():
        triton.set_allocator(refuse)  # for this thread alone
        with torch.cuda.stream(torch.cuda.Stream()):
            late = [torch.zeros_like(t) for t in args]
            torch.cuda._sleep(10**8)  # a kernel on any other stream would meet the zeros
            got = [t.cpu() for t in results(op, [copy.copy_(t) for copy, t in zip(late, args, strict=True)])]
        assert _allocation._allocator.get() is refuse
        return got

    with ThreadPoolExecutor() as thread:
        assert_same(thread.submit(work).result(), want)
