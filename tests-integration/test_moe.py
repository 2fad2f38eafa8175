"""`moekit.MoE` in one process, against float64 and against transformers' blocks."""

import copy
import math

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moekit
from testing.checks import assert_close
from testing.layer import GPT_OSS

H, I, E, K = 32, 16, 8, 2
SCORES = {"softmax": lambda z: z.softmax(-1), "sigmoid": torch.sigmoid, "sqrtsoftplus": lambda z: F.softplus(z).sqrt()}
EVERYTHING = {
    "score": "sigmoid",
    "scale": 2.5,
    "selection_bias": True,
    "capacity_factor": 1.0,
    "shared_intermediate": 24,
    "shared_gate": True,
    "bias": True,
    "router_bias": True,
}


def reglu(h):
    return h[..., : h.shape[-1] // 2].relu() * h[..., h.shape[-1] // 2 :]


GATES = {
    "swiglu": lambda h: F.silu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1],
    "geglu": lambda h: F.gelu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1],
    "relu2": lambda h: h.relu() ** 2,
    reglu: reglu,
}


def build(**options):
    moe = moekit.MoE(H, I, E, K, **options)
    for name, bias in moe.state_dict().items():
        if name.endswith("bias"):
            values = torch.empty(bias.shape).uniform_(-0.1, 0.1).to(bias.device)
            bias.copy_(moekit.parallel.shard(values, bias.device_mesh) if hasattr(bias, "device_mesh") else values)
    return moe


def exact(state):
    return {name: t.detach().cpu().double().requires_grad_() for name, t in state.items()}


def oracle(state, x, ids=None, score="softmax", normalize=True, scale=1, capacity_factor=None, **options):
    """The layer on tokens [T, H] without padding, a slot at a time. Returns its output, logits and choices."""
    logits = F.linear(x, state["gate.weight"], state.get("gate.bias"))
    scores = SCORES[score](logits)
    if ids is None:
        ids = (scores + state.get("gate.e_score_correction_bias", 0)).topk(K).indices
    weights = scores.gather(1, ids)
    weights = scale * weights / (weights.sum(1, keepdim=True) if normalize else 1)
    room = [math.ceil((capacity_factor or E) * ids.numel() / E)] * E
    y, gate = torch.zeros_like(x), GATES[options.get("gate", "swiglu")]

    def project(name, e, row):
        bias = state.get(f"experts.{name}_proj_bias")
        return state[f"experts.{name}_proj"][e] @ row + (0 if bias is None else bias[e])

    for t, choices in enumerate(ids.tolist()):
        for k, e in enumerate(choices):
            room[e] -= 1
            if room[e] >= 0:
                before, after = (weights[t, k], 1) if options.get("weigh_inputs") else (1, weights[t, k])
                h = project("up" if gate is GATES["relu2"] else "gate_up", e, before * x[t])
                y[t] += after * project("down", e, gate(h))
    if "shared_expert_gate.weight" in state:
        *first, down = (weight for name, weight in state.items() if name.startswith("shared_expert."))
        y = y + gate(x @ torch.cat(first).T) @ down.T * torch.sigmoid(x @ state["shared_expert_gate.weight"].T)
    return y, logits, ids


def count(ids):
    return ids.flatten().bincount(minlength=E)


def moved(bias, counts, rate=1e-3):
    step = rate * (counts.double().mean() - counts).sign()
    return bias.double() + step - step.mean()


def compare(moe, options, x, mask=None, ids=None, roundings=8):
    """Checks the output and every gradient. Returns the routing, and the oracle's choices."""
    x, dy = x.detach().requires_grad_(), torch.randn_like(x)
    y, routing = moe(x, mask, ids=ids, return_routing=True)
    y.backward(dy.to(y.dtype))
    real, state, wide = routing.mask.cpu(), exact(moe.state_dict()), x.detach().cpu().double().requires_grad_()
    want, _, chosen = oracle(state, wide[real], ids if ids is None else ids.cpu(), **options)
    want = torch.zeros_like(wide).index_put((real,), want)
    want.backward(dy.cpu().double())
    assert_close(y, want, roundings)
    assert_close(x.grad.to(y.dtype), wide.grad, roundings)
    for name, weight in moe.named_parameters():
        assert_close(weight.grad.to(y.dtype), state[name].grad, roundings)
    return routing, chosen


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"normalize": False},
        {"score": "sqrtsoftplus", "selection_bias": True},
        {"capacity_factor": 0.7},
        {"weigh_inputs": True, "bias": True, "capacity_factor": 0.7},
        *({"gate": gate, "bias": True, "shared_intermediate": 24, "shared_gate": True} for gate in list(GATES)[1:]),
    ],
    ids=lambda options: " ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in options.items()),
)
def test_output_and_gradients(options):
    routing, chosen = compare(build(**options), options, torch.randn(3, 9, H))
    assert routing.counts.tolist() == count(chosen).tolist()
    assert routing.imbalance.item() == pytest.approx(count(chosen).max().item() / (27 * K / E))


def test_padding_and_capacity_on_the_kernels(device):
    x, mask = torch.randn(3, 9, H, device=device), torch.rand(3, 9, device=device) < 0.7
    x[~mask] = torch.nan
    routing, chosen = compare(build(**EVERYTHING, device=device), EVERYTHING, x, mask)
    assert torch.equal(routing.mask, mask)
    assert routing.counts.tolist() == count(chosen).tolist()
    assert routing.dropped.any()
    assert (routing.counts - routing.dropped).tolist() == count(routing.ids[routing.ids >= 0]).tolist()


def test_padding_gives_zeros_though_the_gate_does_not():
    moe = build(gate=lambda h: h.chunk(2, -1)[0].sigmoid(), shared_intermediate=24)
    x, mask = torch.randn(6, H), torch.arange(6) < 4
    padded, alone = moe(x, mask), moe(x[:4])
    assert not padded[4:].any()
    gradients = [torch.autograd.grad(y.sum(), moe.shared_experts.down_proj.weight)[0] for y in (padded, alone)]
    assert_close(*gradients, roundings=8)


def test_given_ids():
    compare(build(score="sigmoid"), {"score": "sigmoid"}, torch.randn(9, H), ids=torch.randint(E, (9, K)))


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_routes_in_fp32(autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    moe, x = build(**EVERYTHING).to(dtype), torch.randn(40, H, dtype=dtype)
    moe.forward = torch.autocast("cpu", enabled=autocast)(moe.forward)
    routing, _ = compare(moe, EVERYTHING, x, roundings=16)
    assert routing.logits.dtype == torch.float32
    assert_close(routing.logits, F.linear(x.double(), moe.gate.weight.double(), moe.gate.bias.double()))
    _, routing = build(fp32_logits=False).bfloat16()(x.bfloat16(), return_routing=True)
    assert routing.logits.dtype == torch.bfloat16


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_real_tokens_give_zero_gradients(tokens):
    moe = build(**EVERYTHING)
    y, routing = moe(torch.randn(tokens, H), torch.zeros(tokens, dtype=torch.bool), return_routing=True)
    loss = y.sum() + moekit.balance_loss(routing) + moekit.z_loss(routing) + routing.imbalance
    loss.backward()
    assert y.shape == (tokens, H) and loss == 0
    assert not any(weight.grad.any() for weight in moe.parameters())


def transformers_block(block, **config):
    family, name = block.split(".")
    source = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config = {"hidden_size": H, "intermediate_size": I, "num_experts_per_tok": K} | config
    config = pytest.importorskip("transformers").AutoConfig.for_model(family.replace("llama4", "llama4_text"), **config)
    config._experts_implementation = "eager"
    theirs = getattr(source, name)(config)
    for tensor in theirs.state_dict().values():
        tensor.normal_(std=H**-0.5)
    return theirs


@pytest.mark.parametrize(
    ("block", "config", "options"),
    [
        ("mixtral.MixtralSparseMoeBlock", {"num_local_experts": E}, {}),
        (
            "qwen2_moe.Qwen2MoeSparseMoeBlock",
            {"num_experts": E, "moe_intermediate_size": I, "shared_expert_intermediate_size": 24},
            {"normalize": False, "shared_intermediate": 24, "shared_gate": True},
        ),
        (
            "deepseek_v3.DeepseekV3MoE",
            {"n_routed_experts": E, "moe_intermediate_size": I, "n_shared_experts": 2, "n_group": 4, "topk_group": 2},
            {
                "score": "sigmoid",
                "scale": 2.5,
                "groups": 4,
                "top_groups": 2,
                "selection_bias": True,
                "shared_intermediate": 2 * I,
            },
        ),
        (
            "nemotron_h.NemotronHMoE",
            {"n_routed_experts": E, "moe_intermediate_size": I, "moe_shared_expert_intermediate_size": 24},
            {"gate": "relu2", "score": "sigmoid", "selection_bias": True, "shared_intermediate": 24},
        ),
        ("mixtral.MixtralSparseMoeBlock", {"num_local_experts": E, "router_jitter_noise": 0.3}, {"jitter": 0.3}),
    ],
    ids=["mixtral", "qwen2_moe", "deepseek_v3", "nemotron_h", "jitter"],
)
def test_loads_a_transformers_block(block, config, options):
    theirs, moe, x = transformers_block(block, **config), moekit.MoE(H, I, E, K, **options), torch.randn(2, 20, H)
    moe.load_state_dict(theirs.state_dict())
    for training in True, False:
        torch.manual_seed(1)
        got = moe.train(training)(x)
        torch.manual_seed(1)
        noisy = training and "jitter" in options  # float64 would draw other noise
        dtype = torch.float32 if noisy else torch.float64
        assert_close(got, theirs.train(training).to(dtype)(x.to(dtype, copy=True)), roundings=4)


@pytest.mark.parametrize(
    ("block", "k", "options"),
    [
        ("gpt_oss.GptOssMLP", K, {"gate": GPT_OSS, "bias": True, "router_bias": True}),
        (
            "llama4.Llama4TextMoe",
            1,
            {"score": "sigmoid", "normalize": False, "weigh_inputs": True, "shared_intermediate": I},
        ),
    ],
    ids=["gpt_oss", "llama4"],
)
def test_computes_a_transformers_block_that_is_stored_transposed(block, k, options):
    theirs = transformers_block(block, num_local_experts=E, num_experts_per_tok=k)
    moe, x = moekit.MoE(H, I, E, k, **options), 5 * torch.randn(2, 20, H)  # enough to reach a clamp
    state = {name: t.mT if t.ndim == 3 else t for name, t in theirs.state_dict().items()}
    moe.load_state_dict({n.replace("router", "gate").replace("_expert.", "_experts."): t for n, t in state.items()})
    assert_close(moe(x), theirs.double()(x.double())[0].view_as(x), roundings=8)


def routed_by_two_layers(**options):
    """The routings, and their logits in float64, of a padded batch that favours some experts."""
    x, mask = 2 * torch.randn(3, 9, H) + 1, torch.rand(3, 9) < 0.7
    routings = [build(**options)(x, mask, return_routing=True)[1] for _ in range(2)]
    return routings, [routing.logits.detach().double().requires_grad_() for routing in routings], mask


def assert_same_loss(got, routings, want, logits):
    assert_close(got, want, roundings=2)
    grads = torch.autograd.grad(got, [routing.logits for routing in routings])
    for mine, wanted in zip(grads, torch.autograd.grad(want, logits), strict=True):
        assert_close(mine, wanted, roundings=8)


@pytest.mark.parametrize("score", SCORES)
def test_balance_loss_counts_dropped_slots_and_no_padding(score):
    routings, logits, mask = routed_by_two_layers(score=score, capacity_factor=0.5)
    want = 0
    for z in logits:
        picks = count(z[mask].topk(K).indices).double()
        want += E * (picks / picks.sum()) @ F.normalize(SCORES[score](z[mask]), p=1).mean(0)
    assert_same_loss(moekit.balance_loss(routings), routings, want, logits)


@pytest.mark.parametrize("score", SCORES)
def test_balance_loss_of_scores_that_underflow(score):
    routing = build(score=score)(torch.randn(5, H), return_routing=True)[1]
    logits = torch.full((5, E), -200.0, requires_grad=True)
    loss = moekit.balance_loss(routing._replace(logits=logits))
    assert loss.item() == pytest.approx(1) and torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_pooled_balance_loss_is_transformers():
    theirs = pytest.importorskip("transformers.models.mixtral.modeling_mixtral").load_balancing_loss_func
    routings, logits, mask = routed_by_two_layers()
    want = theirs(tuple(z.view(-1, E) for z in logits), E, K, mask)
    assert_same_loss(moekit.balance_loss(routings, pooled=True), routings, want, logits)


def test_z_loss():
    routings, logits, mask = routed_by_two_layers()
    want = sum(z[mask].exp().sum(1).log().square().mean() for z in logits)
    assert_same_loss(moekit.z_loss(routings), routings, want, logits)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_changes_neither_gradients_nor_bias(reentrant):
    plain, x, mask = build(**EVERYTHING), torch.randn(27, H, requires_grad=True), torch.rand(27) < 0.7
    moe, before = copy.deepcopy(plain), plain.gate.e_score_correction_bias.clone()

    def block(moe, x):
        y, routing = moe(x, mask, return_routing=True)
        return y.square().sum() + moekit.balance_loss(routing) + moekit.z_loss(routing), routing.counts

    block(plain, x)[0].backward()
    loss, counts = checkpoint(block, moe, x, use_reentrant=reentrant)
    loss.backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(moe.parameters(), plain.parameters(), strict=True))
    chosen = oracle(exact(moe.state_dict()), x[mask].double(), **EVERYTHING)[2]
    moe.update_bias(counts, rate=0.01)
    assert_close(moe.gate.e_score_correction_bias, moved(before, count(chosen), 0.01))


def test_a_loss_cut_off_by_reentrant_checkpointing_is_refused():
    moe, x = build(), torch.randn(5, H, requires_grad=True)
    _, routing = checkpoint(lambda x: moe(x, return_routing=True), x, use_reentrant=True)
    with pytest.raises(ValueError, match="use_reentrant=False"):
        moekit.balance_loss(routing)
    with torch.no_grad():
        assert moekit.z_loss(routing) > 0


def test_the_bias_evens_the_load():
    moe, x = moekit.MoE(H, I, E, K, score="sigmoid", selection_bias=True), torch.randn(512, H) + 2
    imbalance = []
    for _ in range(60):
        routing = moe(x, return_routing=True)[1]
        moe.update_bias(routing.counts, rate=0.01)
        imbalance.append(routing.imbalance)
    assert imbalance[0] > 2 and imbalance[-1] < 1.3


def test_a_cast_keeps_the_bias_in_fp32():
    moe = build(selection_bias=True)
    before = moe.gate.e_score_correction_bias.clone()
    assert torch.equal(moe.bfloat16().state_dict()["gate.e_score_correction_bias"], before)
    assert moe.gate.weight.dtype == torch.bfloat16


def test_meta_initialisation():
    with torch.device("meta"):
        moe = moekit.MoE(H, I, E, K, **EVERYTHING, dtype=torch.bfloat16)
    assert all(tensor.is_meta for tensor in moe.state_dict().values())
    moe.to_empty(device="cpu").reset_parameters()
    for name, weight in moe.named_parameters():
        assert weight.dtype == torch.bfloat16
        spread = 0 if name.endswith("bias") else (3 * weight.shape[-1]) ** -0.5
        assert weight.float().std().item() == pytest.approx(spread, rel=0.3)
    bias = moe.gate.e_score_correction_bias
    assert bias.dtype == torch.float32 and not bias.any()


class HostReads(TorchDispatchMode):
    """Lists the ops whose result, or its shape, the host could only learn from the device."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        by_number = op is torch.ops.aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1])
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags) and not by_number:
            self.seen.append(op)
        return op(*args, **(kwargs or {}))


def training_step(moe, x, mask):
    y, routing = moe(x, mask, return_routing=True)
    extra = moekit.balance_loss(routing) + moekit.balance_loss(routing, pooled=True) + moekit.z_loss(routing)
    grads = torch.autograd.grad(y.square().sum() + extra, list(moe.parameters()))
    moe.update_bias(routing.counts, rate=0)
    return *grads, routing.imbalance


def test_a_step_reads_nothing_back(device):
    moe, x = build(**EVERYTHING, device=device), torch.randn(9, H, device=device)
    with HostReads() as reads:
        training_step(moe, x, x[:, 0] < 1)
        x.nonzero()  # shows that reads are seen
    assert reads.seen == [torch.ops.aten.nonzero.default]


@pytest.mark.gpu
def test_a_step_replays_as_a_cuda_graph(device):
    moe, x, graph = build(**EVERYTHING, device=device), torch.randn(27, H, device=device), torch.cuda.CUDAGraph()
    training_step(moe, x, x[:, 0] < 1)
    with torch.cuda.graph(graph):
        replayed = training_step(moe, x, x[:, 0] < 1)
    x.normal_()
    graph.replay()
    for got, want in zip(replayed, training_step(moe, x, x[:, 0] < 1), strict=True):
        assert_close(got, want)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [EVERYTHING, {"gate": GPT_OSS, "weigh_inputs": True}], ids=["everything", "inputs"])
def test_one_compiled_graph_serves_the_layer_and_its_losses(options, backend, device):
    moe = build(**options, device=device)

    def run(x, mask):
        y, routing = moe(x, mask, return_routing=True)
        return y, moekit.balance_loss(routing) + moekit.balance_loss(routing, pooled=True) + moekit.z_loss(routing)

    def step(run, x, mask):
        y, loss = run(x, mask)
        return y, loss, *torch.autograd.grad(y.square().sum() + loss, [x, *moe.parameters()])

    torch.compiler.reset()
    compiled = torch.compile(run, backend=backend, fullgraph=True, dynamic=True)
    for T, stance in (9, "default"), (5, "fail_on_recompile"), (23, "fail_on_recompile"):
        x, mask = torch.randn(3, T, H, device=device, requires_grad=True), torch.rand(3, T, device=device) < 0.8
        with torch.compiler.set_stance(stance):
            got = step(compiled, x, mask)
        for mine, want in zip(got, step(run, x, mask), strict=True):
            assert_close(mine, want, roundings=8)


def routing_of(experts):
    return moekit.MoE(H, I, experts, K)(torch.randn(3, H), return_routing=True)[1]


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("top_k must be from 1 to 8, got 9", lambda: moekit.MoE(H, I, E, 9)),
        ("hidden must be an int", lambda: moekit.MoE(32.0, I, E, K)),
        ("score must be one of", lambda: build(score="tanh")),
        ("groups must divide", lambda: build(groups=3)),
        ("unexpected keyword argument 'normalise'", lambda: build(normalise=False)),
        ("capacity_factor must be positive", lambda: build(capacity_factor=0)),
        ("gate must be one of", lambda: build(gate="tanh")),
        ("gate must have no parameters", lambda: build(gate=torch.nn.PReLU())),
        ("bias must be a bool", lambda: build(bias=torch.zeros(E))),
        ("jitter must be at least 0", lambda: build(jitter=-0.1)),
        ("shared_gate needs shared experts", lambda: build(shared_gate=True)),
        ("expert_parallel must be a ProcessGroup", lambda: build(expert_parallel=2)),
        (r"x must have shape \[3, 32\], got \[3, 31\]", lambda: build()(torch.randn(3, 31))),
        (r"mask must have shape \[3\]", lambda: build()(torch.randn(3, H), torch.ones(4, dtype=torch.bool))),
        ("mask must have dtype torch.bool", lambda: build()(torch.randn(3, H), torch.ones(3))),
        ("selection_bias=True", lambda: build().update_bias(torch.ones(E).int())),
        (r"counts must have shape \[8\]", lambda: build(selection_bias=True).update_bias(torch.ones(1).int())),
        ("rate must be finite", lambda: build(selection_bias=True).update_bias(torch.ones(E).int(), rate=torch.nan)),
        ("routings must be one Routing or more", lambda: moekit.z_loss([])),
        ("same number of experts", lambda: moekit.balance_loss([routing_of(4), routing_of(8)], pooled=True)),
    ],
)
def test_bad_input_is_named(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
