"""bfloat16 and float8, which the interpreter holds as their bits because NumPy lacks them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from torchferry.stand_ins.triton.interpreter import NotInterpreted

Array = Any

_FLOAT8 = {"fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2"}
_IN_NUMPY = {"fp16": np.float16, "fp32": np.float32, "fp64": np.float64}


def _is_held_as_bits(name: str) -> bool:
    return name == "bf16" or name.startswith("fp8")


def decode(data: Array, name: str) -> Array:
    """Return the numbers that an array of Triton's type `name` holds."""
    if name == "bf16":
        return (data.astype(np.uint32) << 16).view(np.float32)
    return _values_of(name)[data] if _is_held_as_bits(name) else data


def encode(numbers: Array, name: str, toward_zero: bool = False) -> Array:
    """Round to one of Triton's floating types; by default to the nearest value, and at a tie to the even one."""
    if name in _IN_NUMPY:
        data = numbers.astype(_IN_NUMPY[name])
    else:
        data = _to_bfloat16(numbers.astype(np.float32)) if name == "bf16" else _to_float8(numbers, name)
    if not toward_zero:
        return data
    bits = data.view(f"u{data.itemsize}")
    return (bits - (np.abs(decode(data, name)) > np.abs(numbers))).view(data.dtype)


def _to_bfloat16(numbers: Array) -> Array:
    bits = numbers.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(numbers), 0x7FFF, rounded).astype(np.uint16)


def _to_float8(numbers: Array, name: str) -> Array:
    """Return the nearest float8 values' bits. As on a GPU, anything beyond the largest finite value gives that."""
    positive = _values_of(name)[:128]
    finite = positive[np.isfinite(positive)]
    midpoints, sizes = (finite[1:] + finite[:-1]) / 2, np.abs(numbers).astype(np.float64)
    below, above = np.searchsorted(midpoints, sizes, "left"), np.searchsorted(midpoints, sizes, "right")
    codes = np.where(below % 2 == 0, below, above) + 128 * np.signbit(numbers)
    return np.where(np.isnan(numbers), 0x7F, codes).astype(np.uint8)


@functools.cache
def _values_of(name: str) -> Array:
    if name not in _FLOAT8:
        raise NotInterpreted(f"The type {name}")
    return torch.from_numpy(np.arange(256, dtype=np.uint8)).view(getattr(torch, _FLOAT8[name])).float().numpy()
