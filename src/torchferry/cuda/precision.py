"""Autocast regions and gradient scalers written for CUDA, acting on the real device."""

from __future__ import annotations

import threading
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry._substitutes import scaler
from torchferry.amp import policy
from torchferry.cuda import autocast_state, device_tests, mixed_types, sides
from torchferry.cuda.autocast_table import CudaTable
from torchferry.cuda.half_kernels import HalfKernels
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
    "An autocast region runs in another type, because the hardware emulates the script's or `--precision` says so.",
    "`--precision keep` uses the script's type.",
    changes_results=True,
)
TWO_AUTOCASTS = Rule(
    "two-autocasts",
    "precision",
    "Regions for the host and for the GPU are both switched on. The CPU has one switch, so only the inner one casts.",
    "Open only the region for the side that computes, and put it innermost.",
    "the outer region, which is for the other device, does not cast in here",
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


def install(patches: Patches, target: Target, half_kernels: HalfKernels) -> None:
    if target.redirects or target.precision in policy.PRECISIONS:
        regions = _Regions(patches, target, half_kernels)
        wrap_method(patches, torch.autocast, "__init__", regions.make_init, Stage.REDIRECT)
        wrap_method(patches, torch.autocast, "__enter__", regions.make_enter)
        wrap_method(patches, torch.autocast, "__exit__", regions.make_exit)
        if target.redirects:
            autocast_state.install(patches, target, regions.in_host_region)
            _patch_scaler(patches, target)


class _OpenRegions(threading.local):
    def __init__(self) -> None:
        self.are_for_the_gpu: list[bool] = []  # of those on the real device, innermost last


class _Regions:
    def __init__(self, patches: Patches, target: Target, half_kernels: HalfKernels) -> None:
        self._patches, self._target, self._half_kernels = patches, target, half_kernels
        self._kind = target.device.type
        # Asking CUDA would start it, before the script has chosen its GPUs or forked.
        self._has_autocast = self._kind == "cuda" or bool(target.backend.autocast_types(target.device))
        self._has_two_sides = self._kind == "cpu" and target.pretend and _torch.VERSION >= (2, 4)
        self._open = _OpenRegions()
        self._table: CudaTable | None = None
        self._gpu_types: set[torch.dtype] = set()
        self._replacements: set[torch.dtype] = set()

    def make_init(self, original: Function) -> Function:
        def init(
            region: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
        ) -> None:
            kind = device_type.partition(":")[0] if isinstance(device_type, str) else None
            if kind == "cpu" and not enabled and self._is_a_fallback_for_the_gpu():
                device_type = kind = "cuda"
            is_hidden = kind == self._kind == "cuda" and not torch.cuda.device_count()
            if is_hidden or kind not in (self._kind, *self._target.absent_types):
                return original(region, device_type, dtype, enabled, cache_enabled)
            if not self._has_autocast:
                if enabled:
                    self._choose_type(kind, dtype or torch.float16)
                return original(region, "cpu", None, False, cache_enabled)
            is_reentry = kind == self._kind and dtype is not None and _is_entered_again_by_torch()
            is_for_the_gpu = dtype in self._gpu_types if is_reentry else self._means_the_gpu(device_type, kind)
            dtype = dtype or self._default_type(is_for_the_gpu)
            if enabled and not is_reentry and (is_for_the_gpu or self._target.precision in policy.PRECISIONS):
                dtype = self._choose_type(kind, dtype)
            if enabled and is_for_the_gpu:
                self._follow_cudas_table(dtype)
            elif enabled and not is_reentry and self._kind == "cpu" and self._target.was_used:
                self._install_table(spares_the_host=True)  # which also keeps the host's region off the GPU's tensors
            if enabled:
                self._half_kernels.prepare_for(dtype)
                if not is_reentry:
                    self._report_a_suspended_region(is_for_the_gpu)
            region._is_for_the_gpu = is_for_the_gpu
            names_a_side = kind != self._kind or not (is_for_the_gpu or is_reentry)
            region._is_idle_for_one_side = not enabled and names_a_side and self._has_two_sides
            if not enabled and self._kind == "cpu" and _torch.VERSION < (2, 2):
                dtype = torch.bfloat16  # entering refuses any other, even when disabled
            if dtype is not torch.float32 or not (is_for_the_gpu or dtype in self._replacements):
                return original(region, self._kind, dtype, enabled, cache_enabled)
            # An autocast to float32 rather than none, so that explicit `.half()` inputs are still cast.
            can_cast = _torch.VERSION >= (2, 2)
            accepted = self._target.backend.autocast_types(self._target.device)[0]
            original(region, self._kind, accepted, enabled and can_cast, cache_enabled)
            region.fast_dtype = dtype if can_cast else accepted
            return None

        return init

    def make_enter(self, original: Function) -> Function:
        def enter(region: Any) -> Any:
            if not hasattr(region, "_is_for_the_gpu"):
                return original(region)
            opened = self._open.are_for_the_gpu
            # On the CPU one flag serves both sides, and switching one side off must leave the other's region on.
            if not (region._is_idle_for_one_side and opened[-1:] == [not region._is_for_the_gpu]):
                opened.append(region._is_for_the_gpu)
                return original(region)
            was_enabled, dtype = torch.is_autocast_enabled("cpu"), _torch.autocast_dtype("cpu")
            opened.append(opened[-1])
            entered = original(region)
            torch.set_autocast_enabled("cpu", was_enabled)
            torch.set_autocast_dtype("cpu", dtype)
            return entered

        return enter

    def make_exit(self, original: Function) -> Function:
        def exit_(region: Any, *error: Any) -> Any:
            if hasattr(region, "_is_for_the_gpu"):
                del self._open.are_for_the_gpu[-1:]
            return original(region, *error)

        return exit_

    def _is_a_fallback_for_the_gpu(self) -> bool:
        """Llama's rotary embedding and its many copies switch autocast off for "cpu" where the device is not CUDA."""
        is_in_a_gpu_region = self._open.are_for_the_gpu[-1:] == [True] and self._target.caller_sees_cuda()
        return is_in_a_gpu_region and device_tests.passes_a_fallback_name(callsite.caller())

    def _means_the_gpu(self, device_type: str, kind: Any) -> bool:
        """The real device's name can come from `x.device.type`, or from a library that settled for that device."""
        if kind != self._kind:
            return True
        is_for_the_host = sides.is_literally_cpu(device_type) and self._target.caller_sees_cuda()
        return self._target.pretend and self._target.was_used and not is_for_the_host

    def _report_a_suspended_region(self, is_for_the_gpu: bool) -> None:
        is_in_the_others = self._open.are_for_the_gpu[-1:] == [not is_for_the_gpu]
        if is_in_the_others and self._has_two_sides and torch.is_autocast_enabled("cpu"):
            self._target.log.record(TWO_AUTOCASTS, "torch.autocast")

    def _default_type(self, is_for_the_gpu: bool) -> torch.dtype:
        """A region that names no type takes that of the region around it."""
        is_outermost = is_for_the_gpu and self._open.are_for_the_gpu[-1:] != [True]
        return _torch.autocast_dtype("cuda" if is_outermost else self._kind)

    def _choose_type(self, kind: Any, wanted: torch.dtype) -> torch.dtype:
        target = self._target
        precision = target.precision
        dtype, reason = policy.choose(target.device, policy.PRECISIONS.get(precision, wanted), precision != "auto")
        old, new = _torch.dtype_name(wanted), _torch.dtype_name(dtype)
        problem = CUDA_AUTOCAST.problem if kind == "cuda" else ""
        if dtype is not wanted:
            action = f"{old} -> {new} ({reason or f'--precision {precision}'})"
            cure = CUDA_AUTOCAST.cure if target.redirects and not target.pretend else None
            target.log.record(AUTOCAST_TYPE, "torch.autocast", action, problem, cure)
            if dtype not in self._replacements:
                self._install_table(spares_the_host=False)  # first, since the next kernels override some of its own
                mixed_types.install(self._patches, target, dtype, first=not self._replacements)
                self._replacements.add(dtype)
        elif kind != self._kind:
            target.log.record(CUDA_AUTOCAST, "torch.autocast", f"{kind} -> {self._kind}, in {new}", problem)
        return dtype

    def _follow_cudas_table(self, dtype: torch.dtype) -> None:
        if dtype in self._gpu_types:
            return
        self._gpu_types.add(dtype)
        self._install_table(spares_the_host=dtype is not torch.float32)

    def _install_table(self, spares_the_host: bool) -> None:
        # Under `check` the region is only repaired, and a Mac's own table is the one to check against.
        if self._target.pretend and _torch.VERSION >= (2, 2):
            self._table = self._table or CudaTable(self._patches, self._target, self.in_host_region)
            if spares_the_host:
                self._table.spare_the_host()

    def in_host_region(self) -> bool:
        return self._open.are_for_the_gpu[-1:] == [False] and self._kind == "cpu"


def _is_entered_again_by_torch() -> bool:
    """Activation checkpointing and `custom_bwd` open a region with the type that they found in the forward pass."""
    frame = callsite.caller()
    if frame is None or frame.f_code.co_name == "_enter_autocast":  # which is how compiled code opens a new one
        return False
    return frame.f_globals.get("__name__", "").startswith("torch.")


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
