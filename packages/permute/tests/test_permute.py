"""The plain, padded and binned permutes against a loop over slots in float64."""

import importlib
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moekit_permute as permute
from moekit_permute._layout import Layout, locate
from testing.checks import assert_close

KINDS = ["plain", "padded", "binned"]
NAN, INF = float("nan"), float("inf")


class Case:
    """One layout of the choices `ids` [T, K]. `size` is the multiple to pad to, or the capacity."""

    def __init__(self, kind, ids, E, size, device, index_dtype=torch.int32):
        self.kind, (self.T, self.K), self.E, self.size = kind, ids.shape, E, size
        queues = [(ids.flatten() == e).nonzero()[:, 0].tolist() for e in range(E)]
        rooms = [{"plain": len(q), "padded": -(-len(q) // max(size, 1)) * size, "binned": size}[kind] for q in queues]
        self.slot_of_row = [slot for q, room in zip(queues, rooms, strict=True) for slot in (q + [None] * room)[:room]]
        self.pairs = [(row, slot) for row, slot in enumerate(self.slot_of_row) if slot is not None]
        self.shape = (E, size) if kind == "binned" else (sum(rooms),)
        self.bin_ids, self.indices = (t.to(device, index_dtype) for t in ids.flatten().sort(stable=True))
        self.bins, self.padded_bins = (
            torch.tensor([*itertools.accumulate(sizes)], dtype=torch.int32, device=device)
            for sizes in (map(len, queues), rooms)
        )

    def gather(self, x):
        if self.kind == "plain":
            return permute.gather(x, self.indices, self.bin_ids, self.bins, self.K)
        if self.kind == "padded":
            return permute.padded_gather(x, self.indices, self.bin_ids, self.bins, self.padded_bins, self.K)
        return permute.binned_gather(x, self.indices, self.bins, self.size, self.K)

    def scatter(self, y, weights):
        if self.kind == "plain":
            return permute.scatter(y, self.indices, self.bin_ids, weights, self.bins, self.K)
        if self.kind == "padded":
            return permute.padded_scatter(y, self.indices, self.bin_ids, weights, self.bins, self.padded_bins, self.K)
        return permute.binned_scatter(y, self.indices, weights, self.bins, self.K)

    def spread(self, x, weights=None):
        out = torch.zeros(len(self.slot_of_row), x.shape[1], dtype=torch.float64)
        for row, slot in self.pairs:
            out[row] = x[slot // self.K].double().cpu() * (1 if weights is None else weights[slot].item())
        return out.view(*self.shape, x.shape[1])

    def collect(self, y, weights=None):
        """With each product rounded to fp32 and then to `y`'s dtype."""
        y, out = y.detach().cpu().flatten(0, -2), torch.zeros(self.T, y.shape[-1], dtype=torch.float64)
        for row, slot in self.pairs:
            product = y[row].double() * (1 if weights is None else weights[slot].item())
            out[slot // self.K] += product.to(torch.promote_types(y.dtype, torch.float32)).to(y.dtype)
        return out

    def dots(self, x, y):
        y, out = y.detach().cpu().flatten(0, -2), torch.zeros(self.T * self.K, dtype=torch.float64)
        for row, slot in self.pairs:
            out[slot] = x[slot // self.K].double().cpu() @ y[row].double()
        return out

    def random_rows(self, H, dtype):
        """Padding holds NaN."""
        y = torch.randn(len(self.slot_of_row), H).to(dtype)
        y[[row for row, slot in enumerate(self.slot_of_row) if slot is None]] = NAN
        return y.view(*self.shape, H)


# What is compiled in: the rows' dtype, H, the range of K, the layout, and the indices' dtype.
VARIANTS = [
    (torch.bfloat16, 1040, (2, 5), "dense", torch.int32),
    (torch.float16, 16, (33, 35), "sliced", torch.int16),
    (torch.float32, 33, (2, 8), "transposed", torch.int64),
    (torch.float64, 1, (1, 1), "sliced", torch.int32),
]


@pytest.mark.parametrize("kind", KINDS)
@given(
    variant=st.sampled_from(VARIANTS),
    T=st.integers(0, 4),
    E=st.integers(1, 9),
    size=st.integers(1, 6),
    seed=st.integers(0, 2**16),
)
def test_outputs_and_gradients(place, put, kind, variant, T, E, size, seed):
    """The numbers are positive, since a sum of a few that happened to cancel would fail any relative tolerance."""
    torch.manual_seed(seed)
    dtype, H, (least, most), layout, index_dtype = variant
    K = least + seed % (most - least + 1)
    case = Case(kind, (torch.rand(T, K) ** (1 + seed % 3) * E).long(), E, size, place, index_dtype)
    data = torch.randn(T, H).to(dtype), case.random_rows(H, dtype), torch.randn(T * K)
    x, y, weights = (put(t.abs() + 0.5, layout) for t in data)
    for tensor in x, y, weights:
        tensor.requires_grad_()
    rows, tokens = case.gather(x), case.scatter(y, weights)
    (dx,) = torch.autograd.grad(rows, x, y.detach())
    dy, dweights = torch.autograd.grad(tokens, (y, weights), x.detach())

    assert rows.dtype == tokens.dtype == dtype
    assert torch.equal(rows.double().cpu(), case.spread(x))
    assert_close(dx, case.collect(y))
    assert_close(tokens, case.collect(y, weights))
    assert_close(dy, case.spread(x, weights))
    assert_close(dweights, case.dots(x, y), roundings=4)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize(("E", "busy"), [(3, 3), (700, 700), (700, 2)])
def test_rows_are_found_across_blocks_of_slots_and_of_experts(device, kind, E, busy):
    case = Case(kind, torch.randperm(E)[torch.randint(busy, (200, 3))], E, 1 + 600 // E, device)
    ends = {"padded_bins": case.padded_bins} if kind == "padded" else {"capacity": case.size}
    row_of_slot, owners = locate(Layout(case.indices, case.bins, 3, **ends), len(case.slot_of_row), True)
    rows = {slot: row for row, slot in case.pairs}
    assert row_of_slot.flatten().tolist() == [rows.get(slot, -1) for slot in range(600)]
    assert (owners < 0).tolist() == [slot is None for slot in case.slot_of_row]


@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 1e-6), (torch.bfloat16, 1), (torch.float32, 1)], ids=str)
def test_each_product_is_rounded_before_the_sum(place, dtype, size):
    case = Case("padded", torch.randint(3, (4, 2)), 3, 4, place)
    y, weights = (case.random_rows(64, torch.float32) * size).to(dtype), torch.rand(8)
    want = case.collect(y, weights).float().to(dtype)
    assert torch.equal(case.scatter(y.to(place), weights.to(place)).cpu(), want)


def test_infinities_and_nans_stay_in_their_tokens(place):
    case = Case("binned", torch.tensor([[0, 1], [0, 0], [0, 2]]), 4, 2, place)  # slots 3 and 4 are dropped
    x = torch.tensor([[INF], [1], [2]], dtype=torch.float16, device=place)
    assert case.gather(x).flatten().tolist() == [INF, 1, INF, 0, 2, 0, 0, 0]
    weights = torch.tensor([1, 1, 3, NAN, INF, 5], device=place, requires_grad=True)
    y = case.gather(x).requires_grad_()
    out = case.scatter(y, weights)
    out.backward(x)
    assert out.flatten().tolist() == [INF, 3, 10]
    assert y.grad.flatten().tolist() == [INF, 3, INF, 0, 10, 0, 0, 0]
    assert weights.grad.tolist() == [INF, INF, 1, 0, 0, 4]


@pytest.mark.parametrize("kind", KINDS)
def test_strided_arguments_and_gradients(place, kind):
    case = Case(kind, torch.randint(3, (3, 2)), 3, 2, place)
    for name in "indices", "bin_ids", "bins", "padded_bins":
        setattr(case, name, getattr(case, name).repeat_interleave(2)[::2])
    x, weights = torch.randn(18, 3, device=place)[1:].T.requires_grad_(), torch.randn(12, device=place)[::2]
    y = case.random_rows(35, torch.float32).to(place)[..., 1::2].requires_grad_()
    rows, tokens = case.gather(x), case.scatter(y, weights)
    (rows.sum() + tokens.sum()).backward()

    assert torch.equal(rows.double().cpu(), case.spread(x))
    assert_close(tokens, case.collect(y, weights))
    assert_close(x.grad, case.collect(torch.ones_like(y)))
    assert_close(y.grad, case.spread(torch.ones_like(x), weights))


def test_scatter_without_weights_and_with_only_their_gradient(place):
    case = Case("padded", torch.randint(3, (3, 2)), 3, 4, place)
    x, y = torch.randn(3, 16, device=place), case.random_rows(16, torch.float32).to(place)
    weights = torch.rand(6, device=place, requires_grad=True)
    assert_close(torch.autograd.grad(case.scatter(y, weights), weights, x)[0], case.dots(x, y))
    tokens = case.scatter(y.requires_grad_(), None)
    assert_close(tokens, case.collect(y))
    assert torch.equal(torch.autograd.grad(tokens, y, x)[0].double().cpu(), case.spread(x))


def test_no_capacity(place):
    case = Case("binned", torch.randint(3, (3, 2)), 3, 0, place)
    x = torch.randn(3, 16, device=place, requires_grad=True)
    tokens = case.scatter(case.gather(x), None)
    tokens.sum().backward()
    assert tokens.shape == x.shape and not tokens.any() and not x.grad.any()


@pytest.mark.parametrize("kind", KINDS[1:])
def test_slots_past_the_last_bin_are_dropped(place, kind):
    case = Case(kind, torch.tensor([[0, 2], [2, 2], [1, 0]]), 2, 3, place)
    x = torch.randn(3, 16, device=place)
    assert torch.equal(case.gather(x).double().cpu(), case.spread(x))


def test_rows_past_the_padded_layout_get_zero_gradient(place):
    case = Case("padded", torch.tensor([[0, 1]]), 2, 2, place)
    y = torch.ones(6, 1, device=place, requires_grad=True)
    case.scatter(y, None).sum().backward()
    assert y.grad.flatten().tolist() == [1, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["indices", "bins", "padded_bins"])
def test_corrupt_index_values_read_nothing_outside_x(place, kind, name):
    case = Case(kind, torch.randint(3, (3, 2)), 3, 2, place)
    getattr(case, name)[:2] = torch.tensor([2**31 - 1, -5])
    fenced = torch.full((3, *case.shape, 16), NAN, device=place)
    tokens = case.scatter(fenced[1].fill_(1).requires_grad_(), None)
    tokens.sum().backward()
    assert tokens.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_autocast_casts_rows_and_weights(place, dtype):
    case = Case("padded", torch.randint(3, (3, 2)), 3, 4, place)
    x, weights = (torch.randn(shape, dtype=dtype, device=place, requires_grad=True) for shape in [(3, 16), (6,)])
    cast = torch.bfloat16 if dtype == torch.float32 else dtype
    with torch.autocast(place.type, torch.bfloat16):
        rows = case.gather(x)
        tokens = case.scatter(rows.to(dtype), weights)
    tokens.sum().backward()
    assert rows.dtype == tokens.dtype == cast and x.grad.dtype == weights.grad.dtype == dtype
    assert torch.equal(tokens, case.scatter(case.gather(x.to(cast)), weights.to(cast)))


@pytest.mark.parametrize("name", [f"{p}{op}" for p in ("", "padded_", "binned_") for op in ("gather", "scatter")])
def test_each_class_is_in_the_module_named_like_its_function(name):
    class_name = name.title().replace("_", "") + "Op"
    op = getattr(importlib.import_module(f"moekit_permute.{name}"), class_name)
    assert op is getattr(permute, class_name) and op.apply is getattr(permute, name)


X, Y, SLOTS, BINS = torch.ones(2, 8), torch.ones(4, 8), torch.arange(4), torch.tensor([1, 4])


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("gather", (X[0], SLOTS, SLOTS, BINS, 2), ValueError, r"x must have shape \[T, H\], got \[8\]"),
        ("gather", (X, SLOTS, SLOTS, BINS, 1), ValueError, r"indices must have shape \[2\], got \[4\]"),
        ("gather", (X, SLOTS, SLOTS, BINS, 0), ValueError, "top_k must be from 1 .* got 0"),
        ("gather", (X, SLOTS, SLOTS[:3], BINS, 2), ValueError, r"bin_ids must have shape \[4\], got \[3\]"),
        ("gather", (X, SLOTS.float(), SLOTS, BINS, 2), TypeError, "indices must have dtype .* got torch.float32"),
        ("gather", (X, SLOTS, SLOTS, BINS.to("meta"), 2), ValueError, "bins must be on cpu .* got meta"),
        ("scatter", (X, SLOTS, SLOTS, None, BINS, 2), ValueError, r"x must have shape \[4, H\], got \[2, 8\]"),
        ("scatter", (Y, SLOTS, SLOTS, None, BINS, 3), ValueError, "multiple of top_k=3 slots, got 4"),
        ("scatter", (Y, SLOTS, SLOTS, torch.ones(2, 2), BINS, 2), ValueError, r"weights must have shape \[4\]"),
        ("scatter", (Y.int(), SLOTS, SLOTS, None, BINS, 2), TypeError, "x must have dtype"),
        ("padded_gather", (X, SLOTS, SLOTS, BINS, BINS[:1], 2), ValueError, r"padded_bins must have shape \[2\]"),
        ("padded_gather", (X, SLOTS, SLOTS, BINS, -BINS, 2), ValueError, r"padded_bins\[-1\] must be .* got -4"),
        ("binned_gather", (X[:1], torch.arange(4097), BINS, 1, 4097), ValueError, "slots of a token, .* got 4097"),
        ("binned_gather", (X, SLOTS, BINS, -1, 2), ValueError, "bin_size must be .* got -1"),
        ("binned_scatter", (Y[None], SLOTS, None, BINS, 2), ValueError, r"bins must have shape \[1\], got \[2\]"),
    ],
)
def test_bad_arguments_are_named(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(permute, name)(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_many_programs_at_once(device, kind):
    case = Case(kind, torch.randint(37, (500, 6)), 37, 80, device)
    x, weights = torch.randn(500, 2880).bfloat16(), torch.randn(3000)
    y = case.random_rows(2880, torch.bfloat16)
    inputs = y.to(device).requires_grad_(), weights.to(device).requires_grad_()
    tokens = case.scatter(*inputs)
    dy, dweights = torch.autograd.grad(tokens, inputs, x.to(device))
    assert torch.equal(case.gather(x.to(device)).double().cpu(), case.spread(x))
    assert_close(tokens, case.collect(y, weights))
    assert_close(dy, case.spread(x, weights))
    assert_close(dweights, case.dots(x, y), roundings=4)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "padded"])
def test_rows_past_2_to_the_31_elements(device, kind):
    T, K, H = 2**16 + 1, 8, 4096
    x = torch.randn(T, H, dtype=torch.bfloat16, device=device, requires_grad=True)
    weights = torch.full((T * K,), 2.0, device=device, requires_grad=True)
    case = Case(kind, torch.zeros(1, K), 1, 1, device)
    case.indices = torch.arange(T * K, device=device).flip(0)
    case.bin_ids, case.bins = torch.zeros_like(case.indices), torch.tensor([T * K], device=device)
    case.padded_bins = case.bins + 3
    rows = case.gather(x)
    tokens = case.scatter(rows, weights)
    dx, drows, dweights = torch.autograd.grad(tokens, (x, rows, weights), x.detach())

    for result, want in (rows, x[0]), (drows, 2 * x[0]):
        assert torch.equal(result[T * K - 1], want) and not result[T * K :].any()
    assert torch.equal(tokens, 2 * K * x) and torch.equal(dx, 2 * K * x)
    assert_close(dweights[:K], x[0].double().square().sum().expand(K))


@pytest.mark.gpu
def test_capacity_90000_with_occupied_rows_past_2_to_the_31_elements(device):
    T, H, E, capacity = 70000, 768, 33, 90000
    x = torch.randn(T, H, dtype=torch.float16, device=device, requires_grad=True)
    weights = torch.full((T,), 2.0, device=device, requires_grad=True)
    indices, bins = torch.arange(T, device=device), torch.tensor([0] * (E - 1) + [T], device=device)
    rows = permute.binned_gather(x, indices, bins, capacity, 1)
    tokens = permute.binned_scatter(rows, indices, weights, bins, 1)
    dx, drows, dweights = torch.autograd.grad(tokens, (x, rows, weights), x.detach())

    for result, want in (rows, x), (drows, 2 * x):
        assert torch.equal(result[-1, :T], want) and not result[:-1].any() and not result[-1, T:].any()
    assert torch.equal(tokens, 2 * x) and torch.equal(dx, 2 * x)
    assert_close(dweights, x.double().square().sum(1))
