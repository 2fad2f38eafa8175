"""`moekit.hf` against the eager code of transformers' own models, in float64."""

import copy
import importlib
import inspect
import re
from functools import partial
from pathlib import Path
from types import MethodType

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from transformers.activations import ACT2FN
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS

import moekit.hf
from moekit import Gate
from moekit.hf import experts, probe
from testing.checks import assert_close
from testing.models import E, H, I, K, tiny

COUNTS = ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"]


def compare(module, device="cpu"):
    """With activations of up to about 30, which reach every model's clamps."""
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=1.5)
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


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_a_layer_on_the_kernels(name, device):
    model = tiny(name)
    report = moekit.hf.enable(model)
    assert list(report.values()) == ["fused"] * 2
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


def hooked():
    activation = nn.SiLU()
    activation.register_forward_hook(lambda _, x, y: y * 2)
    return activation


def shifted_by(shift):
    return lambda x: F.silu(x) + shift


@pytest.mark.parametrize(
    "make, gate",
    [
        (nn.GELU, Gate("gelu")),
        (lambda: nn.GELU("tanh"), Gate("gelu_tanh")),
        (lambda: nn.SiLU(inplace=True), Gate()),
        (lambda: F.silu, Gate()),
        (lambda: ACT2FN["gelu"], Gate("gelu")),
        (lambda: ACT2FN["gelu_new"], Gate("gelu_tanh")),
        (lambda: ACT2FN["gelu_pytorch_tanh"], Gate("gelu_tanh")),
        (lambda: ACT2FN["gelu_10"], None),
        (nn.Mish, None),
        (nn.PReLU, None),
        (hooked, None),
        (lambda: partial(lambda x, shift: F.silu(x) + shift, shift=torch.zeros(())), None),
        (lambda: shifted_by(torch.zeros(())), None),
    ],
)
def test_an_activation_that_changes_is_probed_again(make, gate):
    model = tiny("qwen3_moe")
    layer = model.model.layers[0].mlp.experts
    assert moekit.hf.enable(model)["model.layers.0.mlp.experts"] == "fused"
    del layer.act_fn
    layer.act_fn = make()
    assert probe.recognise(layer._apply_gate, True, I) == gate
    assert moekit.hf.enable(model)["model.layers.0.mlp.experts"].endswith("kernels have" if gate is None else "fused")
    if not getattr(layer.act_fn, "inplace", False):  # autograd refuses that in the eager code
        compare(layer)


def clamp_before(self, h):
    g, u = h.chunk(2, -1)
    return F.silu(g.clamp(max=self.limit)) * u.clamp(-self.limit, self.limit)


def clamp_after(self, h):
    g, u = h.chunk(2, -1)
    return F.silu(g).clamp(max=self.limit) * u.clamp(-self.limit, self.limit)


def clamp_one_side(self, h):
    g, u = h.chunk(2, -1)
    return F.silu(g.clamp(max=self.limit)) * u.clamp(max=self.limit)


def trained_scale(self, h):
    return clamp_before(self, h) * getattr(self, "scale", 1)


@pytest.mark.parametrize(
    "function, gate",
    [(clamp_before, Gate()), (clamp_after, Gate(clamp_after=True)), (clamp_one_side, None), (trained_scale, None)],
)
def test_gates_that_are_nearly_alike_are_told_apart(function, gate):
    module = nn.Module()
    module.scale = nn.Parameter(torch.ones(()))
    for module.limit in 10, 0.3, 7.0:
        assert probe.recognise(MethodType(function, module), True, I) == (gate and gate._replace(clamp=module.limit))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, later, dynamic",
    [("qwen3_moe", nn.GELU, False), ("gpt_oss", nn.Identity, True), ("qwen3_moe", nn.Mish, True)],
    ids=["activation", "clamp", "unfused"],
)
def test_one_graph_from_the_first_call(name, later, dynamic):
    """The two layers have different gates, and one of them changes after the first compile."""
    model = tiny(name, experts_implementation="moekit")
    first, second = (layer.mlp.experts for layer in model.model.layers)
    for parameter in (*first.parameters(), *second.parameters()):
        nn.init.normal_(parameter, std=0.5)
    torch.compiler.reset()
    probe._search.cache_clear()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    tokens = torch.randint(3, 64, (2, 9))
    for second.limit, second.act_fn in (0.5, ACT2FN["gelu_pytorch_tanh"]), (1.5, later()):
        eager = copy.deepcopy(model).double()
        eager.set_experts_implementation("eager")
        got, want = (m(tokens, use_cache=False).logits for m in (compiled, eager))
        assert_close(got, want, roundings=64)
        for y in got, want:
            y[..., 0].sum().backward()
        assert_close(first.gate_up_proj.grad, eager.model.layers[0].mlp.experts.gate_up_proj.grad, roundings=64)
        model.zero_grad()


@pytest.mark.slow
def test_generating_compiled_with_a_static_cache():
    model, tokens = tiny("qwen3_moe", experts_implementation="moekit").eval(), torch.randint(3, 64, (2, 9))
    torch.compiler.reset()
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    got = model.generate(tokens, max_new_tokens=4, cache_implementation="static", compile_config=config)
    model.set_experts_implementation("eager")
    assert hasattr(model, "_compiled_call") and torch.equal(got, model.double().generate(tokens, max_new_tokens=4))


@pytest.mark.gpu
@pytest.mark.slow
def test_generating_in_cuda_graphs(device):
    torch.use_deterministic_algorithms(False)
    model = tiny("qwen3_moe", experts_implementation="moekit").eval().to(device)
    for name, parameter in model.named_parameters():
        if "experts" in name:
            nn.init.normal_(parameter, std=0.3)
    tokens = torch.randint(3, 64, (2, 9), device=device)
    torch.compiler.reset()
    got = model.generate(tokens, max_new_tokens=8, min_new_tokens=8, cache_implementation="static")
    model.set_experts_implementation("eager")
    assert hasattr(model, "_compiled_call")
    assert torch.equal(got, model.double().generate(tokens, max_new_tokens=8, min_new_tokens=8))


def test_fp32_tokens_meet_bf16_experts():
    layer = tiny("qwen3_moe", experts_implementation="moekit").model.layers[0].mlp.experts.bfloat16()
    x, choice = torch.randn(6, H), (torch.randint(E, (6, K)), torch.rand(6, K))
    assert torch.equal(layer(x, *choice), layer(x.bfloat16(), *choice).float())


def test_enable_looks_inside_a_wrapper_and_sees_a_replaced_forward():
    model = tiny("qwen3_moe")
    model.model.layers[1].mlp.experts.forward = lambda x, *_: x
    first, second = moekit.hf.enable(nn.Sequential(model)).values()
    assert first == "fused" and second.startswith("not on moekit")
    with pytest.raises(ValueError, match="Linear has no layer of transformers' experts"):
        moekit.hf.enable(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="needs a whole model"):
        moekit.hf.enable(model.model.layers[0])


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


NOT_FUSED = {
    "ergo": "it has a norm after each expert",
    "muse_spark": "it has a norm after each expert",
    "inkling2": "its gate is not one that the kernels have",
    "inkling2_loop": "its gate is not one that the kernels have",
}
FUSED = {"5.17.0": 54, "5.27.1": 69}


@pytest.mark.slow
@pytest.mark.parametrize("source, name", list(families()))
def test_every_family(source, name):
    obstacle = NOT_FUSED.get(source.split(".")[2])
    source = importlib.import_module(source)
    kind = getattr(source, name)
    layer = kind(small_config(source), **{"layer_idx": 0} if "layer_idx" in inspect.signature(kind).parameters else {})
    compare(layer)
    layer.config._experts_implementation_internal = "moekit"
    assert experts.verdict(layer).endswith(f": {obstacle}") if obstacle else experts.verdict(layer) == "fused"


@pytest.mark.skipif(transformers.__version__ not in FUSED, reason="no count for this release")
def test_the_count_of_fused_families():
    names = {family.values[0].split(".")[2] for family in families()}
    assert len(names - NOT_FUSED.keys()) == FUSED[transformers.__version__]
