"""The compiled modules of Mamba, VMamba and causal_conv1d, for Python code that a project has of its own.

Its autograd functions call these, so nothing here is recorded, and each backward pass repeats the forward one.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from torchferry.stand_ins.definition import Package, named, refusal
from torchferry.stand_ins.mamba.compiled import WAY_ROUND, gradients, into
from torchferry.stand_ins.mamba.convolution import causal_conv1d_bwd, causal_conv1d_fwd, update
from torchferry.stand_ins.mamba.selective_scan import finished, selective_scan_fn


def _check_form(name: str, args: tuple[Any, ...], count: int, tensors: int) -> None:
    """Refuse the call of a changed kernel, whose arguments would be taken for others."""
    if len(args) != count or not all(each is None or isinstance(each, Tensor) for each in args[:tensors]):
        raise refusal(f"selective_scan_cuda{name}", "This form of the call", WAY_ROUND)


def _in_float32(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Any, bias: Any, softplus: bool) -> Any:
    """Return the output before any gate, and the buffer of states."""
    out, last = selective_scan_fn(u.float(), delta, A, B, C, D, None, bias, softplus, return_last_state=True)
    return out, last.repeat_interleave(2, -1)[:, :, None]  # callers read the last state from every second element


@torch.no_grad()
def fwd(*args: Any) -> list[Tensor]:
    _check_form(".fwd", args, 9, tensors=8)
    u, delta, A, B, C, D, z, bias, softplus = args
    out, saved = _in_float32(u, delta, A, B, C, D, bias, softplus)
    return [out.to(u.dtype).contiguous(), saved, *([] if z is None else [finished(out, u, None, z).contiguous()])]


def bwd(*args: Any) -> list[Any]:
    _check_form(".bwd", args, 14, tensors=12)
    *inputs, of_out, _, _, of_z, softplus, wants_out = args
    scan = functools.partial(selective_scan_fn, delta_softplus=softplus)
    out, (*first, found_z, of_bias) = gradients(lambda *each: [scan(*each)], inputs, [of_out])
    return [*first, of_bias, *([] if found_z is None else [into(of_z, found_z)]), *[out.contiguous()] * wants_out]


def _ungated(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Any, bias: Any, softplus: bool) -> Any:
    """Run VMamba's scan, in which neighbouring channels may share a step size."""
    if (sharing := int(u.shape[1] // delta.shape[1])) > 1:
        delta, bias = delta.repeat_interleave(sharing, 1), bias if bias is None else bias.repeat_interleave(sharing)
    return _in_float32(u, delta, A, B, C, D, bias, softplus)


@torch.no_grad()
def oflex_fwd(*args: Any) -> list[Tensor]:
    _check_form("_oflex.fwd", args, 10, tensors=7)
    *inputs, _rows_at_once, is_float32 = args
    out, saved = _ungated(*inputs)
    return [out.to(out.dtype if is_float32 else inputs[0].dtype).contiguous(), saved]


def core_fwd(*args: Any) -> list[Tensor]:
    _check_form("_core.fwd", args, 9, tensors=7)
    return oflex_fwd(*args, False)


def _ungated_bwd(name: str, *args: Any) -> list[Any]:
    _check_form(name, args, 11, tensors=9)
    *inputs, of_out, _, softplus, _rows_at_once = args
    scan = functools.partial(_ungated, softplus=softplus)
    return gradients(scan, inputs, [of_out.float(), None])[1]


PACKAGE = Package(
    {
        "selective_scan_cuda": named(fwd, bwd),
        "selective_scan_cuda_core": {"fwd": core_fwd, "bwd": functools.partial(_ungated_bwd, "_core.bwd")},
        "selective_scan_cuda_oflex": {"fwd": oflex_fwd, "bwd": functools.partial(_ungated_bwd, "_oflex.bwd")},
        "causal_conv1d_cuda": named(causal_conv1d_fwd, causal_conv1d_bwd, causal_conv1d_update=update),
    },
    WAY_ROUND,
    limits="These serve a project's own copy of the Python code, such as Vision Mamba's or VMamba's. The convolution "
    "takes the arguments of each release from 1.0 to 1.5. VMamba guards its import and falls back to a loop over "
    "the tokens. `--stand-in selective_scan_cuda_oflex` avoids that, and also accepts a "
    "[changed kernel](#a-projects-own-copy-of-a-kernel).",
)
