"""`moekit.MoE` on several gloo processes, against one float64 process that sees every rank's tokens.

The test runs this file as a script, which imports torch once and forks four ranks, and then two.
"""

import datetime
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import moekit
from testing.checks import assert_close

alone = importlib.import_module("tests-integration.test_moe")
H, I, E, K, EVERYTHING = alone.H, alone.I, alone.E, alone.K, alone.EVERYTHING
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@pytest.mark.slow
def test_four_ranks_and_then_two(tmp_path):
    env = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    env |= LOOPBACK | {"TRITON_INTERPRET": "1", "MOEKIT_TARGET": ""}
    run = subprocess.run([sys.executable, __file__, tmp_path], env=os.environ | env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("passed") == 4 + 2


def test_one_rank_on_the_kernels(device, monkeypatch):
    """With a GPU, this is NCCL."""
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group(dist.get_default_backend_for_device(device), store=dist.HashStore(), rank=0, world_size=1)
    try:
        compare(build(**EVERYTHING, expert_parallel=dist.group.WORLD, device=device), EVERYTHING, device=device)
    finally:
        dist.destroy_process_group()


def build(**options):
    torch.manual_seed(0)
    return alone.build(**options)


def whole(tensors):
    return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in tensors.items()}


def compare(moe, options, call=None, sizes=(9, 14, 5, 11), ids=None, averaged=("experts.",), device="cpu", roundings=8):
    """Checks this rank's output and `x` gradient, every weight's gradient, and the bias update.

    Weights whose names start with `averaged` must get the mean over the ranks, and others this rank's gradient.
    """
    rank, ranks, state = dist.get_rank(), dist.get_world_size(), alone.exact(whole(moe.state_dict()))
    torch.manual_seed(1)
    batches = [(torch.randn(T, H).bfloat16().float(), torch.randn(T, H), torch.rand(T) < 0.8) for T in sizes[:ranks]]
    wanted, counts = [], 0
    for x, dy, mask in batches:
        wide = x.double().requires_grad_()
        want, _, chosen = alone.oracle(state, wide[mask], ids and torch.tensor(ids).expand(mask.sum(), K), **options)
        want = torch.zeros_like(wide).index_put((mask,), want)
        leaves = state | {"x": wide}
        grads = torch.autograd.grad(want + 0 * wide, leaves.values(), dy.double(), materialize_grads=True)
        wanted.append(dict(zip(leaves, grads, strict=True)) | {"y": want})
        counts += alone.count(chosen)

    x, dy, mask = (t.to(device) for t in batches[rank])
    given = ids and torch.tensor(ids).expand(len(x), K)
    y, routing = (call or moe)(x.requires_grad_(), mask, ids=given, return_routing=True)
    y += 0  # as a residual is added in place
    y.backward(dy.to(y.dtype))
    for name, got in whole({"y": y, "x": x.grad} | {name: p.grad for name, p in moe.named_parameters()}).items():
        mean = name not in ("x", "y") and name.startswith(averaged)
        assert_close(got.to(y.dtype), sum(w[name] for w in wanted) / ranks if mean else wanted[rank][name], roundings)
    if options.get("selection_bias"):
        moe.update_bias(routing.counts)
        assert_close(moe.gate.e_score_correction_bias, alone.moved(state["gate.e_score_correction_bias"], counts))
    return y


def assert_same(got, want):
    torch.testing.assert_close(whole(got), whole(want), rtol=0, atol=0)


def shard_the_rest(moe, mesh):
    return fully_shard(moe, mesh=mesh, ignored_params=set(moe.experts.parameters()))


def check_expert_parallelism(mesh):
    moe = build(**EVERYTHING, expert_parallel=dist.group.WORLD)
    assert moe.experts.down_proj.to_local().shape == (E // mesh.size(), H, I)
    assert_same(moe.state_dict(), build(**EVERYTHING).state_dict())
    compare(moe, EVERYTHING)
    compare(build(expert_parallel=mesh), {}, sizes=(0, 7, 1, 0))
    options = {"gate": "relu2", "bias": True, "weigh_inputs": True}
    compare(build(**options, expert_parallel=mesh), options)

    moe = build(expert_parallel=mesh)
    compare(moe, {}, lambda *args, **kwargs: checkpoint(moe, *args, **kwargs, use_reentrant=False), ids=[1, 0])

    moe = build(**EVERYTHING, expert_parallel=mesh)
    assert compare(moe, EVERYTHING, torch.autocast("cpu")(moe), roundings=16).dtype == torch.bfloat16


def check_ranks_that_receive_no_rows(mesh):
    for target in "", "sm_90,portable":  # the references, and the interpreted kernels
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MOEKIT_TARGET", target)
            moe = build(expert_parallel=mesh)
            compare(moe, {}, sizes=(2, 3, 0, 1), ids=[1, 0])
        assert moe.experts.down_proj.grad.to_local().any() == (dist.get_rank() == 0)


def check_data_parallelism(mesh):
    moe = build(**EVERYTHING)
    ddp = DistributedDataParallel(moe)
    compare(moe, EVERYTHING, ddp, averaged="")
    moe.zero_grad()
    compare(moe, EVERYTHING, ddp, ids=[1, 0], averaged="")  # a second step, and one with idle experts
    compare(fully_shard(build(), mesh=mesh, reshard_after_forward=True), {}, averaged="")

    moe = build(**EVERYTHING).bfloat16().float()
    fully_shard(moe, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert compare(moe, EVERYTHING, averaged="", roundings=16).dtype == torch.bfloat16


def check_both(mesh):
    moe = shard_the_rest(build(**EVERYTHING, expert_parallel=mesh), mesh)
    compare(moe, EVERYTHING, averaged="")
    norm = torch.cat([g.flatten() for g in whole({p: p.grad for p in moe.parameters()}).values()]).double().norm()
    assert_close(torch.nn.utils.clip_grad_norm_(moe.parameters(), 1).full_tensor(), norm)

    grid = init_device_mesh("cpu", (mesh.size() // 2, 2), mesh_dim_names=("dp", "ep"))
    with torch.device("meta"):
        moe = moekit.MoE(H, I, E, K, **EVERYTHING, expert_parallel=grid["ep"])
    fully_shard(moe.experts, mesh=grid["dp"])
    fully_shard(moe, mesh=mesh).to_empty(device="cpu")
    plain = moekit.MoE(H, I, E, K, **EVERYTHING)
    for each in moe, plain:
        torch.manual_seed(0)
        each.reset_parameters()
    assert_same(moe.state_dict(), plain.state_dict())
    compare(moe, EVERYTHING, averaged="")


def check_bad_input(mesh):
    with pytest.raises(ValueError, match=f"multiple of expert_parallel's {mesh.size()} ranks, got 7"):
        moekit.MoE(H, I, 7, K, expert_parallel=mesh)
    with pytest.raises(ValueError, match="must have one dimension"):
        build(expert_parallel=init_device_mesh("cpu", (1, mesh.size())))
    moe = build(expert_parallel=mesh)
    moe.experts.down_proj = torch.nn.Parameter(distribute_tensor(torch.zeros(E, H, I), mesh, [Shard(2)]))
    with pytest.raises(ValueError, match="sharded by expert alone"):
        moe(torch.randn(3, H))


def check_checkpoints(mesh, folder):
    """Four ranks save a layer and its optimiser after a step, and two load them."""
    moe = shard_the_rest(build(**EVERYTHING, expert_parallel=mesh), mesh)
    optimiser = torch.optim.Adam(moe.parameters(), lr=0.01)
    if mesh.size() == 4:
        compare(moe, EVERYTHING, averaged="")
        optimiser.step()
        dcp.save(dict(zip(("model", "optimiser"), get_state_dict(moe, optimiser), strict=True)), checkpoint_id=folder)
    else:
        state = dict(zip(("model", "optimiser"), get_state_dict(moe, optimiser), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(moe, optimiser, model_state_dict=state["model"], optim_state_dict=state["optimiser"])
    held = whole(moe.state_dict() | {f"{n}.mean": optimiser.state[p]["exp_avg"] for n, p in moe.named_parameters()})
    if mesh.size() == 2:
        assert_same(held, torch.load(folder / "whole.pt"))
        compare(moe, EVERYTHING, averaged="")
    elif dist.get_rank() == 0:
        torch.save(held, folder / "whole.pt")


def run_rank(rank, ranks, folder):
    store, patience = dist.FileStore(str(folder / f"store{ranks}"), ranks), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=patience)
    mesh = init_device_mesh("cpu", (ranks,))
    check_expert_parallelism(mesh)
    check_ranks_that_receive_no_rows(mesh)
    check_data_parallelism(mesh)
    check_both(mesh)
    check_bad_input(mesh)
    check_checkpoints(mesh, folder / "saved")
    dist.barrier()
    dist.destroy_process_group()
    print("passed", flush=True)


if __name__ == "__main__":
    importlib.import_module("testing.interpreter").repair()
    torch.use_deterministic_algorithms(True)  # fills new buffers with NaN
    for ranks in 4, 2:
        torch.multiprocessing.start_processes(run_rank, (ranks, Path(sys.argv[1])), ranks, start_method="fork")
    unsharded = moekit.MoE(H, I, E, K, **EVERYTHING).state_dict()
    dcp.load({"model": unsharded}, checkpoint_id=Path(sys.argv[1], "saved"))
    saved = torch.load(Path(sys.argv[1], "saved", "whole.pt"))
    assert_same(unsharded, {name: saved[name] for name in unsharded})
