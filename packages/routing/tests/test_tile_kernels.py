import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moekit_routing import get_fused_mapping

SIZES = ["exact", "bound", "roomy", "short"]


def lay_out(ids, E, alignment):
    """The slot of each position, and each expert's range."""
    slots, starts, experts = [], [], ids.flatten().tolist()
    for e in range(E):
        starts.append(len(slots))
        slots += [slot for slot, expert in enumerate(experts) if expert == e]
        slots += [-1] * (-len(slots) % alignment)
    return slots, starts, starts[1:] + [len(slots)]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "T, K, E, alignment",
    [
        (0, 2, 3, 1),
        (0, 2, 3, 8),
        (5, 1, 32, 1),
        (100, 6, 9, 24),
        (7, 3, 70, 16),
        pytest.param(30001, 9, 32, 128, marks=pytest.mark.gpu),
    ],
)
def test_mapping(T, K, E, alignment, size, place):
    assert_maps(torch.randint(-E // 2, E + 1, (T, K), device=place), E, alignment, size)


@given(
    variant=st.sampled_from([(1, 1, 4, torch.int16), (3, 9, 24, torch.int64), (8, 60, 1, torch.int32)]),
    T=st.integers(0, 40),
    size=st.sampled_from(SIZES),
    layout=st.sampled_from(["dense", "sliced", "transposed"]),
    seed=st.integers(0, 2**16),
)
def test_any_routing(put, variant, T, size, layout, seed):
    torch.manual_seed(seed)
    K, E, alignment, dtype = variant
    assert_maps(put(torch.randint(-1, E + 1, (T, K), dtype=dtype), layout), E, alignment, size)


def assert_maps(ids, E, alignment, size):
    T, K = ids.shape
    slots, starts, ends = lay_out(ids, E, alignment)
    asked = {"roomy": len(slots) + 600, "short": len(slots) // 2 + 1}.get(size, 0)
    got = get_fused_mapping(ids, E, asked, alignment, force_no_sync=size == "bound")

    length = len(got.pos_to_expert)
    assert length >= len(slots) if size == "bound" else length == (asked or len(slots))
    slots, experts = (slots + [-1] * length)[:length], ids.flatten().tolist()
    positions = {slot: position for position, slot in enumerate(slots)}
    assert all(t.dtype == torch.int32 for t in got[:7]) and got.token_topk_to_pos.shape == (T, K)
    assert got.pos_to_token_topk.tolist() == slots
    assert got.pos_to_token.tolist() == [slot // K for slot in slots]
    assert got.pos_to_expert.tolist() == [-1 if slot < 0 else experts[slot] for slot in slots]
    assert got.token_topk_to_pos.flatten().tolist() == [positions.get(slot, -1) for slot in range(T * K)]
    assert got.expert_start.tolist() == [min(start, length) for start in starts]
    assert got.expert_end.tolist() == [min(end, length) for end in ends]
    assert got.num_tokens_per_expert.equal(got.expert_end - got.expert_start)
    assert got.num_tokens_per_expert_list == (got.num_tokens_per_expert.tolist() if size == "exact" else [])


def test_errors():
    ids = torch.zeros(2, 2).long()
    with pytest.raises(ValueError, match=r"topk_idx must have shape \[T, K\], got \[2\]"):
        get_fused_mapping(ids[0], 4, 0, 1)
    with pytest.raises(ValueError, match=r"num_expanded_tokens .* got -1"):
        get_fused_mapping(ids, 4, -1, 1)
    with pytest.raises(ValueError, match=r"alignment .* got 0"):
        get_fused_mapping(ids, 4, 0, 0)
