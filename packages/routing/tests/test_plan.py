import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moekit_routing import plan
from moekit_routing._plan import plan_reference


def assert_plans(got, ids, E):
    """`got` is what dealing the slots out to a list per expert gives."""
    runs = [[] for _ in range(E)]
    for slot, expert in enumerate(ids.flatten().tolist()):
        if 0 <= expert < E:
            runs[expert].append(slot)
    slots = [slot for run in runs for slot in run]
    rows = {slot: row for row, slot in enumerate(slots)}
    assert all(t.dtype == torch.int32 and t.device == ids.device for t in got)
    assert got.counts.tolist() == [len(run) for run in runs]
    assert got.offsets[0] == 0 and got.offsets.diff().equal(got.counts)
    assert got.slot_of_row.tolist() == slots + [-1] * (ids.numel() - len(slots))
    assert got.row_of_slot.shape == ids.shape
    assert got.row_of_slot.flatten().tolist() == [rows.get(slot, -1) for slot in range(ids.numel())]


@pytest.mark.parametrize(
    "T, K, E",
    [(0, 4, 8), (5, 0, 8), (1, 1, 1), (8, 8, 128), (13, 5, 3), (128, 8, 60), (205, 5, 33), (513, 8, 4096)],
)
def test_sizes_around_each_change_of_method(T, K, E, device):
    ids = torch.randint(-1, E + 1, (T, K), device=device)
    assert_plans(plan(ids, E), ids, E)


@given(
    variant=st.sampled_from([(1, torch.int16), (7, torch.int64), (60, torch.int32), (384, torch.int32)]),
    T=st.integers(0, 90),
    K=st.integers(1, 10),
    dropped=st.floats(0, 1),
    layout=st.sampled_from(["dense", "sliced", "transposed"]),
    seed=st.integers(0, 2**16),
)
def test_any_routing(put, variant, T, K, dropped, layout, seed):
    torch.manual_seed(seed)
    E, dtype = variant
    ids = (torch.rand(T, K) ** (1 + seed % 3) * E).to(dtype).masked_fill(torch.rand(T, K) < dropped, -1)
    assert_plans(plan(ids := put(ids, layout), E), ids, E)


@pytest.mark.parametrize("N", [40, 1100])
@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
def test_ids_out_of_range_are_in_no_row(N, dtype, device):
    limits = torch.iinfo(dtype)  # the halves of the limits are 0 and 1 in a narrower type
    choices = torch.tensor([0, 3, -1, 4, 32, limits.max, limits.min, limits.min // 2, limits.max // 2 + 2], dtype=dtype)
    ids = choices[torch.randint(len(choices), (N,))].to(device)
    assert_plans(plan(ids, 4), ids, 4)


@pytest.mark.parametrize("expert", [-1, 0, 4])
def test_every_slot_alike(expert, device):
    ids = torch.tensor(expert, device=device).expand(550, 2)
    assert_plans(plan(ids, 5), ids, 5)


def test_views(device):
    wide = torch.randint(6, (3, 7, 5), device=device)
    for ids in (wide[..., 1:3], wide.mT, wide.flatten()[1:], wide[0, 0, 0]):
        assert_plans(plan(ids, 6), ids, 6)


def test_table_taller_than_one_step_of_the_scan(device, monkeypatch):
    monkeypatch.setattr("moekit_routing._sort.scan_tile", lambda tiles: (2, 1024, 4))
    ids = torch.randint(-1, 9, (4100,), device=device) * 300
    assert_plans(plan(ids, 2049), ids, 2049)


@pytest.mark.gpu
@pytest.mark.parametrize("N, E", [(32768, 128), (131072, 128), (131073, 8), (600001, 512), (70000, 4096)])
def test_large(N, E, device):
    ids = (torch.rand(N, device=device) ** 3 * (E + 2)).int() - 1
    assert_plans(plan(ids, E), ids, E)


@pytest.mark.gpu
def test_more_tiles_than_65535(device):
    ids = torch.randint(-1, 8, (2**25 + 2**20,), dtype=torch.int32, device=device)
    assert all(map(torch.equal, plan(ids, 8), plan_reference(ids, 8)))


@pytest.mark.parametrize(
    "ids, E, error, message",
    [
        (torch.zeros(3), 4, TypeError, "ids must have dtype .*float32"),
        (torch.zeros(3).int(), 0, ValueError, "num_experts .* got 0"),
        (torch.zeros(3).int(), 4097, ValueError, "num_experts .* got 4097"),
        (torch.zeros(3).int(), 4.0, TypeError, "num_experts .* got 4.0"),
        (torch.zeros(1).int().expand(2**31), 4, ValueError, "number of ids .* got 2147483648"),
    ],
)
def test_errors(ids, E, error, message):
    with pytest.raises(error, match=message):
        plan(ids, E)
