"""A few layers of a transformers model, training and generating, beside transformers' default experts."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moekit.bench.report import Record, Table, progress
from moekit.bench.switch import Switch
from moekit.bench.workload import DTYPES, STANDARD, Settings

LAYERS = 4
VOCABULARY = 1024  # the real one's head would swamp so few layers
PROMPT, NEW_TOKENS, BATCHES = 16, 16, (1, 16)
MODELS = {  # transformers' name, sequences, and the attention's heads, key heads and width
    "qwen3-30b": ("qwen3_moe", 8, 32, 4, 128),
    "gpt-oss-20b": ("gpt_oss", 4, 64, 8, 64),  # its eager attention keeps every score: 8 sequences would fill 80 GB
}


def suite(settings: Settings) -> Iterator[Table]:
    for case, (_, sequences, *_) in MODELS.items():
        _, H, I, E, K = STANDARD[case]
        sizes = settings.fit(layers=LAYERS, sequences=sequences, length=2048, H=H, I=I, E=E, K=K)
        yield Table(case, sizes, _measure(settings, case, **sizes))


def configure(settings: Settings, case: str, layers: int, H: int, I: int, E: int, K: int) -> Any:
    from transformers import AutoConfig  # optional

    name, _, heads, key_heads, width = MODELS[case]
    heads, key_heads, width = settings.fit(heads=heads, key_heads=key_heads, head_width=width).values()
    sizes = {"hidden_size": H, "intermediate_size": I, "num_local_experts": E, "num_experts_per_tok": K}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": width}
    if name == "qwen3_moe":
        sizes |= {"moe_intermediate_size": I, "norm_topk_prob": True}
    no_special_tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    return AutoConfig.for_model(name, num_hidden_layers=layers, vocab_size=VOCABULARY, **sizes, **no_special_tokens)


def build(settings: Settings, config: Any) -> Any:
    """A random model whose tokens spread over the experts."""
    from transformers import AutoModelForCausalLM  # optional

    with settings.device:
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPES[settings.dtype])
    # Beside the usual small embeddings, attention's averages would make all tokens alike.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    return model


def _measure(settings: Settings, case: str, sequences: int, length: int, **sizes: int) -> list[Record]:
    progress(f"model, {case}: compiling and checking")
    model = build(settings, configure(settings, case, **sizes))
    switch, parameters = Switch(settings, model.config), list(model.parameters())
    tokens = torch.randint(VOCABULARY, (sequences, length), device=settings.device)
    experts = model.model.layers[-1].mlp.experts
    remark = switch.check(experts, partial(model, tokens, use_cache=False))

    def step() -> tuple[Tensor, ...]:
        return torch.autograd.grad(model(tokens, labels=tokens, use_cache=False).loss, parameters)

    progress(f"model, {case}: timing")
    model.train()
    records = switch.time("training step", step, note=f"{remark}; attention is {model.config._attn_implementation}")
    model.eval()
    for batch in BATCHES:
        prompt = torch.randint(VOCABULARY, (batch, PROMPT), device=settings.device)
        switch.check(experts, partial(model, prompt[:, :1], use_cache=False), gradients=False)
        options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": NEW_TOKENS, "do_sample": False}
        records += switch.time(f"generate {batch} x {NEW_TOKENS}", partial(model.generate, prompt, **options))
    return records
