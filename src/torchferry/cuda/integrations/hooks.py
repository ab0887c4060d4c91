"""What the integrations share: their rule, and ways to wrap a library that may never be imported."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torchferry._patch.interceptor import Function, Maker, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.rules import Rule

LIBRARY_OPTION = Rule(
    "library-option",
    "substitute",
    "A training library is given an option that needs CUDA, and gets its equivalent for the real device.",
    "Pass the option only `if torch.cuda.is_available()`.",
)

Arguments = dict[str, Any]

_PACKAGES = ("accelerate", "bitsandbytes", "deepspeed", "diffusers", "peft", "transformers")


def wrap(patches: Patches, path: str, make: Maker) -> None:
    """Wrap "module:function" or "module:Class.member" once it is imported. What a release lacks is passed over."""
    module, _, member = path.partition(":")
    owner, _, name = member.rpartition(".")

    def patch(imported: ModuleType) -> None:
        if not owner:
            _wrap_function(patches, imported, name, make)
        elif hasattr(imported, owner):
            _wrap_member(patches, getattr(imported, owner), name, make)

    patches.when_imported(module, patch)


def replace(patches: Patches, path: str, function: Function) -> None:
    wrap(patches, path, lambda _: lambda *args, **kwargs: function(*args, **kwargs))


def edit_arguments(patches: Patches, path: str, edit: Callable[[Arguments], object]) -> None:
    """Let `edit` change the arguments of each call, which it gets by their names."""

    def make(original: Function) -> Function:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            bound = inspect.signature(original).bind(*args, **kwargs)
            edit(bound.arguments)
            return original(*bound.args, **bound.kwargs)

        return call

    wrap(patches, path, make)


def set_global(patches: Patches, module: str, name: str, value: Any) -> None:
    """Change what a name means in one module, and nowhere else."""
    patches.when_imported(module, lambda imported: patches.wrap(imported, name, lambda _: value))


def _wrap_function(patches: Patches, home: ModuleType, name: str, make: Maker) -> None:
    """Wrap a function in its home, and in each library module that has already imported it, as in a notebook."""
    if (function := vars(home).get(name)) is not None:
        for module_name, module in list(sys.modules.items()):
            if module_name.partition(".")[0] in _PACKAGES and getattr(module, "__dict__", {}).get(name) is function:
                wrap_method(patches, module, name, make)


def _wrap_member(patches: Patches, owner: type, name: str, make: Maker) -> None:
    member = inspect.getattr_static(owner, name, None)
    if isinstance(member, classmethod | staticmethod):
        patches.set(owner, name, type(member)(functools.wraps(member.__func__)(make(member.__func__))))
    elif isinstance(member, property) and member.fget:
        patches.set(owner, name, member.getter(make(member.fget)))
    else:
        wrap_method(patches, owner, name, make)
