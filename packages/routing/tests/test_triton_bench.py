import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moekit_routing import RoutingData, compute_metadata, routing, routing_torch
from testing.checks import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on infinities in the interpreter


def assert_routing(function, logits, k, expt_indx=None, sm_first=False):
    (T, E), device = logits.shape, logits.device
    if expt_indx is None:
        ids = [sorted(sorted(range(E), key=lambda e: -row[e])[:k]) for row in logits.tolist()]
    else:
        ids = expt_indx.tolist()
    experts = [e for row in ids for e in row]
    slots = sorted((slot for slot in range(T * k) if experts[slot] >= 0), key=experts.__getitem__)
    rows = {slot: row for row, slot in enumerate(slots)}
    exact, at = logits.double().requires_grad_(), torch.tensor(ids, device=device)
    want = exact.softmax(1).gather(1, at.clamp(min=0)) * (at >= 0)
    want = (want if sm_first else want / want.sum(1, keepdim=True)).flatten()[slots]

    data, gather, scatter = function(logits.requires_grad_(), k, expt_indx, sm_first=sm_first)
    assert (data.n_expts_tot, data.n_expts_act, data.gate_scal.dtype) == (E, k, logits.dtype)
    assert data.expt_hist.dtype == gather.src_indx.dtype == gather.dst_indx.dtype == torch.int32
    assert data.expt_hist.tolist() == [experts.count(e) for e in range(E)]
    assert gather.src_indx.tolist() == scatter.dst_indx.tolist() == slots + [-1] * (T * k - len(slots))
    assert gather.dst_indx.tolist() == scatter.src_indx.tolist() == [rows.get(slot, -1) for slot in range(T * k)]
    assert_close(data.gate_scal[: len(slots)], want)
    assert not data.gate_scal[len(slots) :].any()

    dgates = torch.randn(T * k).to(device, logits.dtype)
    data.gate_scal.backward(dgates)
    want.backward(dgates[: len(slots)].double())
    assert_close(logits.grad, exact.grad, roundings=4 if logits.dtype == torch.float32 else 1)


@pytest.mark.parametrize("function", [routing, routing_torch])
@pytest.mark.parametrize(
    "T, E, k, dtype, sm_first",
    [
        (3, 1500, 8, torch.float16, False),
        (70, 12, 3, torch.bfloat16, False),
        (9, 40, 5, torch.float32, True),
        (5, 4, 1, torch.float32, True),
        (18, 4096, 2, torch.float16, False),
        pytest.param(8191, 128, 6, torch.bfloat16, False, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_routing_with_many_ties(function, T, E, k, dtype, sm_first, device):
    logits = (torch.randn(T, E) * 3).round() / 2 - torch.arange(T)[:, None] % 2 * 9
    assert_routing(function, logits.to(device, dtype), k, sm_first=sm_first)


@pytest.mark.parametrize("function", [routing, routing_torch])
@pytest.mark.parametrize("repeats", [1, 23])
def test_expt_indx_keeps_its_order(function, repeats, device):
    ids = torch.tensor([[3, 0, 2], [1, -1, 0], [2, 2, 1]], dtype=torch.int16, device=device).repeat(repeats, 1)
    assert_routing(function, torch.randn(len(ids), 4, device=device), 3, ids)


@pytest.mark.slow
@given(
    variant=st.sampled_from(
        [(12, 3, torch.bfloat16, False), (40, 4, torch.float16, False), (5, 2, torch.float32, True)]
    ),
    T=st.integers(4, 24) | st.just(70),
    layout=st.sampled_from(["dense", "sliced", "transposed"]),
    seed=st.integers(0, 2**16),
)
def test_any_batch(put, variant, T, layout, seed):
    torch.manual_seed(seed)
    E, k, dtype, sm_first = variant
    assert_routing(routing, put(torch.randn(T, E).to(dtype), layout), k, sm_first=sm_first)


def test_metadata(place):
    @given(
        st.sampled_from([1, 5, 40]).flatmap(lambda E: st.tuples(*[st.sampled_from([0, 1, 5, 16, 700])] * E).map(list)),
        st.sampled_from([3, 16]),
        st.booleans(),
    )
    def check(counts, block_m, full):
        E, n_rows = len(counts), sum(counts) + (0 if full else 9)
        data = RoutingData(None, torch.tensor(counts, dtype=torch.int32, device=place), E, 1)
        tiles = [[(b << 16) + e for b, _ in enumerate(range(0, n, block_m))] for e, n in enumerate(counts)]
        blocks = [tile for own in tiles for tile in own]
        got = compute_metadata(data, n_rows, block_m)
        assert got.hist.tolist() == counts
        assert got.offs.tolist() == [sum(counts[:e]) for e in range(E + 1)]
        assert got.offs_sum.shape == () and got.offs_sum == len(blocks)
        assert got.blocks.tolist() == blocks + [-1] * (data.n_blocks(n_rows, block_m) - len(blocks))
        firsts = [sum(map(len, tiles[:e])) for e in range(E + 1)]
        assert got.buffer.dtype == torch.int32
        assert got.buffer.tolist() == counts + got.offs.tolist() + firsts + got.blocks.tolist()

    check()


def test_an_expert_has_as_many_tiles_as_their_numbers_allow():
    data = RoutingData(None, torch.tensor([2**16]), 1, 1)
    assert compute_metadata(data, 2**16, 2).blocks[-1] == (2**15 - 1) << 16
    with pytest.raises(ValueError, match="n_rows, at block_m=2, must be from 0 to 65536, got 65537"):
        compute_metadata(data, 2**16 + 1, 2)


@pytest.mark.parametrize("n_rows, most", [(0, 0), (2, 2), (3, 3), (6, 3), (7, 4)])
def test_n_blocks(n_rows, most):
    assert RoutingData(None, None, 3, 1).n_blocks(n_rows, 4) == most


def test_dense_routing_has_no_metadata():
    assert set(vars(compute_metadata(RoutingData(None, None, 1, 1), 8, 16)).values()) == {None}


def test_errors():
    with pytest.raises(ValueError, match="n_expts_act must be from 1 to 4, got 5"):
        routing(torch.zeros(2, 4), 5)
    with pytest.raises(ValueError, match=r"expt_indx must have shape \[2, 2\], got \[2\]"):
        routing(torch.zeros(2, 4), 2, torch.zeros(2).int())
    with pytest.raises(ValueError, match=r"block_m .* got 0"):
        compute_metadata(routing(torch.zeros(2, 4), 2)[0], 4, 0)
