"""Operators that MPS has no kernel for, and calls outside a kernel's limits, run on the CPU."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch import interceptor
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.records import Change, Log
from torchferry.fixes import on_cpu
from torchferry.tensors import nests

_COMPOSITE_KEYS = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# Moving a result back is made of these, so they cannot themselves go by way of the CPU.
_STRUCTURAL = ("empty", "copy_", "resize", "set_", "_sparse_coo_tensor")

_ON_THE_CPU = "Run it on the CPU (`.cpu()` before, `.to(device)` after)"

# Kernels that refuse some shapes or types which the CPU's accept. What they refuse is learned by calling them.
_LIMITED = """
    _adaptive_avg_pool2d adaptive_avg_pool2d.out _adaptive_avg_pool2d_backward linear convolution convolution_backward
    addr addr.out index_reduce index_reduce_ index_reduce.out histc histogram.bin_ct histogram.bins_tensor
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa grid_sampler_2d grid_sampler_3d grid_sampler_3d_backward
    _fft_r2c _fft_c2r _fft_c2c linalg_lu_factor_ex linalg_lu_factor_ex.out linalg_lu linalg_lu.out _linalg_solve_ex
    _linalg_solve_ex.result _linalg_det _linalg_slogdet linalg_inv_ex linalg_inv_ex.inverse linalg_solve_triangular
    linalg_solve_triangular.out triangular_solve linalg_qr linalg_qr.out linalg_cholesky_ex cholesky_inverse
"""
# These decompose before any backend sees them, so they are caught above autograd too.
_LIMITED_COMPOSITES = ("lstm.input",)


def install_fallbacks(patches: Patches, log: Log) -> None:
    if not torch.backends.mps.is_available():
        return
    # With this set before torch loaded, a Mac falls back by itself.
    would_fail = os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0").strip() in ("", "0")

    def cover_what_is_missing() -> None:
        for host_key, key in (("CPU", "MPS"), ("SparseCPU", "SparseMPS")):
            if key == "MPS" or _torch.operators_with(key):
                missing = _torch.operators_with(host_key).difference(
                    *map(_torch.operators_with, (key, *_COMPOSITE_KEYS))
                )
                kernels = {name: _fallback(name, log, would_fail) for name in missing if _can_detour(name)}
                interceptor.register_kernels(patches, key, kernels)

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


def _can_detour(name: str) -> bool:
    namespace, _, rest = name.partition("::")
    if namespace.startswith(("c10d", "fsdp", "torchferry")) or rest.startswith(_STRUCTURAL):
        return False
    base, _, overload = name.partition(".")
    returns = _torch.C._get_schema(base, overload).returns
    return not any(
        result.alias_info and not result.alias_info.is_write for result in returns
    )  # a view cannot be copied


def _fallback(name: str, log: Log, would_fail: bool) -> Function:
    problem = f"NotImplementedError: The operator '{name}' is not currently implemented for the MPS device."
    advice = f"{_ON_THE_CPU}, or set PYTORCH_ENABLE_MPS_FALLBACK=1 before torch is imported."
    change = Change("fallback", name, "ran on the CPU: MPS has no kernel", problem if would_fail else "", advice)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        log.note(change)
        return on_cpu.run_on_cpu(_torch.find_operator(name), args, kwargs)

    return kernel


def install_limits(patches: Patches, log: Log) -> None:
    if not torch.backends.mps.is_available():
        return
    with_kernel = _torch.operators_with("MPS") | {"aten::convolution", "aten::convolution_backward"}
    plain = with_kernel.intersection(f"aten::{name}" for name in _LIMITED.split())
    composites = [f"aten::{name}" for name in _LIMITED_COMPOSITES]
    guards = {
        key: {name: _guard(name, key, log) for name in names}
        for key, names in (("MPS", [*plain, *composites]), ("AutogradMPS", composites))
    }
    for key, kernels in guards.items():
        interceptor.register_kernels(patches, key, kernels, with_keyset=True)


def _guard(name: str, key: str, log: Log) -> Function:
    native = _torch.TORCH.library.get_kernel(name, key).call_boxed

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return native(keys, *args, **kwargs)
        except (RuntimeError, TypeError) as refusal:
            given = [leaf for _, leaf in nests.leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            if "out of memory" in str(refusal) or not all(tensor.is_mps or tensor.dim() == 0 for tensor in given):
                raise
            try:
                result = on_cpu.run_on_cpu(_torch.find_operator(name), args, kwargs)
            except (RuntimeError, TypeError):
                raise refusal from None  # wrong on any device
            problem = f"{type(refusal).__name__}: {refusal}"
        advice = f"{_ON_THE_CPU}, or use shapes and types that MPS accepts."
        log.note(Change("fallback", name, "ran on the CPU: outside the MPS kernel's limits", problem, advice))
        return result

    return kernel


def install_average_pooling(patches: Patches, log: Log) -> None:
    """For releases in which a kernel cannot be guarded."""
    problem = "RuntimeError: Adaptive pool MPS: input sizes must be divisible by output sizes."
    _detour_uneven_pooling(patches, log, "adaptive_avg_pool", problem)


def install_max_pooling(patches: Patches, log: Log) -> None:
    problem = "Wrong values, silently, where the input size is no multiple of the output size."
    _detour_uneven_pooling(patches, log, "adaptive_max_pool", problem)


def _detour_uneven_pooling(patches: Patches, log: Log, stem: str, problem: str) -> None:
    def make(axes: int, original: Function) -> Function:
        advice = f"{_ON_THE_CPU}, or make the input size a multiple of the output size."
        change = Change("fallback", f"aten::{stem}{axes}d", "ran on the CPU: the sizes do not divide", problem, advice)

        def pool(input: torch.Tensor, output_size: Any) -> Any:
            if on_cpu.is_on_mps(input):
                sizes = output_size if isinstance(output_size, list | tuple) else [output_size] * axes
                if any(wanted and length % wanted for length, wanted in zip(input.shape[-axes:], sizes, strict=False)):
                    log.note(change)
                    return on_cpu.call_on_cpu(original, input, output_size)
            return original(input, output_size)

        return pool

    interceptor.wrap_function(patches, _torch.C._nn, f"{stem}2d", functools.partial(make, 2))
    interceptor.wrap_function(patches, torch, f"{stem}1d", functools.partial(make, 1))
    if stem == "adaptive_avg_pool":  # here the functional name is the builtin itself
        interceptor.wrap_function(patches, torch.nn.functional, f"{stem}1d", functools.partial(make, 1))


def install_attention_dropout(patches: Patches, log: Log) -> None:
    """A detour would draw from the CPU's generator, and activation checkpointing could then not repeat the mask."""
    problem = "NotImplementedError: scaled_dot_product_attention for MPS does not support dropout."
    advice = "Put frozen or evaluated layers in `eval()` mode, so that `dropout_p` is 0."
    action = "ran the plain implementation, which has dropout"
    change = Change(
        "limit",
        "aten::scaled_dot_product_attention",
        action,
        problem if _torch.VERSION >= (2, 13) else "The dropout is silently left out.",
        advice,
    )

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
            if (
                not dropout_p
                or not on_cpu.is_on_mps(query)
                or (torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value)))
            ):
                return original(query, key, value, attn_mask, dropout_p, is_causal, **kwargs)
            log.note(change)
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
