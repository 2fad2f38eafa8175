"""The router's kernels: from logits to weights and ids, and from the weights' gradient back to the logits'."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._launch import launch, wait_for_inputs
from ._logits import expert_at, load_bias, load_logits, store_logits, token_at
from ._on_chip import padded
from ._replay import empty
from ._router import EPSILON, Router
from ._runtime import cdiv
from ._select import select
from ._sort import Plan, count_tile, counting_sort, empty_plan, load_tile, place, plan_lone_tile
from ._tiles import TokenTile, bins, route_tiles, token_tile

_EPSILON = tl.constexpr(EPSILON)


@triton.jit
def _softmax(some: tl.tensor, among: tl.tensor) -> tl.tensor:
    """The probabilities of `some` logits, in a softmax over each row of `among`."""
    among = among.to(tl.float32)
    peak = tl.max(among, 1, keep_dims=True)
    return tl.exp(some.to(tl.float32) - peak) * (1 / tl.sum(tl.exp(among - peak), 1, keep_dims=True))


@triton.jit
def _score(z: tl.tensor, R: tl.constexpr) -> tl.tuple:
    """A score that depends on its own logit alone, and the derivative of its logarithm."""
    small = tl.exp(-tl.abs(z))
    sigmoid, complement = tl.where(z < 0, small, 1.0) / (1 + small), tl.where(z < 0, 1.0, small) / (1 + small)
    if R.score == "sigmoid":
        return sigmoid, complement
    else:
        rounded = (1 + small) - 1  # dividing by what the logarithm saw of `small` undoes the rounding
        softplus = tl.maximum(z, 0.0) + small * tl.where(rounded == 0, 1.0, tl.log(1 + small) / rounded)
        return tl.sqrt(softplus), tl.where(z < -20, 0.5, 0.5 * sigmoid / softplus)


@triton.jit
def _choose(z: tl.tensor, bias: tl.tensor, T: tl.tensor, R: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    if bias is None and R.groups == 1:
        merit = z  # every score rises with its logit
    elif R.score == "softmax":
        merit = _softmax(z, z)
    else:
        merit, _ = _score(z.to(tl.float32), R)
    if bias is not None:
        merit += load_bias(bias, T, R, TILE).to(tl.float32)
    expert, real = expert_at(tl.arange(0, R.columns)[None, :], R)
    return select(merit, expert, real, R)


@triton.jit
def _weigh(logits: tl.tensor, routed: tl.tensor, z: tl.tensor, R: tl.constexpr) -> tl.tuple:
    """The unscaled weights of the chosen `logits`, and the derivative of the logarithm of each one's score."""
    chosen = tl.load(logits, mask=routed, other=float("-inf")).to(tl.float32)
    if R.score == "softmax":
        weights, slope = _softmax(chosen, chosen if R.normalize else z), 1.0
    else:
        weights, slope = _score(chosen, R)
        if R.normalize:
            weights /= tl.sum(weights, 1, keep_dims=True) + _EPSILON
    return tl.where(routed, weights, 0.0), slope


@triton.jit(do_not_specialize=["T"])
def _top_k_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    given: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    T: tl.tensor,
    table: tl.tensor,
    plan: tl.tuple,
    gates: tl.tensor,
    R: tl.constexpr,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    """Goes on to count its slots if there is a `table`, or as the only program to make the `plan` if there is one."""
    wait_for_inputs()
    token, choice = token_at(tl.arange(0, TILE.tokens)[:, None], T, TILE), tl.arange(0, padded(R.k))[None, :]
    slot, used = token * R.k + choice, choice < R.k
    z = load_logits(logits, T, R, TILE)  # compiled away if nothing needs it
    if given is None:
        picks, routed = _choose(z, bias, T, R, TILE), used
    else:
        picks = tl.load(given + slot, mask=used, other=-1)
        routed = (picks >= 0) & (picks < R.E)
        picks = tl.where(routed, picks, -1)
    shares, _ = _weigh(logits + token * R.E + picks, routed, z, R)
    tl.store(ids + slot, picks, mask=used)
    tl.store(weights + slot, shares * R.scale, mask=used)

    if table is not None or plan is not None:
        tl.debug_barrier()  # other threads read those stores back
        slots = load_tile(ids, T * R.k, None, tl.program_id(0), R.E, TILE.tokens * R.k)
        if table is not None:
            count_tile(slots, table, R.E, BINS)
        else:
            plan_lone_tile(slots, T * R.k, plan, weights, gates, R.E, BINS)


@triton.jit
def _add_repeats(values: tl.tensor, ids: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Give each slot the total of all its token's slots with the same id."""
    total = tl.zeros_like(values)
    for j in range(K):
        at = tl.arange(0, padded(K))[None, :] == j
        same = ids == tl.sum(tl.where(at, ids, 0), 1, keep_dims=True)
        total += tl.where(same, tl.sum(tl.where(at, values, 0.0), 1, keep_dims=True), 0.0)
    return total


@triton.jit(do_not_specialize=["T"])
def _top_k_backward_kernel(
    logits: tl.tensor,
    ids: tl.tensor,
    dweights: tl.tensor,
    row_of_slot: tl.tensor,
    dlogits: tl.tensor,
    T: tl.tensor,
    R: tl.constexpr,
    TILE: tl.constexpr,
    REPEATS: tl.constexpr,
) -> None:
    """With a `row_of_slot`, `dweights` is in row order."""
    wait_for_inputs()
    token, choice = token_at(tl.arange(0, TILE.tokens)[:, None], T, TILE), tl.arange(0, padded(R.k))[None, :]
    slot = token * R.k + choice
    z = load_logits(logits, T, R, TILE)
    picks = tl.load(ids + slot, mask=choice < R.k, other=-1)
    routed = (picks >= 0) & (picks < R.E)
    shares, slope = _weigh(logits + token * R.E + picks, routed, z, R)
    if row_of_slot is not None:
        slot = tl.load(row_of_slot + slot, mask=routed)
    grad = tl.load(dweights + slot, mask=routed, other=0).to(tl.float32) * R.scale

    # A weight is a score over a sum of scores: of the chosen if normalised, else for softmax of all, else of none.
    mean = tl.sum(grad * shares, 1, keep_dims=True)
    if R.normalize:
        grad -= mean
    dchosen, dothers = grad * shares * slope, tl.zeros_like(z)
    if REPEATS:
        dchosen = _add_repeats(dchosen, picks, R.k)
    if R.score == "softmax" and not R.normalize:
        dchosen -= mean * shares
        dothers = -mean * _softmax(z, z)
    store_logits(dlogits, dothers, T, R, TILE)
    tl.debug_barrier()  # other threads now overwrite some of that
    tl.store(dlogits + token * R.E + picks, dchosen, mask=routed)


def _launch_top_k(
    logits: Tensor,
    router: Router,
    bias: Tensor | None,
    given: Tensor | None,
    tile: TokenTile,
    outputs: tuple[Tensor, Tensor],
    table: Tensor | None = None,
    plan: Plan | None = None,
    gates: Tensor | None = None,
) -> None:
    T = logits.numel() // router.E
    args = (logits, bias, given, *outputs, T, table, plan, gates)
    programs = cdiv(T, tile.tokens)
    launch(
        _top_k_kernel, programs, logits.device, *args, R=router, TILE=tile, BINS=bins(router.E), num_warps=tile.warps
    )


def _empty_outputs(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    weights = empty(logits, *logits.shape[:-1], k, dtype=torch.float32)
    return weights, empty(logits, *weights.shape, dtype=torch.int32)


def _tile(logits: Tensor, router: Router, bias: Tensor | None) -> TokenTile:
    return token_tile(logits.numel() // router.E, router, logits.itemsize, bias is not None)


def top_k_forward(logits: Tensor, router: Router, bias: Tensor | None, given: Tensor | None) -> tuple[Tensor, Tensor]:
    """Weights and ids. Here and below, every tensor is contiguous."""
    outputs = _empty_outputs(logits, router.k)
    _launch_top_k(logits, router, bias, given, _tile(logits, router, bias), outputs)
    return outputs


def route_forward(
    logits: Tensor, router: Router, bias: Tensor | None, given: Tensor | None, by_row: bool
) -> tuple[Tensor, Tensor, Plan]:
    """Weights, ids and their plan. If `by_row`, the weights are flat, in row order, and of the logits' dtype."""
    T, E = logits.numel() // router.E, router.E
    weights, ids = outputs = _empty_outputs(logits, router.k)
    gates = empty(logits, T * router.k) if by_row else None
    tile, sort_tile = route_tiles(T, router, logits.itemsize, bias is not None)
    if sort_tile is None:
        _launch_top_k(logits, router, bias, given, tile, outputs)
        plan = counting_sort(ids, E, weights, gates)
    elif T > tile.tokens:
        table = empty(ids, cdiv(T, tile.tokens), E)
        _launch_top_k(logits, router, bias, given, tile, outputs, table)
        plan = place(ids, table, sort_tile, weights, gates)
    else:
        plan = empty_plan(ids, E)
        _launch_top_k(logits, router, bias, given, tile, outputs, None, plan, gates)
    return (weights if gates is None else gates), ids, plan


def top_k_backward(
    logits: Tensor, router: Router, ids: Tensor, dweights: Tensor, row_of_slot: Tensor | None, repeats: bool
) -> Tensor:
    """The gradient of the logits. `repeats` says that a token may name an expert twice."""
    dlogits, T, tile = empty(logits, *logits.shape), logits.numel() // router.E, _tile(logits, router, None)
    args = (logits, ids, dweights, row_of_slot, dlogits, T)
    programs = cdiv(T, tile.tokens)
    launch(
        _top_k_backward_kernel,
        programs,
        logits.device,
        *args,
        R=router,
        TILE=tile,
        REPEATS=repeats,
        num_warps=tile.warps,
    )
    return dlogits
