"""Whether a CPU tensor is on the host or on the pretended GPU, when the CPU plays both.

The side is noted on the tensor's storage, so views share it and saved files do not hold it. A side is written as a
`torch.device`. All three equal `torch.device("cpu")` and differ only in identity, so `y.to(x.device)` knows x's side
while every comparison still sees the truth.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.moves import is_on_cpu
from torchferry._torch import PLAIN_TENSORS

HOST, GPU, UNKNOWN = (torch.device("cpu") for _ in range(3))

_KEEPS_STORAGES = _torch.VERSION >= (2, 2)
_real_device = _torch.C._TensorBase.device.__get__
# Python keeps one copy of each literal, while `x.device.type` and `str(x.device)` build a new string.
_LITERAL_CPU = "cpu"
_type_names: dict[tuple[int, str], str] = {}
_side_of_type_name: dict[int, torch.device] = {}


def is_side(device: object) -> bool:
    return device is GPU or device is HOST or device is UNKNOWN


def is_literally_cpu(name: object) -> bool:
    """Whether the source says "cpu". A name that was read from a tensor may stand for the GPU."""
    return name is _LITERAL_CPU


def type_name_on(side: torch.device, name: str) -> str:
    """A string such as "torch.FloatTensor" whose identity tells the side, for `y.type(x.type())`."""
    tagged = _type_names.setdefault((id(side), name), name[:1] + name[1:])
    _side_of_type_name[id(tagged)] = side
    return tagged


def of_type_name(name: str) -> torch.device:
    return _side_of_type_name.get(id(name), HOST)


def of(tensor: torch.Tensor) -> torch.device:
    return getattr(_holder_of(tensor), "_torchferry_side", UNKNOWN)


def device_of(tensor: torch.Tensor) -> torch.device:
    """The real device or, on the CPU, the side."""
    if _KEEPS_STORAGES and type(tensor) in PLAIN_TENSORS and is_on_cpu(tensor):  # spelled out, for speed
        try:
            return getattr(tensor.untyped_storage(), "_torchferry_side", UNKNOWN)
        except RuntimeError:
            return UNKNOWN
    device = _real_device(tensor)
    return of(tensor) if device == HOST else device


def note(side: torch.device, tensor: Any) -> Any:
    if (holder := _holder_of(tensor)) is not None:
        holder._torchferry_side = side
    return tensor


def of_storage(storage: Any) -> torch.device:
    return of(_window_on(storage))


def note_storage(side: torch.device, storage: Any) -> Any:
    note(side, _window_on(storage))
    return storage


def _window_on(storage: Any) -> torch.Tensor:
    dtype = getattr(storage, "dtype", torch.uint8)  # old releases hand out typed storages
    with _torch.C.DisableTorchFunction():
        return _torch.C._VariableFunctions.empty(0, dtype=dtype).set_(storage)


def inherit(result: torch.Tensor, operands: list[torch.Tensor]) -> None:
    """Put an operator's new result on its operands' side. CUDA allows host scalars beside GPU tensors."""
    holder = _holder_of(result)
    if holder is None or hasattr(holder, "_torchferry_side"):
        return
    side = HOST
    for operand in map(_holder_of, operands):
        if operand is holder:
            return
        if side is not GPU and (operands_side := getattr(operand, "_torchferry_side", UNKNOWN)) is not HOST:
            side = operands_side
    holder._torchferry_side = side


def note_all_as_host() -> None:
    """Until the script first uses the GPU, every tensor is on the host."""
    kinds: set[type] = set()
    pending: list[type] = [torch.Tensor]
    while pending:
        kinds.add(kind := pending.pop())
        pending += type.__subclasses__(kind)
    for tensor in [candidate for candidate in gc.get_objects() if type(candidate) in kinds]:
        inherit(tensor, [])


def storage_of(tensor: Any) -> Any:
    """None for a tensor that has no storage, such as a sparse one, or one inside vmap."""
    try:
        if type(tensor) in PLAIN_TENSORS:
            return tensor.untyped_storage()
        with _torch.C.DisableTorchFunction():
            return _torch.C._TensorBase.untyped_storage(tensor)
    except (RuntimeError, TypeError):
        return None


class _Note:
    def __init__(self, storage: Any) -> None:
        from torch.multiprocessing.reductions import StorageWeakRef

        self.storage = StorageWeakRef(storage)  # also keeps its address from being used again


class _Notes:
    """Before torch 2.2 each call returns a new storage object, so notes are kept by the storage's address."""

    def __init__(self) -> None:
        self._notes: dict[int, _Note] = {}
        self._sweep_at = 1024

    def of(self, tensor: Any) -> _Note | None:
        try:
            with _torch.C.DisableTorchFunction():
                storage = _torch.untyped_storage(tensor)
        except (RuntimeError, TypeError):
            return None
        if len(self._notes) > self._sweep_at:
            self._notes = {key: kept for key, kept in list(self._notes.items()) if not kept.storage.expired()}
            self._sweep_at = 2 * len(self._notes) + 1024
        return self._notes.get(storage._cdata) or self._notes.setdefault(storage._cdata, _Note(storage))


_holder_of: Callable[[Any], Any] = storage_of if _KEEPS_STORAGES else _Notes().of
