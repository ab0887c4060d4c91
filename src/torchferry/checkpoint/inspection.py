"""Describing a checkpoint without reading its tensors."""

from __future__ import annotations

import os
from typing import Any

from torchferry import _torch, tensors
from torchferry.checkpoint import files
from torchferry.checkpoint.formats.torch_format import Contents
from torchferry.checkpoint.pickling import rebuild
from torchferry.checkpoint.pickling.placeholders import PlaceholderNames
from torchferry.checkpoint.pickling.rebuild import Builder, Origin
from torchferry.tensors import nests

# What torch.load accepts by default from torch 2.6 on, beside the names of its own types and rebuilding functions.
_TORCH_LOAD_ACCEPTS = frozenset(
    {
        *("collections.OrderedDict", "collections.Counter", "_codecs.encode"),
        *("builtins.bytearray", "builtins.set", "builtins.complex"),
        *("torch.nn.parameter.Parameter", "torch.serialization._get_layout", "torch.storage.UntypedStorage"),
    }
)


def names_to_allow(file: files.File) -> list[str]:
    allowed = PlaceholderNames()
    files.read(file, Builder(None), allowed, verify=False)
    return sorted(allowed.unknown)


def describe(path: str, verify: bool) -> dict[str, Any]:
    builder, allowed = Builder(None), PlaceholderNames()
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
        "bytes": sum(map(os.path.getsize, contents.files)),
        "format": contents.format,
        "torchferry_format": contents.marks.get("torchferry"),
        "integrity": integrity,
        "tensors": rows,
        "other_keys": _other_keys(contents.obj),
        "needs_allow": sorted(allowed.unknown),
        "mac_problems": _mac_problems(rows),
        "torch_load_problems": _torch_load_problems(contents, allowed.unknown),
        "metadata": dict(contents.metadata),
    }


def _size_of(origin: Origin) -> int:
    if origin.layout != "strided" and origin.stored:
        return origin.stored.nbytes
    return origin.tensor.numel() * rebuild.width_of(origin.dtype)


def _other_keys(obj: Any) -> dict[str, str]:
    """Return the type's name of each top-level value that holds no tensor."""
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


def _torch_load_problems(contents: Contents, unknown: dict[str, type]) -> list[str]:
    """Return the reasons why `torch.load`, with its default `weights_only=True`, would refuse the file."""

    def is_accepted(name: str) -> bool:
        module, _, last = name.rpartition(".")
        if module in ("torch._utils", "torch._tensor"):
            return last.startswith("_rebuild_") and last not in ("_rebuild_from_type", "_rebuild_sparse_csr_tensor")
        return name in _TORCH_LOAD_ACCEPTS or (module in ("torch", "torch.cuda") and name not in unknown)

    refused = [name for name in dict.fromkeys(contents.names) if not is_accepted(name)]
    problems = [f"it names {nests.name_some(refused, most=4)}"] if refused else []
    if contents.has_rare_instructions:
        problems.append("it uses pickle instructions that torch.load lacks, as another pickle_protocol does")
    if contents.is_unusual_zip:
        problems.append("its zip has no top-level folder, or a compression method that torch.load lacks")
    if len(contents.files) > 1:
        problems.append("it is an index of shards")
    elif contents.format == "safetensors" and not files.selects_safetensors(*contents.files):
        problems.append("it is a safetensors file under another name")
    return problems
