"""What the suites run on: the user's settings, the named shapes, and random data."""

from typing import NamedTuple

import torch
from torch import Tensor

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Shape(NamedTuple):
    T: int
    H: int
    I: int
    E: int
    K: int


STANDARD = {
    "fine-7b": Shape(24576, 1536, 256, 128, 8),
    "qwen3-30b": Shape(16384, 2048, 768, 128, 8),
    "qwen3-30b-4k": Shape(4096, 2048, 768, 128, 8),
    "qwen3-next": Shape(16384, 2048, 512, 512, 10),
    "olmoe": Shape(16384, 2048, 1024, 64, 8),
    "gpt-oss-20b": Shape(8192, 2880, 2880, 32, 4),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
    "granite-1b-2k": Shape(2048, 1024, 512, 32, 8),
}
MODELS = {
    "qwen1.5-moe": Shape(16384, 2048, 1408, 60, 4),
    "qwen3-235b": Shape(16384, 4096, 1536, 128, 8),
    "qwen3.5-35b": Shape(24576, 2048, 512, 256, 8),
    "gpt-oss-120b": Shape(24576, 2880, 2880, 128, 4),
    "deepseek-16b": Shape(16384, 2048, 1408, 64, 6),
    "deepseek-236b": Shape(16384, 5120, 1536, 160, 6),
    "deepseek-v3": Shape(24576, 7168, 2048, 256, 8),
    "deepseek-v4-flash": Shape(32768, 4096, 2048, 256, 6),
    "kimi-k2.5": Shape(16384, 7168, 2048, 384, 8),
    "glm-4": Shape(16384, 4096, 1408, 128, 8),
    "glm-5": Shape(24576, 6144, 2048, 256, 8),
    "llama4": Shape(16384, 5120, 8192, 16, 1),
}

_CPU_LIMITS = {"T": 200, "rows": 600, "H": 64, "I": 32, "inner": 32, "outer": 64, "E": 16, "K": 4}
_CPU_LIMITS |= {"layers": 2, "sequences": 2, "length": 32, "heads": 4, "key_heads": 2, "head_width": 16}


class Settings(NamedTuple):
    device: torch.device
    dtype: str
    routing: str
    transposed: bool
    shapes: dict[str, Shape]
    peers: list[str]

    def fit(self, **sizes: int) -> dict[str, int]:
        """`sizes` as they are on a GPU, and cut down on the CPU."""
        return sizes if self.device.type == "cuda" else {name: min(n, _CPU_LIMITS[name]) for name, n in sizes.items()}

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=DTYPES[self.dtype], device=self.device)

    def expert_weights(self, E: int, outer: int, inner: int) -> Tensor:
        """[E, outer, inner], scaled so that a product is as large as its input."""
        weights = self.randn(E, inner, outer).mT if self.transposed else self.randn(E, outer, inner)
        return weights.mul_(inner**-0.5)

    def choices(self, T: int, E: int, K: int, filled: float = 1.0) -> tuple[Tensor, Tensor]:
        """Each token's fp32 weights and int64 ids, [T, K]. A slot has an expert with chance `filled`, else id -1."""
        logits = torch.randn(T, E, device=self.device)
        if self.routing == "skewed":  # of 128 experts, the busiest gets about ten times its share, and some get none
            logits += torch.randn(E, device=self.device)
        scores, ids = logits.topk(K)
        return scores.softmax(-1), ids.where(torch.rand_like(scores) < filled, -1)
