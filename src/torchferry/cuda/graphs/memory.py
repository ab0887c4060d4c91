"""The storages that a capture has met, and whether each is the host's or the GPU's."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any

import torch

from torchferry import _torch
from torchferry.cuda import sides
from torchferry.cuda.graphs.steps import Buffer, Step, View, dense_parts

_real_device = _torch.C._TensorBase.device.__get__


class Place(enum.IntEnum):
    """An operator runs at the highest of its operands' places."""

    HOST = 0
    UNSURE = 1  # only on the CPU; taken for the GPU
    GPU = 2


class Memory:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._by_storage: dict[int, Buffer] = {}
        self._new: set[Buffer] = set()
        self._of_gpu: set[Buffer] = set()  # holds results of the GPU's work, wherever it really is

    def place_named(self, device: Any) -> Place:
        if device is sides.GPU or device is sides.HOST:
            return Place.GPU if device is sides.GPU else Place.HOST
        if device is None or torch.device(device).type != self._device.type:
            return Place.HOST
        return Place.UNSURE if self._device is sides.GPU else Place.GPU

    def place_of(self, tensor: torch.Tensor) -> Place:
        parts = dense_parts(tensor).values()
        if any(self._known(part) in self._of_gpu for part in parts):
            return Place.GPU
        if not parts:
            return self.place_named(_real_device(tensor))
        return max(self.place_named(sides.device_of(part)) for part in parts)

    def highest_place(self, tensors: Iterable[torch.Tensor]) -> Place:
        return max(map(self.place_of, tensors), default=Place.HOST)

    def is_new(self, tensor: torch.Tensor) -> bool:
        """Whether its memory was allocated in this capture."""
        return self._known(tensor) in self._new

    def add_new(self, tensor: torch.Tensor) -> View:
        if (buffer := self._known(tensor)) is None:
            storage = tensor.untyped_storage()
            self._new.add(buffer := Buffer(storage, is_new=True))
            self._by_storage[id(storage)] = buffer
            if not tensor.storage_offset():
                return View.of(tensor, buffer)
        buffer.keep()  # the result is only a part of its storage, so a replay's result cannot stand for the whole
        return View.of(tensor, buffer)

    def give_to_the_gpu(self, tensor: torch.Tensor) -> None:
        self._of_gpu.add(self.view_of(tensor).buffer)
        if self._device is sides.GPU and sides.of(tensor) is sides.UNKNOWN:
            sides.note(sides.GPU, tensor)

    def view_of(self, tensor: torch.Tensor) -> View:
        storage = tensor.untyped_storage()
        if (buffer := self._known(tensor)) is None:
            buffer = self._by_storage[id(storage)] = Buffer(storage, is_new=False)
        elif buffer.nbytes != storage.nbytes():  # it was resized, which a replay does not repeat
            buffer.keep()
        return View.of(tensor, buffer)

    def refer_to(self, tensor: torch.Tensor) -> Any:
        """An argument that each replay reads from the tensor's memory."""
        parts = [self.view_of(part) for part in dense_parts(tensor).values()]
        if tensor.is_sparse:
            return Step(_sparse_from, (*parts, tuple(tensor.shape), tensor.is_coalesced()))
        return parts[0] if parts else tensor

    def refer_or_freeze(self, tensor: torch.Tensor) -> Any:
        """A host tensor reaches a GPU's kernel by value, so it stays as it was in the capture."""
        return tensor.detach().clone() if self.place_of(tensor) is Place.HOST else self.refer_to(tensor)

    def keep_what_is_alive(self) -> None:
        for buffer in self._new:
            buffer.keep()

    def _known(self, tensor: torch.Tensor) -> Buffer | None:
        storage = sides.storage_of(tensor)
        buffer = self._by_storage.get(id(storage))
        return buffer if buffer and buffer.find() is storage else None


def _sparse_from(indices: torch.Tensor, values: torch.Tensor, size: tuple[int, ...], is_coalesced: bool) -> Any:
    return _torch.TORCH.ops.aten._sparse_coo_tensor_unsafe(
        indices, values, size, dtype=values.dtype, layout=torch.sparse_coo, device=values.device
    )._coalesced_(is_coalesced)
