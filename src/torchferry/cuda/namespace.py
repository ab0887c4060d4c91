"""Putting the stand-ins and refusals into `torch.cuda`, and into the names that sit beside it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry.cuda import name_table
from torchferry.cuda.answers import StandIns
from torchferry.cuda.target import Target
from torchferry.findings import callsite

Decide = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]

# torch.accelerator's names for the same things.
_ACCELERATOR_NAMES = {
    "current_device_index": "current_device",
    "current_device_idx": "current_device",
    "set_device_index": "set_device",
    "set_device_idx": "set_device",
    "get_memory_info": "mem_get_info",
}
# For a script that names an MPS which is not here.
_MPS_NAMES = {
    **{name: name for name in ("synchronize", "empty_cache", "manual_seed", "get_rng_state", "set_rng_state")},
    **dict.fromkeys(("current_allocated_memory", "driver_allocated_memory"), "memory_allocated"),
}


def install(patches: Patches, target: Target) -> None:
    stand_ins = StandIns(target)
    for group in name_table.GROUPS:
        if group.how not in ("elsewhere", "as-is"):
            for name in group.names.split():
                submodule, _, attribute = name.rpartition(".")
                patch = functools.partial(_patch, patches, target, attribute, *_behaviour(stand_ins, group, name))
                patches.when_imported(f"torch.cuda.{submodule}".rstrip("."), patch)
    if target.pretend:
        _patch_accelerator(patches, stand_ins)
        _patch_attributes(patches, stand_ins)
    if "mps" in target.absent_types and hasattr(torch, "mps"):
        for name, same_as in _MPS_NAMES.items():
            answer_own_code(patches, target, torch.mps, name, getattr(stand_ins, same_as))


def _behaviour(stand_ins: StandIns, group: name_table.Group, name: str) -> tuple[Function, Decide]:
    """What the script's own code gets, and how a call is routed between that and torch's own function."""
    target, operator = stand_ins.target, f"torch.cuda.{name}"

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise target.refuse(operator, group.behaviour, group.way_round)

    def lacking(*args: Any, **kwargs: Any) -> Any:
        return None if group.how == "nothing" else stand_ins.without_figure(name)

    answer = refuse if group.how == "refuse" else getattr(stand_ins, name, lacking)

    def decide(original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        frame = callsite.outside_caller()
        is_own = frame is not None and callsite.author_of(frame.f_code.co_filename) is callsite.OWN
        if is_own and target.pretend:
            return answer(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        except Exception as error:
            is_truth_wanted = (group.how == "own" and not is_own) or (frame and callsite.is_probing(frame))
            if is_truth_wanted or not target.redirects:
                raise
            problem = f"{type(error).__name__}: {error}"
        if group.how != "refuse":
            target.note(operator, f"answered by {target.device}", problem)
        return answer(*args, **kwargs)

    return answer, decide


def _patch(patches: Patches, target: Target, name: str, answer: Function, decide: Decide, module: ModuleType) -> None:
    original = getattr(module, name, None)
    if isinstance(original, type):
        _patch_class(patches, original, decide)
    elif original is not None:
        target.answers[original] = answer
        home = sys.modules.get(original.__module__)
        for owner in {module, home} if getattr(home, name, None) is original else {module}:
            wrap_function(patches, owner, name, lambda real: lambda *args, **kwargs: decide(real, args, kwargs))


def _patch_class(patches: Patches, kind: Any, decide: Decide) -> None:
    """Classes keep their identity, since torch subclasses them and tests for them. Only construction changes."""
    plain_new = kind.__new__

    def build(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return plain_new(cls) if plain_new is object.__new__ else plain_new(cls, *args, **kwargs)

    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return decide(functools.partial(build, cls), args, kwargs)

    if "__new__" not in vars(kind):
        # CPython cannot go back to `object.__new__` once a class has had another, so an equivalent stays.
        kind.__new__ = staticmethod(build)
    patches.set(kind, "__new__", staticmethod(new))


def _patch_accelerator(patches: Patches, stand_ins: StandIns) -> None:
    """Recent scripts reach their GPU through torch.accelerator."""
    target = stand_ins.target
    module: Any = getattr(torch, "accelerator", None)

    def current_accelerator(check_available: bool = False) -> torch.device:
        return torch.device("cuda" if target.device.type == "cpu" else target.device.type)

    for name in getattr(module, "__all__", ()):
        answer = getattr(stand_ins, _ACCELERATOR_NAMES.get(name, name), None)
        answer = current_accelerator if name == "current_accelerator" else answer
        is_real_answer_right = name == "get_device_capability" or (target.device.type != "cpu" and "stream" in name)
        if answer is not None and not is_real_answer_right:
            answer_own_code(patches, target, module, name, answer)
    if hasattr(module, "device_index"):
        _patch_class(
            patches, module.device_index, lambda real, a, k: stand_ins.device(*a) if target.is_own(3) else real(*a)
        )


def answer_own_code(patches: Patches, target: Target, owner: Any, name: str, answer: Function) -> None:
    def make(original: Function) -> Function:
        target.answers[original] = answer
        return lambda *args, **kwargs: (answer if target.is_own() else original)(*args, **kwargs)

    wrap_function(patches, owner, name, make)


def _patch_attributes(patches: Patches, stand_ins: StandIns) -> None:
    """Scripts that have seen CUDA go on to parse these versions, so they get the lowest there could be."""
    target = stand_ins.target

    class VersionModule(ModuleType):
        @property
        def cuda(self) -> str | None:
            return vars(self)["cuda"] or ("0.0" if target.is_own() and target.cuda_was_mentioned else None)

        @cuda.setter
        def cuda(self, value: str | None) -> None:
            vars(self)["cuda"] = value

    class Generators(tuple[torch.Generator, ...]):
        def __getitem__(self, index: Any) -> Any:
            return stand_ins.generator()

    _torch.TORCH.version.__class__ = VersionModule
    patches.on_undo(lambda: setattr(torch.version, "__class__", ModuleType))
    patches.set(torch.cuda, "default_generators", Generators())
    answer_own_code(patches, target, torch.backends.cudnn, "version", lambda: 0)
    answer_own_code(patches, target, torch.backends.cuda, "is_built", stand_ins.is_available)
