"""For `check`: seeing a worker read a value that it would not have had, if its parent had not sent it."""

from __future__ import annotations

import hashlib
import io
import sys
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch

from torchferry.findings import callsite
from torchferry.fixes.system.by_value import Binding, Sender, names_in, scope_of

_ABSENT = object()


def watch(bindings: list[Binding], report: Callable[[str], object]) -> None:
    """Report each name whose sent value differs from this process's own, when a function that reads it first runs."""
    unread = [(owner, name, value, getattr(owner, name, _ABSENT)) for owner, name, value in bindings]
    unread = [entry for entry in unread if entry[2] is not entry[3] and not _are_alike(entry[2], entry[3])]
    seen: set[CodeType] = set()

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and (code := frame.f_code) not in seen:
            seen.add(code)
            for owner, name, value, _ in unread if callsite.is_own(frame) else ():
                if _reads(frame, owner, name) and getattr(owner, name, _ABSENT) is value:
                    report(owner.__name__ if name == "__defaults__" else name)

    if unread:
        sys.setprofile(on_event)


def _reads(frame: FrameType, owner: Any, name: str) -> bool:
    if name == "__defaults__":
        return owner.__code__ is frame.f_code
    if isinstance(owner, ModuleType) and scope_of(owner) is frame.f_globals:
        names = names_in(frame.f_code)
        return name in names.read - names.written  # one that also sets it does not count on the parent
    return name in frame.f_code.co_names and getattr(owner, "__name__", "") != "__mp_main__"


def _are_alike(first: Any, second: Any) -> bool:
    try:
        return _digest(first) == _digest(second)
    except Exception:  # the first could be pickled, so the second is something else
        return False


def _digest(value: Any) -> bytes:
    _Canonical(file := io.BytesIO()).dump(value)
    return hashlib.sha256(file.getbuffer()).digest()


class _Canonical(Sender):
    """Pickles equal values alike, whatever their addresses and the order of their sets."""

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return hash(value)
        if kind is set or kind is frozenset:
            return hash(frozenset(map(_digest, value)))
        if issubclass(kind, torch.Tensor):
            data = value.detach().to_dense().contiguous().view(-1).view(torch.uint8).numpy()
            return hash((value.dtype, value.shape, data.tobytes()))
        if issubclass(kind, np.ndarray) and not value.dtype.hasobject:
            return hash((value.dtype, value.shape, value.tobytes()))
        return 0 if str(kind.__module__).startswith("multiprocessing.") else None
