import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moekit_routing import plan, route, top_k
from testing.checks import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on infinities in the interpreter

NAN, INF = math.nan, math.inf
FLOATS = [torch.bfloat16, torch.float16, torch.float32]
SCORES = {
    "softmax": lambda z: z.softmax(-1),
    "sigmoid": lambda z: 1 / (1 + (-z).exp()),
    "sqrtsoftplus": lambda z: z.exp().log1p().sqrt(),
}
ROUTERS = {  # E, k, whether there is a bias, and the other arguments
    "mixtral": (8, 2, False, {}),
    "qwen3-next": (512, 10, False, {}),
    "olmoe": (64, 8, False, {"normalize": False}),
    "deepseek-v2": (
        160,
        6,
        False,
        {"normalize": False, "scale": 16, "groups": 8, "top_groups": 3, "group_score": "max"},
    ),
    "deepseek-v3": (256, 8, True, {"score": "sigmoid", "scale": 2.5, "groups": 8, "top_groups": 4}),
    "kimi": (384, 8, True, {"score": "sigmoid", "scale": 2.827}),
    "deepseek-v4": (96, 6, True, {"score": "sqrtsoftplus", "scale": 1.5}),
    "llama4": (16, 1, False, {"score": "sigmoid", "normalize": False}),
    "biased softmax": (60, 3, True, {}),
    "odd groups": (15, 5, True, {"score": "sqrtsoftplus", "normalize": False, "groups": 3, "top_groups": 2}),
    "groups of one": (6, 2, True, {"groups": 6, "top_groups": 3}),
}


def ranked(values, among):
    return sorted(among, key=lambda i: (-INF, -1, i) if math.isnan(values[i]) else (-values[i], 0, i))


def choose(logits, k, score="softmax", bias=None, groups=1, top_groups=1, group_score="top2", **_):
    """Token by token, in Python."""
    merits = logits.detach().double()
    if bias is not None or groups > 1:
        merits = SCORES[score](merits) + (0 if bias is None else bias.double())
    ids, size, leaders = [], logits.shape[1] // groups, {"top2": 2, "max": 1}[group_score]
    for merit in merits.tolist():
        members = [range(g * size, (g + 1) * size) for g in range(groups)]
        totals = [sum(merit[e] for e in ranked(merit, group)[:leaders]) for group in members]
        ids.append(ranked(merit, [e for g in ranked(totals, range(groups))[:top_groups] for e in members[g]])[:k])
    return torch.tensor(ids, device=logits.device).view(-1, k)


def weigh(logits, ids, score="softmax", normalize=True, scale=1, **_):
    routed = (ids >= 0) & (ids < logits.shape[1])
    weights = SCORES[score](logits).gather(1, ids.where(routed, 0)) * routed
    return scale * (weights / (weights.sum(1, keepdim=True) + 1e-20) if normalize else weights)


def assert_routes(function, logits, k, **options):
    logits, exact = logits.detach().requires_grad_(), logits.detach().double().requires_grad_()
    weights, ids, *rows = function(logits, k, **options)
    chosen = options.pop("ids").long() if "ids" in options else choose(logits, k, **options)
    want = weigh(exact, chosen, **options)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert ids.equal(chosen.where((chosen >= 0) & (chosen < logits.shape[1]), -1).int())
    assert_close(weights, want)
    if rows:
        assert all(a.cpu().equal(b) for a, b in zip(rows[0], plan(ids.cpu(), logits.shape[1]), strict=True))

    # A lone normalised weight is constant, and its gradient nothing but rounding error.
    if k > 1 or not options.get("normalize", True):
        dweights = torch.randn(k, len(logits)).to(logits.device).T
        weights.backward(dweights)
        want.backward(dweights.double())
        assert logits.grad.dtype == logits.dtype
        assert_close(logits.grad, exact.grad, roundings=4 if logits.dtype == torch.float32 else 1)


@pytest.mark.parametrize("name", ROUTERS)
@pytest.mark.parametrize("function, T, dtype", [(top_k, 6, torch.float32), (route, 19, torch.bfloat16)])
def test_routers(name, function, T, dtype, place):
    E, k, biased, options = ROUTERS[name]
    bias = (0.1 * torch.randn(E)).to(place) if biased else None
    assert_routes(function, torch.randn(T, E).to(place, dtype), k, bias=bias, **options)


@pytest.mark.parametrize("function", [pytest.param(top_k, marks=pytest.mark.slow), route])
@given(
    variant=st.sampled_from(
        [
            ("mixtral", torch.bfloat16),
            ("olmoe", torch.float16),
            ("llama4", torch.float32),
            ("odd groups", torch.float32),
        ]
    ),
    T=st.integers(4, 24) | st.just(70),
    layout=st.sampled_from(["dense", "sliced", "transposed"]),
    given_ids=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_any_batch(function, place, put, variant, T, layout, given_ids, seed):
    """With fewer tokens, a gradient whose terms happened to cancel would fail any relative tolerance."""
    torch.manual_seed(seed)
    name, dtype = variant
    E, k, biased, options = ROUTERS[name]
    if given_ids and name == "olmoe":
        options = options | {"ids": put(torch.randint(-1, E + 1, (T, k)), layout)}
    bias = (0.1 * torch.randn(E)).to(place) if biased else None
    assert_routes(function, put(torch.randn(T, E).to(dtype), layout), k, bias=bias, **options)


@pytest.mark.parametrize(
    "T, E, k",
    [(1, 1, 1), (1, 128, 8), (64, 128, 8), (65, 3, 3), (5, 33, 33), (3, 1025, 10), (18, 4096, 2), (2, 300, 290)],
)
def test_route_sizes(T, E, k, device):
    assert_routes(route, torch.randn(T, E).to(device, torch.float16), k)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [top_k, route])
@pytest.mark.parametrize("T, E, k", [(1000, 128, 4), (8191, 128, 6), (8193, 256, 8), (40001, 8, 2), (2100, 1500, 8)])
def test_large(function, T, E, k, device):
    assert_routes(function, torch.randn(T, E).to(device, torch.bfloat16), k)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ROUTERS)
def test_routers_on_a_large_batch(name, device):
    """A few tokens may have a near tie, which fp32 and fp64 settle differently."""
    E, k, biased, options = ROUTERS[name]
    logits = torch.randn(2100, E, device=device)
    bias = 0.1 * torch.randn(E, device=device) if biased else None
    weights, ids, _ = route(logits, k, bias=bias, **options)
    assert (ids == choose(logits, k, bias=bias, **options)).all(1).float().mean() > 0.99
    assert_close(weights, weigh(logits.double(), ids.long(), **options))


@pytest.mark.gpu
def test_more_logits_than_int32_counts(device):
    logits = torch.zeros(2**19 + 3, 4096, dtype=torch.bfloat16, device=device)
    logits[-3:] = torch.randn(3, 4096)
    tail = logits[-3:].clone().requires_grad_()
    (weights, ids), (tail_weights, tail_ids) = top_k(logits.requires_grad_(), 2), top_k(tail, 2)
    (weights[:, 0].sum() + tail_weights[:, 0].sum()).backward()
    assert ids[-3:].equal(tail_ids) and logits.grad[-3:].equal(tail.grad)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_order_of_any_logits(dtype, place):
    tiny, huge = torch.finfo(dtype).smallest_normal, torch.finfo(dtype).max
    values = [NAN, -NAN, INF, -INF, 0.0, -0.0, tiny / 4, -tiny / 4, huge, -huge, 1, -1, 1 + torch.finfo(dtype).eps]

    @given(st.lists(st.lists(st.sampled_from(values), min_size=7, max_size=7), min_size=1, max_size=4))
    def check(rows):
        logits = torch.tensor(rows, dtype=dtype, device=place)
        assert top_k(logits, 7)[1].tolist() == choose(logits, 7).tolist()

    check()


@pytest.mark.parametrize("name", ["mixtral", "olmoe", "deepseek-v2", "odd groups"])
def test_degenerate_tokens_get_distinct_ids_and_disturb_no_other(name, place):
    E, k, biased, options = ROUTERS[name]
    logits, bias = torch.randn(8, E).to(place), torch.zeros(E, device=place) if biased else None
    logits[0], logits[1], logits[2], logits[3, 1], logits[4, :-1] = NAN, -INF, 3, INF, -INF
    weights, ids = top_k(logits.requires_grad_(), k, bias=bias, **options)
    weights.square().sum().backward()
    assert all(len(set(row) & set(range(E))) == k for row in ids.tolist())
    assert ids[:3].tolist() == [list(range(k))] * 3
    assert_close(weights[5:], weigh(logits[5:].double(), choose(logits[5:], k, bias=bias, **options), **options))
    assert logits.grad[5:].isfinite().all()


@pytest.mark.parametrize("score", ["sigmoid", "sqrtsoftplus"])
def test_scores_far_from_zero(score, place):
    logits = torch.tensor([[-300.0] * 3, [-15, -16, -30], [-25, -24, -23], [60, 90, 200]], device=place)
    weights, ids = top_k(logits.requires_grad_(), 2, score=score)
    weights[:, 0].sum().backward()
    assert_close(weights, weigh(logits.double(), ids.long(), score), roundings=2)
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("level", [-5, -INF])
def test_low_bias_never_revives_a_dropped_group(level, place):
    logits, bias = torch.zeros(1, 6, device=place), torch.tensor([-INF] * 3 + [0, 0, level], device=place) - 5
    assert top_k(logits, 3, score="sigmoid", bias=bias, groups=2, top_groups=1)[1].tolist() == [[3, 4, 5]]


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [True, False])
def test_given_ids(score, normalize, place):
    ids = torch.tensor([[4, 0, 2], [1, 3, 1], [-1, 2, 0], [5, 2**32 + 1, -7], [3, 1, 0]], device=place)
    assert_routes(route, torch.randn(5, 5).to(place), 3, ids=ids, score=score, normalize=normalize)


def test_views_and_leading_dimensions(device):
    wide, bias = torch.randn(3, 9, 25, device=device), torch.randn(9, 2, device=device)[:, 1]
    for logits in (wide[0].T, wide[0, :, 1:10], wide.flatten()[1:37].view(4, 9)):
        assert_routes(top_k, logits, 2, bias=bias)
    weights, ids, rows = route(wide, 2)
    assert weights.shape == ids.shape == rows.row_of_slot.shape == (3, 9, 2)
    assert ids.flatten(0, 1).equal(top_k(wide.flatten(0, 1), 2)[1])
    assert top_k(wide[0, 0], 2)[1].equal(ids[0, 0])


def test_no_tokens(place):
    logits = torch.empty(0, 8, device=place, requires_grad=True)
    weights, ids, rows = route(logits, 2)
    weights.sum().backward()
    assert weights.shape == ids.shape == (0, 2) and logits.grad.shape == (0, 8)
    assert rows.counts.tolist() == [0] * 8 and rows.offsets.tolist() == [0] * 9


def test_backward_twice(device):
    logits = torch.randn(5, 8, device=device, requires_grad=True)
    total = top_k(logits, 2, normalize=False)[0].mul_(2).sum()
    first, second = (torch.autograd.grad(total, logits, retain_graph=True)[0] for _ in range(2))
    assert first.any() and first.equal(second)


@pytest.mark.gpu
@pytest.mark.parametrize("T", [3, 700, 20000])
def test_graph_replays_with_new_logits(T, device):
    logits, graph = torch.randn(T, 128, device=device), torch.cuda.CUDAGraph()
    route(logits, 8)
    with torch.cuda.graph(graph):
        weights, ids, rows = route(logits, 8)
    for _ in range(20):
        want_weights, want_ids, _ = route(logits.normal_(), 8)
        graph.replay()
        assert weights.equal(want_weights) and ids.equal(want_ids)
        assert all(a.cpu().equal(b) for a, b in zip(rows, plan(ids.cpu(), 128), strict=True))


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"logits": torch.zeros(2, 8).double()}, TypeError, "logits must have dtype .*float64"),
        ({"logits": torch.zeros(())}, ValueError, "logits must have shape"),
        ({"logits": torch.zeros(1, 4097)}, ValueError, "number of experts .* got 4097"),
        ({"k": 9}, ValueError, "k must be from 1 to 8, got 9"),
        ({"k": 0}, ValueError, "k must be from 1 to 8, got 0"),
        ({"k": 5, "groups": 2}, ValueError, "k must be from 1 to 4, got 5"),
        ({"groups": 3}, ValueError, "groups must divide the 8 experts, got 3"),
        ({"groups": 2, "top_groups": 3}, ValueError, "top_groups .* got 3"),
        ({"score": "tanh"}, ValueError, "score .* got 'tanh'"),
        ({"group_score": "sum"}, ValueError, "group_score .* got 'sum'"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number"),
        ({"scale": torch.nan}, ValueError, "scale must be finite"),
        ({"normalize": "false"}, ValueError, "normalize must be one of"),
        ({"bias": torch.zeros(7)}, ValueError, r"bias must have shape \[8\], got \[7\]"),
        ({"ids": torch.zeros(2, 3).int()}, ValueError, r"ids must have shape \[2, 2\], got \[2, 3\]"),
    ],
)
def test_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        top_k(**{"logits": torch.zeros(2, 8), "k": 2} | arguments)
