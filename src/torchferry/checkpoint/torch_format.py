"""Writing torch's zip format, and reading it and the format before torch 1.6."""

from __future__ import annotations

import functools
import io
import json
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchferry.checkpoint import archive, raw, rebuild
from torchferry.checkpoint.allowlist import AllowedNames, require
from torchferry.checkpoint.pickler import Entry, Pickled
from torchferry.checkpoint.rebuild import Builder, Stored
from torchferry.checkpoint.unpickler import Unpickler
from torchferry.errors import DamagedCheckpointError
from torchferry.tensors import aliasing

OLD_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")  # the pickled number that such a file starts with


class Contents(NamedTuple):
    obj: Any
    format: str
    marks: dict[str, Any]  # empty unless torchferry wrote the file
    has_checksums: bool


def write(sink: raw.Sink, pickled: Pickled, marks: dict[str, Any]) -> None:
    archive.write(sink, _entries(pickled), marks)


def snapshot(pickled: Pickled) -> Pickled:
    """Copy the tensor data to the host, so that it can be written while training goes on."""

    def copied(entry: Entry) -> Entry:
        data = entry.gather()
        host = data.clone() if data.device.type == "cpu" else data.cpu()
        return entry._replace(gather=lambda: host)

    return pickled._replace(entries=[copied(entry) for entry in pickled.entries])


def _entries(pickled: Pickled) -> Iterator[tuple[str, bytes | memoryview, bytes]]:
    yield "data.pkl", pickled.data, b""
    for number, entry in enumerate(pickled.entries):
        gathered = entry.gather()
        host = gathered.cpu()
        is_copy = host is not gathered or isinstance(host, torch.Tensor)
        count = host.numel() * host.element_size() if isinstance(host, torch.Tensor) else host.nbytes()
        data = raw.memory_at(host.data_ptr(), count)
        yield f"data/{number}", data if count == entry.nbytes else bytes(data).ljust(entry.nbytes, b"\0"), entry.comment
        del gathered, host, data
        raw.release_freed_memory(count * is_copy)
    yield "version", b"3\n", b""


def read_zip(source: raw.Source, builder: Builder, allowed: AllowedNames, verify: bool) -> Contents:
    zipped = archive.Archive(source)
    found: dict[str, Stored] = {}

    def whole(name: str, dtype: torch.dtype, tag: str) -> Stored:
        if name not in found:
            if name not in zipped:
                raise DamagedCheckpointError(f"its {name[:80]} is missing")
            found[name] = Stored(dtype, zipped.size(name), tag, functools.partial(zipped.read_into, name))
        return found[name]

    def find_storage(key: str, dtype: torch.dtype, count: int, tag: str) -> Stored:
        stored = whole(f"data/{key}", dtype, tag)
        if count * rebuild.width_of(dtype) > stored.nbytes:
            raise DamagedCheckpointError(f"its data/{key} has {stored.nbytes} bytes, too few for {count} elements")
        stored.dtype = dtype
        if comment := zipped.comment(f"data/{key}"):
            note = json.loads(comment)
            place = aliasing.Placement(note["offset"], tuple(note["stride"]))
            stored.view_of = whole(f"data/{int(note['of'])}", dtype, tag), place, note["conj"], note["neg"]
        return stored

    obj = Unpickler(io.BytesIO(zipped.read("data.pkl")), builder, find_storage, allowed).read_object()
    for name in zipped.names() if verify else ():
        stored = found.get(name)
        if name != "data.pkl" and not (stored and stored.placed) and not zipped.is_sound(name):
            if stored is None or stored.view_of:
                raise DamagedCheckpointError(f"the checksum of its {name} is wrong")
            stored.is_damaged = True
    return Contents(obj, "torch zip", zipped.marks, zipped.has_checksums)


def read_old(source: raw.Source, builder: Builder, allowed: AllowedNames, verify: bool) -> Contents:
    """Read the format before torch 1.6: five pickles, then the storages. A first pass finds their positions."""
    sizes: dict[str, tuple[int, int]] = {}
    starts: dict[str, int] = {}
    found: dict[str, Stored] = {}

    def fill(key: str, memory: memoryview) -> bool:
        source.read_into(starts[key], memory)
        return True

    def find_storage(key: str, dtype: torch.dtype, count: int, tag: str, view: Any = None) -> Stored:
        width = rebuild.width_of(dtype)
        if key not in found:
            sizes[key] = count, width
            found[key] = Stored(dtype, count * width, tag, functools.partial(fill, key))
        if view is None:
            return found[key]
        _, start, length = view
        require(start >= 0 and length >= 0 and (start + length) * width <= found[key].nbytes, "storage reference")
        part = Stored(dtype, length * width, tag, found[key].fill)
        part.part_of = found[key], start * width
        return part

    def next_pickle(maker: Builder) -> Any:
        return Unpickler(stream, maker, find_storage, allowed).read_object()

    stream = _Buffered(source)
    for _ in ("magic number", "protocol", "system"):
        next_pickle(Builder(None))
    beginning = stream.tell()
    next_pickle(Builder(None))
    keys = next_pickle(Builder(None))
    require(type(keys) is list and all(type(key) in (str, int) for key in keys), "list of storages")
    require(sorted(map(str, keys)) == sorted(sizes), "list of storages")
    position = stream.tell()
    for key in map(str, keys):
        count, width = sizes[key]
        require(struct.unpack("<q", source.read_at(position, 8)) == (count,), "storage length")
        starts[key], position = position + 8, position + 8 + count * width
        source.require(0, position)
    stream.seek(beginning)
    return Contents(next_pickle(builder), "torch before 1.6", {}, has_checksums=False)


class _Buffered(io.BufferedReader):
    """Caps each read at the file's size. A plain buffered reader allocates as much as a pickle asks for."""

    def __init__(self, source: raw.Source) -> None:
        source.seek(0)
        super().__init__(source)
        self._size = source.size

    def read(self, count: int | None = -1) -> bytes:
        return super().read(count if count is None else min(count, self._size))
