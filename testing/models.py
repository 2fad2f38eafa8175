"""Tiny random models from transformers."""

from transformers import AutoConfig, AutoModelForCausalLM

H, I, E, K = 32, 24, 4, 2


def tiny(name, **extra):
    sizes = {"vocab_size": 64, "hidden_size": H, "intermediate_size": I, "moe_intermediate_size": I, "head_dim": 8}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": K}
    config = AutoConfig.for_model(name, **sizes, num_local_experts=E, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    return AutoModelForCausalLM.from_config(config, **extra)
