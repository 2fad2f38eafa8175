from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moekit_routing import exclusive_cumsum, histogram, inclusive_cumsum, round_up, sort

INTS = [torch.int16, torch.int32, torch.int64]
LARGE = pytest.mark.gpu


def assert_sorts(x, end_bit):
    numbers = x.tolist()
    order = sorted(range(len(x)), key=lambda i: numbers[i] if end_bit is None else numbers[i] % 2**end_bit)
    values, indices = sort(x, end_bit)
    assert values.dtype == indices.dtype == x.dtype
    assert indices.tolist() == order and values.tolist() == [numbers[i] for i in order]


def assert_counts(x, max_val):
    counts = histogram(x, max_val)
    assert counts.dtype == torch.int32
    assert counts.long().equal((x[..., None] == torch.arange(max_val, device=x.device)).sum(-2))


@pytest.mark.parametrize(
    "N, dtype, end_bit",
    [
        (0, torch.int32, None),
        (1, torch.int32, 1),
        (9, torch.int32, 0),
        (1100, torch.int32, 7),
        (60, torch.int64, 12),
        (60, torch.int32, 31),
        *((60, dtype, None) for dtype in INTS),
        pytest.param(2**15, torch.int16, None, marks=LARGE),
        *(pytest.param(300001, dtype, bits, marks=LARGE) for dtype in INTS[1:] for bits in (7, None)),
    ],
    ids=str,
)
def test_sort(N, dtype, end_bit, place):
    limits = torch.iinfo(dtype)
    pool = torch.randint(limits.min, limits.max, (N // 3 + 1,)).tolist() + [limits.min, limits.max, -1, 0]
    x = torch.tensor(pool, dtype=dtype)[torch.randint(len(pool), (2 * N,))].to(place)[::2]
    assert_sorts(x, end_bit)


@pytest.mark.parametrize(
    "shape, max_val",
    [((0,), 3), ((0, 5), 3), ((2, 0), 3), ((7,), 1), ((2500,), 128), ((3, 1025), 5), ((2, 300), 5000)],
)
@pytest.mark.parametrize("dtype", [torch.int16, torch.int64], ids=str)
def test_histogram(shape, max_val, dtype, place):
    assert_counts(torch.randint(-2, max_val + 2, shape, dtype=dtype, device=place), max_val)


@given(
    variant=st.sampled_from([(torch.int16, None), (torch.int32, 7), (torch.int64, 12)]),
    N=st.integers(0, 300),
    spread=st.integers(1, 2**15),
    layout=st.sampled_from(["dense", "sliced", "transposed"]),
    seed=st.integers(0, 2**16),
)
def test_sort_of_any_keys(put, variant, N, spread, layout, seed):
    torch.manual_seed(seed)
    dtype, end_bit = variant
    assert_sorts(put(torch.randint(-spread, spread, (N,), dtype=dtype), layout), end_bit)


@given(
    shape=st.tuples(st.integers(0, 2100)) | st.tuples(st.integers(0, 3), st.integers(0, 1100)),
    max_val=st.sampled_from([1, 5, 128]),
    dtype=st.sampled_from(INTS),
    layout=st.sampled_from(["dense", "sliced", "transposed"]),
    seed=st.integers(0, 2**16),
)
def test_histogram_of_any_values(put, shape, max_val, dtype, layout, seed):
    torch.manual_seed(seed)
    assert_counts(put(torch.randint(-2, max_val + 2, shape, dtype=dtype), layout), max_val)


@pytest.mark.gpu
def test_histogram_past_2_to_the_31_elements(device):
    x = torch.zeros(3, 2**30, dtype=torch.int16, device=device)
    x[2, -5:] = 1
    assert histogram(x, 2).tolist() == [[2**30, 0], [2**30, 0], [2**30 - 5, 5]]


@given(st.lists(st.integers(0, 999), max_size=20), st.sampled_from(INTS), st.integers(1, 130))
def test_cumsums_and_round_up(numbers, dtype, multiple):
    x, totals = torch.tensor(numbers, dtype=dtype), list(accumulate(numbers, initial=0))
    results = inclusive_cumsum(x, 0), exclusive_cumsum(x.expand(2, -1), 1), round_up(x, multiple)
    assert all(result.dtype == dtype for result in results) and x.tolist() == numbers
    assert results[0].tolist() == totals[1:]
    assert results[1].tolist() == [totals[:-1]] * 2
    assert all(
        up % multiple == 0 and 0 <= up - n < multiple for n, up in zip(numbers, results[2].tolist(), strict=True)
    )


@pytest.mark.parametrize(
    "op, shape, argument, message",
    [
        (sort, (2**15 + 1,), None, "length of x.*int16.* got 32769"),
        (sort, (3,), 17, "end_bit must be from 0 to 16, got 17"),
        (sort, (3, 2), None, r"x must have shape \[N\], got \[3, 2\]"),
        (histogram, (1, 2, 3), 4, r"x must have shape .* got \[1, 2, 3\]"),
        (histogram, (3,), 0, "max_val .* got 0"),
        (histogram, (3,), 2**20 + 1, "max_val must be from 1 to 1048576"),
        (inclusive_cumsum, (3, 2), 0, "dim must be 1 .* got 0"),
        (round_up, (3,), 0, "value .* got 0"),
    ],
)
def test_errors(op, shape, argument, message):
    with pytest.raises(ValueError, match=message):
        op(torch.zeros(shape, dtype=torch.int16), argument)
