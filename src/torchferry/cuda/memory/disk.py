"""The files that hold saved tensors. They have no name, so they are private and go when the process does."""

from __future__ import annotations

import ctypes
import errno
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchferry import _machine, _torch

# A file is only added to, and goes when its last tensor has come back. So one that lingers holds up little.
_FILE_BYTES = 2**29
_PIECE_BYTES = 2**23  # a device's memory passes through the host in pieces
_MOST_KEPT_FREE = 2**30  # on the disk, for the script's own checkpoints
_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")


class _File:
    def __init__(self, folder: str) -> None:
        self.stream = tempfile.TemporaryFile(dir=folder, prefix="torchferry-")  # noqa: SIM115
        self.size, self.lock, self.process = 0, threading.Lock(), os.getpid()
        weakref.finalize(self, _discard, self.stream)


class Place(NamedTuple):
    """Where a storage's bytes are."""

    file: _File
    start: int
    size: int

    def read_into(self, storage: Any) -> None:
        with self.file.lock:
            self.file.stream.seek(self.start)
            for piece in _pieces(storage):
                on_host = piece if piece.is_cpu else _torch.C._VariableFunctions.empty_like(piece, device="cpu")
                if self.file.stream.readinto(_memory_of(on_host)) != len(piece):
                    raise OSError(errno.EIO, "the file that held a saved tensor was cut short")
                if on_host is not piece:
                    piece.copy_(on_host)


class Disk:
    def __init__(self) -> None:
        self.folder: str | None = None
        self._newest: Any = lambda: None  # a weak reference to the file that is being filled

    def write(self, storage: Any) -> Place:
        """Copy a storage to disk. Raises OSError if there is no room, or no folder that will do."""
        folder = self.folder = self.folder or _choose_folder()
        total, _, free = shutil.disk_usage(folder)
        if free - storage.nbytes() < min(total // 20, _MOST_KEPT_FREE):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        file = self._newest()
        if file is None or file.size >= _FILE_BYTES or file.process != os.getpid():
            self._newest = weakref.ref(file := _File(folder))
        with file.lock:
            place = Place(file, file.size, storage.nbytes())
            file.stream.seek(place.start)
            for piece in _pieces(storage):
                on_host = _torch.C._TensorBase.cpu(piece)
                file.stream.write(_memory_of(on_host))
            file.stream.flush()
            file.size += place.size
        return place


def _choose_folder() -> str:
    """Return the temporary folder or, if that is itself memory, the next that is on a disk."""
    mounts = {mount.mountpoint: mount.fstype for mount in _machine.psutil().disk_partitions(all=True)}
    for folder in (tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~"), os.getcwd()):
        above = os.path.realpath(folder)
        while above not in mounts and above != os.path.dirname(above):
            above = os.path.dirname(above)
        if mounts.get(above) not in _IN_MEMORY and os.access(folder, os.W_OK):
            return folder
    raise OSError(errno.ENOENT, "Every folder that can be written is itself memory")


def _pieces(storage: Any) -> Iterator[torch.Tensor]:
    whole = _torch.C._VariableFunctions.empty(0, dtype=torch.uint8, device=storage.device)
    return iter(_torch.C._TensorBase.set_(whole, storage).split(_PIECE_BYTES))


def _memory_of(tensor: torch.Tensor) -> Any:
    """Return a CPU tensor's bytes as a buffer. `numpy()` would fix its storage's size for good."""
    return (ctypes.c_char * len(tensor)).from_address(tensor.data_ptr())


def _discard(stream: Any) -> None:
    stream.raw.close()  # without writing what a full disk left in its buffer
