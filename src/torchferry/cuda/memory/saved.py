"""The tensors that autograd keeps for the backward pass: finding them, and moving their memory to disk and back.

Each is put in a `Box`, through hooks that are added after it was saved. A storage that only boxes hold is written out
whole, so its tensors come back with their strides, and still share their memory.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda.memory.disk import Disk, Place

_SMALLEST = 2**13  # below this, a box and a write cost as much as they save
_RAW = "_raw_saved_"
_raw: Any = _torch.C._VariableFunctions
_below_transforms: Any = getattr(_torch.C, "_DisableFuncTorch", None)
_func: Any = getattr(_torch.C, "_functorch", None)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Keep our own handling of tensors from the script's modes."""
    with _torch.C.DisableTorchFunction(), _torch.without_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
        yield


class Block:
    """One storage, in memory or on disk."""

    def __init__(self, storage: Any) -> None:
        storage._torchferry_block = weakref.ref(self)
        self.storage, self.size = storage, storage.nbytes()
        self.boxes: weakref.WeakSet[Box] = weakref.WeakSet()
        self.place: Place | None = None
        self.last_use = -1  # in the forward pass; the backward pass needs the earliest last
        self.lock = threading.RLock()

    def evict(self, disk: Disk) -> int:
        """Move it to disk if only its boxes hold it. Returns the bytes that this frees."""
        with self.lock, _below_transforms():
            holders = _torch.C._storage_Use_Count(self.storage._cdata) - 1  # one is `self.storage`
            is_its_own = self.storage.resizable() and self.storage.nbytes() == self.size  # and not numpy's or FSDP's
            if self.place or holders != len(self.boxes) or not is_its_own:
                return 0
            self.place = disk.write(self.storage)
            self._move_to(self._new_storage(0))
            return self.size

    def load(self) -> None:
        if self.place:
            self.place.read_into(storage := self._new_storage(self.size))
            self._move_to(storage)
            self.place = None

    def _new_storage(self, size: int) -> Any:
        """Return a storage on the same side. MPS's cannot be resized."""
        storage = _raw.empty(size, dtype=torch.uint8, device=self.storage.device).untyped_storage()
        vars(storage).update(vars(self.storage))
        return storage

    def _move_to(self, storage: Any) -> None:
        for box in list(self.boxes):
            view = _raw.empty(0, dtype=box.tensor.dtype, device=storage.device)
            _torch.C._TensorBase.set_(view, storage, *(box.geometry if storage.nbytes() else ()))
            _torch.C._set_conj(view, box.tensor.is_conj())
            _torch.C._set_neg(view, box.tensor.is_neg())
            box.tensor.data = view  # which keeps its count of versions
        self.storage = storage


class Box:
    """What autograd holds in place of a saved tensor."""

    __slots__ = ("__weakref__", "block", "geometry", "tensor", "version", "wrappers")

    def __init__(self, tensor: torch.Tensor, version: int | None = None) -> None:
        self.tensor, self.version = tensor, version
        self.block: Block | None = None
        self.wrappers: list[tuple[torch.Tensor, int | None]] = []

    def join(self, block: Block, plain: torch.Tensor) -> None:
        """Hold the tensor through an alias that nothing else has. `plain` is it without `torch.func`'s layers."""
        while _torch.is_wrapped_by_func(self.tensor):
            level = _func.maybe_get_level(self.tensor)
            if _func.is_batchedtensor(self.tensor):
                batch_dim = _func.maybe_get_bdim(self.tensor)
                self.wrappers.append((_func._add_batch_dim(_raw.empty(1, device=plain.device), 0, level), batch_dim))
            elif not _func.is_dead_tensor_wrapper(self.tensor):
                # An empty tensor of the same level tells later whether that transform is still running.
                self.wrappers.append((_func._wrap_for_grad(_raw.empty(0, device=plain.device), level), None))
            self.tensor = _func.get_unwrapped(self.tensor)
        self.tensor, self.block = plain.detach(), block
        self.geometry = plain.storage_offset(), plain.shape, plain.stride()
        block.boxes.add(self)

    def open(self) -> torch.Tensor:
        if self.block is None:
            return self.tensor
        with unseen(), self.block.lock, _below_transforms():
            if self.version not in (None, self.tensor._version):  # autograd does not check what hooks hold
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"[{self.tensor.dtype} {list(self.tensor.shape)}] is at version {self.tensor._version}; "
                    f"expected version {self.version} instead."
                )
            self.block.load()
            tensor = self.tensor.detach()
            for witness, batch_dim in reversed(self.wrappers):
                level = _func.maybe_get_level(witness)
                if batch_dim is not None:
                    tensor = _func._add_batch_dim(tensor, batch_dim, level)
                elif not _func.is_dead_tensor_wrapper(witness):
                    tensor = _func._wrap_for_grad(tensor, level)
        return tensor


class Activations:
    """The saved tensors that have been found so far. Call its methods under `unseen`."""

    def __init__(self) -> None:
        self.disk = Disk()
        self.blocks: weakref.WeakSet[Block] = weakref.WeakSet()

    def take_in(self, node: Any) -> list[Block]:
        """Box what a node has saved, and return the blocks that it needs."""
        blocks = []
        for name in _saved_names(node.__class__) if _release.SHOWS_SAVED_TENSORS else ():
            with contextlib.suppress(RuntimeError):  # it is freed or was modified, which the backward pass will say
                entries = getattr(node, name)
                entries = [entry for entry in (entries if type(entries) is tuple else [entries]) if entry is not None]
                if not any(entry.unpack_hook for entry in entries):
                    _check_versions(node, name)
                blocks += self._take_in(entries, node._sequence_nr())
        return blocks

    def take_in_everything(self) -> None:
        """Box what every graph in the process has saved. This takes tens of milliseconds."""
        frame = getattr(sys.modules.get("torch.utils.checkpoint"), "_CheckpointFrame", ())
        found = live_objects((torch.Tensor, frame))
        for node in nodes_behind(each for each in found if isinstance(each, torch.Tensor)):
            self.take_in(node)
        for each in found if frame and _release.SHOWS_SAVED_TENSORS else ():
            for entry in getattr(each, "saved_args", ()) if isinstance(each, frame) else ():
                with contextlib.suppress(RuntimeError):
                    if isinstance(entry, _torch.C._autograd.SavedTensor):
                        if not entry.unpack_hook:
                            entry.unpack()  # which checks its version
                        self._take_in([entry], 0)

    def evict(self, size: int, spared: Iterable[Block] = ()) -> int:
        """Move blocks to disk, those needed last first, until `size` bytes are free. Returns the bytes freed."""
        freed = 0
        for block in sorted(set(self.blocks) - set(spared), key=lambda block: block.last_use):
            if freed >= size:
                break
            freed += block.evict(self.disk)
        return freed

    def _take_in(self, entries: list[Any], position: int) -> list[Block]:
        blocks = []
        for entry in entries:
            if entry.unpack_hook is None and self._is_worth_a_box(entry.data):
                _put_in_a_box(entry)
            for box in _boxes_in(entry.data):
                if box.block is None and self._is_worth_a_box(box.tensor):
                    storage = (plain := _unwrapped(box.tensor)).untyped_storage()
                    with _below_transforms():
                        block = getattr(storage, "_torchferry_block", lambda: None)() or Block(storage)
                        box.join(block, plain)
                    self.blocks.add(block)
                if box.block is not None:
                    box.block.last_use = max(box.block.last_use, position)
                    blocks.append(box.block)
        return blocks

    @staticmethod
    def _is_worth_a_box(tensor: Any) -> bool:
        """Return whether this is a large, dense activation. A weight stays in memory anyway."""
        if type(tensor) is not torch.Tensor or vars(tensor) or (tensor.requires_grad and tensor.is_leaf):
            return False
        plain = _unwrapped(tensor)
        if plain is not tensor and (plain.requires_grad or type(plain) is not torch.Tensor):
            return False  # an outer derivative needs the tensor itself
        is_dense = plain.layout is torch.strided and not (plain.is_nested or plain.is_meta or plain.is_quantized)
        return is_dense and _torch.C._has_storage(plain) and plain.untyped_storage().nbytes() >= _SMALLEST


def nodes_behind(tensors: Iterable[torch.Tensor], stop_at: str = "") -> set[Any]:
    """Return every node of the graphs that lead to these tensors, as far as those with `stop_at` in their metadata."""
    pending: list[Any] = []
    nodes = set()
    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # a view whose base was changed may have no valid node
            pending.append(tensor.grad_fn)
    while pending:
        if (node := pending.pop()) is not None and node not in nodes and not (stop_at and stop_at in node.metadata):
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return nodes


def gradient_bytes(node: Any) -> int:
    """Return the size of the gradients that a node makes."""
    size = 0
    for earlier, position in node.next_functions if _release.SHOWS_SAVED_TENSORS else ():
        with contextlib.suppress(RuntimeError, AttributeError, TypeError):  # no gradient, or one of no plain shape
            input = earlier._input_metadata[position]
            size += torch.Size(input.shape).numel() * input.dtype.itemsize
    return size


def live_objects(kinds: Any) -> list[Any]:
    everything = gc.get_objects()
    wanted = {kind for kind in set(map(type, everything)) if issubclass(kind, kinds)}
    return [each for each in everything if type(each) in wanted]


def box_what_hooks_keep(patches: Patches) -> None:
    """Put the tensors that the script's own pack hooks return in boxes, which do nothing until memory is short."""

    def boxed(packed: Any) -> Any:
        if type(packed) is torch.Tensor:
            return Box(packed)
        return tuple(map(boxed, packed)) if type(packed) is tuple else packed

    def opened(packed: Any) -> Any:
        if type(packed) is Box:
            return packed.open()
        return tuple(map(opened, packed)) if type(packed) is tuple else packed

    def make(original: Function) -> Function:
        def init(hooks: Any, pack_hook: Function, unpack_hook: Function) -> None:
            original(hooks, lambda tensor: boxed(pack_hook(tensor)), lambda packed: unpack_hook(opened(packed)))

        return init

    wrap_method(patches, torch.autograd.graph.saved_tensors_hooks, "__init__", make)


def _put_in_a_box(entry: Any) -> None:
    with contextlib.nullcontext() if _torch.is_wrapped_by_func(entry.data) else _below_transforms():
        # torch does this too, and if it failed there the entry would be left broken.
        version = _unwrapped(entry.data.detach())._version
        entry.register_hooks(lambda tensor: Box(tensor, version), Box.open)


def _boxes_in(packed: Any) -> list[Box]:
    if type(packed) is tuple:
        return [box for item in packed for box in _boxes_in(item)]
    return [packed] if type(packed) is Box else []


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    while _torch.is_wrapped_by_func(tensor) and not _func.is_functionaltensor(tensor):
        tensor = _func.get_unwrapped(tensor)
    return tensor


def _check_versions(node: Any, raw_name: str) -> None:
    """Raise autograd's error if a tensor has been modified since the node saved it."""
    if not isinstance(node, _torch.C._FunctionBase):
        getattr(node, raw_name.removeprefix("_raw"))
    elif not getattr(node._forward_cls, "clear_saved_tensors_on_access", False):
        node.saved_tensors  # noqa: B018


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith(_RAW)]
