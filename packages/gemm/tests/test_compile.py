"""Compiles every product at a model's sizes, for the architecture that `--compile-for` names."""

import os
import re
from functools import partial

import pytest
import torch

from moekit_gemm import Gate, grouped_mm, products
from moekit_gemm.auxiliary import offsets_of
from moekit_gemm.gather import Gather
from moekit_gemm.job import Terms


def empty(*shape, dtype=torch.bfloat16, transposed=False):
    return (
        torch.empty(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
        if transposed
        else torch.empty(shape, dtype=dtype)
    )


def all_products(T, H, I, E=8, K=2, dtype=torch.bfloat16, transposed=False):
    x, (offsets, tokens) = empty(T, H, dtype=dtype), rows(T, E, K)
    gate_up, down = (empty(E, *shape, dtype=dtype, transposed=transposed) for shape in [(2 * I, H), (H, I)])
    products.multiply_and_gate(x, gate_up.mT, offsets, tokens, Gate(), keep=False)
    a, h = products.multiply_and_gate(x, gate_up.mT, offsets, tokens, Gate(), keep=True)
    products.multiply(a, down.mT, offsets)
    products.gate_gradient(x, down, offsets, tokens, Gate(), h, torch.empty(T * K), (True, True, True))
    products.multiply(h, gate_up, offsets)
    products.weight_gradient(x, a, offsets, tokens, down)
    products.weight_gradient(x, h, offsets, tokens, gate_up.mT)


def rows(T, E, K):
    return torch.empty(E + 1, dtype=torch.int32), Gather(torch.empty(T * K, dtype=torch.int32), K)


def products_among(binaries):
    return [binary for binary in binaries if binary.name not in ("_zeros_kernel", "_add_up_kernel")]


@pytest.mark.parametrize(
    "options",
    [
        {"T": 8192, "H": 2048, "I": 768},
        pytest.param(
            {"T": 8192, "H": 2880, "I": 2880, "dtype": torch.float16, "transposed": True}, marks=pytest.mark.slow
        ),
    ],
    ids=["usual", "fp16 transposed"],
)
def test_products_use_the_tensor_cores(binaries, options):
    all_products(**options)
    assert len(products_among(binaries)) >= 6
    for binary in products_among(binaries):
        assert re.search(r"mma\.sync|wgmma\.mma|tcgen05\.mma|v_mfma", binary.asm.get("ptx") or binary.asm["amdgcn"])


GPT_OSS = Gate(alpha=1.702, beta=1.0, clamp=7.0, interleaved=True)


@pytest.mark.parametrize(
    "gate, options",
    [
        (GPT_OSS, {"transposed", "bias", "factors"}),
        (GPT_OSS, {"transposed", "bias", "factors", "narrow"}),
        (GPT_OSS, {"fp32", "bias", "factors"}),
        pytest.param(Gate("relu2"), {"fp16", "factors"}, marks=pytest.mark.slow),
        pytest.param(Gate("relu2"), {"fp16", "factors", "narrow"}, marks=pytest.mark.slow),
        pytest.param(Gate("gelu"), {"sorted", "separate", "bias"}, marks=pytest.mark.slow),
        pytest.param(Gate("gelu_tanh", clamp=7.0, clamp_after=True), set(), marks=pytest.mark.slow),
    ],
    ids=["gpt-oss", "narrow gpt-oss", "fp32", "relu2", "narrow relu2", "sorted", "clamp after"],
)
def test_gates_and_terms(binaries, gate, options):
    T, H, I, E = 8192, 2048, 2880 if "narrow" in options else 768, 8
    dtype = torch.float32 if "fp32" in options else torch.float16 if "fp16" in options else torch.bfloat16
    new = partial(empty, dtype=dtype)
    offsets, tokens = rows(T, E, 1)
    gather, x, width = None if "sorted" in options else tokens, new(T, H), gate.parts * I

    def weights(*shape):
        return new(E, *shape, transposed="transposed" in options)

    more = (new(T, 16), weights(width, 16).mT) if "factors" in options else ()
    terms = Terms(new(E, width) if "bias" in options else None, *more)
    w, up = (weights(I, H).mT, weights(I, H).mT) if "separate" in options else (weights(width, H).mT, None)
    products.multiply_and_gate(x, w, offsets, gather, gate, keep=True, terms=terms, up=up)
    terms = Terms(None, *more and (new(T, 16), weights(16, I)))
    products.gate_gradient(x, weights(H, I), offsets, gather, gate, new(T, width), torch.empty(T), (True,) * 3, terms)
    assert len(products_among(binaries)) == 2


@pytest.mark.parametrize("rank", [16, 64])
def test_narrow_products_take_the_portable_kernels(binaries, rank):
    x, a, (offsets, tokens) = empty(8192, 2048), empty(8, rank, 2048), rows(8192, 8, 2)
    products.weight_gradient(x, products.multiply(x, a.mT, offsets, tokens), offsets, tokens, a.mT)
    products.multiply(x, a[:, :1].mT, offsets, tokens, torch.empty(16384, 1))
    assert [binary.name for binary in binaries] == ["rows_kernel", "weights_kernel", "rows_kernel"]


@pytest.mark.parametrize("gate, H, I", [(GPT_OSS, 2880, 2880), (Gate("relu2"), 2051, 1000)], ids=["gpt-oss", "odd"])
def test_decode_with_other_gates_and_biases(binaries, gate, H, I):
    gate_up, down, biases = empty(8, H, gate.parts * I), empty(8, I, H), (empty(8, gate.parts * I), empty(8, H))
    for T in 1, 64:
        products.decode(empty(T, H), gate_up, down, torch.empty(T, 4, dtype=torch.int64), gate, biases)
    assert len(binaries) == 4


@pytest.mark.slow
def test_portable_tiles_for_few_rows(binaries, monkeypatch):
    monkeypatch.setenv("MOEKIT_TARGET", os.environ["MOEKIT_TARGET"] + ",portable")
    for T in 16, 200:
        all_products(T, H=2048, I=768)
    assert {binary.name for binary in products_among(binaries)} == {"rows_kernel", "weights_kernel"}


@pytest.mark.parametrize("options", [{"H": 2048, "dtype": torch.float32}, {"H": 2051}], ids=["fp32", "unaligned"])
def test_other_inputs_take_the_portable_kernels(binaries, options):
    all_products(T=8192, I=768, **options)
    assert {binary.name for binary in products_among(binaries)} == {"rows_kernel", "weights_kernel"}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "dtype, sizes", [(torch.bfloat16, (1, 2, 16)), (torch.float16, (33, 64)), (torch.float32, (1,))]
)
def test_decode_compiles_once_for_each_product(binaries, transposed, dtype, sizes):
    w = torch.empty(8, 2048, 2048, dtype=dtype)
    w = w.mT if transposed else w
    for T in sizes:
        products.decode(w[0, :T].contiguous(), w, w[:, :1024], torch.empty(T, 8, dtype=torch.int64), Gate())
    assert len(binaries) == 2


def test_a_new_batch_size_compiles_nothing(binaries):
    w, offsets = torch.empty(8, 512, 512, dtype=torch.bfloat16), torch.empty(9, dtype=torch.int32)
    for count in 1024, 1025, 4001:
        grouped_mm(torch.empty(count, 512, dtype=torch.bfloat16), w, offsets)
    assert len(binaries) == 1


def test_sizes_become_offsets_on_the_device(binaries):
    offsets_of(torch.empty(8, dtype=torch.int64))
    assert len(binaries) == 1
