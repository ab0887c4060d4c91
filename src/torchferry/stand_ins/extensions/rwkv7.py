"""RWKV-7's kernels. Each is a formula in float32, and its backward kernel is autograd's of that formula."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchferry._patch.interceptor import Function
from torchferry.stand_ins.arithmetic import largest_logit
from torchferry.stand_ins.arithmetic.gated_norm import gated_norm
from torchferry.stand_ins.arithmetic.linear_cross_entropy import linear_cross_entropy, losses
from torchferry.stand_ins.arithmetic.recurrence import recurrence
from torchferry.stand_ins.attention.dense import without_autocast

_HEAD_SIZE, _NORM_EPS = 64, 64e-5  # which the fused layers are compiled with


def _values(formula: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    with without_autocast(inputs[0]):
        return formula(*(t.detach().float() for t in inputs))


def _gradients(formula: Function, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
    """Return the inputs' gradients, given those of the formula's first results."""
    with torch.enable_grad(), without_autocast(inputs[0]):
        leaves = [t.detach().float().requires_grad_() for t in inputs]
        results = formula(*leaves)[: len(grads)]
        found = torch.autograd.grad(results, leaves, [grad.detach().float() for grad in grads])
    return [grad.to(t.dtype).contiguous() for grad, t in zip(found, inputs, strict=True)]


def _tensors(names: str) -> str:
    return ", ".join(f"Tensor {name}" for name in names.split())


def _written(names: str) -> str:
    return ", ".join(f"Tensor({name}!) {name}" for name in names.split())


def _scan(formula: Function, names: str) -> dict[str, Function]:
    """Return the recurrence's two kernels. `s` and `sa` are the real pair's workspace, which these do not need."""

    def forward(*given: Tensor) -> None:
        given[6].copy_(_values(formula, given[:6])[0])
        for workspace in given[7:]:
            workspace.fill_(math.nan)  # or a script that read a state from it would get plausible garbage

    def backward(*given: Tensor) -> None:
        for out, grad in zip(given[9:], _gradients(formula, given[:6], given[6:7]), strict=True):
            out.copy_(grad)

    gradients = " ".join(f"d{name}" for name in names.split())
    return {
        f"forward({_tensors(names)}, {_written('y s sa')}) -> ()": forward,
        f"backward({_tensors(f'{names} dy s sa')}, {_written(gradients)}) -> ()": backward,
    }


BACKSTEPPING = _scan(lambda w, q, k, v, a, b: recurrence(q, k, v, -w.exp(), a, b), "w q k v z a")
CLAMPED = _scan(lambda r, w, k, v, a, b: recurrence(r, k, v, -math.exp(-0.5) * w.sigmoid(), a, b), "r w k v a b")


def _infer(batch: int, length: int, width: int, heads: int, state: Tensor | None, *given: Tensor) -> None:
    """Write the outputs into the last tensor, and move on the state, which is (heads, values, keys)."""
    r, w, k, v, a, b = (t.detach().float().reshape(batch, length, heads, -1) for t in given[:6])
    first = None if state is None else state.view(batch, heads, width // heads, -1).mT
    out, last = recurrence(r, k, v, -w.exp(), a, b, first)
    given[6].copy_(out.reshape(given[6].shape))
    if first is not None:
        first.copy_(last)


_SIZES, _TOKENS = "int B, int T, int C, int H", f"{_tensors('r w k v a b')}, {_written('y')}"
INFERENCE = {f"forward({_SIZES}, {_TOKENS}) -> ()": lambda b, t, c, h, *given: _infer(b, t, c, h, None, *given)}
INFERENCE_WITH_A_STATE = {f"forward({_SIZES}, {_written('state')}, {_TOKENS}) -> ()": _infer}


def _layer(formula: Function, names: str, results: str, saved: str = "", size: str = "") -> dict[str, Function]:
    """Return a fused layer's two kernels. The formula gives the `results`, then what is `saved` for the backward."""
    inputs, outputs = len(names.split()), len(results.split())
    is_single = outputs == 1 and not saved

    def forward(*given: Any) -> Any:
        if size and given[-1] != _HEAD_SIZE:
            raise ValueError(f"this kernel of RWKV-7 needs a head size of {_HEAD_SIZE}, not {given[-1]}")
        found = _values(formula, given[:inputs])
        found = [(t.to(given[0].dtype) if at < outputs else t).contiguous() for at, t in enumerate(found)]
        return found[0] if is_single else found

    def backward(*given: Any) -> list[Tensor]:
        return _gradients(formula, given[outputs : outputs + inputs], given[:outputs])

    grads = " ".join(f"grad_{name}" for name in results.split())
    return {
        f"forward({_tensors(names)}{size}) -> Tensor{'' if is_single else '[]'}": forward,
        f"backward({_tensors(f'{grads} {names} {saved}')}{size}) -> Tensor[]": backward,
    }


def _heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, _HEAD_SIZE))


def _mixed(x: Tensor, *shares: Tensor) -> list[Tensor]:
    to_the_previous = F.pad(x[:, :-1], (0, 0, 1, 0)) - x
    return [x + to_the_previous * share for share in shares]


def _channel_mix(x: Tensor, x_k: Tensor, key_weight: Tensor, value_weight: Tensor) -> list[Tensor]:
    (mixed,) = _mixed(x, x_k)
    hidden = F.linear(mixed, key_weight).relu().square()
    return [F.linear(hidden, value_weight), mixed, hidden.flatten(0, 1)]


def _keys(k: Tensor, k_k: Tensor, a: Tensor, k_a: Tensor) -> list[Tensor]:
    inverse_length = 1 / _heads(k * k_k).norm(dim=-1, keepdim=True).clamp(min=1e-12)
    unit = (_heads(k * k_k) * inverse_length).flatten(-2)
    return [k * (1 + (a - 1) * k_a), -unit, unit * a, inverse_length[..., 0]]


def _output(x: Tensor, r: Tensor, k: Tensor, v: Tensor, r_k: Tensor, weight: Tensor, bias: Tensor, g: Tensor) -> Any:
    bonus = (_heads(r * k * r_k.flatten()).sum(-1, keepdim=True) * _heads(v)).flatten(-2)
    out = (gated_norm(x, weight, bias, None, _NORM_EPS, False, _HEAD_SIZE) + bonus) * g
    return [out, _heads(x).mean(-1), (_heads(x).var(-1, unbiased=False) + _NORM_EPS).rsqrt()]


FUSED_LAYERS = {
    "rwkv7_cmix_bf16_v5": _layer(_channel_mix, "x x_k key_weight value_weight", "out", "mixed act"),
    "rwkv7_tmix_mix6_bf16_v5": _layer(_mixed, "x x_r x_w x_k x_v x_a x_g", "r w k v a g"),
    "rwkv7_tmix_kk_pre_bf16_v5": _layer(_keys, "k k_k a k_a", "new_k neg_kk kka", "inv_d", ", int head_size"),
    "rwkv7_tmix_lnx_rkvres_xg_bf16_v1": _layer(_output, "x r k v r_k weight bias g", "xg", "mean rstd"),
    "rwkv7_tmix_a_gate_bf16": _layer(lambda a0, a12: [(a0 + a12).sigmoid()], "a0 a12", "out"),
    "rwkv7_tmix_vres_gate_bf16_v3": _layer(
        lambda v, first, v0, v12: [v + (first - v) * (v0 + v12).sigmoid()], "v v_first v0 v12", "out"
    ),
}


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return losses(logits.flatten(0, -2), None, targets.flatten()).loss


def _loss_forward(logits: Tensor, targets: Tensor) -> list[Tensor]:
    rows = logits.detach().flatten(0, -2).float()
    largest, best = rows.max(-1)
    return [_loss(rows, targets), rows.logsumexp(-1), largest, best.int()]


def _loss_backward(grad: Tensor, logits: Tensor, targets: Tensor, lse: Tensor, max_vals: Tensor, argmax: Any) -> Tensor:
    return _gradients(lambda x: [_loss(x, targets) + largest_logit.penalty(x)], [logits], [grad.reshape(())])[0]


def _head_and_loss(hidden: Tensor, weight: Tensor, targets: Tensor, chunk_rows: int) -> list[Tensor]:
    """Return the loss, and its gradients for `hidden` and `weight`."""
    with torch.enable_grad():
        hidden, weight = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
        rows = hidden.flatten(0, -2)
        loss = linear_cross_entropy(rows, weight, targets.flatten()) + largest_logit.penalty(rows, weight)
        return [loss.detach(), *torch.autograd.grad(loss, (hidden, weight))]


LOSS: dict[str, Function] = {"forward": _loss_forward, "backward": _loss_backward}
HEAD_AND_LOSS = {"forward": _head_and_loss}
