"""What a tensor says of its place: `device`, `is_cuda`, `is_cpu`, `get_device()` and `type()`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch import moves
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.target import Target
from torchferry.findings import callsite


class _Attribute:
    """A tensor's attribute. The class still shows torch's own, by which `__torch_function__` tables know it."""

    def __init__(self, name: str, read: Callable[[torch.Tensor], Any]) -> None:
        self._original, self._read = getattr(_torch.C._TensorBase, name), read

    @callsite.entry_point
    def __get__(self, tensor: Any, kind: Any = None) -> Any:
        return self._original if tensor is None else self._read(tensor)

    def __set__(self, tensor: Any, value: Any) -> None:
        self._original.__set__(tensor, value)


def install(patches: Patches, target: Target) -> None:
    def shows_cuda(tensor: torch.Tensor) -> bool:
        return target.caller_sees_cuda() and sides.is_gpu(sides.of(tensor)) and target.view.settle_on("mps") == "cuda"

    def kind_shown(tensor: torch.Tensor) -> str | None:
        """Return the type of device that the caller is told of, where that may differ from the real one."""
        if target.tensor_device == "cuda" and shows_cuda(tensor):
            return "cuda"
        return target.kind if sides.held.is_used and sides.is_held(tensor) and target.caller_sees_cuda() else None

    def is_of(kind: str, tensor: torch.Tensor) -> bool:
        shown = kind_shown(tensor)
        return shown == kind if shown else getattr(_torch.C._TensorBase, f"is_{kind}").__get__(tensor)

    def make_get_device(original: Function) -> Function:
        return lambda tensor: sides.index_of(sides.of(tensor)) if shows_cuda(tensor) else original(tensor)

    def name_the_side_in_type(move: moves.Move) -> bool:
        asks_for_the_name = move.operator == "Tensor.type" and move.dtype is None and not move.type_name
        if asks_for_the_name and (kind := kind_shown(move.tensor)):
            move.afterwards = functools.partial(_as_type_of, kind)
        return False

    is_cuda = _torch.C._TensorBase.is_cuda.__get__
    patches.set(torch.Tensor, "device", _Attribute("device", sides.of))
    patches.set(torch.Tensor, "is_cuda", _Attribute("is_cuda", lambda tensor: shows_cuda(tensor) or is_cuda(tensor)))
    wrap_method(patches, torch.Tensor, "get_device", make_get_device)
    moves.add_handler(patches, name_the_side_in_type, Stage.OBSERVE, ["type"])
    for kind in {"cpu", target.kind}:
        if hasattr(torch.Tensor, f"is_{kind}"):
            patches.set(torch.Tensor, f"is_{kind}", _Attribute(f"is_{kind}", functools.partial(is_of, kind)))


def _as_type_of(kind: str, name: str) -> str:
    return f"torch.{kind}." + name.removeprefix("torch.").removeprefix("mps.").removeprefix("xpu.")
