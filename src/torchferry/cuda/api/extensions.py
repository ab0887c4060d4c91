"""An extension that exists only for CUDA is not built. It is refused when one of its functions is called."""

from __future__ import annotations

import inspect
import sys
from types import ModuleType
from typing import Any

from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry.cuda.target import Target
from torchferry.findings import callsite, enclosure
from torchferry.findings.rules import Rule

UNBUILT_EXTENSION = Rule(
    "unbuilt-extension",
    "substitute",
    "A CUDA extension is not built. The script goes on, since it may have a plain path beside it.",
    "Build it only `if torch.cuda.is_available()`.",
    "not built; calling it is refused",
)

_OPERATOR = "torch.utils.cpp_extension"
_PLAIN_PATH = "Switch the script to its plain PyTorch implementation."
_IF_IT_BRANCHES = "If it chooses that by a tensor's device, `--tensor-device real --device cpu` leads it there."


def install(patches: Patches, target: Target) -> None:
    def make(original: Function) -> Function:
        def build(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            sources = given.get("sources") or []
            has_cu_file = any(
                str(name).endswith(".cu") for name in ([sources] if isinstance(sources, str) else sources)
            )
            if not (has_cu_file or given.get("cuda_sources") or given.get("with_cuda")):
                return _followed(target, original(*args, **kwargs))
            # A script that catches the failure chooses its plain path by it, and `check` must report the build.
            is_loaded = original.__name__ != "CUDAExtension" and given.get("is_python_module", True)
            if not (is_loaded and target.pretend) or enclosure.is_caught_nearby(OSError, callsite.caller()):
                raise target.refuse(_OPERATOR, f"The CUDA extension {given['name']!r}", _PLAIN_PATH)
            target.log.record(UNBUILT_EXTENSION, f"The CUDA extension {given['name']!r}")
            module = _unbuilt(target, name := given["name"])
            if sys.modules.setdefault(name, module) is module:  # some scripts import it after building it
                patches.on_undo(lambda: sys.modules.pop(name, None))
            return module

        return build

    def patch(module: Any) -> None:
        for name in ("load", "load_inline", "CUDAExtension"):
            wrap_function(patches, module, name, make)

    patches.when_imported(_OPERATOR, patch)


def _unbuilt(target: Target, extension: str) -> ModuleType:
    def function_named(name: str) -> Function:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*args: Any, **kwargs: Any) -> None:
            way_round = f"{_PLAIN_PATH} {_IF_IT_BRANCHES}"
            raise target.refuse(f"{extension}.{name}", f"The CUDA extension {extension!r}", way_round)

        return refuse

    module = ModuleType(extension)
    vars(module)["__getattr__"] = function_named
    return module


def _followed(target: Target, built: Any) -> Any:
    """Have each function of an extension for any device give its results on its operands' side."""
    if target.follower and isinstance(built, ModuleType):
        for name, function in inspect.getmembers(built, inspect.isbuiltin):
            setattr(built, name, target.follower.as_one_operator(function))
    return built
