"""PEFT's LoRA on moekit, against plain PEFT on the model's eager code in float64."""

import copy
import re
import runpy
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora.layer import ParamWrapper
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from moekit.hf import lora
from testing.checks import assert_close
from testing.models import E, H, I, tiny

ROOT = Path(__file__).parents[1]
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
TOKENS = torch.arange(3, 21).view(2, 9)


def config(targets=BOTH, r=3, **options):
    options = {"lora_alpha": 5, "target_modules": [], "init_lora_weights": False} | options
    return LoraConfig(r=r, target_parameters=targets, **options)


def adapted(name="qwen3_moe", targets=BOTH, **options):
    return get_peft_model(tiny(name, experts_implementation="moekit"), config(targets, **options))


def plain(model):
    model = copy.deepcopy(model).to("cpu", torch.float64)
    model.set_experts_implementation("eager")
    return model


def compare(model):
    results = []
    for m in model, plain(model):
        out = m(TOKENS.to(m.device), labels=TOKENS.to(m.device), use_cache=False)
        trained = [p for p in m.parameters() if p.requires_grad]
        if trained:
            out.loss.backward()
        results.append([out.logits, *(p.grad for p in trained)])
        m.zero_grad()
    for got, want in zip(*results, strict=True):
        assert_close(got, want, roundings=64)


@contextmanager
def merging_forbidden(model):
    """Fails if PEFT puts a merged copy in the place of one of `model`'s parameters."""
    register, modules = nn.utils.parametrize.register_parametrization, set(model.modules())

    def checked(module, *rest):
        assert module not in modules
        return register(module, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.utils.parametrize, "register_parametrization", checked)
        yield


@pytest.mark.parametrize("targets", [BOTH, BOTH[:1], BOTH[1:]], ids=["both", "gate_up", "down"])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_gradients(name, targets):
    model = adapted(name, targets, use_rslora=True)
    with merging_forbidden(model):
        compare(model)


class Shapes(TorchDispatchMode):
    """Gathers the shape of every new tensor."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if all(result.alias_info is None for result in op._schema.returns):  # neither a view nor in place
            self.seen |= {tuple(sorted(t.shape)) for t in tree_leaves(out) if isinstance(t, torch.Tensor)}
        return out


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_the_kernels_make_nothing_the_size_of_a_weight(name, device):
    model = adapted(name).to(device)
    for m, copies in (model, False), (plain(model), True):
        with Shapes() as shapes:
            m(TOKENS.to(m.device)).logits.sum().backward()
        assert bool(shapes.seen & {(E, H, 2 * I), (E, I, H)}) == copies
    model.zero_grad()
    compare(model)


def test_a_gate_that_is_not_fused():
    model = adapted()
    model.base_model.model.model.layers[0].mlp.experts.get_base_layer().act_fn = nn.Mish()
    with merging_forbidden(model):
        compare(model)


@pytest.mark.parametrize("name, other", [("qwen3_moe", "gate.weight"), ("gpt_oss", "experts.down_proj_bias")])
def test_adapters_on_other_parameters(name, other):
    compare(adapted(name, [*BOTH, other], target_modules=["q_proj"]))


def test_all_linear_reaches_the_experts():
    model = adapted(targets=None, target_modules="all-linear")
    assert any(isinstance(m, ParamWrapper) and m.parameter_name == "down_proj" for m in model.modules())
    compare(model)


def test_several_adapters():
    model = adapted()
    model.add_adapter("other", config(r=5))
    for active in ["other"], ["default", "other"]:
        model.base_model.set_adapter(active)
        with merging_forbidden(model):
            compare(model)


def test_disabled_and_merged_adapters():
    model = adapted()
    want = plain(model)(TOKENS).logits
    with model.disable_adapter():
        compare(model)
        assert not torch.allclose(model(TOKENS).logits.double(), want, atol=1e-5)
    model.merge_adapter()
    assert_close(model(TOKENS).logits, want, roundings=64)
    model.unmerge_adapter()
    compare(model)
    assert_close(model.merge_and_unload()(TOKENS).logits, want, roundings=64)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model = adapted().train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with merging_forbidden(model):
        compare(model)


@pytest.mark.parametrize("autocast", [False, True])
def test_fp32_adapters_in_bf16_work(autocast):
    model = get_peft_model(tiny("qwen3_moe", experts_implementation="moekit").bfloat16(), config())
    x, weights, ids = torch.randn(24, H).bfloat16(), torch.rand(24, 2), torch.rand(24, E).topk(2).indices
    results = []
    for m in model.float() if autocast else model, plain(model):
        layer = m.base_model.model.model.layers[0].mlp.experts
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            out = layer(x.to(m.dtype), ids, weights)
        results.append(torch.autograd.grad(out.sum(), [p for p in layer.parameters() if p.requires_grad]))
    for got, want in zip(*results, strict=True):
        assert got.dtype == torch.float32
        assert_close(got.bfloat16(), want, roundings=16)


def test_generating():
    model = adapted().eval()
    with merging_forbidden(model):
        assert torch.equal(*(m.generate(TOKENS, max_new_tokens=4) for m in (model, plain(model))))


@pytest.mark.slow
def test_one_graph():
    model = adapted()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(TOKENS, use_cache=False).logits, plain(model)(TOKENS).logits, roundings=64)


def test_a_replaced_forward_never_drops_an_adapter():
    model = adapted()
    layer = model.base_model.model.model.layers[0].mlp.experts.get_base_layer()
    kind, want = type(layer), plain(model)(TOKENS).logits
    layer.__class__ = type("Patched", (kind,), {"forward": lambda *args: kind.forward.__wrapped__(*args)})
    assert_close(model(TOKENS).logits, want, roundings=64)
    layer.__class__, layer.forward = kind, lambda *args: kind.forward.__wrapped__(layer, *args)
    with pytest.raises(RuntimeError, match="left out a LoRA adapter"):
        model(TOKENS)


def test_the_supported_releases_are_those_pinned_and_tested():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    major, minor = map(int, lora.PEFT_SERIES[-1].split("."))
    assert f"peft>={lora.PEFT_SERIES[0]},<{major}.{minor + 1}" in extras["lora"]
    assert peft.__version__.startswith(tuple(f"{series}." for series in lora.PEFT_SERIES))


def test_another_release_or_none_is_left_alone(monkeypatch):
    monkeypatch.setattr(ParamWrapper, "_activate_lora", "PEFT's own")
    monkeypatch.setattr(peft, "__version__", "0.23.0")
    with pytest.warns(UserWarning, match="needs peft 0.21 or 0.22, and 0.23.0 is installed"):
        lora.install()
    monkeypatch.setitem(sys.modules, "peft", None)
    lora.install()
    assert ParamWrapper._activate_lora == "PEFT's own"


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_a_saved_adapter_loads_in_plain_peft(name, tmp_path):
    base = tiny(name, experts_implementation="moekit")
    eager, model = plain(base), get_peft_model(base, config())
    model.save_pretrained(tmp_path)
    assert_close(model(TOKENS).logits, PeftModel.from_pretrained(eager, tmp_path)(TOKENS).logits, roundings=64)


def test_the_example_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny("qwen3_moe").save_pretrained("model")
    words = "one small step for a model".split()
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("model")
    Path("text").write_text(" ".join(words * 20))
    monkeypatch.setattr(sys, "argv", "finetune model --text text --steps 9 --length 16 --learning-rate 0.02".split())
    runpy.run_path(str(ROOT / "examples" / "finetune_lora.py"), run_name="__main__")
    first, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first - 0.1
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model", use_kernels=False), "adapter")
    trained = [p for name, p in loaded.named_parameters() if "experts" in name and "lora_B" in name]
    assert len(trained) == 4 and all(p.any() for p in trained)
