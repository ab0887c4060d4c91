"""The side that each tensor is on: the host, or one of the pretended GPUs.

One real device plays every GPU, and the CPU may play the host too. The design must hold to this:

- A side is known and never inferred. Whatever puts a tensor on a GPU marks its storage, so views share the mark.
  Unmarked memory is where it really is: the CPU's is the host's.
- torch and libraries pass devices around unchanged. So a side is a `torch.device` that names the real device, and is
  told from the others by identity alone. `y.to(x.device)` then knows x's side, whoever wrote it.
- They also pass on `x.device.type` and `str(x.device)`. Those strings too are told apart by identity, so every other
  "cpu" is the host. They stay plain strings, since a file with a subclass of `str` fails `weights_only=True`.
- MPS has no float64, so the CPU holds such memory for a GPU, under a mark of its own: see `float64.py`.
- No call escapes. `following.py` sees operators, `transfers.py` moves and factories, `gradients.py` the backward pass,
  and `saved_sides.py` files and other processes. `optimizer_steps.py` and `scripted_calls.py` follow calls as a whole.

A dispatch mode would see C++'s calls too, but costs several times as much, and misses each move that looks idle to
torch. The simulated GPU is exact, but needs Linux and a compiler, and would lead libraries into CUDA-only code.
"""

from __future__ import annotations

import contextlib
import numbers
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch.moves import is_on_cpu
from torchferry._torch import HELD_TYPES, PLAIN_TENSORS

HOST = torch.device("cpu")

real_device = _torch.C._TensorBase.device.__get__
real_type = torch.device.type.__get__  # type: ignore[attr-defined]
real_index = torch.device.index.__get__  # type: ignore[attr-defined]

players: dict[str, str] = {}  # by each kind of real device, the name of the one that plays the GPUs
_gpus: dict[tuple[str, int | None], torch.device] = {}
_indices: dict[int, int | None] = {}  # by the id of each GPU's side
_names: dict[tuple[int, str], str] = {}
_named: dict[int, torch.device] = {}  # by the id of each name
_WithoutModes = _torch.C.DisableTorchFunction


class _Current(threading.local):
    index = 0


class _Running(threading.local):
    side: torch.device | None = None
    args: Sequence[Any] = ()
    is_staged = False  # the call computes float64 on the CPU, and so sees held memory as the host's


class _Held:
    is_used = False  # whether the CPU has ever held memory for a GPU


held = _Held()
current = _Current()  # this thread's GPU, as `torch.cuda.set_device` chooses it
running = _Running()  # the call that this thread's follower is handling; what it computes on the way has no mark


@contextlib.contextmanager
def making_current(index: int) -> Iterator[None]:
    previous, current.index = current.index, index
    try:
        yield
    finally:
        current.index = previous


def gpu(kind: str, index: int | None) -> torch.device:
    """Return a GPU's side on one kind of real device. Without an index it is "cuda": whichever GPU is current."""
    if (side := _gpus.get((kind, index))) is None:
        side = _gpus.setdefault((kind, index), torch.device(players.get(kind, kind)))
        _indices[id(side)] = index
    return side


def is_gpu(device: object) -> bool:
    return id(device) in _indices


def is_side(device: object) -> bool:
    return device is HOST or id(device) in _indices


def as_cuda(side: torch.device) -> torch.device:
    """Return the CUDA device that a GPU's side stands for."""
    return torch.device("cuda" if (index := _indices[id(side)]) is None else f"cuda:{index}")


def index_of(device: Any) -> int:
    """Return the index of the GPU that a side, a CUDA device or a number names, or else the current one."""
    if isinstance(device, numbers.Integral):
        return int(device)
    named = device if device is None or is_gpu(device) else torch.device(_named.get(id(device), device))
    index = _indices[id(named)] if is_gpu(named) else real_index(named) if named else None
    return current.index if index is None else index


def name_for(side: torch.device, text: str) -> str:
    """Return a string that equals `text`, and whose identity tells the side."""
    if (name := _names.get((id(side), text))) is None:
        name = _names.setdefault((id(side), text), "".join(text))
        _named[id(name)] = side
    return name


def named_by(request: Any) -> torch.device | None:
    """Return the side that a device or its name stands for, as it is. None for any other device, such as meta."""
    if type(request) is torch.device:
        return request if id(request) in _indices else HOST if real_type(request) == "cpu" else None
    if isinstance(request, str):
        return _named.get(id(request)) or (HOST if request[:3] == "cpu" else None)
    return None


def destination(request: Any) -> torch.device | None:
    """Return the side that a move to a device ends on: as `named_by`, with the current GPU in place of "cuda"."""
    side = named_by(request)
    return gpu(real_type(side), current.index) if _indices.get(id(side), 0) is None else side


def of(tensor: torch.Tensor) -> torch.device:
    """Return a tensor's side, or its real device if that is neither the host nor a GPU."""
    if type(tensor) in PLAIN_TENSORS:
        with _WithoutModes():
            try:  # the usual case, spelled out for speed
                side = tensor.untyped_storage()._torchferry_side  # type: ignore[attr-defined]
                if is_on_cpu(tensor) and (side is None or real_type(side) == "cpu") and not held.is_used:
                    return side or HOST
            except (AttributeError, RuntimeError):
                pass
            return _side_on(real_device(tensor), _holders_of(tensor))
    real = real_device(tensor)  # a subclass may have an answer of its own
    with _WithoutModes():
        return _side_on(real, _holders_of(tensor)) if type(real) is torch.device and not is_side(real) else real


def of_storage(storage: Any) -> torch.device:
    return _side_on(storage.device, [_holder_of(storage)])


def _side_on(real: torch.device, holders: list[Any]) -> torch.device:
    kind = real_type(real)
    if holders and (side := getattr(holders[0], "_torchferry_side", None)) is not None and real_type(side) == kind:
        return side
    if holders and kind == "cpu" and (side := getattr(holders[0], "_torchferry_held", None)) and not running.is_staged:
        return side
    return HOST if kind == "cpu" else gpu(kind, current.index) if (kind, None) in _gpus else real


def is_marked(tensor: torch.Tensor) -> bool:
    with _WithoutModes():
        return any(map(_has_a_mark, _holders_of(tensor)))


def is_held(tensor: torch.Tensor) -> bool:
    """Return whether the CPU holds a tensor's memory for a GPU that MPS plays."""
    return getattr(holder_of(tensor), "_torchferry_held", None) is not None


def holder_of(tensor: torch.Tensor) -> Any:
    """Return the object that holds a tensor's mark, or None."""
    with _WithoutModes():
        return next(iter(_holders_of(tensor)), None)


def shares_memory(tensor: torch.Tensor, others: Sequence[torch.Tensor]) -> bool:
    with _WithoutModes():
        return any(holder is old for holder in _holders_of(tensor) for other in others for old in _holders_of(other))


def mark(side: torch.device, tensor: Any) -> Any:
    """Put a tensor's memory on a side, and return the tensor."""
    with _WithoutModes():
        for holder in _holders_of(tensor):
            _put(side, holder, real_type(side) == "mps" and is_on_cpu(tensor))
    return tensor


def mark_if_new(side: torch.device, tensor: Any, old: list[torch.Tensor] | tuple[()] = ()) -> None:
    """Put a tensor's memory on a side, unless it has a mark, or is that of a tensor in `old`."""
    with _WithoutModes():
        for holder in _holders_of(tensor):
            if not (_has_a_mark(holder) or any(holder is other for operand in old for other in _holders_of(operand))):
                _put(side, holder, real_type(side) == "mps" and tensor.dtype in HELD_TYPES and is_on_cpu(tensor))


def mark_storage(side: torch.device, storage: Any) -> Any:
    _put(side, _holder_of(storage), real_type(side) == "mps" and real_type(storage.device) == "cpu")
    return storage


def _has_a_mark(holder: Any) -> bool:
    return (getattr(holder, "_torchferry_side", None) or getattr(holder, "_torchferry_held", None)) is not None


def _put(side: torch.device, holder: Any, is_held: bool) -> None:
    holder._torchferry_side = None if is_held else side
    if is_held or held.is_used:
        holder._torchferry_held, held.is_used = side if is_held else None, True


def _holders_of(tensor: Any) -> list[Any]:
    """Return the objects that hold a tensor's mark: its storage, or those of the tensors that it is made of."""
    if type(tensor) not in PLAIN_TENSORS and hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [holder for part in parts if isinstance(part, torch.Tensor) for holder in _holders_of(part)]
    # A functional wrapper has a storage of its own, which lasts while each write replaces the tensor inside.
    if _torch.is_wrapped_by_func(tensor) and not torch._is_functional_tensor(tensor):
        return _holders_of(_torch.C._functorch.get_unwrapped(tensor))
    try:
        return [_storage_of(tensor) if _release.KEEPS_STORAGE_OBJECTS else _holder_of(_torch.untyped_storage(tensor))]
    except RuntimeError:
        if tensor.is_sparse:
            return _holders_of(tensor._values())
        return _holders_of(tensor.detach().values()) if "sparse" in str(tensor.layout) else []


_storage_of = getattr(_torch.C._TensorBase, "untyped_storage", _torch.untyped_storage)


class _Holder:
    """Holds the mark of a storage before torch 2.2, where each call returns a new storage object."""

    known: dict[int, _Holder] = {}  # noqa: RUF012
    sweep_at = 1024

    def __init__(self, storage: Any) -> None:
        from torch.multiprocessing.reductions import StorageWeakRef

        self.storage = StorageWeakRef(storage)  # also keeps its address from being used again


def _holder_of(storage: Any) -> Any:
    if _release.KEEPS_STORAGE_OBJECTS:
        return getattr(storage, "_untyped_storage", storage)
    if len(_Holder.known) > _Holder.sweep_at:
        for address in [address for address, held in list(_Holder.known.items()) if held.storage.expired()]:
            _Holder.known.pop(address, None)
        _Holder.sweep_at = 2 * len(_Holder.known) + 1024
    return _Holder.known.get(storage._cdata) or _Holder.known.setdefault(storage._cdata, _Holder(storage))
