"""Pickling an object as torch would, with every storage tagged `cpu`, cut to what is used, and checked for loading."""

from __future__ import annotations

import codecs
import collections
import io
import json
import pickle
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torchferry import _torch
from torchferry._files.explaining import with_cure
from torchferry.checkpoint import allowlist, rebuild
from torchferry.checkpoint.rebuild import Builder, Stored
from torchferry.checkpoint.unpickler import Unpickler, check_depth
from torchferry.errors import CheckpointError, UnsafeCheckpointError, UnsavableError
from torchferry.tensors import aliasing, nests

_PythonPickler: Any = pickle._Pickler
_STORAGE_NAMES = {dtype: name for name, dtype in rebuild.STORAGE_TYPES.items()}
_utils = _torch.TORCH._utils


class Entry(NamedTuple):
    """One `data/N`. `gather` returns its storage or tensor, and is called late to hold only one copy at a time."""

    nbytes: int
    gather: Callable[[], Any]
    comment: bytes = b""


class Pickled(NamedTuple):
    data: bytes
    entries: list[Entry]


class _Slot(NamedTuple):
    entry: int
    offset: int
    stride: tuple[int, ...]


class _Quantized(NamedTuple):
    """Stands for a quantized tensor's storage among the arguments that rebuild it."""

    integers: torch.Tensor
    dtype: torch.dtype


class _DenseArguments(NamedTuple):
    """Stands for the arguments that rebuild a dense tensor."""

    tensor: torch.Tensor


def pickle_object(obj: Any, allowed: allowlist.AllowedNames) -> Pickled:
    try:
        return _pickle(obj, allowed)
    except _FAILURES as error:
        path, cause = _locate_failure(obj, allowed, error)
        reason, cure = str(cause), cause.cure if isinstance(cause, CheckpointError) else ""
        if isinstance(cause, UnsafeCheckpointError) and cause.name:
            cure = f"Store plain data or a state dict, or pass allow=[{cause.name!r}] to both save and load"
            reason = f"it needs {cause.name}, which torchferry.load would refuse to run. {cure}"
        elif isinstance(cause, RecursionError):
            reason = allowlist.TOO_DEEP
        key = nests.path_text(path[:12])
        raise UnsavableError(f"cannot store {key}: {reason}", keys=(key,) if path else (), cure=cure) from None


_FAILURES = (CheckpointError, pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError)


def _pickle(obj: Any, allowed: allowlist.AllowedNames) -> Pickled:
    check_depth(obj)
    pickler = _Pickler({}, [])
    data = pickler.run(obj)
    if pickler.needs_packing:  # which tensors share a storage is known only now
        slots, entries = _pack(pickler.dense)
        pickler = _Pickler(slots, entries, pickler.reductions)
        data = pickler.run(obj)
    if pickler.has_other_objects:
        # Load the pickle without its tensor data, so that saving refuses whatever loading would.
        def stand_in(key: str, dtype: torch.dtype, count: int, tag: str) -> Stored:
            return Stored(dtype, count * rebuild.width_of(dtype), tag, lambda memory: True)

        Unpickler(io.BytesIO(data), Builder(None), stand_in, allowed).read_object()
    return Pickled(data, pickler.entries)


def _locate_failure(obj: Any, allowed: allowlist.AllowedNames, error: Exception) -> tuple[nests.Path, Exception]:
    """Find the innermost value that cannot be pickled by itself. Returns its path and its error."""
    path: nests.Path = ()
    seen = {id(obj)}
    while len(path) < 12:
        for step, value in nests.children(obj) or ():
            if id(value) not in seen and (failure := _failure_of(value, allowed)):
                obj, path, error = value, (*path, step), failure
                seen.add(id(value))
                break
        else:
            break
    return path, error


def _failure_of(obj: Any, allowed: allowlist.AllowedNames) -> Exception | None:
    try:
        _pickle(obj, allowed)
    except _FAILURES as error:
        return error
    return None


def _pack(dense: list[torch.Tensor]) -> tuple[dict[int, _Slot], list[Entry]]:
    slots: dict[int, _Slot] = {}
    entries: list[Entry] = []
    for group in aliasing.alias_groups(dense):
        plain = [view for view in group if not (view.is_conj() or view.is_neg())]
        shared = len(entries)
        if plain or len(group) > 1:
            packing = aliasing.Packing(group)
            widest = max(view.element_size() for view in group)
            entries.append(Entry(packing.nbytes + -packing.nbytes % widest, packing.gather))
        for view in group:
            if plain and view.dtype is plain[0].dtype and not (view.is_conj() or view.is_neg()):
                slots[id(view)] = _Slot(shared, *packing.placements[id(view)])
                continue
            # Older torch cannot load conj or neg views, or one storage under two types. Write a plain copy for it,
            # and a note from which our loader rebuilds the view.
            note = {}
            if len(group) > 1:
                offset, stride = packing.placements[id(view)]
                note = {"of": shared, "offset": offset, "stride": stride, "conj": view.is_conj(), "neg": view.is_neg()}
            slots[id(view)] = _Slot(len(entries), 0, aliasing.contiguous_strides(view.shape))
            copy = lambda view=view: resolved(view)  # noqa: E731
            entries.append(Entry(view.numel() * view.element_size(), copy, json.dumps(note).encode() if note else b""))
    return slots, entries


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's values, in order, on the CPU."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def _integer(value: int) -> bytes:
    if value < 256:
        return pickle.BININT1 + bytes([value])
    return pickle.BININT + struct.pack("<i", value) if value < 2**31 else pickle.LONG1 + struct.pack("<Bq", 8, value)


def _text(value: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(value)) + value.encode()


def _integers(values: Any) -> bytes:
    return pickle.MARK + b"".join(map(_integer, values)) + pickle.TUPLE


class _Pickler(_PythonPickler):  # type: ignore[misc]
    """Dense tensors are written as ready-made instructions, which is several times faster than reducing each."""

    def __init__(self, slots: dict[int, _Slot], entries: list[Entry], reductions: dict[int, Any] | None = None) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=2)
        self.entries = entries
        self.dense: list[torch.Tensor] = []
        # Reductions make new tensors each time, so a second pass reuses the first's.
        self.reductions = {} if reductions is None else reductions
        self.needs_packing = self.has_other_objects = False
        self._slots = slots
        self._whole: dict[int, tuple[int, torch.dtype]] = {}
        self._names: dict[bytes, bytes] = {}
        self._tails: dict[Any, bytes] = {}

    def run(self, obj: Any) -> bytes:
        self.dump(obj)
        return self._file.getvalue()

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if type(obj) is _Quantized:
            self.write(self._storage_reference(self._slot_of(obj.integers).entry, obj.dtype))
        elif type(obj) is _DenseArguments:
            self.write(self._dense_arguments(obj.tensor))
        elif type(obj) is bytes and not obj:  # torch's weights_only loader rejects pickle's encoding of b""
            self.save_reduce(codecs.encode, ("", "latin1"))
        elif not isinstance(obj, torch.Tensor) or id(obj) in self.memo:
            super().save(obj, save_persistent_id)
        elif type(obj) is torch.Tensor and not obj.__dict__ and aliasing.is_dense(obj):
            function = self._memoized(
                b"ctorch._utils\n_rebuild_tensor_v%d\n" % (2 if obj.dtype in _STORAGE_NAMES else 3)
            )
            self.write(function + self._dense_arguments(obj) + pickle.REDUCE)
            self.memoize(obj)
        else:
            if id(obj) not in self.reductions:
                self.reductions[id(obj)] = obj, _reduce_tensor(obj)
            self.has_other_objects |= type(obj) not in (torch.Tensor, torch.nn.Parameter)
            self.save_reduce(*self.reductions[id(obj)][1], obj=obj)

    def save_global(self, obj: Any, name: str | None = None) -> None:
        is_ours = obj is collections.OrderedDict or obj is _utils._rebuild_parameter
        self.has_other_objects |= not is_ours
        super().save_global(obj, name)

    dispatch = {**_PythonPickler.dispatch, type(pickle_object): save_global}  # noqa: RUF012

    def _memoized(self, instructions: bytes) -> bytes:
        """Return the instructions the first time, and a reference to pickle's memo afterwards."""
        if instructions in self._names:
            return self._names[instructions]
        number = len(self.memo)
        self.memo[instructions] = number, None
        self._names[instructions] = self.get(number)
        return instructions + self.put(number)

    def _slot_of(self, tensor: torch.Tensor) -> _Slot:
        if slot := self._slots.get(id(tensor)):
            return slot
        self.dense.append(tensor)
        storage = _torch.untyped_storage(tensor)
        nbytes = storage.nbytes()
        known = self._whole.get(storage._cdata)
        if known is None:
            known = self._whole[storage._cdata] = len(self.entries), tensor.dtype
            self.entries.append(Entry(nbytes, lambda: storage))
            self.needs_packing |= tensor.numel() * tensor.element_size() != nbytes or not tensor.is_contiguous()
        self.needs_packing |= known[1] is not tensor.dtype or tensor.is_conj() or tensor.is_neg()
        return _Slot(known[0], int(tensor.storage_offset()), tensor.stride())

    def _storage_reference(self, entry: int, dtype: torch.dtype) -> bytes:
        name = _STORAGE_NAMES.get(dtype)
        kind = b"ctorch\n%s\n" % name.encode() if name else b"ctorch.storage\nUntypedStorage\n"
        count = self.entries[entry].nbytes // (rebuild.width_of(dtype) if name else 1)
        parts = self._memoized(_STORAGE), self._memoized(kind), _text(str(entry)), self._memoized(_CPU), _integer(count)
        return pickle.MARK + b"".join(parts) + pickle.TUPLE + pickle.BINPERSID

    def _dense_arguments(self, tensor: torch.Tensor) -> bytes:
        slot, dtype = self._slot_of(tensor), tensor.dtype
        is_classic = dtype in _STORAGE_NAMES
        head = pickle.MARK + self._storage_reference(slot.entry, dtype)
        shape = slot.offset, tensor.shape, slot.stride, tensor.requires_grad
        if shape not in self._tails:
            flag = pickle.NEWTRUE if tensor.requires_grad else pickle.NEWFALSE
            self._tails[shape] = _integer(slot.offset) + _integers(tensor.shape) + _integers(slot.stride) + flag
        hooks = self._memoized(b"ccollections\nOrderedDict\n") + pickle.EMPTY_TUPLE + pickle.REDUCE
        named_type = b"" if is_classic else self._memoized(b"ctorch\n%s\n" % _torch.dtype_name(dtype).encode())
        return head + self._tails[shape] + hooks + named_type + pickle.TUPLE


_STORAGE, _CPU = _text("storage"), _text("cpu")


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Any, tuple[Any, ...]]:
    """The function and arguments that rebuild any other kind of tensor from plain dense ones."""
    kind, state = type(tensor), dict(vars(tensor))
    if _torch.is_dtensor(tensor):
        raise with_cure(
            UnsavableError, "it is a DTensor", "Use torchferry.Checkpoints, or gather it with `.full_tensor()`"
        )
    if aliasing.is_lazy(tensor):
        raise with_cure(
            UnsavableError, "it belongs to a lazy module that has not run yet", "Run one forward pass first"
        )
    if aliasing.wraps_other_tensors(kind) or getattr(tensor, "is_nested", False) or tensor.is_mkldnn:
        raise with_cure(
            UnsavableError, f"it is a special kind of tensor ({kind.__name__})", "Convert it to plain tensors first"
        )
    with torch._C.DisableTorchFunction():
        bare = tensor.detach()
    hooks: Any = collections.OrderedDict()
    reduced: tuple[Any, Any]
    if kind is torch.nn.Parameter:
        reduced = _utils._rebuild_parameter, (bare, tensor.requires_grad, hooks)
    elif tensor.is_meta:
        reduced = (
            _utils._rebuild_meta_tensor_no_storage,
            (bare.dtype, tuple(bare.shape), bare.stride(), tensor.requires_grad),
        )
    elif tensor.is_quantized:
        reduced = _utils._rebuild_qtensor, (*_quantized_parts(bare), False, hooks)
    elif tensor.layout is not torch.strided:
        reduced = _utils._rebuild_sparse_tensor, (tensor.layout, tuple(_sparse_parts(bare)))
        state.update({"requires_grad": True} if tensor.requires_grad else {})
    else:
        reduced = _utils._rebuild_tensor_v2, _DenseArguments(bare.requires_grad_(tensor.requires_grad))
        if bare.dtype not in _STORAGE_NAMES:
            reduced = _utils._rebuild_tensor_v3, reduced[1]
    if kind in (torch.Tensor, torch.nn.Parameter) and not state:
        return reduced
    return _torch.TORCH._tensor._rebuild_from_type_v2, (reduced[0], kind, reduced[1], state)


def _sparse_parts(tensor: torch.Tensor) -> Iterator[Any]:
    if tensor.layout is torch.sparse_coo:
        yield from (tensor._indices(), tensor._values(), tensor.shape)
        yield from [True] if tensor.is_coalesced() and _torch.VERSION >= (2, 1) else ()
        return
    by_rows = str(tensor.layout).endswith("r")
    yield from (
        (tensor.crow_indices(), tensor.col_indices()) if by_rows else (tensor.ccol_indices(), tensor.row_indices())
    )
    yield from (tensor.values(), tensor.shape)


def _quantized_parts(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.dtype not in rebuild.QUANTIZED_AS:
        raise with_cure(UnsavableError, f"{tensor.dtype} packs several values to a byte", "Dequantize it first")
    integers = tensor.int_repr().contiguous()
    scheme: tuple[Any, ...]
    if tensor.qscheme() == torch.per_tensor_affine:
        scheme = torch.per_tensor_affine, tensor.q_scale(), tensor.q_zero_point()
    else:
        scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        scheme = torch.per_channel_affine, scales, zero_points, tensor.q_per_channel_axis()
    return _Quantized(integers, tensor.dtype), 0, tuple(tensor.shape), integers.stride(), scheme
