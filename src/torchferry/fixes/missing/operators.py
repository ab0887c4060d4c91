"""Operators that MPS has no kernel for, and the pooling and attention that its kernels lack."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch import interceptor
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function
from torchferry._patch.kernels import register_kernels
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes import on_cpu
from torchferry.fixes.definition import fix

_COMPOSITE_KEYS = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# Moving a result back is made of these, so they cannot themselves go by way of the CPU.
_STRUCTURAL = ("empty", "copy_", "resize", "set_", "_sparse_coo_tensor")

MISSING_OPERATORS = Rule(
    "missing-operators",
    "fallback",
    "Operators with no MPS kernel run on the CPU, forward and backward.",
    f"{on_cpu.ADVICE}, or set PYTORCH_ENABLE_MPS_FALLBACK=1 before torch is imported.",
    "ran on the CPU: MPS has no kernel",
)


@fix(
    MISSING_OPERATORS,
    when=When("mps", torch=Releases("2.2")),
    issue=141287,
    verified="simulator",
    reproducer="assert torch.fake_quantize_per_tensor_affine(torch.ones(2, device='mps'), 0.5, 0, 0, 255).sum() == 2",
)
def install_fallbacks(patches: Patches, log: Log) -> None:
    if not torch.backends.mps.is_available():
        return
    # With this set before torch loaded, a Mac falls back by itself.
    would_fail = os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0").strip() in ("", "0")

    def cover_what_is_missing() -> None:
        for host_key, key in (("CPU", "MPS"), ("SparseCPU", "SparseMPS")):
            if key == "MPS" or _torch.operators_with(key):
                covered = map(_torch.operators_with, (key, *_COMPOSITE_KEYS))
                missing = _torch.operators_with(host_key).difference(*covered)
                kernels = {name: _fallback(name, log, would_fail) for name in missing if _can_run_on_cpu(name)}
                register_kernels(patches, key, kernels)

    def make_load(original: Function) -> Function:
        def load_library(*args: Any) -> None:
            original(*args)
            cover_what_is_missing()  # torchvision's operators, for example

        return load_library

    def make_call(original: Function) -> Function:
        def call(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(operator, *args, **kwargs)
            except NotImplementedError as error:
                if "not currently implemented for the MPS device" not in str(error):
                    raise
            cover_what_is_missing()  # it was defined after the last look, as a custom operator is
            return original(operator, *args, **kwargs)

        return call

    cover_what_is_missing()
    interceptor.wrap_method(patches, type(torch.ops), "load_library", make_load)
    for kind in (_torch.TORCH._ops.OpOverload, _torch.TORCH._ops.OpOverloadPacket):
        interceptor.wrap_method(patches, kind, "__call__", make_call)


def _can_run_on_cpu(name: str) -> bool:
    namespace, _, rest = name.partition("::")
    if namespace.startswith(("c10d", "fsdp", "torchferry")) or rest.startswith(_STRUCTURAL):
        return False
    base, _, overload = name.partition(".")
    try:
        returns = _torch.C._get_schema(base, overload).returns
    except RuntimeError:  # its kernel was registered before its schema, so it is covered when it is first called
        return False
    is_a_view = any(result.alias_info and not result.alias_info.is_write for result in returns)
    return not is_a_view  # a copy on the CPU would not alias its base


def _fallback(name: str, log: Log, would_fail: bool) -> Function:
    problem = f"NotImplementedError: The operator '{name}' is not currently implemented for the MPS device."
    if not _torch.has_known_mps_kernels(name):
        problem += (
            " It is not torch's own, so torchferry cannot know whether another build of its package has a kernel."
        )

    def kernel(*args: Any, **kwargs: Any) -> Any:
        log.record(MISSING_OPERATORS, name, problem=problem if would_fail else "")
        return on_cpu.run_on_cpu(_torch.find_operator(name), args, kwargs)

    return kernel


ADAPTIVE_AVG_POOL = Rule(
    "adaptive-avg-pool",
    "fallback",
    "Adaptive average pooling with sizes that do not divide runs on the CPU.",
    f"{on_cpu.ADVICE}, or make the input size a multiple of the output size.",
    "ran on the CPU: the sizes do not divide",
    "RuntimeError: Adaptive pool MPS: input sizes must be divisible by output sizes.",
)


@fix(
    ADAPTIVE_AVG_POOL,
    when=When("mps", torch=Releases("1.12", before="2.9")),
    issue=96056,
    verified="upstream",
    reproducer="assert F.adaptive_avg_pool2d(torch.ones(1, 5, 5, device='mps'), 3).sum() == 9",
)
def install_average_pooling(patches: Patches, log: Log) -> None:
    # For releases that are too old for `operator-limits`.
    _pool_unevenly_on_cpu(patches, log, "adaptive_avg_pool", ADAPTIVE_AVG_POOL)


ADAPTIVE_MAX_POOL = Rule(
    "adaptive-max-pool",
    "fallback",
    "Adaptive max pooling with sizes that do not divide, which is silently wrong, runs on the CPU.",
    f"{on_cpu.ADVICE}, or make the input size a multiple of the output size.",
    "ran on the CPU: the sizes do not divide",
    "Wrong values, silently, where the input size is no multiple of the output size.",
)


@fix(
    ADAPTIVE_MAX_POOL,
    when=When("mps", torch=Releases("1.12", before="2.14.1")),
    issue=190064,
    verified="upstream",
    reproducer="""
    ramp = torch.arange(25.0).view(1, 5, 5)
    assert torch.equal(F.adaptive_max_pool2d(ramp.to('mps'), 3).cpu(), F.adaptive_max_pool2d(ramp, 3))
    """,
)
def install_max_pooling(patches: Patches, log: Log) -> None:
    _pool_unevenly_on_cpu(patches, log, "adaptive_max_pool", ADAPTIVE_MAX_POOL)


def _pool_unevenly_on_cpu(patches: Patches, log: Log, stem: str, rule: Rule) -> None:
    def make(axes: int, original: Function) -> Function:
        def pool(input: torch.Tensor, output_size: Any) -> Any:
            if on_cpu.is_on_mps(input):
                sizes = output_size if isinstance(output_size, list | tuple) else [output_size] * axes
                if any(wanted and length % wanted for length, wanted in zip(input.shape[-axes:], sizes, strict=False)):
                    log.record(rule, f"aten::{stem}{axes}d")
                    return on_cpu.call_on_cpu(original, input, output_size)
            return original(input, output_size)

        return pool

    interceptor.wrap_function(patches, _torch.C._nn, f"{stem}2d", functools.partial(make, 2))
    interceptor.wrap_function(patches, torch, f"{stem}1d", functools.partial(make, 1))
    if stem == "adaptive_avg_pool":  # here the functional name is the builtin itself
        interceptor.wrap_function(patches, torch.nn.functional, f"{stem}1d", functools.partial(make, 1))


ATTENTION_DROPOUT = Rule(
    "attention-dropout",
    "limit",
    "Attention with dropout and no gradient takes the plain implementation.",
    "Put frozen or evaluated layers in `eval()` mode, so that `dropout_p` is 0.",
    "ran the plain implementation, which has dropout",
    "NotImplementedError: scaled_dot_product_attention for MPS does not support dropout.",
)


@fix(
    ATTENTION_DROPOUT,
    when=When("mps", torch=Releases("2.5", before="2.16")),
    issue=184126,
    verified="simulator",
    reproducer="""
    ones = torch.ones(1, 2, 16, 8, device='mps')
    assert F.scaled_dot_product_attention(ones, ones, ones, dropout_p=0.5).std() > 0
    """,
)
def install_attention_dropout(patches: Patches, log: Log) -> None:
    # It stays on MPS: activation checkpointing would not restore the CPU's generator to repeat the mask.
    problem = None if _release.MPS_REFUSES_ATTENTION_DROPOUT else "The dropout is silently left out."

    def make(original: Function) -> Function:
        def attention(
            query: Any,
            key: Any,
            value: Any,
            attn_mask: Any = None,
            dropout_p: float = 0.0,
            is_causal: bool = False,
            **kwargs: Any,
        ) -> Any:
            if not dropout_p or not on_cpu.is_on_mps(query) or on_cpu.needs_gradient(query, key, value):
                return original(query, key, value, attn_mask, dropout_p, is_causal, **kwargs)
            log.record(ATTENTION_DROPOUT, "aten::scaled_dot_product_attention", problem=problem)
            if torch.is_autocast_enabled("mps"):
                query, key, value = (tensor.to(torch.get_autocast_dtype("mps")) for tensor in (query, key, value))
            if attn_mask is not None and attn_mask.dtype is torch.bool:
                attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, float("-inf"))
            with torch.autocast("mps", enabled=False):
                return torch._scaled_dot_product_attention_math(
                    query, key, value, attn_mask, dropout_p, is_causal, **kwargs
                )[0]

        return attention

    interceptor.wrap_function(patches, torch.nn.functional, "scaled_dot_product_attention", make)
