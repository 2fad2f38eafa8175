"""The native ops against float64, on each family of kernels."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.nn import functional as F

from moekit_gemm import grouped_mm, grouped_weight_grad
from testing.checks import assert_close

HALVES = [torch.bfloat16, torch.float16]


def offsets_of(sizes, device, first=0):
    return torch.tensor(list(itertools.accumulate(sizes, initial=first)), dtype=torch.int32, device=device)


def operands(sizes, inner, outer, device, dtype=torch.bfloat16, spare=0):
    x = torch.randn(sum(sizes) + spare, inner, device=device).to(dtype)
    w = (torch.randn(len(sizes), inner, outer, device=device) / max(inner, 1) ** 0.5).to(dtype)
    return x, w, offsets_of(sizes, device)


def oracle(x, w, offsets, gather=None, gate=None):
    """Every expert on every row, and then a choice: nothing in common with the kernels or the reference."""
    if gather is not None:
        x = (gather[:, None] == torch.arange(len(x), device=x.device)).to(x.dtype) @ x
    row = torch.arange(len(x), device=x.device)
    owns = (offsets[:-1, None] <= row) & (row < offsets[1:, None])
    h = torch.where(owns[..., None], x @ w, 0).sum(0)
    return h if gate is None else F.silu(h[:, : w.shape[2] // 2]) * h[:, w.shape[2] // 2 :]


def compare(x, w, offsets, **options):
    """The result, with and without autograd, and both gradients."""
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    exact = [t.detach().double().requires_grad_() for t in (x, w)]
    got, want = grouped_mm(x, w, offsets, **options), oracle(*exact, offsets, **options)
    fp32 = 2 if x.dtype == torch.float32 else 1
    assert_close(got, want, roundings=fp32 * (3 if "gate" in options else 1))
    assert torch.equal(grouped_mm(x.detach(), w.detach(), offsets, **options), got)
    dy = torch.randn_like(got)
    roundings = fp32 * (8 if "gate" in options else 3 if "gather" in options else 1)
    grads = zip(torch.autograd.grad(got, (x, w), dy), torch.autograd.grad(want, exact, dy.double()), strict=True)
    for grad, twin in grads:
        assert_close(grad, twin, roundings)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_empty_and_uneven_groups(dtype, transposed, device, family):
    x, w, offsets = operands([0, 5, 0, 129, 1, 290, 0], 80, 144, device, dtype, spare=7)
    compare(x, w.mT.contiguous().mT if transposed else w, offsets)


@pytest.mark.parametrize("gate", [{}, {"gate": "swiglu"}], ids=["plain", "gated"])
@pytest.mark.parametrize("inner, outer", [(33, 14), (1, 2), (8, 16), (72, 400), (200, 528), (0, 16), (16, 0)])
def test_widths(inner, outer, gate, device, family):
    compare(*operands([70, 0, 150], inner, outer, device), **gate)


@pytest.mark.parametrize("gate", [{}, {"gate": "swiglu"}], ids=["plain", "gated"])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_gather_with_repeats_and_missing_rows(index_dtype, gate, device, family):
    x, w, offsets = operands([200, 0, 31], 96, 160, device)
    gather = torch.randint(-2, 42, (480,), device=device, dtype=index_dtype)[::2]
    gather[3] = torch.iinfo(index_dtype).max
    gather[4] = torch.iinfo(index_dtype).min
    compare(x[:40], w, offsets.to(index_dtype), gather=gather, **gate)


@given(
    sizes=st.lists(st.sampled_from([0, 1, 17, 63, 64, 65, 130, 193]), min_size=1, max_size=4),
    inner=st.sampled_from([16, 64, 80]),
    outer=st.sampled_from([16, 144]),
    before=st.integers(0, 3),
    after=st.integers(0, 70),
    dtype=st.sampled_from([*HALVES, torch.float32]),
    wider=st.sampled_from([0, 16]),
)
def test_any_groups(sizes, inner, outer, before, after, dtype, wider, device, family):
    x, w, offsets = operands(sizes, inner, outer, device, dtype, spare=before + after)
    compare(F.pad(x, (0, wider))[:, :inner], w.mT.contiguous().mT if dtype == torch.float16 else w, offsets + before)


def test_more_experts_than_the_scheduler_sees_at_once(device, family):
    sizes = [3 * (e % 97 == 0) for e in range(700)]
    x, w, offsets = operands(sizes, 16, 16, device, spare=2)
    assert_close(grouped_mm(x, w, offsets), oracle(x.double(), w.double(), offsets))


@pytest.mark.gpu
@pytest.mark.parametrize("gate", [{}, {"gate": "swiglu"}], ids=["plain", "gated"])
def test_many_tiles_for_each_program(gate, device, family):
    compare(*operands([219, 2246, 5, 8103, 1, 1117, 4693, 0], 3336, 2320, device, spare=300), **gate)


def test_strided_and_unaligned_views(device, family):
    x, w, offsets = operands([40, 0, 90], 66, 96, device)
    spaced = torch.stack([offsets, offsets], 1)[:, 0]
    compare(x[:, 1:65], w[:, :64, ::2], spaced)
    compare(x.T.contiguous().T[:, :64], w[:1, :64].expand(3, 64, 96), spaced)
    compare(F.pad(x, (0, 6))[:, 8:], w[:, :64, 8:72], spaced)


def test_gradient_of_a_plain_sum(device, family):
    x, w, offsets = operands([40, 0, 90], 64, 32, device)
    exact = [t.double().requires_grad_() for t in (x, w)]
    grouped_mm(x.requires_grad_(), w.requires_grad_(), offsets).sum().backward()
    oracle(*exact, offsets).sum().backward()
    assert_close(x.grad, exact[0].grad)
    assert_close(w.grad, exact[1].grad)


@pytest.mark.parametrize("gathered", [False, True])
def test_weight_grad_and_its_own_gradients(gathered, device, family):
    x, w, offsets = operands([40, 0, 90], 64, 32, device, spare=5)
    gather = torch.randperm(len(x), device=device) if gathered else None
    dy = torch.randn(len(x), 32, device=device).bfloat16()
    exact = [t.double().requires_grad_() for t in (x, dy, w)]
    got = grouped_weight_grad(x.requires_grad_(), dy.requires_grad_(), offsets, gather=gather)
    (want,) = torch.autograd.grad(oracle(exact[0], exact[2], offsets, gather), exact[2], exact[1], create_graph=True)
    assert_close(got, want)
    got.backward(w)
    want.backward(w.double())
    assert_close(x.grad, exact[0].grad)
    assert_close(dy.grad, exact[1].grad)


@pytest.mark.parametrize("gathered", [False, True])
def test_nan_stays_in_its_row_and_expert(gathered, device, family):
    x, w, offsets = operands([10, 0, 20, 5], 64, 64, device, spare=4)
    dy, gather = torch.randn_like(x), torch.arange(len(x), device=device) if gathered else None
    clean = grouped_mm(x, w, offsets, gather=gather), grouped_weight_grad(x, dy, offsets, gather=gather)
    x[10] = dy[10] = x[35:] = dy[35:] = torch.nan
    w[1] = torch.inf
    y, dw = grouped_mm(x, w, offsets, gather=gather), grouped_weight_grad(x, dy, offsets, gather=gather)
    others = torch.arange(len(x), device=device) != 10
    assert torch.equal(y[others], clean[0][others]) and y[10].isnan().all()
    assert torch.equal(dw[[0, 1, 3]], clean[1][[0, 1, 3]]) and dw[2].isnan().all()


def test_offsets_outside_the_rows_are_clamped(device, family):
    x, w, _ = operands([30, 30, 0], 64, 64, device)
    compare(x, w, torch.tensor([-(2**40), 25, 2**40, 2**41], device=device))


def test_descending_offsets_leave_later_groups_right(device, family):
    x, w, _ = operands([30, 30, 30], 64, 64, device)
    offsets = torch.tensor([90, -5, 60, 90], device=device)
    want = x[60:].double().T @ x[60:].double()
    dw = grouped_weight_grad(x, x, offsets)
    assert_close(dw[2], want)
    assert not dw[0].any() and grouped_mm(x, w, offsets).isfinite().all()


def test_the_gate_under_saved_tensor_hooks(device):
    with torch.autograd.graph.save_on_cpu():
        compare(*operands([20, 9], 32, 32, device), gate="swiglu")


def test_autocast_casts_as_a_linear_layer_does(device):
    x, w, offsets = operands([20, 9], 32, 32, device)
    wide = x.float().requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        got = grouped_mm(wide, w, offsets), grouped_weight_grad(x, wide, offsets)
    assert all(map(torch.equal, got, (grouped_mm(x, w, offsets), grouped_weight_grad(x, x, offsets))))
    (dx,) = torch.autograd.grad(got[0], wide, x)
    assert dx.dtype == torch.float32 and torch.equal(dx, grouped_mm(x, w.mT, offsets).float())


@pytest.mark.parametrize("gate", ["swiglu", "relu2"])
def test_second_derivative_through_a_gate(gate):
    x, w, offsets = operands([20, 9], 16, 16, "cpu", torch.float32)

    def second(function, x, w):
        (dx,) = torch.autograd.grad(function(x.requires_grad_(), w.requires_grad_()).sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), w)[0]

    def exact(x, w):
        return oracle(x, w, offsets, gate=gate) if gate == "swiglu" else oracle(x, w, offsets).relu() ** 2

    want = second(exact, x.double(), w.double())
    assert_close(second(lambda x, w: grouped_mm(x, w, offsets, gate=gate), x, w), want, roundings=8)


def test_forward_mode_is_refused(device):
    x, w, offsets = operands([20, 9], 32, 32, device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        grouped_mm(forward_ad.make_dual(x, x), w, offsets)


def test_no_rows(device, family):
    compare(*operands([0, 0], 64, 64, device))


def test_fp32_is_exact_unless_tf32_is_allowed(device):
    x, w = torch.full((16, 16), 1 + 2**-12, device=device), torch.eye(16, device=device)[None]
    assert torch.equal(grouped_mm(x, w, offsets_of([16], device)), x)


@pytest.mark.gpu
def test_tf32_follows_torch(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    x, w = torch.full((16, 16), 1 + 2**-12, device=device), torch.eye(16, device=device)[None]
    assert (grouped_mm(x, w, offsets_of([16], device)) == 1).all()


@pytest.mark.gpu
def test_offsets_past_32_bits(device, family):
    rows, experts = 2**19 + 70, 258
    x = torch.empty(rows, 4096, device=device, dtype=torch.bfloat16)
    w = torch.empty(experts, 4096, 2048, device=device, dtype=torch.bfloat16)
    last, matrix = x[-100:].normal_().double(), w[-1].normal_().double()
    offsets = offsets_of([0] * (experts - 1) + [100], device, first=rows - 100)
    for gather in (None, torch.arange(rows, device=device)):
        y = grouped_mm(x, w, offsets, gather=gather)
        assert_close(y[-100:], last @ matrix)
        assert_close(grouped_weight_grad(x, y, offsets, gather=gather)[-1], last.T @ y[-100:].double())
    assert_close(grouped_mm(y, w.mT, offsets)[-100:], y[-100:].double() @ matrix.T)


@pytest.mark.parametrize("options", [{}, {"gate": "swiglu"}, {"gather": torch.arange(-5, 45)}], ids=str)
def test_reference_on_the_cpu(options):
    compare(*operands([0, 17, 30], 24, 40, "cpu", torch.float32, spare=3), **options)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"x": torch.zeros(4, 8, 1)}, ValueError, r"x must have shape \[rows, in\]"),
        ({"x": torch.zeros(4, 8).double()}, TypeError, "x must have dtype"),
        ({"w": torch.zeros(2, 7, 6)}, ValueError, r"w must have shape \[E, 8, out\], got \[2, 7, 6\]"),
        ({"w": torch.zeros(2, 8, 6).half()}, TypeError, "w must have dtype torch.float32"),
        ({"w": torch.zeros(2, 8, 6, device="meta")}, ValueError, "w must be on cpu"),
        ({"offsets": torch.tensor([1, 4])}, ValueError, r"offsets must have E \+ 1 = 3 entries, got 2"),
        ({"offsets": torch.zeros(3)}, TypeError, "offsets must have dtype"),
        ({"gather": torch.zeros(4)}, TypeError, "gather must have dtype"),
        ({"gate": "tanh"}, ValueError, "gate must be one of"),
        ({"gate": "swiglu", "w": torch.zeros(2, 8, 5)}, ValueError, "even number of columns"),
        ({"x": torch.zeros(1, 8).expand(2**31, 8)}, ValueError, "at most 2147482624 rows"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"x": torch.zeros(4, 8), "w": torch.zeros(2, 8, 6), "offsets": torch.tensor([0, 1, 4])}
    with pytest.raises(error, match=message):
        grouped_mm(**good | change)
