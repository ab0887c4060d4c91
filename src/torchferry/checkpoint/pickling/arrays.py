"""Rebuilding numpy 1 and 2 objects from a pickle. numpy's `__setstate__` trusts its input, so it is checked first."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from torchferry._files.explaining import left_to_torch, with_cure
from torchferry.checkpoint.pickling.allowlist import require
from torchferry.checkpoint.pickling.depth import Chains
from torchferry.checkpoint.pickling.placeholders import Placeholder
from torchferry.errors import UnsupportedCheckpointError

Array = np.ndarray[Any, Any]


def _dtype(code: str, *flags: Any) -> np.dtype[Any]:
    if isinstance(code, type):
        raise left_to_torch(f"it holds a numpy array of {code.__name__}, which is not one of numpy's own types")
    require(isinstance(code, str) and re.fullmatch(r"[biufcSUMmOV]\d{1,7}", code), "numpy type")
    if code[0] == "V":
        problem = "it holds a structured numpy array"
        raise with_cure(UnsupportedCheckpointError, problem, "Store its fields as separate arrays")
    return np.dtype("O" if code[0] == "O" else code, False, True)


def _as_bytes(data: Any) -> Any:
    return data.encode("utf-8", "surrogateescape") if isinstance(data, str) else data  # as Python 2 wrote it


def _scalar(dtype: Any, data: Any) -> Any:
    data = _as_bytes(data)
    require(isinstance(dtype, np.dtype) and not dtype.hasobject and len(data) == dtype.itemsize, "numpy scalar")
    return np.frombuffer(data, dtype)[0] if dtype.itemsize else dtype.type()


def _from_buffer(data: Any, dtype: Any, shape: Any, order: str) -> Array:
    require(isinstance(data, bytes | bytearray) and isinstance(dtype, np.dtype), "numpy array")
    return np.frombuffer(bytearray(data), dtype).reshape(shape, order=order)  # type: ignore[call-overload]


class Arrays:
    """Rebuilds the numpy objects of one pickle."""

    def __init__(self, chains: Chains) -> None:
        self._chains = chains
        self._unfilled: dict[int, Array] = {}
        in_core: dict[str, Callable[..., Any]] = {
            "multiarray._reconstruct": self._empty,
            "multiarray.scalar": _scalar,
            "numeric._frombuffer": _from_buffer,
        }
        self.functions: dict[str, Callable[..., Any]] = {
            "numpy.dtype": _dtype,
            **{f"numpy.{core}.{name}": call for core in ("core", "_core") for name, call in in_core.items()},
        }

    def _empty(self, kind: Any, *placeholders: Any) -> Array:
        """Make an empty array for `set_state` to fill. `kind` can be a subclass only if that was allowed."""
        require(isinstance(kind, type) and issubclass(kind, np.ndarray | Placeholder), "numpy array")
        array: Array = np.ndarray.__new__(kind if issubclass(kind, np.ndarray) else np.ndarray, 0, np.int8)
        self._unfilled[id(array)] = array
        return array

    def set_state(self, target: Any, state: Any) -> None:
        if isinstance(target, np.dtype):
            require(not target.isbuiltin and state[1] in ("<", ">", "|", "="), "numpy type")
            model: Any = target
            if target.kind in "Mm":
                unit, count = state[8][1][:2]
                units = "" if unit == b"generic" else f"[{count:d}{unit.decode()}]"
                model = np.dtype(target.str[1:3] + units)
            own: Any = model.__reduce__()[2]  # use numpy's own state; take only the byte order from the file
            type(model).__setstate__(target, (own[0], state[1], *own[2:]))
            return
        require(self._unfilled.pop(id(target), None) is target, "numpy array")
        *_, shape, dtype, is_fortran, data = state
        if isinstance(dtype, Placeholder):
            return
        require(isinstance(dtype, np.dtype), "numpy array")
        require(len(shape) <= 64 and all(type(n) is int and n >= 0 for n in shape), "numpy array")
        if dtype.hasobject:
            require(type(data) is list and len(data) == math.prod(shape), "numpy array")
            self._chains.link(target, (item for item in data if isinstance(item, np.ndarray)))
        else:
            data = _as_bytes(data)
            require(isinstance(data, bytes) and len(data) == math.prod(shape) * dtype.itemsize, "numpy array")
        target.__setstate__((1, tuple(shape), dtype, bool(is_fortran), data))
