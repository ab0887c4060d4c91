"""An extension that exists only for CUDA is not built. It is refused when one of its functions is called."""

from __future__ import annotations

import functools
import inspect
import sys
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.kernels import fill_namespace, operators_declared_in, sources_of
from torchferry._patch.ledger import Patches
from torchferry.cuda.target import Target
from torchferry.findings import callsite, enclosure
from torchferry.findings.rules import REWRITE_IT, Rule

UNBUILT_EXTENSION = Rule(
    "unbuilt-extension",
    "substitute",
    "A CUDA extension is not built. The script goes on, since it may have a plain path beside it.",
    "Build it only `if torch.cuda.is_available()`.",
    "not built; calling it is refused",
)

_OPERATOR = "torch.utils.cpp_extension"
_IF_IT_BRANCHES = "If it chooses that by a tensor's device, `--tensor-device real --device cpu` leads it there."


def install(patches: Patches, target: Target) -> None:
    def make(original: Function) -> Function:
        def build(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            has_cu_file = any(name.endswith(".cu") for name in sources_of(given, "sources"))
            if not (has_cu_file or given.get("cuda_sources") or given.get("with_cuda")):
                return original(*args, **kwargs)
            # A script that catches the failure chooses its plain path by it, and `check` must report the build.
            is_loaded = original.__name__ != "CUDAExtension" and not given.get("is_standalone")
            if not (is_loaded and target.pretend) or enclosure.is_caught_nearby(OSError, callsite.caller()):
                raise target.refuse(_OPERATOR, f"The CUDA extension {given['name']!r}", REWRITE_IT)
            target.log.record(UNBUILT_EXTENSION, f"The CUDA extension {given['name']!r}")
            name, is_module = given["name"], given.get("is_python_module", True)
            for namespace, schemas in (operators_declared_in(given) or ({} if is_module else {name: []})).items():
                refusing = functools.partial(_refusing, target, name, f"torch.ops.{namespace}")
                fill_namespace(patches, namespace, schemas, refusing)
            if not is_module:
                return None
            module = _unbuilt(target, name)
            if sys.modules.setdefault(name, module) is module:  # some scripts import it after building it
                patches.on_undo(lambda: sys.modules.pop(name, None))
            return module

        return build

    def patch(module: Any) -> None:
        for name in ("load", "load_inline", "CUDAExtension"):
            wrap_function(patches, module, name, make)

    def make_exec(original: Function) -> Function:
        """Have each function of an extension for any device give its results on its operands' side."""

        def exec_module(loader: Any, module: ModuleType) -> None:
            original(loader, module)
            for name, function in list(getattr(module, "__dict__", {}).items()):
                if target.follower and type(function) is BuiltinFunctionType and is_bound_to_tensors(function):
                    setattr(module, name, target.follower.as_one_operator(function))

        return exec_module

    patches.when_imported(_OPERATOR, patch)
    if target.pretend:
        patches.wrap(ExtensionFileLoader, "exec_module", make_exec)


def is_bound_to_tensors(function: Any) -> bool:
    """Return whether a C function is an extension's that takes or gives tensors, by the signature from pybind11."""
    home = str(function.__module__ or "torch")  # some C extensions put the module itself there
    return "torch.Tensor" in (function.__doc__ or "") and home.partition(".")[0] not in ("torch", "functorch")


def _refusing(target: Target, extension: str, owner: str, name: str) -> Function:
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> None:
        way_round = f"{REWRITE_IT} `torchferry stand-in {extension} COMMAND` starts one. {_IF_IT_BRANCHES}"
        raise target.refuse(f"{owner}.{name}", f"The CUDA extension {extension!r}", way_round)

    return refuse


def _unbuilt(target: Target, extension: str) -> ModuleType:
    module = ModuleType(extension)
    vars(module)["__getattr__"] = functools.partial(_refusing, target, extension, extension)
    return module
