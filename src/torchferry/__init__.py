"""PyTorch training on whatever device you have.

Names load on first use, so importing this package imports no torch and changes nothing.

PYTEST_DONT_REWRITE: without this mark, pytest warns when torchferry has started before it.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from torchferry.amp import GradScaler, autocast
    from torchferry.checkpoint import Checkpoints, load, save
    from torchferry.devices import capabilities, device
    from torchferry.errors import CheckpointError
    from torchferry.export.moving import to
    from torchferry.launch.activation import activate
    from torchferry.tensors import detach, to_numpy

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "GradScaler",
    "activate",
    "autocast",
    "capabilities",
    "detach",
    "device",
    "load",
    "save",
    "to",
    "to_numpy",
]

_HOMES = {
    "CheckpointError": "errors",
    "Checkpoints": "checkpoint",
    "GradScaler": "amp",
    "activate": "launch.activation",
    "autocast": "amp",
    "capabilities": "devices",
    "detach": "tensors",
    "device": "devices",
    "load": "checkpoint",
    "save": "checkpoint",
    "to": "export.moving",
    "to_numpy": "tensors",
}
_PUBLIC_MODULES = ("amp", "errors", "export", "fixes", "simulator")


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext torchferry` calls `activate()` with its defaults."""
    shell._torchferry_activation = __getattr__("activate")()


def unload_ipython_extension(shell: Any) -> None:
    """`%unload_ext torchferry` undoes that, and prints the summary."""
    vars(shell).pop("_torchferry_activation").undo()


def __dir__() -> list[str]:
    return sorted([*__all__, *_PUBLIC_MODULES, "__version__"])
