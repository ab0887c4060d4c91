"""Sending a worker tensors and arrays as a fork would: its writes are its own, unless the memory was shared already."""

from __future__ import annotations

import ctypes
import mmap
import os
import pickle
import tempfile
import weakref
from multiprocessing import reduction
from typing import IO, Any

import numpy as np
import torch

_SMALL = 2**20  # bytes
# The file that a large storage was last written to. All workers map it privately, so they hold one copy between them.
_files: weakref.WeakKeyDictionary[Any, IO[bytes]] = weakref.WeakKeyDictionary()


def reduced(value: Any) -> Any:
    """Return how to pickle a storage or an array, or NotImplemented where multiprocessing's own way will do."""
    if type(value) is getattr(torch, "UntypedStorage", None) and value.device.type == "cpu" and not value.is_shared():
        content = torch.empty(0, dtype=torch.uint8, device="cpu").set_(value).numpy()
        if content.size < _SMALL or os.name == "nt":
            return _storage_of, (content,)
        return _mapped_privately, (reduction.DupFd(_file_with(value, content).fileno()),)
    if issubclass(type(value), np.ndarray) and (mapping := mapping_of(value)) is not None:
        start = value.ctypes.data - mapping.ctypes.data
        file = mapping.filename, "r" if mapping.mode == "r" else "r+", mapping.offset, mapping.nbytes
        return _mapped_again, (*file, value.shape, value.dtype, start, value.strides)
    return NotImplemented


def mapping_of(array: np.ndarray) -> Any:
    """Return the `memmap` of which an array is a view, or None. Raise if other processes share its memory otherwise."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if isinstance(array, np.memmap) and (array.mode == "c" or os.path.isfile(array.filename or "")):
        return None if array.mode == "c" else array
    owner = array.base.obj if isinstance(array.base, memoryview) else array.base
    if isinstance(owner, mmap.mmap | ctypes.Array):
        raise pickle.PicklingError("an array is in shared memory that has no name")
    return None


def _file_with(storage: Any, content: np.ndarray) -> IO[bytes]:
    def is_as_written(file: IO[bytes]) -> bool:
        file.seek(0)
        pieces = (content[start : start + _SMALL].tobytes() for start in range(0, content.size + _SMALL, _SMALL))
        return all(file.read(_SMALL) == piece for piece in pieces)

    if storage not in _files or not is_as_written(_files[storage]):
        file = _files[storage] = tempfile.TemporaryFile()  # noqa: SIM115
        file.write(content.data)
        file.flush()
    return _files[storage]


def _storage_of(content: np.ndarray) -> Any:
    return torch.from_numpy(content).clone().untyped_storage()


def _mapped_privately(handle: Any) -> Any:
    with open(handle.detach(), "rb") as file:
        return torch.frombuffer(
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8
        ).untyped_storage()


def _mapped_again(
    path: str, mode: Any, offset: int, size: int, shape: Any, dtype: Any, start: int, strides: Any
) -> Any:
    whole = np.memmap(path, np.uint8, mode, offset, (size,))
    view = np.ndarray.__new__(np.memmap, shape, dtype, whole, start, strides)
    vars(view).update(vars(whole))
    return view
