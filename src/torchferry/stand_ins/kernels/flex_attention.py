"""torch's flex_attention from plain operators, so that it has a backward and follows autocast, compiled or not.

Only the operator behind torch's function is replaced. Its checks stay, and a name that was imported earlier follows.
"""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

import torch

from torchferry import _release
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule

FLEX_ATTENTION = Rule(
    "flex-attention",
    "substitute",
    "`flex_attention` is computed by plain operators, since only CUDA's kernel has a backward. "
    "Its memory grows with the square of the length.",
    "Use `scaled_dot_product_attention` with a boolean mask where CUDA is absent.",
    "computed by plain operators",
)


def install(patches: Patches, log: Log) -> None:
    if _release.FLEX_ATTENTION_TAKES_AUX:
        patches.when_imported("torch.nn.attention.flex_attention", lambda module: _patch(patches, log, module))


def _patch(patches: Patches, log: Log, module: Any) -> None:
    from torchferry.stand_ins.kernels.flex_scores import attend

    validate_device, identity = module._validate_device, module._identity

    def record(device_type: str, needs_grad: bool, is_autocast: bool, wants_max: bool) -> None:
        problem = _what_would_fail(validate_device, device_type, needs_grad, is_autocast, wants_max)
        log.record(FLEX_ATTENTION, "flex_attention", problem=problem)

    vars(record)["_dynamo_marked_constant"] = True  # torch.compile calls it while tracing, and leaves it out

    def operator(query: Any, key: Any, value: Any, score_mod: Any, blocks: Any, scale: float, options: Any) -> Any:
        kind = query.device.type
        is_autocast = kind != "meta" and torch.is_autocast_enabled(kind)
        record(kind, query.requires_grad or key.requires_grad or value.requires_grad, is_autocast, options["max"])
        if is_autocast:
            dtype = torch.get_autocast_dtype(kind)
            query, key, value = (x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value))
        score_mod = None if score_mod is identity else score_mod
        out, lse, largest = attend(query, key, value, score_mod, blocks, scale, options["lse"] or options["max"])
        return out, lse / math.log(2), largest / math.log(2)  # torch expects them in base 2

    def make_options(check: Function) -> Function:
        def options(query: Any, key: Any, value: Any, return_lse: bool, tuning: Any, return_aux: Any = None) -> Any:
            check(query, key, value, False, tuning)  # the options only tune a kernel, so none changes the result
            wants_lse = return_lse if return_aux is None else return_aux.lse
            return {"BACKEND": "AUTO", "lse": wants_lse, "max": return_aux is not None and return_aux.max_scores}

        return options

    def make_compile(original: Function) -> Function:
        def compile(context: Any, function: Any) -> Any:
            """Leave these two uncompiled. Scripts only want CUDA's kernel; here it takes minutes for little gain."""
            is_flex = function is module.flex_attention or function is module.create_block_mask
            return function if is_flex else original(context, function)

        return compile

    patches.when_imported(
        "torch._dynamo.eval_frame", lambda frames: patches.wrap(frames.OptimizeContext, "__call__", make_compile)
    )
    patches.set(module, "flex_attention_hop", operator)
    patches.set(module, "_validate_device", lambda query, key, value: None)
    patches.wrap(module, "_apply_kernel_options", make_options)
    patches.set(module, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)  # or else each eager call is compiled


def _what_would_fail(validate: Function, device_type: str, needs_grad: bool, is_autocast: bool, wants_max: bool) -> str:
    tensor = SimpleNamespace(device=torch.device(device_type), requires_grad=needs_grad)
    try:
        validate(tensor, tensor, tensor)
    except (NotImplementedError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    if is_autocast and device_type == "mps":
        return "NotImplementedError: could not find kernel for HigherOrderOperator flex_attention at AutocastMPS."
    if wants_max and (device_type == "cpu" or not _release.MPS_FLEX_ATTENTION_RETURNS_MAX):
        return "NotImplementedError: Returning max scores is not supported on CPU/MPS."
    return ""
