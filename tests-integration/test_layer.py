"""`moekit.experts` against float64: the output and every gradient, on each family of kernels."""

import gc
import itertools
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import moekit
from moekit_routing import top_k
from testing.checks import assert_close
from testing.layer import compare, dense, draw, exactly, step

LEAVES = ["x", "gate_up", "down", "weights"]


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("transposed", [False, True])
def test_output_and_gradients(dtype, transposed, device, family):
    inputs = draw(150, 80, 144, 4, 3, device, dtype, transposed=transposed)
    inputs["ids"][inputs["ids"] == 1] = 3  # one expert is idle, and many tokens name another twice
    _, _, dgate_up, ddown, _ = compare(inputs)
    assert not dgate_up[1].any() and not ddown[1].any()
    assert (dgate_up.stride(), ddown.stride()) == (inputs["gate_up"].stride(), inputs["down"].stride())


@pytest.mark.parametrize(
    "shape",
    [
        (9, 33, 7, 3, 2),
        (1, 64, 64, 60, 10),
        pytest.param((70, 264, 328, 1, 3), marks=pytest.mark.slow),
        (0, 64, 32, 3, 2),
        (3, 64, 32, 3, 0),
    ],
    ids=str,
)
def test_unusual_sizes(shape, device, family):
    compare(draw(*shape, device))


@given(T=st.integers(16, 70), I=st.sampled_from([16, 80]), E=st.integers(1, 4), K=st.integers(1, 2))
def test_any_routing(T, I, E, K, device, family):
    inputs = draw(T, 64, I, E, K, device)
    compare(inputs | {"ids": torch.randint(-1, E + 1, (T, K), device=device)})


@pytest.mark.parametrize(
    ("shape", "dtype", "transposed"),
    [
        ((1, 272, 48, 8, 4), torch.bfloat16, False),
        ((16, 80, 40, 2, 3), torch.float16, True),  # every token names an expert twice
        ((33, 48, 32, 70, 2), torch.bfloat16, False),
        ((64, 48, 32, 5, 3), torch.bfloat16, True),
        ((5, 33, 7, 3, 2), torch.float32, False),
    ],
    ids=str,
)
def test_a_few_tokens_need_no_plan(shape, dtype, transposed, device, monkeypatch):
    monkeypatch.setattr(moekit.records, "plan", None)
    inputs = draw(*shape, device, dtype, transposed=transposed)
    inputs["ids"][0, 1], inputs["weights"][0, 1] = -1, torch.nan
    inputs["ids"][-1, 0] = 2**32
    want = dense(**exactly(inputs))
    assert_close(moekit.experts(**inputs), want, roundings=6)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(5001, 1024, 768, 64, 6), (3000, 2880, 1408, 8, 4), (9000, 512, 96, 1025, 3)], ids=str
)
def test_model_sizes(shape, device, family):
    inputs = draw(*shape, device)
    dy = torch.randn_like(inputs["x"])
    first = step(moekit.experts, inputs, dy)
    exact = exactly(inputs)
    for mine, want in zip(first, step(moekit.reference.experts, exact, dy.double()), strict=True):
        assert_close(mine.bfloat16(), want, roundings=16)  # the worst of millions of elements
    for _ in range(20):
        assert all(map(torch.equal, step(moekit.experts, inputs, dy), first))


@pytest.mark.parametrize("trained", [c for n in (1, 2) for c in itertools.combinations(LEAVES, n)], ids="+".join)
def test_frozen_inputs(trained, device, family):
    compare(draw(40, 64, 32, 3, 2, device), trained)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_empty_slots_add_nothing_whatever_their_weight(index_dtype, device, family):
    inputs = draw(40, 64, 32, 4, 2, device)
    inputs["ids"] = inputs["ids"].to(index_dtype)
    inputs["ids"][:3] = torch.tensor([[-1, 4], [torch.iinfo(index_dtype).max, 2], [0, -7]])
    inputs["weights"][0] = torch.nan
    out, dx, _, _, dweights = compare(inputs)
    assert not out[0].any() and not dx[0].any() and not dweights[0].any()


def test_nan_stays_in_its_token_and_experts(device, family):
    inputs, dy = draw(40, 64, 32, 4, 1, device), torch.randn(40, 64, device=device).bfloat16()
    inputs["ids"] = torch.arange(40, device=device)[:, None] % 3
    clean = step(moekit.experts, inputs, dy)
    inputs["x"][1] = dy[1] = torch.nan
    inputs["gate_up"][3] = inputs["down"][3] = torch.inf
    for got, want in zip(step(moekit.experts, inputs, dy), clean, strict=True):
        others = torch.arange(len(got), device=device) != 1  # token 1 is on expert 1
        assert torch.equal(got[others], want[others]) and got[1].isnan().all()


def test_fp16_gradients_overflow_only_if_they_must(device, family):
    inputs = draw(150, 80, 144, 4, 3, device, torch.float16)
    inputs |= {"x": inputs["x"] / 8, "down": inputs["down"] * 8, "weights": inputs["weights"] / 64}
    dy = torch.randn_like(inputs["x"]) * 2**13
    assert (dy @ inputs["down"][0]).isinf().any()
    exact = exactly(inputs)
    for got, want in zip(step(moekit.experts, inputs, dy)[1:], step(dense, exact, dy.double())[1:], strict=True):
        assert_close((got / 16).half(), want / 16, roundings=8)


def test_batch_dimensions_and_strides(device, family):
    inputs = draw(42, 64, 32, 3, 4, device)
    inputs |= {name: inputs[name].unflatten(0, (6, 7)).transpose(0, 1) for name in ("x", "ids", "weights")}
    compare(inputs | {"ids": inputs["ids"][..., ::2], "weights": inputs["weights"].bfloat16()[..., 1:3]})


def test_autocast_casts_as_a_linear_layer_does(device):
    inputs, dy = draw(40, 64, 32, 3, 2, device, torch.float32), torch.randn(40, 64, device=device).bfloat16()
    want = step(moekit.experts, inputs | {name: inputs[name].bfloat16() for name in LEAVES[:3]}, dy)
    got = step(torch.autocast(device.type, torch.bfloat16)(moekit.experts), inputs, dy)
    assert [t.dtype for t in got] == [torch.bfloat16] + [torch.float32] * 4
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(got, want, strict=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_a_second_backward(reentrant, device):
    inputs = draw(40, 64, 32, 3, 2, device)
    want = step(moekit.experts, inputs, torch.ones_like(inputs["x"]))[1:]
    leaves = [inputs[name].requires_grad_() for name in LEAVES]
    loss = checkpoint(moekit.experts, *inputs.values(), use_reentrant=reentrant).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert all(torch.equal(leaf.grad, 2 * grad) for leaf, grad in zip(leaves, want, strict=True))


def test_a_gradient_that_autograd_knows_to_be_zero(device):
    inputs = draw(20, 32, 16, 3, 2, device)
    grads = torch.autograd.grad(
        moekit.experts(*[t.requires_grad_(t.is_floating_point()) for t in inputs.values()]).sgn().sum(),
        [inputs[name] for name in LEAVES],
    )
    assert not any(grad.any() for grad in grads)


def test_a_second_derivative_is_refused():
    inputs = draw(5, 8, 6, 3, 2, "cpu")
    x = inputs["x"].requires_grad_()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad((moekit.experts(**inputs) + x * x).sum(), x, create_graph=True)


def test_backward_keeps_only_the_gates_input_and_the_plan(device):
    inputs, saved = draw(40, 64, 32, 3, 2, device), []
    given_ = {t.requires_grad_(t.is_floating_point()).data_ptr() for t in inputs.values()}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        moekit.experts(**inputs)
    assert [t.shape for t in saved if t.is_floating_point() and t.data_ptr() not in given_] == [(80, 64)]


def test_the_gates_input_is_freed_before_the_last_gradients(device, monkeypatch):
    inputs, saved, alive, last = draw(40, 64, 32, 3, 2, device), [], [], moekit.backward._x_gradient
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(weakref.ref(t)) or t, lambda t: t):
        out = moekit.experts(**inputs | {"x": inputs["x"].requires_grad_()})
    (h,) = [StorageWeakRef(ref().untyped_storage()) for ref in saved if ref().shape == (80, 64)]

    def watch(*args):
        if device.type == "cpu":
            gc.collect()  # the interpreter leaves cycles
        alive.append(not h.expired())
        return last(*args)

    monkeypatch.setattr(moekit.backward, "_x_gradient", watch)
    out.sum().backward(retain_graph=True)
    out.sum().backward()
    assert alive == [True, False]


@pytest.mark.gpu
def test_a_captured_step_replays_with_new_routing(device, family):
    inputs = draw(3000, 512, 256, 256, 8, device)
    dy, graph = torch.randn_like(inputs["x"]), torch.cuda.CUDAGraph()
    for _ in range(2):
        step(moekit.experts, inputs, dy)
    with torch.cuda.graph(graph):  # any read back to the host would fail here
        captured = step(moekit.experts, inputs, dy)
    for _ in range(2):
        inputs["ids"].random_(-1, 256)
        graph.replay()
        assert all(map(torch.equal, captured, step(moekit.experts, inputs, dy)))


@pytest.mark.gpu
@pytest.mark.parametrize("T", [1, 20, 64])
def test_captured_decoding_replays_with_new_routing(T, device):
    inputs, graph = draw(T, 512, 256, 256, 8, device), torch.cuda.CUDAGraph()
    x, gate_up, down, logits = *list(inputs.values())[:3], torch.randn(4, T, 256, device=device)

    def layers():
        """Each one's ids and input come from the kernels just before it, in memory that the last one used."""
        outs = [x]
        for z in logits:
            weights, ids = top_k(z, 8, scale=3.0)
            outs.append(moekit.experts(outs[-1], gate_up, down, ids, weights))
        return outs

    layers()
    with torch.cuda.graph(graph):
        outs = layers()
    for _ in range(3):
        logits.normal_()
        graph.replay()
        for z, before, after in zip(logits, outs, outs[1:], strict=False):
            scores, ids = z.double().topk(8)
            want = dense(before.double(), gate_up.double(), down.double(), ids, 3 * scores.softmax(1))
            scale = want.square().mean(1, keepdim=True).sqrt()  # the layers drive the tokens' sizes apart
            assert_close((after / scale).bfloat16(), want / scale, roundings=8)


@pytest.mark.parametrize("T", [0, 30])
def test_on_the_cpu(T):
    inputs = draw(T, 24, 10, 4, 3, "cpu", torch.float32)
    compare(inputs | {"ids": inputs["ids"] - 1})


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"x": torch.zeros(5, 7)}, ValueError, r"must agree on H, got \[5, 7\] and \[3, 8, 6\]"),
        ({"down": torch.zeros(3, 6, 8)}, ValueError, r"stored as \[E, in, out\], pass their .mT"),
        ({"norm": "rms"}, TypeError, "norm must be a function or None, got 'rms'"),
        ({"gate_up": torch.zeros(3, 8, 12)}, ValueError, r"gate_up must have shape \[3, 12, 8\]"),
        ({"down": torch.zeros(3, 8, 6).half()}, TypeError, "weights must have one dtype .* got torch.float32 and"),
        ({"down": torch.zeros(3, 8, 6, device="meta")}, ValueError, "down must be on cpu"),
        ({"ids": torch.zeros(5, 2)}, TypeError, "ids must have dtype"),
        ({"ids": torch.zeros(4, 2).long()}, ValueError, r"ids must have shape \[5, K\]"),
        ({"weights": torch.zeros(5, 3)}, ValueError, r"weights must have shape \[5, 2\]"),
        ({"down": torch.zeros(4097, 8, 6)}, ValueError, "down must hold from 1 to 4096 experts"),
        ({"ids": torch.zeros(5, 4097).long()}, ValueError, "K, the slots of a token, must be from 0 to 4096"),
        ({"gate": "tanh"}, ValueError, "gate must be one of"),
        ({"gate": "relu2"}, ValueError, r"gate_up must have shape \[3, 6, 8\]"),
        ({"gate": moekit.Gate("tanh")}, ValueError, "activation must be one of"),
        ({"gate": moekit.Gate(clamp=-1)}, ValueError, "clamp must be positive"),
        ({"gate": moekit.Gate(alpha=torch.nan)}, ValueError, "must be finite"),
        ({"gate": moekit.Gate("gelu", alpha=2)}, ValueError, "only 'silu' takes an alpha"),
        ({"gate": "relu2", "interleaved": True}, ValueError, "'relu2' has no up half"),
        ({"gate": torch.tanh}, ValueError, r"the result of gate must have shape \[10, 6\], got \[10, 12\]"),
        ({"gate": torch.tanh, "interleaved": True}, ValueError, "interleaved must be False"),
        ({"gate_up_bias": torch.zeros(3, 6)}, ValueError, r"gate_up_bias must have shape \[3, 12\]"),
        ({"down_bias": torch.zeros(8)}, ValueError, r"down_bias must have shape \[3, 8\]"),
        ({"lora": moekit.LoRA(torch.zeros(3, 2, 8), torch.zeros(3, 12, 2))}, TypeError, "lora must be a pair"),
        (
            {"lora": (None, moekit.LoRA(torch.zeros(3, 2, 6), torch.zeros(3, 2, 8)))},
            ValueError,
            r"lora.b for down must have shape \[3, 8, 2\]",
        ),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        moekit.experts(**draw(5, 8, 6, 3, 2, "cpu", torch.float32) | change)
