"""Autocast regions and gradient scalers written for CUDA, acting on the real device."""

from __future__ import annotations

from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry._substitutes import scaler
from torchferry.amp import policy
from torchferry.cuda import sides
from torchferry.cuda.kernels.installing import Kernels
from torchferry.cuda.precision import autocast_state, mixed_types
from torchferry.cuda.precision.autocast_table import CudaTable
from torchferry.cuda.target import Target
from torchferry.findings import callsite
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
    "An autocast region runs in another type, because `--precision` says so, or this torch cannot run the script's.",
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

EMPTY_SCALER_STATE = Rule(
    "empty-scaler-state",
    "substitute",
    "A scaler is given the empty state that torch's saves where it has disabled itself, as it does without CUDA.",
    "Load the scaler's state only if it is not empty.",
    "the state is empty, so the scale starts afresh",
)


def install(patches: Patches, target: Target, kernels: Kernels) -> None:
    if target.redirects or target.precision in policy.PRECISIONS:
        regions = _Regions(patches, target, kernels)
        wrap_method(patches, torch.autocast, "__init__", regions.make_init, Stage.REDIRECT)
        if target.redirects:
            wrap_method(patches, torch.autocast, "__enter__", _make_enter)
            wrap_method(patches, torch.autocast, "__exit__", _make_exit)
            autocast_state.install(patches, target)
            _patch_scaler(patches, target)


class _Regions:
    def __init__(self, patches: Patches, target: Target, kernels: Kernels) -> None:
        self._patches, self._target, self._kernels = patches, target, kernels
        self._kind = target.kind
        # Asking CUDA would start it, before the script has chosen its GPUs or forked.
        self._has_autocast = self._kind == "cuda" or bool(target.backend.autocast_types(target.device))
        self._table: CudaTable | None = None
        self._replacements: set[torch.dtype] = set()

    def make_init(self, original: Function) -> Function:
        def init(
            region: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
        ) -> None:
            set_up(region, device_type, dtype, enabled, cache_enabled)
            if (other := self._other_name(device_type, enabled)) is not None:
                region._twin = object.__new__(torch.autocast)
                set_up(region._twin, other, region.fast_dtype if enabled else None, enabled, cache_enabled)

        def set_up(region: Any, device_type: str, dtype: Any, enabled: bool, cache_enabled: bool | None) -> None:
            target, kind = self._target, device_type.partition(":")[0] if isinstance(device_type, str) else None
            is_hidden = kind == self._kind == "cuda" and not torch.cuda.device_count()
            if is_hidden or kind not in (self._kind, *target.absent_types):
                return original(region, device_type, dtype, enabled, cache_enabled)
            if not self._has_autocast:
                if enabled:
                    self._choose_type(kind, dtype or torch.float16)
                return original(region, "cpu", None, False, cache_enabled)
            is_for_the_gpu = autocast_state.names_the_gpu(target, device_type)
            switch = autocast_state.switch_of(target, device_type)
            dtype = dtype or _torch.autocast_state(switch)[1]
            if enabled:
                if is_for_the_gpu or target.precision in policy.PRECISIONS:
                    dtype = self._choose_type(kind, dtype)
                if is_for_the_gpu:
                    self._follow_cudas_table()
                self._kernels.prepare_for(dtype)
            is_our_float32 = dtype is torch.float32 and (is_for_the_gpu or dtype in self._replacements)
            if switch == self._kind and enabled and not is_our_float32:
                return original(region, switch, dtype, enabled, cache_enabled)
            # torch refuses these at once, but can run them. An autocast to float32 still casts `.half()` inputs.
            accepted = target.backend.autocast_types(target.device)[0] if self._kind != "cuda" else torch.float16
            can_cast = _release.AUTOCASTS_CPU_TO_ANY_TYPE or dtype is not torch.float32
            original(region, self._kind, accepted, enabled and can_cast, cache_enabled)
            region.device = switch
            if _release.AUTOCASTS_CPU_TO_ANY_TYPE or (switch == "cuda" and can_cast):
                region.fast_dtype = dtype
            return None

        return init

    def _other_name(self, device_type: str, enabled: bool) -> str | None:
        """Return the name of the other side, for a region that acts on both."""
        target = self._target
        if not (target.pretend and self._has_autocast and isinstance(device_type, str)):
            return None
        if sides.named_by(device_type) is not sides.HOST:
            # Inside an operator, the GPU's state is on loan to the CPU's switch.
            return "cpu" if autocast_state.is_on_loan() and autocast_state.names_the_gpu(target, device_type) else None
        # A library is told of no CUDA, so "cpu" is also its word for wherever the script's tensors are.
        frame = callsite.caller()
        is_a_librarys = frame and not (callsite.is_own(frame) or frame.f_globals.get("__name__", "")[:6] == "torch.")
        return target.device.type if is_a_librarys and (self._kind == "cpu" or not enabled) else None

    def _choose_type(self, kind: Any, wanted: torch.dtype) -> torch.dtype:
        target = self._target
        precision = target.precision
        # Without our 16-bit kernels, which need this torch, most CPUs take tens of times longer than in float32.
        is_usable = precision != "auto" or self._kind != "cpu" or _release.CAN_WRAP_KERNELS
        dtype, reason = policy.choose(target.device, policy.PRECISIONS.get(precision, wanted), is_usable)
        old, new = _torch.dtype_name(wanted), _torch.dtype_name(dtype)
        problem = CUDA_AUTOCAST.problem if kind == "cuda" else ""
        if dtype is not wanted:
            action = f"{old} -> {new} ({reason or f'--precision {precision}'})"
            cure = CUDA_AUTOCAST.cure if target.redirects and not target.pretend else None
            target.log.record(AUTOCAST_TYPE, "torch.autocast", action, problem, cure)
            if dtype not in self._replacements:
                self._follow_cudas_table()  # first, since the next kernels override some of its own
                mixed_types.install(self._patches, target, dtype, first=not self._replacements)
                self._replacements.add(dtype)
        elif kind != self._kind:
            target.log.record(CUDA_AUTOCAST, "torch.autocast", f"{kind} -> {self._kind}, in {new}", problem)
        return dtype

    def _follow_cudas_table(self) -> None:
        # Under `check` the region is only repaired, and a Mac's own table is the one to check against.
        if self._target.pretend and _release.AUTOCASTS_CPU_TO_ANY_TYPE:
            self._table = self._table or CudaTable(self._patches, self._kind)


def _make_enter(original: Function) -> Function:
    def enter(region: Any) -> Any:
        if hasattr(region, "_twin"):
            original(region._twin)
        return original(region)

    return enter


def _make_exit(original: Function) -> Function:
    def exit_(region: Any, *error: Any) -> Any:
        result = original(region, *error)
        if hasattr(region, "_twin"):
            original(region._twin, *error)
        return result

    return exit_


def _patch_scaler(patches: Patches, target: Target) -> None:
    def record() -> None:
        target.log.record(CUDA_SCALER, "GradScaler", f"cuda -> {target.device.type}")

    scaler.replace_torch_scaler(patches, target.absent_types, target.device.type, record, Stage.REDIRECT)

    def make_load(original: Function) -> Function:
        def load_state_dict(instance: Any, state_dict: dict[str, Any]) -> None:
            if state_dict or not instance.is_enabled():
                original(instance, state_dict)
            else:
                target.log.record(EMPTY_SCALER_STATE, "GradScaler.load_state_dict")

        return load_state_dict

    if target.pretend:
        for kind in (scaler.ReplacedScaler, scaler.TorchScaler):
            wrap_method(patches, kind, "load_state_dict", make_load)
