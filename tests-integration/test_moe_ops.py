"""What the ops of routing, permute and reduce all promise, tried on each of them, forward and backward."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import moekit_permute as permute
import moekit_routing as routing
from moekit_reduce import reduce_fused
from moekit_routing._plan import plan_reference
from moekit_routing._tile_kernels import align_reference
from testing.checks import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on infinities in the interpreter

E, K, H = 8, 2, 40
FENCE = 1e12


def batch(T, device):
    """Every tensor that some op takes, for T tokens, by the name that `OPS` gives it."""
    ids = torch.randint(E, (T, K), dtype=torch.int32)
    plan = plan_reference(ids, E)
    owners, _, _, row_of_slot, _, padded_bins, _ = align_reference(plan, T * K + 3 * E, 4)
    tensors = {
        "logits": torch.randn(T, E).requires_grad_(),
        "bias": torch.randn(E),
        "x": torch.randn(T, H).requires_grad_(),
        "x_sf": torch.rand(T, 2),
        "weights": torch.rand(T, K).requires_grad_(),
        "rows": torch.randn(T * K, H).requires_grad_(),
        "padded": torch.randn(T * K + 3 * E, H).requires_grad_(),
        "binned": torch.randn(E, 3, H).requires_grad_(),
        "scales": torch.rand(T * K + 3 * E).requires_grad_(),
        "ids": ids,
        "counts": plan.counts,
        "indices": plan.slot_of_row,
        "bin_ids": ids.flatten()[plan.slot_of_row],
        "bins": plan.offsets[1:].clone(),
        "padded_bins": padded_bins,
        "row_of_slot": row_of_slot,
        "owners": owners,
    }
    return {name: t.detach().to(device).requires_grad_(t.requires_grad) for name, t in tensors.items()}


def triton_bench(logits):
    data, gather, scatter = routing.routing(logits, K)
    tiles = routing.compute_metadata(data, logits.shape[0] * K, 8)
    return data.gate_scal, gather.src_indx, scatter.src_indx, tiles.offs, tiles.blocks


OPS = {
    "top_k": lambda logits: routing.top_k(logits, K),
    "route": lambda logits, bias: routing.route(
        logits, K, score="sigmoid", bias=bias, scale=2.5, groups=2, group_score="max"
    ),
    "plan": lambda ids: routing.plan(ids, E),
    "reduce_fused": lambda padded, weights, row_of_slot: reduce_fused(padded, weights, row_of_slot),
    "expand_to_fused": lambda x, row_of_slot, owners: permute.expand_to_fused(x, row_of_slot, owners),
    "top_k of ids": lambda logits, ids: routing.top_k(logits, K, normalize=False, ids=ids),
    "routing": triton_bench,
    "compute_metadata": lambda counts: routing.compute_metadata(routing.RoutingData(None, counts, E, K), 140, 4).buffer,
    "sort": lambda ids: routing.sort(ids.flatten(), 3),
    "histogram": lambda ids: routing.histogram(ids.flatten(), E),
    "cumsums": lambda counts: routing.exclusive_cumsum(routing.round_up(counts, 4), 0),
    "get_fused_mapping": lambda ids: routing.get_fused_mapping(ids, E, 0, 4, force_no_sync=True),
    "reduce_fused with scales": lambda padded, scales, row_of_slot: reduce_fused((padded, scales), None, row_of_slot),
    "reduce_fused into out": lambda padded, row_of_slot, x: reduce_fused(
        padded.detach(), None, row_of_slot, out=x.detach().clone()
    ),
    "expand_to_fused_with_sf": lambda x, x_sf, row_of_slot, owners: permute.expand_to_fused_with_sf(
        (x.detach(), x_sf), 32, row_of_slot, owners, True
    ),
    "gather": lambda x, indices, bin_ids, bins: permute.gather(x, indices, bin_ids, bins, K),
    "scatter": lambda rows, indices, bin_ids, weights, bins: permute.scatter(
        rows, indices, bin_ids, weights.flatten(), bins, K
    ),
    "padded_scatter": lambda padded, indices, bin_ids, weights, bins, padded_bins: permute.padded_scatter(
        padded, indices, bin_ids, weights.flatten(), bins, padded_bins, K
    ),
    "binned_gather": lambda x, indices, bins: permute.binned_gather(x, indices, bins, 3, K),
    "binned_scatter": lambda binned, indices, weights, bins: permute.binned_scatter(
        binned, indices, weights.flatten(), bins, K
    ),
}
WAITING = {  # for a size from the device
    "padded_gather": lambda x, indices, bin_ids, bins, padded_bins: permute.padded_gather(
        x, indices, bin_ids, bins, padded_bins, K
    ),
}
ALL = OPS | WAITING


def arguments(op, tensors):
    return [tensors[name] for name in op.__code__.co_varnames[: op.__code__.co_argcount]]


def results(op, args, **options):
    """The op's outputs, and then the gradients of a function of them."""
    outputs = tree_leaves(op(*args))
    if not outputs[0].requires_grad:
        return outputs
    leaves, dout = [t for t in args if t.requires_grad], outputs[0].detach() + 1
    return [t.detach() for t in (*outputs, *torch.autograd.grad(outputs[0], leaves, dout, **options))]


def remade(args, change):
    return [change(t.detach()).requires_grad_(t.requires_grad) for t in args]


def fenced(tensor, step=1):
    """A copy at an odd address, whose elements lie `step` apart among numbers that no op should read."""
    memory = tensor.new_full((step * tensor.numel() + 2002,), FENCE if tensor.is_floating_point() else 1)
    return memory[1001:-1001:step].view(tensor.shape).copy_(tensor)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("name", ALL)
def test_strides_and_index_types_change_nothing(name, device):
    args = arguments(op := ALL[name], batch(5, device))
    want = results(op, args)
    for step, index in (1, torch.int16), (2, torch.int64):
        changed = remade(
            args, lambda t, step=step, index=index: fenced(t if t.is_floating_point() else t.to(index), step)
        )
        for got, wanted in zip(results(op, changed), want, strict=True):
            if got.is_floating_point():  # another alignment may order a sum otherwise
                assert_close(got, wanted, roundings=4)
            else:
                assert got.tolist() == wanted.tolist()


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("dtype", [torch.bool, torch.complex64], ids=str)
def test_each_argument_of_another_type_is_refused(name, dtype):
    args = arguments(op := ALL[name], batch(5, "cpu"))
    for i, tensor in enumerate(args):
        with pytest.raises(TypeError, match=f"must have dtype .* got {dtype}"):
            op(*args[:i], tensor.detach().to(dtype), *args[i + 1 :])


@pytest.mark.parametrize("name", ALL)
def test_no_tokens_give_what_the_reference_does_and_zero_gradients(name, device, monkeypatch):
    args = arguments(op := ALL[name], batch(0, device))
    got = results(op, args)
    monkeypatch.setenv("MOEKIT_TARGET", "")
    assert_same([t.cpu() for t in got], results(op, remade(args, torch.Tensor.cpu)))
    assert not any(t.any() for t in got if t.is_floating_point())


@pytest.mark.parametrize("name", ["top_k", "reduce_fused", "expand_to_fused", "scatter"])
def test_a_second_derivative_is_refused(name, device):
    with pytest.raises(NotImplementedError, match="no second derivative"):
        results(ALL[name], arguments(ALL[name], batch(5, device)), create_graph=True)


class WithoutRecipes(TorchDispatchMode):
    """Ops follow no recipe under a dispatch mode. A recipe's buffers would not start as NaN."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", [name for name in ALL if name not in ("top_k", "route", "routing")])
def test_corrupt_indices_reach_nothing_outside_the_tensors(name, device):
    """Results are unspecified, and may hold the NaN that an unwritten row starts with, but nothing of the fence."""
    args = arguments(op := ALL[name], tensors := batch(5, device))
    want = results(op, args)
    wild = torch.tensor([-(2**31), -40, -1, 0, 3, E, 5 * K, 5 * K + 3 * E, 45, 2**15, 2**31 - 1], dtype=torch.int32)
    for target in (t for t in args if not t.is_floating_point()):
        for _ in range(2):
            corrupt = wild[torch.randint(len(wild), target.shape)].to(device)
            if target is tensors["padded_bins"]:
                corrupt[-1] = target[-1]  # the size of a result
            changed = [fenced(corrupt if t is target else t.detach()).requires_grad_(t.requires_grad) for t in args]
            with WithoutRecipes():
                spoilt = results(op, changed)
            for got, wanted in zip(spoilt, want, strict=True):
                assert got.shape == wanted.shape
                assert not (got.is_floating_point() and (got.abs() > FENCE**0.5).any())
    assert_same(results(op, args), want)


@pytest.mark.parametrize("name", ["top_k", "route", "routing", "reduce_fused with scales", "expand_to_fused"])
def test_autocast_changes_only_the_ops_of_megablocks(name, device):
    args = arguments(op := ALL[name], batch(5, device))
    assert_same(results(torch.autocast(device.type)(op), args), results(op, args))


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_recomputing_and_repeating_backward_change_nothing(name, device):
    args = arguments(op := ALL[name], batch(5, device))
    before, want = remade(args, torch.clone), results(op, args)
    if (outputs := tree_leaves(op(*args)))[0].requires_grad:
        for _ in range(2):
            assert_same(results(lambda *_: outputs, args, retain_graph=True), want)
        for reentrant in False, True:
            copies = remade(args, torch.clone)
            checkpoint(lambda *a: tree_leaves(op(*a))[0], *copies, use_reentrant=reentrant).backward(want[0] + 1)
            assert_same([t.grad for t in copies if t.requires_grad], want[len(outputs) :])
    assert_same(args, before)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALL)
def test_more_than_65535_tokens_match_the_reference_and_repeat_exactly(name, device):
    args = arguments(op := ALL[name], batch(70001, device))
    if name in ("top_k", "route", "routing"):  # whole numbers, whose scores tie exactly or not at all
        args[:1] = remade(args[:1], torch.round)
    got = results(op, args)
    for mine, want in zip(got, results(op, remade(args, torch.Tensor.cpu)), strict=True):
        if mine.is_floating_point():
            assert_close(mine, want, roundings=16)
        else:
            assert_same(mine.cpu(), want)
    for _ in range(100):
        assert all(map(torch.equal, results(op, args), got))


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_a_cuda_graph_outlasts_a_larger_batch(name, device):
    torch.use_deterministic_algorithms(False)  # some of torch's deterministic variants read back
    op, graph = OPS[name], torch.cuda.CUDAGraph()
    args, later = (arguments(op, batch(16, device)) for _ in range(2))
    results(op, remade(args, torch.clone))
    with torch.cuda.graph(graph):  # any read back to the host would fail here
        got = results(op, args)
    results(op, arguments(op, batch(70, device)))
    for tensor, values in zip(args, later, strict=True):
        tensor.detach().copy_(values.detach())
    graph.replay()
    assert_same(got, results(op, later))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALL)
def test_a_side_stream_in_a_new_thread_on_the_last_card(name):
    """The inputs arrive late on that stream, so a launch on any other would read zeros."""
    op, device = ALL[name], torch.device("cuda", torch.cuda.device_count() - 1)
    args, side = arguments(op, batch(16, device)), torch.cuda.Stream(device)
    want = results(op, args)

    def run():
        late = remade(args, torch.zeros_like)
        torch.cuda.synchronize(device)
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            for tensor, values in zip(late, args, strict=True):
                tensor.detach().copy_(values.detach())
            with torch.cuda.device(0):
                got = results(op, late)
        side.synchronize()
        return got

    for _ in range(3):  # the last of which follows a recipe
        with ThreadPoolExecutor(1) as thread:
            assert_same(thread.submit(run).result(), want)


@pytest.mark.slow
def test_new_token_counts_compile_no_kernel(binaries):
    sizes = []
    for T in 1000, 1001, 1008, 1024:
        tensors = batch(T, "cpu")
        for op in OPS.values():
            results(op, arguments(op, tensors))
        sizes.append(len(binaries))
    assert sizes[1] == sizes[-1] <= sizes[0] + 1  # column-major scales have a stride that follows from T


def assert_compiles_once(op, device, backend, wrap=lambda op: op):
    torch.compiler.reset()
    compiled = torch.compile(wrap(op), backend=backend, fullgraph=True, dynamic=True)
    for T, stance in (11, "default"), (5, "fail_on_recompile"), (71, "fail_on_recompile"):
        args = arguments(op, batch(T, device))
        with torch.compiler.set_stance(stance):
            got = results(compiled, args)
        assert_same(got, results(op, args))


@pytest.mark.parametrize("name", [*list(OPS)[:5], *(pytest.param(n, marks=pytest.mark.slow) for n in list(OPS)[5:])])
def test_one_compiled_graph_serves_every_token_count(name, device):
    assert_compiles_once(OPS[name], device, "aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_the_references_compile_too(name):
    assert_compiles_once(OPS[name], "cpu", "aot_eager")


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_inductor_compiles_each_op(name, device):
    assert_compiles_once(OPS[name], device, "inductor")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["top_k", "route", "reduce_fused", "expand_to_fused", "binned_scatter"])
def test_a_checkpoint_compiles(name, device):
    assert_compiles_once(OPS[name], device, "aot_eager", lambda op: lambda *a: checkpoint(op, *a, use_reentrant=False))
