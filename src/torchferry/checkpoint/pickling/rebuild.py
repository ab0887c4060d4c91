"""Making tensors from what a file describes, with every size checked against the bytes that are there."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchferry import _release, _torch, devices, tensors
from torchferry._files.explaining import left_to_torch
from torchferry.checkpoint.disk import raw
from torchferry.errors import DamagedCheckpointError, UnsupportedCheckpointError
from torchferry.tensors import aliasing, nests

CPU = torch.device("cpu")

STORAGE_TYPES = {
    f"{name}Storage": dtype
    for name, dtype in {
        "Float": torch.float32,
        "Double": torch.float64,
        "Half": torch.float16,
        "BFloat16": torch.bfloat16,
        "Long": torch.int64,
        "Int": torch.int32,
        "Short": torch.int16,
        "Char": torch.int8,
        "Byte": torch.uint8,
        "Bool": torch.bool,
        "ComplexFloat": torch.complex64,
        "ComplexDouble": torch.complex128,
        "QUInt8": torch.quint8,
        "QInt8": torch.qint8,
        "QInt32": torch.qint32,
    }.items()
}
QUANTIZED_AS = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}
_PLAIN_TYPES = set(STORAGE_TYPES.values()) - QUANTIZED_AS.keys() - tensors.NARROWED.keys()

_TOO_EXPANDED = "it holds an expanded tensor whose copy would be far larger than the file"
_THREADED_BYTES = 1 << 16  # smaller reads would only contend for the interpreter's lock


@functools.cache
def width_of(dtype: torch.dtype) -> int:
    return torch.empty(0, dtype=QUANTIZED_AS.get(dtype, dtype), device=CPU).element_size()


def dtype_named(name: str) -> torch.dtype | None:
    """Return the dtype with this name, or None if no torch has one. Raise if it needs a newer torch."""
    if isinstance(dtype := vars(torch).get(name), torch.dtype):
        return dtype
    introduced = {"float4_": "2.8", "float8_e8m0": "2.7", "float8_e4m3fnuz": "2.2", "float8_e5m2fnuz": "2.2"}
    for start, version in {**introduced, "float8_": "2.1", "bits": "2.1", "uint": "2.3", "int": "2.6"}.items():
        if name.startswith(start) and any(map(str.isdigit, name)):
            problem = f"it holds {name} tensors, which needs torch {version} or newer; this is {torch.__version__}"
            raise UnsupportedCheckpointError(problem)
    return None


class Stored:
    """One run of bytes in a file. `fill` writes it to memory, and says whether its checksum holds."""

    # Set on a copy that was written only for plain torch.load: the real storage, the placement, conj and neg.
    view_of: tuple[Stored, aliasing.Placement, bool, bool] | None = None
    # Before torch 0.4 a storage could be a part of another, starting so many bytes in.
    part_of: tuple[Stored, int] | None = None

    def __init__(self, dtype: torch.dtype, nbytes: int, tag: str, fill: Callable[[memoryview], bool]) -> None:
        self.dtype, self.nbytes, self.tag, self.fill = dtype, nbytes, tag, fill
        self.placed: dict[torch.dtype | None, Any] = {}


@dataclass
class Origin:
    """A loaded tensor, with the storage, type, device tag and layout that it had in the file."""

    tensor: torch.Tensor
    stored: Stored | None
    dtype: torch.dtype
    tag: str
    layout: str = "strided"
    overflowed: bool = False


class Builder:
    """Builds a file's tensors on a device. With `device=None` no data is read, and they are meta tensors.

    Within `reading_in_threads`, a tensor on the CPU may have no values until `finish_reading`.
    """

    def __init__(self, device: torch.device | None) -> None:
        self.device = device
        self.retype = tensors.retype_for(device) if device else {}
        # Under the redirect, even a move within the CPU can copy.
        self._stays_on_host = device == CPU and (probe := torch.empty(1, device=CPU)).to(device) is probe
        self.origins: dict[int, Origin] = {}
        self.damaged: set[Stored] = set()
        self._overflowed: set[Stored] = set()
        self._unread: list[tuple[Stored, torch.Tensor]] | None = None

    @contextlib.contextmanager
    def reading_in_threads(self) -> Iterator[None]:
        self._unread = []
        try:
            yield
            self.finish_reading()
        finally:
            self._unread = None

    def finish_reading(self) -> None:
        """Read the storages that were put off, in threads. Call this before anything looks at a tensor's values."""
        if self._unread:
            unread, self._unread = self._unread, []
            raw.in_threads([functools.partial(self._read, stored, data) for stored, data in unread])

    def tensor(
        self,
        stored: Stored,
        dtype: torch.dtype,
        offset: int,
        size: Any,
        stride: Any,
        conj: bool = False,
        neg: bool = False,
    ) -> torch.Tensor:
        if stored.view_of:
            stored, (offset, stride), conj, neg = stored.view_of
        width = width_of(dtype)
        end = offset + aliasing.extent(size, stride)
        if type(end) is not int or min((offset, *size, *stride)) < 0 or (end > offset and end * width > stored.nbytes):
            raise DamagedCheckpointError(f"a tensor reaches past the {stored.nbytes} bytes of its storage")
        if stored.part_of:
            stored, start = stored.part_of
            offset += start // width
        if self.device is None:
            tensor = torch.empty_strided(size, stride, dtype=dtype, device="meta")
        elif self._is_plain(stored, dtype) and not (offset or conj or neg) and end * width == stored.nbytes:
            # Its own allocation can be the storage, which spares three calls of torch's.
            tensor = torch.empty_strided(size, stride, dtype=dtype, device=CPU)
            self._read(stored, tensor)
            stored.placed[None] = _torch.untyped_storage(tensor)
        else:
            tensor = torch.empty(0, dtype=self.retype.get(dtype, dtype), device=self.device)
            tensor.set_(self._storage(stored, dtype), offset, size, stride)
            if conj or neg:
                tensor = tensor.conj() if conj else tensor
                tensor = (torch._neg_view(tensor) if neg else tensor).detach()
        self.origins[id(tensor)] = Origin(tensor, stored, dtype, stored.tag, overflowed=stored in self._overflowed)
        return tensor

    def derived(self, source: torch.Tensor, tensor: torch.Tensor, **changes: Any) -> torch.Tensor:
        origin = self.origins.get(id(source)) or Origin(source, None, source.dtype, "cpu")
        self.origins[id(tensor)] = Origin(**{**vars(origin), "tensor": tensor, **changes})
        return tensor

    def from_host(self, host: torch.Tensor, dtype: torch.dtype, tag: str, requires_grad: bool) -> torch.Tensor:
        """Rebuild a tensor that torch saved as a host copy, as 1.12 does for MPS, whose storages it cannot save."""
        if not host.is_meta and _is_hugely_expanded(host):
            raise left_to_torch(_TOO_EXPANDED)
        self.finish_reading()
        target = self.retype.get(dtype, dtype)
        tensor = host.to(target, copy=True).to(self.device or "meta").requires_grad_(requires_grad)
        return self.derived(host, tensor, dtype=dtype, tag=str(tag))

    def sparse(self, layout: torch.layout, data: tuple[Any, ...]) -> torch.Tensor:
        is_coo = layout is torch.sparse_coo
        *indices, values, size = data[:3] if is_coo else data
        name = str(layout).removeprefix("torch.")
        if self.device is None:
            return self.derived(values, torch.empty(size, dtype=values.dtype, device="meta"), layout=name)
        self.finish_reading()
        parts = [part.detach().cpu() for part in (*indices, values)]
        most = sum(part.numel() for part in parts[:-1])  # a graph's values are often one expanded number
        if any(map(_is_hugely_expanded, parts[:-1])) or (_is_hugely_expanded(parts[-1]) and values.numel() > most):
            raise left_to_torch(_TOO_EXPANDED)
        checked: dict[str, Any] = {"check_invariants": True} if _release.CHECKS_SPARSE_INVARIANTS else {}
        if is_coo:
            tensor = torch.sparse_coo_tensor(parts[0], parts[1], size, device=CPU, **checked)
            tensor = tensor.coalesce() if len(data) > 3 and data[3] else tensor
        else:
            tensor = _torch.TORCH.sparse_compressed_tensor(*parts, size, layout=layout, device=CPU, **checked)
        return self.derived(values, tensor.to(self.device), layout=name)

    def quantized(self, stored: Stored, offset: int, size: Any, stride: Any, scheme: tuple[Any, ...]) -> torch.Tensor:
        """Rebuild a quantized tensor. It stays on the CPU, the only device that always supports them."""
        integers = self.tensor(stored, QUANTIZED_AS[stored.dtype], offset, size, stride)
        if self.device is None:
            return self.derived(integers, integers, dtype=stored.dtype)
        if _is_hugely_expanded(integers):
            raise left_to_torch(_TOO_EXPANDED)
        self.finish_reading()
        if scheme[0] == torch.per_tensor_affine:
            tensor = torch._make_per_tensor_quantized_tensor(integers.cpu(), *scheme[1:])
        else:
            scales, zero_points = (torch.as_tensor(part, device=CPU) for part in scheme[1:3])
            tensor = torch._make_per_channel_quantized_tensor(integers.cpu(), scales, zero_points, scheme[3])
        return self.derived(integers, tensor, dtype=stored.dtype)

    def bare_storage(self, stored: Stored) -> Any:
        flat = self.tensor(stored, stored.dtype, 0, (stored.nbytes // width_of(stored.dtype),), (1,))
        return flat if self.device is None else getattr(flat, "_typed_storage", flat.storage)()

    def named_origins(self, root: Any) -> list[tuple[nests.Path, Origin]]:
        return [(path, self.origins[id(t)]) for path, t in tensors.named_tensors(root) if id(t) in self.origins]

    def _is_plain(self, stored: Stored, dtype: torch.dtype) -> bool:
        """Return whether a storage is tiny, has not been read yet, and stays on the host as it is."""
        return self._stays_on_host and stored.nbytes < raw.PAGE_BYTES and not stored.placed and dtype in _PLAIN_TYPES

    def _storage(self, stored: Stored, dtype: torch.dtype) -> Any:
        """Return the storage for a run of bytes, on the device and in a type that it has. Each is read once."""
        # Each goes to the device as soon as it is read, so the host holds only one at a time.
        is_held = dtype in tensors.NARROWED and devices.pretended.holds_float64  # which its type has to show
        real = _real_part(dtype) if dtype in self.retype or is_held else None
        if real not in stored.placed:
            data = torch.empty(stored.nbytes, dtype=torch.uint8, device=CPU)
            if stored.nbytes >= _THREADED_BYTES and real is None and self._stays_on_host and self._unread is not None:
                self._unread.append((stored, data))
            else:
                self._read(stored, data)
            if real is not None:
                values = aliasing.reinterpret(data, real)
                if not is_held and tensors.overflows(values):
                    self._overflowed.add(stored)
                data = values.to(self.retype.get(real, real))
            stored.placed[real] = _torch.untyped_storage(data.to(self.device))
        return stored.placed[real]

    def _read(self, stored: Stored, data: torch.Tensor) -> None:
        if not stored.fill(raw.memory_at(data.data_ptr(), stored.nbytes)):
            self.damaged.add(stored)


def _is_hugely_expanded(tensor: torch.Tensor) -> bool:
    """Return whether a copy of an expanded tensor would be far larger than its storage."""
    return tensor.numel() > _torch.untyped_storage(tensor).size() + 2**20


def _real_part(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.complex128 else dtype


def from_numpy(array: np.ndarray[Any, Any]) -> torch.Tensor:
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("=")))
