"""Pickling an object as torch would, with every storage tagged `cpu`, cut to what is used, and checked for loading."""

from __future__ import annotations

import collections
import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchferry import _torch
from torchferry._files.explaining import with_cure
from torchferry.checkpoint.disk import raw
from torchferry.checkpoint.pickling import allowlist, depth, rebuild, reductions
from torchferry.checkpoint.pickling.rebuild import CPU, Builder, Stored
from torchferry.checkpoint.pickling.reductions import StorageOf
from torchferry.checkpoint.pickling.storages import Entry, Storages
from torchferry.checkpoint.pickling.unpickler import Unpickler
from torchferry.errors import CheckpointError, UnsafeCheckpointError, UnsavableError, UnsupportedCheckpointError
from torchferry.tensors import aliasing, nests

_FAILURES = (CheckpointError, pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError)
_STORAGE_CLASSES = {dtype: getattr(torch, name) for name, dtype in rebuild.STORAGE_TYPES.items()}
_utils = _torch.TORCH._utils
# pickle writes b"" as a call of `bytes`, which torch's weights_only loader refuses. These instructions make it as
# other byte strings are made, and store it in the first slot of the memo.
_EMPTY_BYTES = b"c_codecs\nencode\nX\x00\x00\x00\x00X\x06\x00\x00\x00latin1\x86Rq\x00"


class Pickled(NamedTuple):
    data: bytes
    entries: list[Entry]


def pickle_object(obj: Any, allowed: allowlist.AllowedNames) -> Pickled:
    try:
        return _pickle(obj, allowed)
    except _FAILURES as error:
        if _torch.is_out_of_memory(error):
            raise
        path, cause = _locate_failure(obj, allowed, error)
        reason, cure = str(cause), cause.cure if isinstance(cause, CheckpointError) else ""
        if isinstance(cause, UnsafeCheckpointError) and cause.name:
            cure = f"Store plain data or a state dict, or pass allow=[{cause.name!r}] to both save and load"
            reason = f"it needs {cause.name}, which torchferry.load would refuse to run. {cure}"
        elif isinstance(cause, RecursionError):
            reason = depth.TOO_DEEP
        key = nests.path_text(path[:12])
        raise UnsavableError(f"cannot store {key}: {reason}", keys=(key,) if path else (), cure=cure) from None


def _pickle(obj: Any, allowed: allowlist.AllowedNames) -> Pickled:
    try:
        depth.check_depth(obj)
    except CheckpointError:
        raise with_cure(UnsavableError, depth.TOO_DEEP, "Flatten it") from None
    pickler = _Pickler(Storages(), allowed, {})
    data = pickler.run(obj)
    if pickler.storages.need_packing or pickler.names_bytes:  # neither is known before a first pass
        spell_empty_bytes = pickler.names_bytes
        pickler = _Pickler(pickler.storages.packed(), allowed, pickler.reduced)
        data = pickler.run(obj, spell_empty_bytes)
    pickled = Pickled(data, pickler.storages.entries)
    if pickler.may_be_refused:
        try:
            _try_loading(pickled, Builder(None), allowed)
        except UnsupportedCheckpointError:  # an allowed class may need its tensors' values, so copy them this time
            _try_loading(pickled, Builder(CPU), allowed)
    return pickled


def _try_loading(pickled: Pickled, builder: Builder, allowed: allowlist.AllowedNames) -> None:
    """Load a pickle that was just made, so that saving refuses whatever loading would."""
    found: dict[str, Stored] = {}

    def find_storage(key: str, dtype: torch.dtype, count: int, tag: str) -> Stored:
        entry = pickled.entries[int(key)]

        def fill(memory: memoryview) -> bool:
            host = entry.gather().cpu()
            memory[:] = entry.padded(raw.memory_of(host))
            return True

        return found.setdefault(key, Stored(dtype, entry.nbytes, tag, fill))

    Unpickler(io.BytesIO(pickled.data), builder, find_storage, allowed).read_object()


def _locate_failure(obj: Any, allowed: allowlist.AllowedNames, error: Exception) -> tuple[nests.Path, Exception]:
    """Find the innermost value that cannot be pickled by itself. Returns its path and its error."""
    path: nests.Path = ()
    seen = {id(obj)}
    while len(path) < 12:
        for step, value in nests.children(obj) or ():
            if type(value) in nests.ATOMS or id(value) in seen:
                continue
            seen.add(id(value))
            try:
                _pickle(value, allowed)
            except _FAILURES as failure:
                obj, path, error = value, (*path, step), failure
                break
        else:
            break
    return path, error


class _Reference(tuple[Any, ...]):
    """A storage, as torch names it in a pickle."""

    __slots__ = ()


_STORAGE_KINDS = frozenset({_Reference, *_torch.TORCH._storage_classes})


class _NoHooks:
    """Pickles as an empty OrderedDict, in less time than one does. Each tensor must get its own."""

    __slots__ = ()


class _Pickler(pickle.Pickler):
    def __init__(self, storages: Storages, allowed: allowlist.AllowedNames, reduced: dict[int, Any]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=2)
        self.storages, self._allowed = storages, allowed
        self.reduced = reduced  # a reduction makes new tensors each time, so a second pass reuses the first's
        self.may_be_refused = self.names_bytes = False
        self._geometries: dict[tuple[int, ...], tuple[int, ...]] = {}

    def run(self, obj: Any, spell_empty_bytes: bool = False) -> bytes:
        if spell_empty_bytes:
            self.memo = {id(b""): (0, b"")}
        self.dump(obj)
        data = self._file.getvalue()
        return data[:2] + _EMPTY_BYTES + data[2:] if spell_empty_bytes else data

    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        """Return torch's reference for a storage, or else None. pickle calls this for every value, so keep it fast."""
        if type(obj) not in _STORAGE_KINDS:
            return None
        return tuple(obj if type(obj) is _Reference else self._resolved(obj, reductions.with_storages_marked))

    def reducer_override(self, obj: Any) -> Any:
        """Reduce tensors, and note what may not load. pickle skips this for numbers, strings and containers."""
        kind = type(obj)
        if kind is _NoHooks:
            return collections.OrderedDict, ()
        if kind is torch.Tensor and not obj.__dict__ and aliasing.is_dense(obj):
            return self._dense(obj)
        if isinstance(obj, torch.Tensor):
            self.may_be_refused |= kind not in _torch.PLAIN_TENSORS or bool(vars(obj))
            return self._resolved(obj, lambda tensor: reductions.reduce_tensor(tensor, self._allowed))
        self.names_bytes |= obj is bytes
        # Spare the trial load where possible: it takes several times as long as pickling.
        self.may_be_refused = self.may_be_refused or not (id(obj) in _NAMED_BY_US or allowlist.is_plain_data(obj))
        return NotImplemented

    def _dense(self, tensor: torch.Tensor) -> tuple[Any, tuple[Any, ...]]:
        entry, offset, stride = self.storages.slot_of(tensor)
        dtype, shape, once = tensor.dtype, tuple(tensor.shape), self._geometries.setdefault
        arguments = self._reference(entry, dtype), offset, once(shape, shape), once(stride, stride)
        if dtype in _STORAGE_CLASSES:
            return _utils._rebuild_tensor_v2, (*arguments, tensor.requires_grad, _NoHooks())
        return _utils._rebuild_tensor_v3, (*arguments, tensor.requires_grad, _NoHooks(), dtype)

    def _resolved(self, obj: Any, reduce: Callable[[Any], Any]) -> Any:
        """Return `reduce(obj)`, with each storage in it replaced by its place in the file."""

        def resolve(value: Any) -> Any:
            if type(value) is StorageOf:
                return self._reference(self.storages.slot_of(value.whole).entry, value.dtype)
            if type(value) is reductions.ArgumentsOf:
                return self._dense(value.tensor)[1]
            return tuple(map(resolve, value)) if type(value) is tuple else value

        if id(obj) not in self.reduced:
            self.reduced[id(obj)] = obj, reduce(obj)
        return resolve(self.reduced[id(obj)][1])

    def _reference(self, entry: int, dtype: torch.dtype) -> _Reference:
        kind, nbytes = _STORAGE_CLASSES.get(dtype), self.storages.entries[entry].nbytes
        count = nbytes // rebuild.width_of(dtype) if kind else nbytes
        return _Reference(("storage", kind or _torch.TORCH.UntypedStorage, str(entry), "cpu", count))


_NAMED_BY_US = {
    *map(id, _STORAGE_CLASSES.values()),
    *(id(getattr(_utils, name, None)) for name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")),
}
