"""Compiles the kernels at a model's sizes, for the architecture that `--compile-for` names."""

import re

import pytest
import torch

from moekit_reduce import reduce_fused


def arguments(T, H, K, dtype=torch.bfloat16):
    return torch.empty(T * K, H, dtype=dtype), torch.empty(T, K), torch.empty(T, K, dtype=torch.int32)


@pytest.mark.parametrize(
    ("H", "K", "dtype"), [(2880, 8, torch.bfloat16), (768, 2, torch.float16), (7168, 9, torch.float32)], ids=str
)
def test_rows_move_16_bytes_at_a_time(binaries, H, K, dtype):
    y, weights, row_of_slot = arguments(4096, H, K, dtype)
    reduce_fused(y, None, row_of_slot)
    reduce_fused((y, torch.empty(len(y))), weights, row_of_slot, "e4m3", torch.empty(1))
    out = reduce_fused(y.requires_grad_(), weights.requires_grad_(), row_of_slot)
    torch.autograd.grad(out, (y, weights), torch.empty_like(out))
    for binary in binaries:
        if binary.name != "_claim_rows_kernel":
            assembly = binary.asm.get("ptx") or binary.asm["amdgcn"]
            assert re.search(r"ld\.global\S*\.v4\.b32|load_dwordx4", assembly), binary.name


def test_unaligned_rows_fit_in_registers(binaries):
    y, weights, row_of_slot = arguments(4096, 2051, 8)
    out = reduce_fused(y.requires_grad_(), weights.requires_grad_(), row_of_slot)
    torch.autograd.grad(out, (y, weights), torch.empty_like(out))


@pytest.mark.parametrize(
    ("rows", "weights"), [(torch.float64, torch.bfloat16), (torch.float16, torch.float64)], ids=str
)
def test_mixed_dtypes_and_wide_indices(binaries, rows, weights):
    y, _, row_of_slot = arguments(4096, 768, 40, rows)
    inputs = y.requires_grad_(), torch.empty(4096, 40, dtype=weights, requires_grad=True)
    torch.autograd.grad(reduce_fused(*inputs, row_of_slot.long()).sum(), inputs)


@pytest.mark.parametrize(
    "H, K, dtype", [(2048, 10, torch.bfloat16), (2051, 8, torch.float32), (768, 16, torch.float64)]
)
def test_a_few_tokens_fit_in_registers(binaries, H, K, dtype):
    reduce_fused(*arguments(3, H, K, dtype))
    assert len(binaries) == 1


def test_e4m3_is_rounded_once(binaries):
    reduce_fused(*arguments(4096, 2048, 8), "e4m3")
    assert "e4m3x2.f16x2" not in binaries[0].asm.get("ptx", "")


def test_a_new_batch_size_compiles_nothing_beyond_two_size_classes(binaries):
    for T in 1, 16, 1001, 4096:
        reduce_fused(*arguments(T, 2048, 8))
    assert len(binaries) == 2
