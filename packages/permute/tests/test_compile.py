"""Compiles the kernels at a model's sizes, for the architecture that `--compile-for` names."""

import re

import pytest
import torch

import moekit_permute as permute

E = 128


def run_every_layout(T, H, K, dtype):
    x, weights = (torch.empty(shape, dtype=dtype, requires_grad=True) for shape in [(T, H), (T * K,)])
    slots, bins = torch.empty(T * K, dtype=torch.int32), torch.full((E,), T * K + 7, dtype=torch.int32)
    for tokens in (
        permute.scatter(permute.gather(x, slots, slots, bins, K), slots, slots, weights, bins, K),
        permute.padded_scatter(
            permute.padded_gather(x, slots, slots, bins, bins, K), slots, slots, weights, bins, bins, K
        ),
        permute.binned_scatter(permute.binned_gather(x, slots, bins, T // 16, K), slots, weights, bins, K),
    ):
        torch.autograd.grad(tokens, (x, weights), torch.empty_like(tokens))


def assert_rows_move_16_bytes_at_a_time(binaries):
    for binary in binaries:
        if binary.name != "_locate_kernel":
            assembly = binary.asm.get("ptx") or binary.asm["amdgcn"]
            assert re.search(r"ld\.global\S*\.v4\.b32|load_dwordx4", assembly), binary.name
            assert re.search(r"st\.global\S*\.v4\.b32|store_dwordx4", assembly), binary.name


@pytest.mark.parametrize(
    ("H", "K", "dtype"), [(2880, 8, torch.bfloat16), (768, 2, torch.float16), (7168, 9, torch.float32)], ids=str
)
def test_every_layout(binaries, H, K, dtype):
    run_every_layout(4096, H, K, dtype)
    assert_rows_move_16_bytes_at_a_time(binaries)


@pytest.mark.parametrize(("S", "dtype"), [(56, torch.float32), (14, torch.int32)], ids=str)
def test_expand_with_scales(binaries, S, dtype):
    x = torch.empty(4096, 7168, dtype=torch.float8_e4m3fn), torch.empty(4096, S, dtype=dtype)
    maps = torch.empty(4096, 8, dtype=torch.int32), torch.empty(9000, dtype=torch.int32)
    permute.expand_to_fused_with_sf(x, 128, *maps, use_tma_aligned_col_major_sf=dtype == torch.int32)
    assert_rows_move_16_bytes_at_a_time(binaries)


@pytest.mark.parametrize("H", [1, 2051])
def test_unaligned_rows_fit_in_registers(binaries, H):
    run_every_layout(4096, H, 1 if H == 1 else 8, torch.float16)


def test_a_new_batch_size_compiles_nothing_beyond_two_size_classes(binaries):
    for T in 2, 4096:
        run_every_layout(T, 2880, 8, torch.bfloat16)
    count = len(binaries)
    for T in 1, 17, 1001:
        run_every_layout(T, 2880, 8, torch.bfloat16)
    assert len(binaries) == count
