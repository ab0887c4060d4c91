"""Keyword arguments that torchvision renamed."""

from __future__ import annotations

import functools
from typing import Any

from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.legacy.removals import Removal

_RELEASE = "torchvision 0.14"
_OF_AFFINE = {"resample": "interpolation", "fillcolor": "fill"}
# By module and function or class: each old keyword, and its new name.
_RENAMED = {
    "torchvision.utils": {"make_grid": {"range": "value_range"}},
    "torchvision.transforms.functional": {"affine": _OF_AFFINE, "rotate": {"resample": "interpolation"}},
    "torchvision.transforms.transforms": {"RandomAffine": _OF_AFFINE, "RandomRotation": {"resample": "interpolation"}},
}


def install(patches: Patches, log: Log) -> None:
    def make(name: str, renamed: dict[str, str], original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            for old in renamed.keys() & kwargs.keys():
                removal = Removal(f"{name}({old}=)", _RELEASE, f"{renamed[old]}=")
                if removal.has_happened:
                    removal.record(log)
                    value = kwargs.pop(old)
                    if value is not None:
                        kwargs[renamed[old]] = int(value) if old == "resample" and type(value) is bool else value
            return original(*args, **kwargs)

        return call

    def patch(module: Any) -> None:
        for name, renamed in _RENAMED[module.__name__].items():
            found = getattr(module, name, None)
            owner, attribute = (found, "__init__") if isinstance(found, type) else (module, name)
            wrap_method(patches, owner, attribute, functools.partial(make, name, renamed))

    for module in _RENAMED:
        patches.when_imported(module, patch)
