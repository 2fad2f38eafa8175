"""Compiles every product at a model's sizes, for the architecture that `--compile-for` names."""

import os
import re

import pytest
import torch

from moekit_gemm import grouped_mm, products
from moekit_gemm.counters import offsets_of
from moekit_gemm.gates import GATES
from moekit_gemm.gather import Gather


def all_products(T, H, I, E=8, K=2, dtype=torch.bfloat16, transposed=False):
    def experts(rows, columns):
        return (
            torch.empty(E, columns, rows, dtype=dtype).mT if transposed else torch.empty(E, rows, columns, dtype=dtype)
        )

    x, gate_up, down = torch.empty(T, H, dtype=dtype), experts(2 * I, H), experts(H, I)
    offsets, tokens = torch.empty(E + 1, dtype=torch.int32), Gather(torch.empty(T * K, dtype=torch.int32), K)
    gate = GATES["swiglu"]
    products.multiply_and_gate(x, gate_up.mT, offsets, tokens, gate, keep=False)
    a, h = products.multiply_and_gate(x, gate_up.mT, offsets, tokens, gate, keep=True)
    products.multiply(a, down.mT, offsets)
    products.gate_gradient(x, down, offsets, tokens, gate, h, torch.empty(T * K), (True, True, True))
    products.multiply(h, gate_up, offsets)
    products.weight_gradient(x, a, offsets, tokens, down)
    products.weight_gradient(x, h, offsets, tokens, gate_up.mT)


def products_among(binaries):
    return [binary for binary in binaries if binary.name not in ("_zeros_kernel", "_add_up_kernel")]


@pytest.mark.parametrize(
    "options",
    [
        {"T": 8192, "H": 2048, "I": 768},
        {"T": 8192, "H": 2880, "I": 2880, "dtype": torch.float16, "transposed": True},
    ],
    ids=["usual", "fp16 transposed"],
)
def test_products_use_the_tensor_cores(binaries, options):
    all_products(**options)
    assert len(products_among(binaries)) >= 6
    for binary in products_among(binaries):
        assert re.search(r"mma\.sync|wgmma\.mma|tcgen05\.mma|v_mfma", binary.asm.get("ptx") or binary.asm["amdgcn"])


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
        products.decode(w[0, :T].contiguous(), w, w[:, :1024], torch.empty(T, 8, dtype=torch.int64), GATES["swiglu"])
    assert len(binaries) == 2


def test_a_new_batch_size_compiles_nothing(binaries):
    w, offsets = torch.empty(8, 512, 512, dtype=torch.bfloat16), torch.empty(9, dtype=torch.int32)
    for rows in 1024, 1025, 4001:
        grouped_mm(torch.empty(rows, 512, dtype=torch.bfloat16), w, offsets)
    assert len(binaries) == 1


def test_sizes_become_offsets_on_the_device(binaries):
    offsets_of(torch.empty(8, dtype=torch.int64))
    assert len(binaries) == 1
