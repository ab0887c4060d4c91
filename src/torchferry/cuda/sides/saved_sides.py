"""A tensor keeps its side in a file, in a pickle, and in another process.

A file tags each storage with the real device, so that plain torch opens it. Each side has a string of its own for that
tag, and pickle keeps strings apart by identity. So one short list tells the sides: that of each tag, in the order in
which they first appear. It is a record in the zip format, an entry in the older one's description of the system, and
an extra file in TorchScript's and in an exported program's. torch reads none of them.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import pickle
import pickletools
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides

_RECORD = "gpu_indices"
_HEADERS = 3  # the pickles that start a file in the older format
_MOST_BYTES = 1024


class _File(threading.local):
    tags: dict[int, int | None] | None = None  # while one is saved: for each tag, by its id, a GPU's index or None
    listed: list[int | None] | None = None  # of the one that is being read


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


def _sides_saved_by(save: Function, *args: Any, **kwargs: Any) -> str:
    """Save, and return the list of sides."""
    outer, _file.tags = _file.tags, {}
    try:
        save(*args, **kwargs)
        return _sides_so_far()
    finally:
        _file.tags = outer


def _sides_so_far() -> str:
    """Return the list of sides of the file that is being saved. It is empty if there is nothing of a GPU's."""
    indices = list((_file.tags or {}).values())
    return json.dumps(indices) if any(index is not None for index in indices) else ""


def _make_save(original: Function) -> Function:
    def save(obj: Any, zip_file: Any, *args: Any, **kwargs: Any) -> None:
        if listed := _sides_saved_by(original, obj, zip_file, *args, **kwargs):
            zip_file.write_record(_RECORD, listed, len(listed))

    return save


class _HeldBack:
    """A file in the older format, whose pickles wait until all tags are known. torch then flushes it."""

    def __init__(self, file: Any, protocol: int) -> None:
        self._file, self._protocol, self._waiting = file, protocol, io.BytesIO()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, data: Any) -> Any:
        return (self._file if self._waiting.closed else self._waiting).write(data)

    def flush(self) -> None:
        if not self._waiting.closed:
            with self._waiting as pickles:
                pickles.seek(0)
                if listed := _sides_so_far():
                    magic, version, system = (pickle.load(pickles) for _ in range(_HEADERS))
                    for header in (magic, version, {**system, _RECORD: listed}):
                        self._file.write(pickle.dumps(header, self._protocol))
                self._file.write(pickles.read())
        self._file.flush()


def _make_legacy_save(original: Function) -> Function:
    def save(obj: Any, f: Any, pickle_module: Any, pickle_protocol: int) -> None:
        _sides_saved_by(original, obj, _HeldBack(f, pickle_protocol), pickle_module, pickle_protocol)

    return save


def _make_load(original: Function) -> Function:
    def load(zip_file: Any, *args: Any, **kwargs: Any) -> Any:
        _file.listed = json.loads(zip_file.get_record(_RECORD)) if _RECORD in zip_file.get_all_records() else None
        return original(zip_file, *args, **kwargs)

    return load


def _make_legacy_load(original: Function) -> Function:
    def load(f: Any, *args: Any, **kwargs: Any) -> Any:
        start, texts = f.tell(), []
        headers = io.BytesIO(f.read(_MOST_BYTES))
        f.seek(start)
        with contextlib.suppress(ValueError):  # it is no such file, as torch will say
            texts = [arg for _ in range(_HEADERS) for _, arg, _ in pickletools.genops(headers) if isinstance(arg, str)]
        _file.listed = json.loads(texts[-1]) if texts[-2:-1] == [_RECORD] else None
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


def as_an_extra_file(named: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """Return the file that tells the sides of a module's tensors, for an archive that C++ or export writes."""
    places = {name: sides.of(value) for name, value in named if isinstance(value, torch.Tensor)}
    indices = {name: sides.index_of(side) for name, side in places.items() if sides.is_gpu(side)}
    return {_RECORD: json.dumps(indices)} if indices else {}


@contextlib.contextmanager
def reading_extra_files(wanted: dict[str, Any] | None) -> Iterator[tuple[dict[str, Any], dict[str, int]]]:
    """Yield the extra files for a reader to fill. Afterwards, the second has the GPU's index for each tensor's name."""
    files, indices = {**(wanted or {}), _RECORD: ""}, dict[str, int]()
    yield files, indices
    indices.update(json.loads(files.pop(_RECORD) or "{}"))
    if wanted is not None:
        wanted.update(files)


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
