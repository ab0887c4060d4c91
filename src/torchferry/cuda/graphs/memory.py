"""The storages that a capture has met, and whether each is the host's or the GPU's."""

from __future__ import annotations

from typing import Any

import torch

from torchferry import _torch
from torchferry.cuda import sides
from torchferry.cuda.graphs.steps import Buffer, Step, View, dense_parts


class Memory:
    def __init__(self, kind: str) -> None:
        self._kind = kind  # of the real device
        self._by_storage: dict[int, Buffer] = {}
        self._new: set[Buffer] = set()
        self._of_gpu: set[Buffer] = set()  # holds results of the GPU's work, wherever it really is

    def names_the_gpu(self, device: Any) -> bool:
        is_real = device is not None and self._kind != "cpu" and torch.device(device).type == self._kind
        return is_real or sides.is_gpu(sides.named_by(device))

    def is_on_gpu(self, tensor: torch.Tensor) -> bool:
        is_a_result = any(self._known(part) in self._of_gpu for part in dense_parts(tensor).values())
        return is_a_result or self.names_the_gpu(sides.of(tensor))

    def is_new(self, tensor: torch.Tensor) -> bool:
        """Return whether the tensor's memory was allocated in this capture."""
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

    def view_of(self, tensor: torch.Tensor) -> View:
        storage = tensor.untyped_storage()
        if (buffer := self._known(tensor)) is None:
            buffer = self._by_storage[id(storage)] = Buffer(storage, is_new=False)
        elif buffer.nbytes != storage.nbytes():  # it was resized, which a replay does not repeat
            buffer.keep()
        return View.of(tensor, buffer)

    def refer_to(self, tensor: torch.Tensor) -> Any:
        """Return a step's argument that each replay reads from the tensor's memory."""
        parts = [self.view_of(part) for part in dense_parts(tensor).values()]
        if tensor.is_sparse:
            return Step(_sparse_from, (*parts, tuple(tensor.shape), tensor.is_coalesced()))
        return parts[0] if parts else tensor

    def refer_or_freeze(self, tensor: torch.Tensor) -> Any:
        """Refer to a GPU tensor, but copy a host tensor, which reaches a GPU's kernel by value."""
        return self.refer_to(tensor) if self.is_on_gpu(tensor) else tensor.detach().clone()

    def keep_what_is_alive(self) -> None:
        for buffer in self._new:
            buffer.keep()

    def _known(self, tensor: torch.Tensor) -> Buffer | None:
        storage = tensor.untyped_storage() if "" in dense_parts(tensor) else None
        buffer = self._by_storage.get(id(storage))
        return buffer if buffer and buffer.find() is storage else None


def _sparse_from(indices: torch.Tensor, values: torch.Tensor, size: tuple[int, ...], is_coalesced: bool) -> Any:
    return _torch.TORCH.ops.aten._sparse_coo_tensor_unsafe(
        indices, values, size, dtype=values.dtype, layout=torch.sparse_coo, device=values.device
    )._coalesced_(is_coalesced)
