"""`moekit.hf` against the eager code of transformers' own models, in float64."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS

import moekit.hf
from testing.checks import assert_close

H, I, E, K = 32, 16, 4, 2
COUNTS = ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"]


def tiny(name, **extra):
    sizes = {"vocab_size": 64, "hidden_size": H, "intermediate_size": I, "moe_intermediate_size": I, "head_dim": 8}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": K}
    config = AutoConfig.for_model(name, **sizes, num_local_experts=E, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    return AutoModelForCausalLM.from_config(config, **extra)


def compare(module, device="cpu"):
    """With activations of up to about 30, which reach every model's clamps."""
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=1.5)
    x, weights, ids = torch.randn(24, H), torch.rand(24, K), torch.rand(24, E).topk(K).indices
    dy, results = torch.randn(24, H), []
    for implementation, dtype, on in ("moekit", torch.float32, device), ("eager", torch.float64, "cpu"):
        layer = copy.deepcopy(module).to(on, dtype)
        layer.config._experts_implementation_internal = implementation
        leaves = [t.to(on, dtype).detach().requires_grad_() for t in (x, weights)]
        out = layer(leaves[0], ids.to(on), leaves[1])
        results.append([out, *torch.autograd.grad(out, [*leaves, *layer.parameters()], dy.to(out))])
    for got, want in zip(*results, strict=True):
        assert_close(got, want, roundings=64)


@pytest.mark.parametrize("name, verdict", [("qwen3_moe", "fused"), ("gpt_oss", "not fused: it has biases")])
def test_a_layer_on_the_kernels(name, verdict, device):
    model = tiny(name)
    report = moekit.hf.enable(model)
    assert len(report) == 2 and all(text.endswith(verdict) for text in report.values())
    compare(model.get_submodule(next(iter(report))), device)


def test_training_and_generating():
    eager, ours = tiny("qwen3_moe", experts_implementation="eager"), tiny("qwen3_moe", experts_implementation="moekit")
    ours.load_state_dict(eager.state_dict())
    ours.gradient_checkpointing_enable()
    tokens = torch.randint(3, 64, (2, 9))
    for model in ours, eager.double():
        model.train()(tokens, labels=tokens).loss.backward()
    for got, want in zip(ours.parameters(), eager.parameters(), strict=True):
        assert_close(got.grad, want.grad, roundings=64)
    assert torch.equal(*(model.eval().generate(tokens, max_new_tokens=4) for model in (ours, eager)))


def test_a_gate_that_changes_is_probed_again():
    model = tiny("qwen3_moe")
    layer = model.model.layers[0].mlp.experts
    assert moekit.hf.enable(model)["model.layers.0.mlp.experts"] == "fused"
    layer.act_fn = torch.nn.GELU()
    assert moekit.hf.enable(model)["model.layers.0.mlp.experts"].endswith("its gate is not plain SwiGLU")
    compare(layer)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_autocast_and_slots_of_other_ranks(name):
    layer = tiny(name, experts_implementation="moekit").model.layers[0].mlp.experts
    x, weights, ids = torch.randn(6, H), torch.rand(6, K), torch.tensor([[1, E]] * 6)
    got = torch.autocast("cpu", torch.bfloat16)(layer)(x, ids, weights)
    assert got.dtype == torch.float32
    assert_close(got.bfloat16(), layer(x, ids[:, :1], weights[:, :1]), roundings=8)


def test_layers_that_moekit_cannot_take():
    assert {*moekit.hf.enable(tiny("llama4_text")).values()} == {
        "not on moekit: the layer does not use transformers' experts interface"
    }
    model = tiny("qwen3_moe")
    model.model.layers[0].mlp.experts.requires_grad_(False).to(torch.float8_e4m3fn)
    for call in lambda: moekit.hf.enable(model), ALL_FP8_EXPERTS_FUNCTIONS["moekit"]:
        with pytest.raises(NotImplementedError, match="quantised"):
            call()


def families():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(r"@use_experts_implementation.*\nclass (\w+)", path.read_text()):
            yield pytest.param(f"transformers.models.{path.parent.name}.{path.stem}", name, id=name)


def small_config(source):
    """The family's default config that describes its experts, shrunk."""
    kinds = [c for _, c in inspect.getmembers(source, inspect.isclass) if issubclass(c, transformers.PreTrainedConfig)]
    config = next(c for c in (kind() for kind in kinds if not kind.sub_configs) if any(hasattr(c, n) for n in COUNTS))
    vars(config).update(dict.fromkeys(["hidden_size", "moe_hidden_size"], H), swiglu_limits=[7.0])
    vars(config).update(dict.fromkeys(["intermediate_size", "moe_intermediate_size"], I), **dict.fromkeys(COUNTS, E))
    return config


@pytest.mark.slow
@pytest.mark.parametrize("source, name", list(families()))
def test_every_family(source, name):
    source = importlib.import_module(source)
    kind = getattr(source, name)
    compare(kind(small_config(source), **{"layer_idx": 0} if "layer_idx" in inspect.signature(kind).parameters else {}))
