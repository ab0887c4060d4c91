"""Reading a safetensors file: ours, another program's, or ours after another program rewrote it."""

from __future__ import annotations

import collections
import functools
import json
import math
import struct
from collections.abc import Iterable
from typing import Any

import torch

from torchferry import _torch
from torchferry._files.explaining import with_cure
from torchferry.checkpoint.disk import raw
from torchferry.checkpoint.formats import safetensors_format as spec
from torchferry.checkpoint.formats.torch_format import Contents
from torchferry.checkpoint.pickling import depth, rebuild
from torchferry.checkpoint.pickling.allowlist import AllowedNames, require
from torchferry.checkpoint.pickling.rebuild import Builder, Stored
from torchferry.errors import CheckpointError, DamagedCheckpointError, TorchferryWarning, UnsupportedCheckpointError
from torchferry.findings import callsite
from torchferry.tensors import aliasing, nests


def read(source: raw.Source, builder: Builder, allowed: AllowedNames, verify: bool) -> Contents:
    try:
        return _Reader(source, builder).read(verify)
    except CheckpointError:
        raise
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, OverflowError, RuntimeError) as error:
        if _torch.is_out_of_memory(error):
            raise
        raise DamagedCheckpointError(f"its header is malformed ({type(error).__name__}: {str(error)[:200]})") from error


class _Reader:
    def __init__(self, source: raw.Source, builder: Builder) -> None:
        self._source, self._builder = source, builder
        (length,) = struct.unpack("<Q", source.read_at(0, 8))
        require(length <= spec.LARGEST_HEADER, "header length")
        text = source.read_at(8, length)
        self._header = json.loads(text)
        # We write the metadata last and add no spaces. The safetensors library writes it first.
        self._is_rewritten = list(self._header)[-1:] != ["__metadata__"] and "__metadata__" in self._header
        self._is_rewritten |= b'"data_offsets": [' in text.partition(b'"__metadata__"')[0]
        self._metadata = dict(self._header.pop("__metadata__", None) or {})
        self._layout, self._tree = self._own_layout()
        self._start = end = 8 + length
        self._forms = {key: spec.decode(key, e["dtype"], e["shape"]) for key, e in self._header.items()}
        for key, entry in sorted(self._header.items(), key=lambda item: item[1]["data_offsets"]):
            size = self._size_of(key)
            start = end - self._start
            require(entry["data_offsets"] == [start, start + size], f"position for {key!r}", key)
            end += size
        source.require(0, end)
        require(end == source.size, "end: there are bytes after the last tensor")
        self._notes = self._layout.get("tensors") or {key: {} for key in self._header}
        self._members: dict[int, list[str]] = collections.defaultdict(list)
        for key, note in self._notes.items():
            if "view" in note:
                self._members[note["view"][0]].append(key)
        sizes = self._layout.get("storages", [])
        limit = spec.max_storage_bytes(source.size) + spec.max_storage_bytes(0) * len(sizes)
        require(sum(sizes) <= limit, "size of a shared storage")
        self._shared = [
            Stored(torch.uint8, size, "cpu", functools.partial(self._fill_shared, number))
            for number, size in enumerate(sizes)
        ]
        self._built: dict[str, torch.Tensor] = {}
        self._unread = set(self._header)

    def read(self, verify: bool) -> Contents:
        if verify and self._layout and self._is_rewritten and (changed := self._changed(self._header)):
            raise with_cure(
                UnsupportedCheckpointError,
                f"another program rewrote it, and {nests.name_some(changed)} no longer has the checksum that "
                "torchferry stored, through an edit or through damage",
                "If it was edited, open it with safetensors.torch.load_file",
                keys=tuple(changed),
            )
        obj = self._unflatten(self._tree, -1) if self._tree else {key: self._tensor(key) for key in self._header}
        self._builder.finish_reading()
        if verify and self._layout and (changed := self._changed(sorted(self._unread))):
            raise DamagedCheckpointError(f"the checksum of {nests.name_some(changed)} is wrong", keys=tuple(changed))
        # The storages refer back to this object, and the cycle would keep every tensor until the next collection.
        del self._builder, self._built, self._shared
        marks = {"torchferry": self._layout["version"]} if self._layout else {}
        return Contents(
            obj[0] if self._tree else obj, "safetensors", marks, bool(self._layout), metadata=self._metadata
        )

    def _own_layout(self) -> tuple[dict[str, Any], Any]:
        """Return torchferry's notes ({} if absent or outdated), and the nesting in a list of one (None if unusable)."""
        text, checksum = self._metadata.pop(spec.LAYOUT, None), self._metadata.pop(spec.CHECKSUM, None)
        if text is None and (checksum is None or self._is_rewritten):
            return {}, None
        is_current = checksum == spec.header_checksum(text or "", self._header)
        if not is_current and not self._is_rewritten:
            raise DamagedCheckpointError("the checksum of its header is wrong")
        layout = json.loads(text)
        if layout["version"] > spec.FORMAT_VERSION:
            problem = f"it has format version {layout['version']}"
            raise with_cure(UnsupportedCheckpointError, problem, "Upgrade torchferry")
        tree = {"list": [layout["tree"]]}
        if is_current:
            return layout, tree
        has_same_keys = layout["tensors"].keys() == self._header.keys()
        lost = "its checksums and shared storage" + ("" if has_same_keys else ", nesting and other values")
        callsite.warn(f"another program changed this file's tensors, so it is read without {lost}", TorchferryWarning)
        return {}, tree if has_same_keys else None

    def _changed(self, keys: Iterable[str]) -> list[str]:
        def checksum(key: str) -> int:
            return self._source.checksum(self._start + self._header[key]["data_offsets"][0], self._size_of(key))

        return [key for key in keys if checksum(key) != self._notes[key]["crc32"]]

    def _size_of(self, key: str) -> int:
        dtype, shape = self._forms[key]
        return math.prod(shape) * rebuild.width_of(dtype)

    def _unflatten(self, tree: Any, level: int) -> Any:
        if level > depth.MAX_DEPTH:
            raise DamagedCheckpointError(depth.TOO_DEEP)
        if not isinstance(tree, dict):
            return tree
        kind, items = next(iter(tree.items()))
        if kind == "tensor":
            return self._tensor(self._notes[items].get("same", items))
        if kind in ("list", "tuple"):
            return spec.CONTAINERS[kind](self._unflatten(item, level + 1) for item in items)
        mapping = spec.CONTAINERS[kind]((key, self._unflatten(value, level + 1)) for key, value in items)
        if "_metadata" in tree:
            mapping._metadata = self._unflatten(tree["_metadata"], level + 1)
        return mapping

    def _tensor(self, key: str) -> torch.Tensor:
        if key not in self._built:
            note, (dtype, shape) = self._notes[key], self._forms[key]
            if "view" in note:
                number, offset, stride, conj, neg = note["view"]
                tensor = self._builder.tensor(self._shared[number], dtype, offset, shape, tuple(stride), conj, neg)
            else:
                stored = Stored(dtype, self._size_of(key), "cpu", functools.partial(self._fill, key))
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
        """Rebuild a shared storage from its views, which were written apart. Return whether their checksums hold."""
        storage = (
            torch.frombuffer(memory, dtype=torch.uint8).zero_()
            if len(memory)
            else torch.empty(0, dtype=torch.uint8, device="cpu")
        )
        is_sound = True
        for key in self._members[number]:
            _, offset, stride, conj, neg = self._notes[key]["view"]
            dtype, shape = self._forms[key]
            values = torch.empty(shape, dtype=dtype, device="cpu")
            is_sound &= self._fill(key, raw.memory_of(values))
            if values.numel():
                view = aliasing.view_in(storage, dtype, values.shape, aliasing.Placement(offset, stride), conj, neg)
                aliasing.write_through(view, values)
        return is_sound
