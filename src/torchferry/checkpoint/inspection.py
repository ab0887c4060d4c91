"""Describing a checkpoint without reading its tensors, and converting one."""

from __future__ import annotations

import os
from typing import Any

import torch

from torchferry import _torch, tensors
from torchferry.checkpoint import files, raw, rebuild
from torchferry.checkpoint.allowlist import AllowedNames
from torchferry.checkpoint.rebuild import CPU, Builder, Origin
from torchferry.tensors import nests


class _Placeholder(dict[Any, Any]):
    """Replaces an instance of a class that is not allowed, so that the file can be shown without running code."""

    def __new__(cls, *args: Any, **kwargs: Any) -> _Placeholder:
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.update(enumerate(args))

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {"state": state})

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def extend(self, items: list[Any]) -> None:
        self.update(enumerate(items, len(self)))


class _PlaceholderNames(AllowedNames):
    def __init__(self) -> None:
        super().__init__(())
        self.unknown: dict[str, type] = {}

    def substitute(self, name: str) -> Any:
        return self.unknown.setdefault(name, type(name.rpartition(".")[2], (_Placeholder,), {}))


def names_to_allow(file: files.File) -> list[str]:
    allowed = _PlaceholderNames()
    files.read(file, Builder(None), allowed, verify=False)
    return sorted(allowed.unknown)


def describe(path: str, verify: bool) -> dict[str, Any]:
    builder, allowed = Builder(None), _PlaceholderNames()
    contents = files.read(path, builder, allowed, verify)
    rows: list[dict[str, Any]] = []
    same: dict[int, str] = {}
    sharing: dict[int, str] = {}
    for key_path, origin in builder.named_origins(contents.obj):
        key, tensor = nests.path_text(key_path), origin.tensor
        first, sharer = same.setdefault(id(tensor), key), sharing.setdefault(id(origin.stored or tensor), key)
        rows.append(
            {
                "key": key,
                "shape": list(tensor.shape),
                "dtype": _torch.dtype_name(origin.dtype),
                "layout": origin.layout,
                "bytes": _size_of(origin),
                "device": origin.tag,
                "requires_grad": tensor.requires_grad,
                "same_as": first if first != key else None,
                "shares_storage_with": sharer if sharer != key and first == key else None,
            }
        )
    integrity = "unchecked" if not verify else "verified" if contents.has_checksums else "unverifiable"
    return {
        "file": path,
        "bytes": os.path.getsize(path),
        "format": contents.format,
        "torchferry_format": contents.marks.get("torchferry"),
        "integrity": integrity,
        "tensors": rows,
        "other_keys": _other_keys(contents.obj),
        "needs_allow": sorted(allowed.unknown),
        "mac_problems": _mac_problems(rows),
    }


def _size_of(origin: Origin) -> int:
    if origin.layout != "strided" and origin.stored:
        return origin.stored.nbytes
    return origin.tensor.numel() * rebuild.width_of(origin.dtype)


def _other_keys(obj: Any) -> dict[str, str]:
    """The top-level values that hold no tensor, with their types."""
    items = nests.children(obj) or ()
    return {
        nests.path_text((step,)): type(value).__name__
        for step, value in items
        if not any(True for _ in tensors.named_tensors(value))
    }


def _mac_problems(rows: list[dict[str, Any]]) -> list[str]:
    def keys(column: str, starts: tuple[str, ...]) -> str:
        return nests.name_some((row["key"] for row in rows if row[column].startswith(starts)), most=4)

    problems = {
        "torch.load needs map_location, since these are tagged with a device that a Mac lacks": keys(
            "device", ("cuda", "xpu", "xla", "hpu")
        ),
        "MPS has no float64, so these stay on the CPU or are narrowed": keys("dtype", ("float64", "complex128")),
        "MPS lacks float8 types, so these stay on the CPU or are widened": keys("dtype", ("float8",)),
    }
    return [f"{problem}: {names}" for problem, names in problems.items() if names]


def convert(
    source: str, destination: str, dtype: torch.dtype | None, allowed: AllowedNames, progress: raw.Progress
) -> list[str]:
    """Rewrite a checkpoint. Returns the keys of the tensors that overflowed `dtype`."""
    obj = files.read(source, Builder(CPU), allowed, progress=progress).obj
    overflowed = []
    if dtype is not None:
        named = [(path, tensor) for path, tensor in tensors.named_tensors(obj) if tensor.is_floating_point()]
        # Adam's step count is a float, and 16 bits would soon round it, so it is not converted.
        named = [(path, tensor) for path, tensor in named if not (path[-1:] == ("step",) and tensor.dim() == 0)]
        retype = {tensor.dtype: dtype for _, tensor in named if tensor.dtype is not dtype}
        twins = tensors.convert((tensor for _, tensor in named), None, retype)
        overflowed = [
            nests.path_text(path) for path, tensor in named if id(tensor) in twins and tensors.overflows(tensor, dtype)
        ]
        obj = tensors.substitute(obj, twins)
    files.write(obj, destination, allowed, progress)
    return overflowed
