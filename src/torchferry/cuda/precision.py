"""Autocast regions and gradient scalers written for CUDA, acting on the real device."""

from __future__ import annotations

from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function, Stage, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry._substitutes import scaler
from torchferry.amp import policy
from torchferry.cuda import mixed_types
from torchferry.cuda.namespace import answer_own_code
from torchferry.cuda.target import Target
from torchferry.findings.rules import Rule

_USE_THE_DEVICE_TYPE = "Pass the type of the device chosen at run time, as in `{}(device.type)`."

CUDA_AUTOCAST = Rule(
    "cuda-autocast",
    "redirect",
    "An autocast region names a device that is not here, and acts on the real one.",
    _USE_THE_DEVICE_TYPE.format("torch.autocast"),
    problem="UserWarning: CUDA is not available. Disabling autocast.",
)
AUTOCAST_TYPE = Rule(
    "autocast-type",
    "precision",
    "An autocast region runs in another type, because the hardware emulates the script's or `--precision` says so.",
    "`--precision keep` uses the script's type.",
    changes_results=True,
)
CUDA_SCALER = Rule(
    "cuda-scaler",
    "redirect",
    "A gradient scaler names a device that is not here, and scales on the real one.",
    _USE_THE_DEVICE_TYPE.format("torch.amp.GradScaler"),
    problem="UserWarning: torch.cuda.amp.GradScaler is enabled, but CUDA is not available. Disabling.",
)


def install(patches: Patches, target: Target) -> None:
    if target.redirects or target.precision in policy.PRECISIONS:
        regions = _Regions(patches, target)
        wrap_method(patches, torch.autocast, "__init__", regions.make_init, Stage.REDIRECT)
    if target.redirects:
        _patch_queries(patches, target)
        _patch_scaler(patches, target)


class _Regions:
    def __init__(self, patches: Patches, target: Target) -> None:
        self._patches, self._target = patches, target
        self._kind = target.device.type
        self._has_autocast = bool(target.backend.autocast_types(target.device))
        self._prepared_for: set[torch.dtype] = set()

    def make_init(self, original: Function) -> Function:
        def init(
            region: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
        ) -> None:
            kind = device_type.partition(":")[0] if isinstance(device_type, str) else None
            is_foreign = kind in self._target.absent_types
            if not is_foreign and kind != self._kind:
                return original(region, device_type, dtype, enabled, cache_enabled)
            if not self._has_autocast:
                if enabled:
                    self._note(kind, dtype or torch.float16)
                return original(region, "cpu", None, False, cache_enabled)
            # torch re-enters a region with the type that it found there, as in activation checkpointing.
            is_reentry = dtype is torch.float32 and dtype in self._prepared_for
            if enabled and not is_reentry and (is_foreign or self._target.precision in policy.PRECISIONS):
                dtype = self._note(kind, dtype or self._default_type(is_foreign))
            in_float32 = enabled and dtype is torch.float32 and dtype in self._prepared_for
            if dtype is torch.float32 and (in_float32 or not enabled):
                # An autocast to float32 rather than none, so that explicit `.half()` inputs are still cast.
                can_cast = in_float32 and _torch.VERSION >= (2, 2)
                original(region, self._kind, None, can_cast, cache_enabled)
                region.fast_dtype = dtype if can_cast else region.fast_dtype
                return None
            return original(region, self._kind, dtype if enabled or not is_foreign else None, enabled, cache_enabled)

        return init

    def _default_type(self, is_foreign: bool) -> torch.dtype:
        """A region that names no type takes that of the region around it."""
        is_nested = _torch.VERSION >= (2, 4) and torch.is_autocast_enabled(self._kind)
        return torch.get_autocast_gpu_dtype() if is_foreign and not is_nested else _autocast_dtype(self._kind)

    def _note(self, kind: Any, wanted: torch.dtype) -> torch.dtype:
        target = self._target
        precision = target.precision
        dtype, reason = policy.choose(target.device, policy.PRECISIONS.get(precision, wanted), precision != "auto")
        old, new = _torch.dtype_name(wanted), _torch.dtype_name(dtype)
        problem = CUDA_AUTOCAST.problem if kind == "cuda" else ""
        if dtype is not wanted:
            action = f"{old} -> {new} ({reason or f'--precision {precision}'})"
            target.log.record(
                AUTOCAST_TYPE, "torch.autocast", action, problem, None if target.pretend else CUDA_AUTOCAST.cure
            )
        elif kind != self._kind:
            target.log.record(CUDA_AUTOCAST, "torch.autocast", f"{kind} -> {self._kind}, in {new}", problem)
        if dtype not in self._prepared_for and (dtype is not wanted or dtype is torch.float32):
            mixed_types.install(self._patches, self._kind, dtype, first=not self._prepared_for)
            self._prepared_for.add(dtype)
        return dtype


def _autocast_dtype(kind: str) -> torch.dtype:
    if _torch.VERSION >= (2, 4):
        return torch.get_autocast_dtype(kind)
    return torch.get_autocast_cpu_dtype() if kind == "cpu" else torch.get_autocast_gpu_dtype()


def _patch_queries(patches: Patches, target: Target) -> None:
    kind = target.device.type
    if _torch.VERSION < (2, 4):
        if kind == "cpu":
            answer_own_code(patches, target, torch, "is_autocast_enabled", torch.is_autocast_cpu_enabled)
        return
    is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype

    def real(device_type: str) -> str:
        return kind if device_type in target.absent_types else device_type

    def dtype_for(device_type: str = "cuda") -> torch.dtype:
        # Outside a region the script expects CUDA's default, which it may pass to the next one.
        return get_dtype(real(device_type) if is_enabled(kind) else device_type)

    def make_decorator(original: Function) -> Function:
        return lambda *args, device_type, **kwargs: original(*args, device_type=real(device_type), **kwargs)

    if target.backend.autocast_types(target.device):
        answer_own_code(
            patches, target, torch, "is_autocast_enabled", lambda device_type="cuda": is_enabled(real(device_type))
        )
        answer_own_code(patches, target, torch, "get_autocast_dtype", dtype_for)
        answer_own_code(patches, target, torch, "get_autocast_gpu_dtype", dtype_for)
        wrap_function(patches, torch.amp, "custom_fwd", make_decorator)
        wrap_function(patches, torch.amp, "custom_bwd", make_decorator)


def _patch_scaler(patches: Patches, target: Target) -> None:
    def record() -> None:
        target.log.record(CUDA_SCALER, "GradScaler", f"cuda -> {target.device.type}")

    scaler.replace_torch_scaler(patches, target.absent_types, target.device.type, record, Stage.REDIRECT)
