"""A tensor keeps its side in a file, in a pickle, and in another process.

A file tags each storage with the real device, so that plain torch opens it. Each side has a string of its own for that
tag, and pickle keeps strings apart by identity. So one short list tells the sides: that of each tag, in the order in
which they first appear. It is a record in the zip format, and a last line in the older one. torch reads neither.
"""

from __future__ import annotations

import functools
import json
import os
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.findings import callsite

_RECORD = "gpu_indices"
_LAST_LINE = b"\n" + _RECORD.encode()
_MOST_BYTES = 1024


class _File(threading.local):
    tags: dict[int, int | None] | None = None  # while one is saved: for each tag, by its id, a GPU's index or None
    listed: list[int | None] | None = None  # of the one that is being read
    is_for_a_pickle = False


_file = _File()


def install(patches: Patches, is_mps_shown: Callable[[], bool]) -> None:
    module: Any = torch.serialization
    wrap_method(patches, module, "location_tag", _make_tag)
    wrap_method(patches, module, "_save", _make_save)
    wrap_method(patches, module, "_legacy_save", _make_legacy_save)
    wrap_method(patches, module, "_load", _make_load)
    wrap_method(patches, module, "_legacy_load", _make_legacy_load)
    for owner in (torch, module):
        wrap_method(patches, owner, "load", _make_forgetting, Stage.REDIRECT)
    wrap_method(patches, module, "_get_restore_location", functools.partial(_make_restoring, is_mps_shown))
    for name in ("_StorageBase", "TypedStorage", "_TypedStorage"):
        wrap_method(patches, getattr(_torch.TORCH.storage, name, None), "__reduce__", _make_reduce)
    patches.set(ForkingPickler, "reducer_override", _reduce_for_a_process)


def _make_tag(original: Function) -> Function:
    def location_tag(storage: Any) -> str:
        tag = original(storage)
        if _file.tags is not None:
            side = sides.of_storage(storage)
            tag = sides.name_for(side if sides.is_side(side) else sides.HOST, tag)
            _file.tags.setdefault(id(tag), sides.index_of(side) if sides.is_gpu(side) else None)
        return tag

    return location_tag


def _sides_saved_by(save: Function, *args: Any, **kwargs: Any) -> bytes:
    """Save, and return the list of sides. It is empty if there is nothing of a GPU's."""
    tags: dict[int, int | None] = {}
    outer, _file.tags = _file.tags, tags
    try:
        save(*args, **kwargs)
    finally:
        _file.tags = outer
    return json.dumps(list(tags.values())).encode() if any(index is not None for index in tags.values()) else b""


def _make_save(original: Function) -> Function:
    def save(obj: Any, zip_file: Any, *args: Any, **kwargs: Any) -> None:
        if listed := _sides_saved_by(original, obj, zip_file, *args, **kwargs):
            zip_file.write_record(_RECORD, listed.decode(), len(listed))

    return save


def _make_legacy_save(original: Function) -> Function:
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        listed = _sides_saved_by(original, obj, f, *args, **kwargs)
        # Into a file that the script opened, it may go on to save more, which a line in between would spoil.
        saving = callsite.caller()
        if listed and saving and (saving.f_locals.get("f") is not f or _file.is_for_a_pickle):
            f.write(_LAST_LINE + listed)

    return save


def _make_reduce(original: Function) -> Function:
    """Keep the side of a storage that `pickle` stores, as the bytes of a file in the older format."""

    def reduce(storage: Any) -> Any:
        _file.is_for_a_pickle = True
        try:
            return original(storage)
        finally:
            _file.is_for_a_pickle = False

    return reduce


def _make_load(original: Function) -> Function:
    def load(zip_file: Any, *args: Any, **kwargs: Any) -> Any:
        _file.listed = json.loads(zip_file.get_record(_RECORD)) if _RECORD in zip_file.get_all_records() else None
        return original(zip_file, *args, **kwargs)

    return load


def _make_legacy_load(original: Function) -> Function:
    def load(f: Any, *args: Any, **kwargs: Any) -> Any:
        start = f.tell()
        f.seek(max(start, f.seek(0, os.SEEK_END) - _MOST_BYTES))
        _, has_a_list, listed = f.read().rpartition(_LAST_LINE)
        f.seek(start)
        _file.listed = json.loads(listed) if has_a_list else None
        return original(f, *args, **kwargs)

    return load


def _make_forgetting(original: Function) -> Function:
    """Keep the list of sides for the whole of `torch.load`, which may read the file again with our own reader."""

    def load(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            _file.listed = None

    return load


def _make_restoring(is_mps_shown: Callable[[], bool], original: Function) -> Function:
    def get_restore_location(map_location: Any) -> Function:
        restore, listed = original(map_location), iter(_file.listed or ())
        places: dict[int, tuple[str, int | None]] = {}  # holding each tag keeps its id unique

        def restore_location(storage: Any, tag: str) -> Any:
            if id(tag) not in places:
                places[id(tag)] = tag, next(listed, None)
            index = places[id(tag)][1]
            return restore(storage, tag if index is None else "mps:0" if is_mps_shown() else f"cuda:{index}")

        return restore_location

    return get_restore_location


def _reduce_for_a_process(pickler: Any, value: Any) -> Any:
    if sides.is_gpu(value):
        return _gpu, (sides.real_type(value), sides.as_cuda(value))
    if type(value) in _torch.PLAIN_TENSORS and sides.is_gpu(side := sides.of(value)):
        return _arrive, (side, *ForkingPickler._extra_reducers[type(value)](value))  # type: ignore[attr-defined]
    return NotImplemented


def _gpu(kind: str, on_cuda: torch.device) -> torch.device:
    return sides.gpu(kind, on_cuda.index)


def _arrive(side: torch.device, rebuild: Function, arguments: Any) -> torch.Tensor:
    return sides.mark(side, rebuild(*arguments))
