"""The grouped_gemm interface."""

import pytest
import torch

from moekit_gemm import backend, gmm
from testing.checks import assert_close

SIZES, ROWS, INNER, OUTER = [0, 70, 1, 0, 140], 220, 72, 48


@pytest.fixture(params=["host", "device"])
def sizes(request, device):
    return torch.tensor(SIZES) if request.param == "host" else torch.tensor(SIZES, dtype=torch.int32, device=device)


def randn(*shape, device):
    return torch.randn(shape, device=device).bfloat16()


def groups(x):
    return x[: sum(SIZES)].split(SIZES)


def products(a, w):
    return torch.cat([*map(torch.mm, groups(a), w), a.new_zeros(ROWS - sum(SIZES), OUTER)])


@pytest.mark.parametrize("trans_b", [False, True])
def test_result_and_gradients(trans_b, sizes, device, family):
    a, dy = randn(ROWS, INNER, device=device), randn(ROWS, OUTER, device=device)
    b = randn(len(SIZES), *((OUTER, INNER) if trans_b else (INNER, OUTER)), device=device)
    exact = [t.double().requires_grad_() for t in (a, b)]
    want = products(exact[0], exact[1].mT if trans_b else exact[1])
    got = gmm(a.requires_grad_(), b.requires_grad_(), sizes, trans_b)
    want.backward(dy.double())
    got.backward(dy)
    assert_close(got, want)
    assert_close(a.grad, exact[0].grad)
    assert_close(b.grad, exact[1].grad)
    plain = backend.gmm(a, b, sizes, trans_b=trans_b)
    assert torch.equal(plain, got) and not plain.requires_grad


@pytest.mark.parametrize("margin", [0, 3, 8])
def test_c_is_overwritten_and_nothing_around_it(margin, sizes, device, family):
    a, dy = randn(ROWS, INNER, device=device), randn(ROWS, OUTER, device=device)
    w = randn(len(SIZES), INNER, OUTER, device=device)
    dw = torch.stack([x.T @ y for x, y in zip(groups(a.double()), groups(dy.double()), strict=True)])
    for b, trans_a, want in (w, False, products(a.double(), w.double())), (dy, True, dw):
        frame = a.new_ones([n + 2 * margin for n in want.shape])
        c = frame[tuple(slice(margin, margin + n) for n in want.shape)]
        assert backend.gmm(a, b, sizes, trans_a, c=c) is c
        assert_close(c, want)
        c.fill_(1)
        assert (frame == 1).all()


def test_c_may_be_an_input(device, family):
    a, w, sizes = randn(64, 528, device=device), randn(2, 528, 528, device=device), torch.tensor([30, 34])
    want = torch.cat(list(map(torch.mm, a.double().split([30, 34]), w.double().mT)))
    assert backend.gmm(a, w, sizes, trans_b=True, c=a) is a
    assert_close(a, want)
    with pytest.raises(RuntimeError, match="single memory location"):
        backend.gmm(a, w, sizes, c=a.new_zeros(1, 528).expand(64, 528))


@pytest.mark.gpu
def test_device_sizes_need_no_sync_and_end_at_the_last_row(device, family):
    a, w = randn(ROWS, INNER, device=device), randn(2, INNER, OUTER, device=device)
    sizes, graph = torch.tensor([1, 1], device=device), torch.cuda.CUDAGraph()
    gmm(a, w, sizes)
    with torch.cuda.graph(graph):
        got = gmm(a, w, sizes)
    sizes.copy_(torch.tensor([70, 2**40]))
    graph.replay()
    assert_close(got, torch.cat([a[:70].double() @ w[0].double(), a[70:].double() @ w[1].double()]))


def test_cpu_tensors():
    a, w = torch.randn(ROWS, INNER), torch.randn(len(SIZES), INNER, OUTER)
    assert_close(backend.gmm(a, w, torch.tensor(SIZES)), products(a.double(), w.double()), roundings=2)
    assert_close(backend.gmm(a, a, torch.tensor([ROWS]), trans_a=True)[0], a.double().T @ a.double(), roundings=2)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"batch_sizes": torch.tensor([5, -1])}, "must not be negative, got -1 for group 1"),
        ({"batch_sizes": torch.tensor([3, 2])}, "at most the 4 rows of a, got 5"),
        ({"batch_sizes": torch.tensor([4])}, r"b must have shape \[1, 8, out\]"),
        ({"trans_a": True, "trans_b": True}, "cannot both be set"),
        ({"trans_a": True}, r"b must have shape \[4, out\]"),
        ({"c": torch.zeros(3, 6)}, r"c must have shape \[4, 6\]"),
    ],
)
def test_bad_arguments(change, message):
    good = {"a": torch.zeros(4, 8), "b": torch.zeros(2, 8, 6), "batch_sizes": torch.tensor([1, 3])}
    with pytest.raises(ValueError, match=message):
        backend.gmm(**good | change)
