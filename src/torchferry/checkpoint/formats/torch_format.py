"""Writing torch's zip format, and reading it and the format before torch 1.6."""

from __future__ import annotations

import functools
import io
import json
import struct
from collections.abc import Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from torchferry.checkpoint.disk import pages, raw
from torchferry.checkpoint.formats import archive, other_formats
from torchferry.checkpoint.pickling import rebuild
from torchferry.checkpoint.pickling.allowlist import AllowedNames, require
from torchferry.checkpoint.pickling.pickler import Pickled
from torchferry.checkpoint.pickling.placeholders import PlaceholderNames
from torchferry.checkpoint.pickling.rebuild import Builder, Stored
from torchferry.checkpoint.pickling.storages import Entry
from torchferry.checkpoint.pickling.unpickler import Unpickler
from torchferry.errors import DamagedCheckpointError, TorchferryWarning
from torchferry.findings import callsite
from torchferry.tensors import aliasing, nests

OLD_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")  # the pickled number that such a file starts with


class Contents(NamedTuple):
    obj: Any
    format: str
    marks: dict[str, Any]  # empty unless torchferry wrote the file
    has_checksums: bool
    names: Collection[str] = ()  # the classes and functions that its pickle names
    has_rare_instructions: bool = False  # that torch's weights_only loader lacks
    metadata: Mapping[str, str] = MappingProxyType({})  # what other programs keep in a safetensors header
    files: Collection[str] = ()  # the index and its shards
    is_unusual_zip: bool = False  # packed in a way that torch.load cannot open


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
        yield f"data/{number}", entry.padded(raw.memory_of(host)), entry.comment
        del gathered, host
        pages.release_freed(entry.nbytes * is_copy)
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

    unpickler = Unpickler(io.BytesIO(zipped.read("data.pkl")), builder, find_storage, allowed)
    obj = unpickler.read_object()
    if zipped.other_files:
        message = f"the checkpoint's zip also holds {nests.name_some(zipped.other_files)}, which was not read"
        callsite.warn(message, TorchferryWarning)
    if zipped.has_more_after_it:
        callsite.warn("the file goes on after the checkpoint's zip, and that part was not read", TorchferryWarning)
    for name in zipped.names() if verify else ():
        stored = found.get(name)
        if name != "data.pkl" and not (stored and stored.placed) and not zipped.is_sound(name):
            if stored is None or stored.view_of:
                raise DamagedCheckpointError(f"the checksum of its {name} is wrong")
            builder.damaged.add(stored)
    facts = zipped.marks, zipped.has_checksums, unpickler.names, unpickler.has_rare_instructions
    return Contents(obj, "torch zip", *facts, is_unusual_zip=not zipped.torch_can_open)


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

    def scan() -> Any:
        return Unpickler(stream, Builder(None), find_storage, PlaceholderNames()).read_object()

    stream = _Buffered(source)
    for _ in ("magic number", "protocol", "system"):
        scan()
    beginning = stream.tell()
    scan()
    keys = scan()
    require(type(keys) is list and all(type(key) in (str, int) for key in keys), "list of storages")
    require(sorted(map(str, keys)) == sorted(sizes), "list of storages")
    position = stream.tell()
    for key in map(str, keys):
        count, width = sizes[key]
        require(struct.unpack("<q", source.read_at(position, 8)) == (count,), "storage length")
        starts[key], position = position + 8, position + 8 + count * width
        source.require(0, position)
    if source.is_whole_file and source.read_at(position, min(source.size - position, 2)).startswith((b"\x80", b"PK")):
        cure = "Open the file, and call load on it once for each"
        raise other_formats.unsupported("several checkpoints, one after another", cure)
    stream.seek(beginning)
    unpickler = Unpickler(stream, builder, find_storage, allowed)
    obj = unpickler.read_object()
    source.leave_at(position)
    return Contents(obj, "torch before 1.6", {}, False, unpickler.names, unpickler.has_rare_instructions)


class _Buffered(io.BufferedReader):
    """Caps each read at the file's size. A plain buffered reader allocates as much as a pickle asks for."""

    def __init__(self, source: raw.Source) -> None:
        source.seek(0)
        super().__init__(source)
        self._size = source.size

    def read(self, count: int | None = -1) -> bytes:
        return super().read(count if count is None else min(count, self._size))
