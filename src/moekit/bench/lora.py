"""A training step of PEFT's LoRA on one frozen MoE block with its router, beside transformers' default experts."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from moekit.bench import model
from moekit.bench.report import Table, progress
from moekit.bench.switch import Switch
from moekit.bench.workload import STANDARD, Settings

MODEL, RANK, TOKENS = "qwen3-30b", 16, (4096, 16384)


def suite(settings: Settings) -> Iterator[Table]:
    from peft import LoraConfig, get_peft_model  # optional

    _, H, I, E, K = STANDARD[MODEL]
    sizes = settings.fit(H=H, I=I, E=E, K=K)
    config = model.configure(settings, MODEL, layers=1, **sizes)
    block = model.build(settings, config).model.layers[0].mlp
    switch = Switch(settings, block.experts.config)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    # PEFT's usual start, with b at zero, would leave a's gradient at zero and unchecked.
    get_peft_model(block, LoraConfig(r=RANK, target_modules=[], target_parameters=targets, init_lora_weights=False))

    for T in dict.fromkeys(settings.fit(T=T)["T"] for T in TOKENS):
        progress(f"lora, {T} tokens")
        x, dy = settings.randn(1, T, sizes["H"]).requires_grad_(), settings.randn(1, T, sizes["H"])
        remark = switch.check(block.experts, partial(block, x))
        step = partial(_step, block, [x, *(p for p in block.parameters() if p.requires_grad)], dy)
        yield Table(MODEL, {"T": T, **sizes, "rank": RANK}, switch.time("training step", step, 0.15, remark))


def _step(block: nn.Module, leaves: list[Tensor], dy: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(block(leaves[0]), leaves, dy)
