"""What the safetensors reader and writer share: its names for torch's types, and what we add to its metadata.

We add nesting, aliasing and checksums, which docs/reference/checkpoints.md describes.
"""

from __future__ import annotations

import collections
import json
from collections.abc import Sequence
from typing import Any

import torch

from torchferry import _torch
from torchferry._files.explaining import with_cure
from torchferry.checkpoint.disk.checksums import crc32
from torchferry.checkpoint.pickling import rebuild
from torchferry.checkpoint.pickling.allowlist import require
from torchferry.errors import UnsupportedCheckpointError

FORMAT_VERSION = 1

CONTAINERS = {"dict": dict, "OrderedDict": collections.OrderedDict, "list": list, "tuple": tuple}
LARGEST_HEADER = 100_000_000  # the safetensors library's own limit
LAYOUT, CHECKSUM = "torchferry", "checksum_by_ferry"

_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "C64": "complex64",
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
    **{
        f"{letter}{bits}": f"{name}{bits}" for letter, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
    },
}
_CODES = {name: code for code, name in _TYPES.items()}
_PAIRED = "F4"  # the file counts its values, and torch its pairs of them


def encode(tensor: torch.Tensor) -> tuple[str, list[int]] | None:
    """Return a tensor's type code and shape in a file, or None if the format cannot hold it."""
    code, shape = _CODES.get(_torch.dtype_name(tensor.dtype)), list(tensor.shape)
    if code == _PAIRED:
        return (code, [*shape[:-1], shape[-1] * 2]) if shape else None
    return (code, shape) if code else None


def decode(key: str, code: str, shape: Sequence[int]) -> tuple[torch.dtype, tuple[int, ...]]:
    require(len(shape) <= 64 and all(type(n) is int and n >= 0 for n in shape), f"shape for {key!r}", key)
    dtype = rebuild.dtype_named(_TYPES.get(code, ""))
    if dtype is None or (code == _PAIRED and (not shape or shape[-1] % 2)):
        problem = f"torch has no type for its {key!r}, which is {code[:20]} of shape {shape}"
        raise with_cure(UnsupportedCheckpointError, problem, "Open it with the program that wrote it", keys=(key,))
    return dtype, (*shape[:-1], shape[-1] // 2) if code == _PAIRED else tuple(shape)


def max_storage_bytes(data_bytes: int) -> int:
    """Return the size limit for shared storages. Their gaps are not stored, so a small file could claim any size."""
    return 64 * data_bytes + 4096


def header_checksum(layout: str, header: dict[str, Any]) -> str:
    described = {key: [entry["dtype"], entry["shape"]] for key, entry in header.items() if key != "__metadata__"}
    return f"{crc32(json.dumps([layout, described], sort_keys=True).encode()):08x}"
