"""What a tensor says of its place: `device`, `is_cuda`, `is_cpu`, `get_device()` and `type()`."""

from __future__ import annotations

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

    def answer(name: str, on_cuda: bool) -> None:
        real = getattr(_torch.C._TensorBase, name).__get__
        patches.set(torch.Tensor, name, _Attribute(name, lambda t: on_cuda if shows_cuda(t) else real(t)))

    def make_get_device(original: Function) -> Function:
        return lambda tensor: sides.index_of(sides.of(tensor)) if shows_cuda(tensor) else original(tensor)

    def name_cuda_in_type(move: moves.Move) -> bool:
        asks_for_the_name = move.operator == "Tensor.type" and move.dtype is None and not move.type_name
        if asks_for_the_name and shows_cuda(move.tensor):
            move.afterwards = _as_cuda_type
        return False

    patches.set(torch.Tensor, "device", _Attribute("device", sides.of))
    answer("is_cuda", True)
    wrap_method(patches, torch.Tensor, "get_device", make_get_device)
    if target.tensor_device == "cuda":
        moves.add_handler(patches, name_cuda_in_type, Stage.OBSERVE, ["type"])
        if hasattr(torch.Tensor, flag := f"is_{target.kind}"):
            answer(flag, False)


def _as_cuda_type(name: str) -> str:
    return "torch.cuda." + name.removeprefix("torch.").removeprefix("mps.").removeprefix("xpu.")
