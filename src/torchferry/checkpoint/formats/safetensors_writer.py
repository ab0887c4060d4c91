"""Writing a nest as a safetensors file."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from typing import Any

import torch

from torchferry import _torch
from torchferry._files.explaining import with_cure
from torchferry.checkpoint.disk import raw
from torchferry.checkpoint.disk.checksums import crc32
from torchferry.checkpoint.formats import safetensors_format as spec
from torchferry.checkpoint.pickling import depth
from torchferry.errors import UnsavableError
from torchferry.tensors import aliasing, nests

_USE_TORCH_FORMAT = "Save under a name that does not end in .safetensors"
# A shared container is written out wherever it appears, so nested sharing grows exponentially.
_MAX_REPEATED_VALUES = 1_000_000


class Flattened:
    """An object as named tensors and a JSON tree. It refuses unsavable values before a file is opened."""

    def __init__(self, obj: Any) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        if _repeated_values(obj) > _MAX_REPEATED_VALUES:
            problem = "its containers are shared so often that writing each out would make too large a header"
            raise with_cure(UnsavableError, problem, _USE_TORCH_FORMAT)
        self.tree = self._flatten(obj, ())

    def _flatten(self, node: Any, path: nests.Path) -> Any:
        def refuse(reason: str) -> UnsavableError:
            problem = f"cannot store {nests.path_text(path[:12])}: {reason}"
            return with_cure(UnsavableError, problem, _USE_TORCH_FORMAT, keys=(nests.path_text(path),) if path else ())

        if len(path) > depth.MAX_DEPTH:
            raise refuse(depth.TOO_DEEP)
        if type(node) in (int, float, bool, str, type(None)):
            return node
        if isinstance(node, torch.Tensor):
            key = ".".join(map(str, path)) if path else "tensor"
            if not aliasing.is_dense(node) or type(node) not in (torch.Tensor, torch.nn.Parameter):
                raise refuse("safetensors holds only plain dense tensors")
            if spec.encode(node) is None:
                raise refuse(f"safetensors has no {_torch.dtype_name(node.dtype)}")
            if key in self.tensors or key == "__metadata__":
                raise refuse(f"its name in the file, {key!r}, is taken")
            self.tensors[key] = node
            return {"tensor": key}
        if type(node) not in spec.CONTAINERS.values():
            raise refuse(f"safetensors cannot hold a {type(node).__name__}")
        if not isinstance(node, dict):
            return {type(node).__name__: [self._flatten(item, (*path, n)) for n, item in enumerate(node)]}
        if not all(type(key) in (int, float, bool, str, type(None)) for key in node):
            raise refuse("its keys are not all strings or numbers")
        tree: dict[str, Any] = {type(node).__name__: [[key, self._flatten(v, (*path, key))] for key, v in node.items()]}
        if hasattr(node, "_metadata"):  # a state dict's module versions
            tree["_metadata"] = self._flatten(node._metadata, (*path, "_metadata"))
        return tree


def _repeated_values(root: Any) -> int:
    """Count the extra values that writing each shared container out wherever it appears would add."""
    sizes: dict[int, int] = {}
    distinct = 1

    def size(node: Any, level: int) -> int:
        nonlocal distinct
        if type(node) not in spec.CONTAINERS.values() or level > depth.MAX_DEPTH:
            return 1
        if id(node) not in sizes:
            sizes[id(node)] = 1  # a cycle is refused later, as too deep
            distinct += len(node)
            sizes[id(node)] += sum(size(value, level + 1) for _, value in nests.children(node) or ())
        return sizes[id(node)]

    return size(root, 0) - distinct


def write(sink: raw.Sink, flattened: Flattened, metadata: Mapping[str, str]) -> None:
    named = flattened.tensors
    notes: dict[str, dict[str, Any]] = {key: {} for key in named}
    first_names: dict[int, str] = {}
    for key, tensor in named.items():
        if first_names.setdefault(id(tensor), key) != key:
            notes[key]["same"] = first_names[id(tensor)]
        notes[key].update({"parameter": True} if isinstance(tensor, torch.nn.Parameter) else {})
        notes[key].update({"requires_grad": True} if tensor.requires_grad else {})
        notes[key]["crc32"] = raw.with_bytes(tensor, crc32)
    storages: list[int] = []
    for group in aliasing.alias_groups(named.values()):
        if len(group) > 1:
            packing = aliasing.Packing(group)
            if packing.nbytes > spec.max_storage_bytes(sum(v.numel() * v.element_size() for v in group)):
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
        code, shape = spec.encode(named[key]) or (None, None)
        header[key] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    layout = json.dumps(
        {"version": spec.FORMAT_VERSION, "tree": flattened.tree, "tensors": notes, "storages": storages}
    )
    ours = {spec.LAYOUT: layout, spec.CHECKSUM: spec.header_checksum(layout, header)}
    header["__metadata__"] = {"format": "pt", **metadata, **ours}
    text = json.dumps(header, separators=(",", ":")).encode()
    if len(text) > spec.LARGEST_HEADER:
        problem = f"what is not tensors takes {len(text)} bytes, more than safetensors allows"
        raise with_cure(UnsavableError, problem, _USE_TORCH_FORMAT)
    text += b" " * (-len(text) % 8)
    sink.write(struct.pack("<Q", len(text)) + text)
    for key in order:
        raw.with_bytes(named[key], sink.write)
    sink.flush()
