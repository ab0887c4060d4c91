"""The memory that a launch may touch: the storages of its arguments, on the host."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from torchferry.stand_ins.triton.interpreter import NotInterpreted
from torchferry.stand_ins.triton.interpreter.floats import Array


class FirstWrite(Exception):
    """Ends a trial run before it has changed anything."""


class Memory:
    """Checks a launch's addresses. The interpreter follows them raw, so a stray one would crash or corrupt Python."""

    def __init__(self, until_it_writes: bool) -> None:
        self._until_it_writes = until_it_writes
        self._storages: dict[tuple[str, int], tuple[Any, Any]] = {}  # each real storage, and the host's
        self._starts = self._ends = np.zeros(1, np.uint64)  # of an empty range at 0, and then of each storage
        self._written: set[int] = set()
        self._follows_any_address = False

    def address_of(self, tensor: torch.Tensor) -> int:
        """Return a tensor's address on the host. Views of one storage share its copy, so they still alias."""
        if tensor.numel() and not tensor.data_ptr():
            raise NotInterpreted(f"A {type(tensor).__name__} that has no memory of its own, as an argument,")
        storage = tensor.untyped_storage()
        key = storage.device.type, storage.data_ptr()
        if key not in self._storages or storage.nbytes() > self._storages[key][1].nbytes():
            self._storages[key] = storage, storage if key[0] == "cpu" else storage.cpu()
            spans = sorted((host.data_ptr(), host.data_ptr() + host.nbytes()) for _, host in self._storages.values())
            self._starts, ends = np.array([(0, 0), *spans], np.uint64).T
            self._ends = np.maximum.accumulate(ends)  # storages made from one NumPy array can overlap
        return self._storages[key][1].data_ptr() + tensor.storage_offset() * tensor.element_size()

    def admit(self, addresses: Array) -> None:
        """Allow integers to become pointers. If they name no argument, stop checking, or refuse if off the CPU."""
        if self._follows_any_address or (self._locate(addresses)[1] | (addresses == 0)).all():
            return
        if any(kind != "cpu" for kind, _ in self._storages):
            raise NotInterpreted("A pointer to the device's memory that is passed as an integer")
        self._follows_any_address = True

    def readable(self, addresses: Array, mask: Array) -> Array:
        """Return the mask without addresses outside the arguments. A GPU reads junk there, which kernels discard."""
        return mask if self._follows_any_address else mask & self._locate(addresses)[1]

    def note_write(self, addresses: Array, mask: Array = True) -> None:
        if self._until_it_writes:
            raise FirstWrite
        if not self._follows_any_address:
            spans, is_inside = self._locate(addresses[np.broadcast_to(mask, addresses.shape)])
            if not is_inside.all():
                raise NotInterpreted("A write outside the memory of the kernel's arguments")
            self._written.update(self._starts[np.bincount(spans).nonzero()].tolist())

    def write_back(self) -> None:
        for storage, host in self._storages.values():
            if host is not storage and host.data_ptr() in self._written:
                storage.copy_(host)

    def _locate(self, addresses: Array) -> tuple[Array, Array]:
        spans = np.searchsorted(self._starts, addresses, "right") - 1
        return spans, addresses < self._ends[spans]
