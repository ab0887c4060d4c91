"""The safetensors format, with nesting, aliasing and checksums in its metadata. docs/checkpoints.md describes them."""

from __future__ import annotations

import collections
import functools
import json
import math
import struct
from collections.abc import Callable
from typing import Any

import torch

from torchferry import _torch
from torchferry._files.explaining import with_cure
from torchferry.checkpoint import allowlist, raw, rebuild
from torchferry.checkpoint.allowlist import AllowedNames, require
from torchferry.checkpoint.checksums import crc32
from torchferry.checkpoint.pickler import resolved
from torchferry.checkpoint.rebuild import Builder, Stored
from torchferry.checkpoint.torch_format import Contents
from torchferry.errors import CheckpointError, DamagedCheckpointError, UnsavableError, UnsupportedCheckpointError
from torchferry.tensors import aliasing, nests

FORMAT_VERSION = 1

_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "C64": "complex64",
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{
        f"{letter}{bits}": f"{name}{bits}" for letter, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
    },
}
_CODES = {name: code for code, name in _TYPES.items()}
_CONTAINERS = {"dict": dict, "OrderedDict": collections.OrderedDict, "list": list, "tuple": tuple}
_LARGEST_HEADER = 100_000_000  # the safetensors library's own limit
_LAYOUT, _CHECKSUM = "torchferry", "checksum_by_ferry"
_USE_TORCH_FORMAT = "Save under a name that does not end in .safetensors"


def _max_storage_bytes(data_bytes: int) -> int:
    """The size limit for shared storages. They are rebuilt with their gaps, so a small file could claim any size."""
    return 64 * data_bytes + 4096


def _header_checksum(layout: str, header: dict[str, Any]) -> str:
    described = {key: [entry["dtype"], entry["shape"]] for key, entry in header.items() if key != "__metadata__"}
    return f"{crc32(json.dumps([layout, described], sort_keys=True).encode()):08x}"


class Flattened:
    """An object as named tensors and a JSON tree. It refuses unsavable values before a file is opened."""

    def __init__(self, obj: Any) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.tree = self._flatten(obj, ())

    def _flatten(self, node: Any, path: nests.Path) -> Any:
        def refuse(reason: str) -> UnsavableError:
            problem = f"cannot store {nests.path_text(path[:12])}: {reason}"
            return with_cure(UnsavableError, problem, _USE_TORCH_FORMAT, keys=(nests.path_text(path),) if path else ())

        if len(path) > allowlist.MAX_DEPTH:
            raise refuse(allowlist.TOO_DEEP)
        if type(node) in (int, float, bool, str, type(None)):
            return node
        if isinstance(node, torch.Tensor):
            key = ".".join(map(str, path)) if path else "tensor"
            if not aliasing.is_dense(node) or type(node) not in (torch.Tensor, torch.nn.Parameter):
                raise refuse("safetensors holds only plain dense tensors")
            if _torch.dtype_name(node.dtype) not in _CODES:
                raise refuse(f"safetensors has no {_torch.dtype_name(node.dtype)}")
            if key in self.tensors or key == "__metadata__":
                raise refuse(f"its name in the file, {key!r}, is taken")
            self.tensors[key] = node
            return {"tensor": key}
        if type(node) not in _CONTAINERS.values():
            raise refuse(f"safetensors cannot hold a {type(node).__name__}")
        if not isinstance(node, dict):
            return {type(node).__name__: [self._flatten(item, (*path, n)) for n, item in enumerate(node)]}
        if not all(type(key) in (int, float, bool, str, type(None)) for key in node):
            raise refuse("its keys are not all strings or numbers")
        tree: dict[str, Any] = {type(node).__name__: [[key, self._flatten(v, (*path, key))] for key, v in node.items()]}
        if hasattr(node, "_metadata"):  # a state dict's module versions
            tree["_metadata"] = self._flatten(node._metadata, (*path, "_metadata"))
        return tree


def _with_bytes(tensor: torch.Tensor, use: Callable[[memoryview], Any]) -> Any:
    values = resolved(tensor)
    count, is_copy = values.numel() * values.element_size(), values.data_ptr() != tensor.data_ptr()
    result = use(raw.memory_at(values.data_ptr(), count))
    del values
    raw.release_freed_memory(count * is_copy)
    return result


def write(sink: raw.Sink, flattened: Flattened) -> None:
    named = flattened.tensors
    notes: dict[str, dict[str, Any]] = {key: {} for key in named}
    first_names: dict[int, str] = {}
    for key, tensor in named.items():
        if first_names.setdefault(id(tensor), key) != key:
            notes[key]["same"] = first_names[id(tensor)]
        notes[key].update({"parameter": True} if isinstance(tensor, torch.nn.Parameter) else {})
        notes[key].update({"requires_grad": True} if tensor.requires_grad else {})
        notes[key]["crc32"] = _with_bytes(tensor, crc32)
    storages: list[int] = []
    for group in aliasing.alias_groups(named.values()):
        if len(group) > 1:
            packing = aliasing.Packing(group)
            if packing.nbytes > _max_storage_bytes(sum(v.numel() * v.element_size() for v in group)):
                name = first_names[id(group[0])]
                problem = f"cannot store {name}: it overlaps other views in a far larger storage"
                keys = tuple(first_names[id(view)] for view in group)
                raise with_cure(UnsavableError, problem, _USE_TORCH_FORMAT, keys=keys)
            for view in group:
                place = [len(storages), *packing.placements[id(view)], view.is_conj(), view.is_neg()]
                notes[first_names[id(view)]]["view"] = place
            storages.append(packing.nbytes)
    # Widest first, so that every tensor is aligned.
    order = sorted(named, key=lambda key: -named[key].element_size())
    header: dict[str, Any] = {}
    end = 0
    for key in order:
        start, end = end, end + named[key].numel() * named[key].element_size()
        code = _CODES[_torch.dtype_name(named[key].dtype)]
        header[key] = {"dtype": code, "shape": list(named[key].shape), "data_offsets": [start, end]}
    layout = json.dumps({"version": FORMAT_VERSION, "tree": flattened.tree, "tensors": notes, "storages": storages})
    header["__metadata__"] = {"format": "pt", _LAYOUT: layout, _CHECKSUM: _header_checksum(layout, header)}
    text = json.dumps(header, separators=(",", ":")).encode()
    if len(text) > _LARGEST_HEADER:
        problem = f"what is not tensors takes {len(text)} bytes, more than safetensors allows"
        raise with_cure(UnsavableError, problem, _USE_TORCH_FORMAT)
    text += b" " * (-len(text) % 8)
    sink.write(struct.pack("<Q", len(text)) + text)
    for key in order:
        _with_bytes(named[key], sink.write)
    sink.flush()


def read(source: raw.Source, builder: Builder, allowed: AllowedNames, verify: bool) -> Contents:
    try:
        return _Reader(source, builder).read(verify)
    except CheckpointError:
        raise
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, OverflowError, RuntimeError) as error:
        if "out of memory" in str(error):
            raise
        raise DamagedCheckpointError(f"its header is malformed ({type(error).__name__}: {str(error)[:200]})") from error


class _Reader:
    def __init__(self, source: raw.Source, builder: Builder) -> None:
        self._source, self._builder = source, builder
        (length,) = struct.unpack("<Q", source.read_at(0, 8))
        require(length <= _LARGEST_HEADER, "header length")
        self._header = json.loads(source.read_at(8, length))
        metadata = self._header.pop("__metadata__", None) or {}
        self._start = end = 8 + length
        self._types = {key: _dtype_of(entry["dtype"]) for key, entry in self._header.items()}
        for key, entry in sorted(self._header.items(), key=lambda item: item[1]["data_offsets"]):
            require(
                len(entry["shape"]) <= 64 and all(type(n) is int and n >= 0 for n in entry["shape"]),
                f"shape for {key!r}",
                key,
            )
            size = math.prod(entry["shape"]) * rebuild.width_of(self._types[key])
            require(
                entry["data_offsets"] == [end - self._start, end - self._start + size], f"position for {key!r}", key
            )
            end += size
        source.require(0, end)
        require(end == source.size, "end: there are bytes after the last tensor")
        self._layout: dict[str, Any] = {}
        if _LAYOUT in metadata or _CHECKSUM in metadata:
            if metadata.get(_CHECKSUM) != _header_checksum(metadata.get(_LAYOUT, ""), self._header):
                raise DamagedCheckpointError("the checksum of its header is wrong")
            self._layout = json.loads(metadata[_LAYOUT])
            if self._layout["version"] > FORMAT_VERSION:
                raise with_cure(
                    UnsupportedCheckpointError, f"it has format version {self._layout['version']}", "Upgrade torchferry"
                )
        self._notes = self._layout.get("tensors") or {key: {} for key in self._header}
        self._members: dict[int, list[str]] = collections.defaultdict(list)
        for key, note in self._notes.items():
            if "view" in note:
                self._members[note["view"][0]].append(key)
        sizes = self._layout.get("storages", [])
        require(
            sum(sizes) <= _max_storage_bytes(source.size) + _max_storage_bytes(0) * len(sizes),
            "size of a shared storage",
        )
        self._shared = [
            Stored(torch.uint8, size, "cpu", functools.partial(self._fill_shared, number))
            for number, size in enumerate(sizes)
        ]
        self._built: dict[str, torch.Tensor] = {}
        self._unread = set(self._header)

    def read(self, verify: bool) -> Contents:
        obj = (
            self._unflatten(self._layout["tree"], 0)
            if self._layout
            else {key: self._tensor(key) for key in self._header}
        )
        for key in sorted(self._unread) if verify and self._layout else ():
            start, end = self._header[key]["data_offsets"]
            if self._source.checksum(self._start + start, end - start) != self._notes[key]["crc32"]:
                raise DamagedCheckpointError(f"the checksum of {key} is wrong", keys=(key,))
        marks = {"torchferry": self._layout["version"]} if self._layout else {}
        return Contents(obj, "safetensors", marks, bool(self._layout))

    def _unflatten(self, tree: Any, depth: int) -> Any:
        if depth > allowlist.MAX_DEPTH:
            raise DamagedCheckpointError(allowlist.TOO_DEEP)
        if not isinstance(tree, dict):
            return tree
        kind, items = next(iter(tree.items()))
        if kind == "tensor":
            return self._tensor(self._notes[items].get("same", items))
        if kind in ("list", "tuple"):
            return _CONTAINERS[kind](self._unflatten(item, depth + 1) for item in items)
        mapping = _CONTAINERS[kind]((key, self._unflatten(value, depth + 1)) for key, value in items)
        if "_metadata" in tree:
            mapping._metadata = self._unflatten(tree["_metadata"], depth + 1)
        return mapping

    def _tensor(self, key: str) -> torch.Tensor:
        if key not in self._built:
            note, shape, dtype = self._notes[key], tuple(self._header[key]["shape"]), self._types[key]
            if "view" in note:
                number, offset, stride, conj, neg = note["view"]
                tensor = self._builder.tensor(self._shared[number], dtype, offset, shape, tuple(stride), conj, neg)
            else:
                stored = Stored(
                    dtype, math.prod(shape) * rebuild.width_of(dtype), "cpu", functools.partial(self._fill, key)
                )
                tensor = self._builder.tensor(stored, dtype, 0, shape, aliasing.contiguous_strides(shape))
            if note.get("parameter"):
                tensor = self._builder.derived(tensor, torch.nn.Parameter(tensor, requires_grad=False))
            self._built[key] = tensor.requires_grad_(note.get("requires_grad", False))
        return self._built[key]

    def _fill(self, key: str, memory: memoryview) -> bool:
        self._unread.discard(key)
        checksum = self._source.read_into(self._start + self._header[key]["data_offsets"][0], memory)
        return checksum == self._notes[key].get("crc32", checksum)

    def _fill_shared(self, number: int, memory: memoryview) -> bool:
        """Each view was written out by itself. Put them back where they overlap."""
        storage = (
            torch.frombuffer(memory, dtype=torch.uint8).zero_()
            if len(memory)
            else torch.empty(0, dtype=torch.uint8, device="cpu")
        )
        is_sound = True
        for key in self._members[number]:
            _, offset, stride, conj, neg = self._notes[key]["view"]
            values = torch.empty(self._header[key]["shape"], dtype=self._types[key], device="cpu")
            is_sound &= self._fill(key, raw.memory_at(values.data_ptr(), values.numel() * values.element_size()))
            if values.numel():
                view = aliasing.view_in(
                    storage, values.dtype, values.shape, aliasing.Placement(offset, stride), conj, neg
                )
                aliasing.write_through(view, values)
        return is_sound


def _dtype_of(code: str) -> torch.dtype:
    dtype = rebuild.dtype_named(_TYPES.get(code, ""))
    if dtype is None:
        raise DamagedCheckpointError(f"it names a type that torchferry does not know, {code[:20]!r}")
    return dtype
