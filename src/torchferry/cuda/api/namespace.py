"""Putting the answers and refusals into `torch.cuda`, and into the names that sit beside it."""

from __future__ import annotations

import functools
import sys
import threading
from types import ModuleType
from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch import c_types
from torchferry._patch.classes import Choose, patch_construction
from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.api import name_table
from torchferry.cuda.api.answers import CUDA_VERSION, CUDNN_VERSION, Answers
from torchferry.cuda.target import GUARD_THE_CALL, Target
from torchferry.findings import callsite, enclosure
from torchferry.findings.rules import Rule

CUDA_CALL = Rule(
    "cuda-call",
    "cuda",
    "A function of `torch.cuda` fails without CUDA, and is answered by the real device.",
    GUARD_THE_CALL,
)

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
_attempt = threading.local()


def install(patches: Patches, answers: Answers) -> None:
    target = answers.target
    for group in name_table.GROUPS:
        if group.how not in ("elsewhere", "as-is"):
            for name in group.names.split():
                submodule, _, attribute = name.rpartition(".")
                patch = functools.partial(_patch, patches, attribute, *_behaviour(answers, group, name))
                patches.when_imported(f"torch.cuda.{submodule}".rstrip("."), patch)
    if target.pretend:
        _patch_accelerator(patches, answers)
        _patch_attributes(patches, answers)
        _patch_events_and_streams(patches, answers)
    if "mps" in target.absent_types and hasattr(torch, "mps"):
        for name, same_as in _MPS_NAMES.items():
            answer_own_code(patches, target, torch.mps, name, getattr(answers, same_as))


def _behaviour(answers: Answers, group: name_table.Group, name: str) -> tuple[Function, Choose]:
    """Return what the script's own code gets, and how a call is routed between that and torch's own function."""
    target, operator = answers.target, f"torch.cuda.{name}"

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise target.refuse(operator, group.behaviour, group.way_round)

    def lacking(*args: Any, **kwargs: Any) -> Any:
        return None if group.how == "nothing" else answers.without_figure(name)

    answer = refuse if group.how == "refuse" else getattr(answers, name, lacking)

    def attempt(original: Function, is_own: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_own:
            return original(*args, **kwargs)
        _attempt.is_running = True
        try:
            result = original(*args, **kwargs)
            if name == "device" and args != (-1,) and not torch.cuda.is_available():  # it would fail on entry
                raise RuntimeError("PyTorch was compiled without CUDA support")
            return result
        finally:
            _attempt.is_running = False

    def choose(original: Function, stand_in: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        frame = callsite.caller()
        is_own = callsite.is_own(frame)
        if target.pretend and (is_own or group.how == "everyone"):
            return stand_in(*args, **kwargs)
        if getattr(_attempt, "is_running", False):  # torch's function calls another, and the outer one will answer
            return original(*args, **kwargs)
        try:
            return attempt(original, is_own, args, kwargs)
        except Exception as error:
            if (group.how == "own" and not is_own) or enclosure.is_probing(type(error), frame):
                raise
            problem = f"{type(error).__name__}: {error}"
        if group.how != "refuse":
            target.log.record(CUDA_CALL, operator, f"answered by {target.device}", problem)
        return stand_in(*args, **kwargs)

    return answer, choose


def _patch(patches: Patches, name: str, answer: Function, choose: Choose, module: ModuleType) -> None:
    original = getattr(module, name, None)
    if isinstance(original, type):
        patch_construction(patches, original, answer, choose)
    elif original is not None:
        home = sys.modules.get(original.__module__)
        for owner in {module, home} if getattr(home, name, None) is original else {module}:
            wrap_function(patches, owner, name, lambda real: lambda *args, **kwargs: choose(real, answer, args, kwargs))


def _patch_accelerator(patches: Patches, answers: Answers) -> None:
    """Answer in torch.accelerator too, through which recent scripts reach their GPU."""
    target = answers.target
    module: Any = getattr(torch, "accelerator", None)

    def get_device_module(device: Any = None) -> Any:
        is_the_gpu = device is None or sides.is_gpu(sides.named_by(device))
        return getattr(torch, target.view.settle_on("cuda") if is_the_gpu else torch.device(device).type)

    answer_own_code(patches, target, torch, "get_device_module", get_device_module)
    answer_own_code(
        patches, target, _torch.TORCH._utils, "_get_available_device_type", lambda: target.view.settle_on("cuda")
    )
    if target.kind == "mps" and hasattr(torch, "mps"):
        patches.set(torch.mps, "__getattr__", functools.partial(_as_in_torch_cuda, answers))

    def current_accelerator(check_available: bool = False) -> torch.device:
        return torch.device(target.view.settle_on("cuda"))

    for name in getattr(module, "__all__", ()):
        answer = getattr(answers, _ACCELERATOR_NAMES.get(name, name), None)
        answer = current_accelerator if name == "current_accelerator" else answer
        is_real_answer_right = name == "get_device_capability" or (target.kind != "cpu" and "stream" in name)
        if answer is not None and not is_real_answer_right:
            answer_own_code(patches, target, module, name, answer)
    if hasattr(module, "device_index"):

        def choose(original: Function, stand_in: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return (stand_in if target.caller_sees_cuda() else original)(*args, **kwargs)

        patch_construction(patches, module.device_index, answers.device, choose)


def _as_in_torch_cuda(answers: Answers, name: str) -> Any:
    """Supply what `torch.mps` lacks to code that takes it for any accelerator's module. torch knows what it has."""
    is_answered = any(name in g.names.split() and g.verdict != "refused" for g in name_table.GROUPS) and hasattr(
        answers, name
    )
    if not is_answered or callsite.author_of(sys._getframe(1).f_code.co_filename) not in (
        callsite.OWN,
        callsite.LIBRARY,
    ):
        raise AttributeError(f"module 'torch.mps' has no attribute {name!r}")
    return getattr(answers, name)


def _patch_events_and_streams(patches: Patches, answers: Answers) -> None:
    """Redirect `torch.Event` and `torch.Stream`, which take any device, and by default the accelerator."""
    target = answers.target

    def build(name: str, construct: Function, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_by_id = "stream_id" in kwargs or (name == "Stream" and len(args) > 1)
        if is_by_id:
            return construct(*[device] * (device is not None), *args, **kwargs)
        real = target.redirect(device, f"torch.{name}")
        if target.kind == "cpu" and (sides.is_gpu(real) or (real is None and target.caller_sees_cuda())):
            return getattr(answers, name)(*args, **kwargs)  # the CPU has no events
        return construct(*[real] * (real is not None), *args, **kwargs)

    for name in ("Event", "Stream") if _release.HAS_GENERIC_STREAMS else ():
        c_types.wrap_constructor(patches, getattr(torch, name), functools.partial(build, name))


def answer_own_code(patches: Patches, target: Target, owner: Any, name: str, answer: Function) -> None:
    def make(original: Function) -> Function:
        def ask(*args: Any, **kwargs: Any) -> Any:
            # torch's optimizers ask for the accelerator on every step, so the quicker test comes first.
            frame = sys._getframe(1).f_back
            is_torchs = frame is not None and callsite.author_of(frame.f_code.co_filename) is callsite.TORCH
            return (original if is_torchs or not target.caller_sees_cuda() else answer)(*args, **kwargs)

        return ask

    wrap_function(patches, owner, name, make)


def _patch_attributes(patches: Patches, answers: Answers) -> None:
    """Give CUDA and cuDNN version numbers, which scripts that have seen CUDA go on to parse."""
    target = answers.target

    class VersionModule(ModuleType):
        @property
        @callsite.entry_point
        def cuda(self) -> str | None:
            built_for = vars(self)["cuda"]
            has_the_capability = built_for and int(built_for.partition(".")[0]) >= 11
            return CUDA_VERSION if target.caller_sees_cuda() and not has_the_capability else built_for

        @cuda.setter
        def cuda(self, value: str | None) -> None:
            vars(self)["cuda"] = value

    class Generators(tuple[torch.Generator, ...]):
        def __getitem__(self, index: Any) -> Any:
            return answers.generator(index)

    _torch.TORCH.version.__class__ = VersionModule
    patches.on_undo(lambda: setattr(torch.version, "__class__", ModuleType))
    patches.set(torch.cuda, "default_generators", Generators())
    answer_own_code(patches, target, torch.backends.cudnn, "version", lambda: CUDNN_VERSION)
    answer_own_code(patches, target, torch.backends.cuda, "is_built", answers.is_available)
