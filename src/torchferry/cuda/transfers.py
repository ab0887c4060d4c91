"""On the CPU, a move between the host and the pretended GPU makes a copy, and a move within a side makes none."""

from __future__ import annotations

import copy
import functools
import weakref
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch import factories, moves
from torchferry._patch.interceptor import Function, Stage, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.following import Follower
from torchferry.cuda.sides import GPU, HOST, UNKNOWN
from torchferry.cuda.target import Target
from torchferry.findings import callsite, sites
from torchferry.findings.rules import Rule

ASSUMED_TRANSFER = Rule(
    "assumed-transfer",
    "substitute",
    "A tensor was computed where torchferry could not follow it, so a move of it was taken to be between host and GPU. "
    "The copy was then written to, which on a GPU would also change the original if it was there already.",
    "If the original is meant to change, write to it directly.",
    "made a copy, not knowing if the tensor was there already; writes to the copy did not reach the original",
)

# These can return their argument's memory.
_ALIASING_FACTORIES = ("as_tensor", "asarray", "from_dlpack", "sparse_")
_NOTE_AS = {id(side): functools.partial(sides.note, side) for side in (HOST, GPU, UNKNOWN)}
_CALLERS_IN_A_PLACE = 4
_clone = _torch.C._TensorBase.clone


def install(patches: Patches, target: Target) -> None:
    """Nothing changes for a script that never uses the GPU."""
    if target.device is GPU:
        transfers = _Transfers(patches, target)
        moves.add_handler(patches, transfers.on_move, Stage.REPAIR, ["cpu", "type", "type_as"])
        factories.add_handler(patches, transfers.on_creation, Stage.REPAIR)
        wrap_function(patches, torch, "from_numpy", lambda rest: lambda array: sides.note(HOST, rest(array)))
        wrap_method(patches, torch.Tensor, "numpy", _make_numpy)
        # A copied model's `self.device` must go on naming its side.
        copiers = copy._deepcopy_dispatch  # type: ignore[attr-defined]
        copiers[torch.device] = lambda device, memo: device
        patches.on_undo(lambda: copiers.pop(torch.device))


def side_of_creation(target: Target, call: factories.Creation) -> torch.device | None:
    """None if the tensor is not made on the CPU."""
    request = call.kwargs.get("device")
    if request is None and call.source is None:
        request = _torch.default_device()
    if request is not None:
        return _side_named(target, request)
    first = call.args[0] if call.args else None
    return sides.of(first) if isinstance(first, torch.Tensor) else HOST


def _side_named(target: Target, request: Any) -> torch.device | None:
    """A library that names the CPU may mean the host, or may have settled for it in place of CUDA."""
    request = target.with_side(request)
    if sides.is_side(request):
        return request
    is_cpu = request.type == "cpu" if type(request) is torch.device else type(request) is str and request[:3] == "cpu"
    return UNKNOWN if is_cpu else None


class _Transfers:
    def __init__(self, patches: Patches, target: Target) -> None:
        self._target = target
        self._follower = Follower(patches)
        # Where the tensors came from at each move that was followed, for when it runs again unfollowed.
        self._usual_source: dict[tuple[Any, ...], torch.device] = {}
        target.on_first_use += [sides.note_all_as_host, self._follower.resume]
        target.on_new_call = self._follower.resume

    def on_move(self, move: moves.Move) -> bool:
        request, tensor = move.device, move.tensor
        if request is GPU and not self._target.was_used:
            self._target.begin_use()
        if not self._target.was_used:
            return False
        if request is None:
            if move.dtype is not None and move.dtype is not tensor.dtype:
                move.afterwards = _NOTE_AS[id(sides.of(tensor))]
            elif move.dtype is None and move.operator == "Tensor.type" and not move.type_name:
                move.afterwards = functools.partial(sides.type_name_on, sides.of(tensor))
            return False
        destination = GPU if request is GPU else self._destination(move)
        if destination is None:
            return False
        noted = source = sides.of(tensor)
        if source is UNKNOWN or self._follower.is_on:
            source = self._recall(source, destination)
        if not _crosses(source, destination, move.device):
            if move.dtype is not None and move.dtype is not tensor.dtype:
                move.afterwards = _NOTE_AS[id(source)]
            # A function mode sends the call through here again, and it must then stay where it is too.
            move.device = noted if _is_on_cpu(tensor) else request
            return move.device is not request
        move.device = destination
        if (
            source is not UNKNOWN
            and move.dtype is None
            and not move.options
            and type(tensor) is torch.Tensor
            and _is_on_cpu(tensor)
        ):
            move.tensor = sides.note(destination, _clone(tensor))  # the usual case, and faster than `to`
            return True
        move.options["copy"] = True
        move.afterwards = _NOTE_AS[id(destination)]
        if source is UNKNOWN and self._follower.is_on and self._target.caller_sees_cuda():
            move.afterwards = functools.partial(self._watch, move.operator, tensor, destination)
        return True

    def on_creation(self, call: factories.Creation) -> None:
        if call.kwargs.get("device") is GPU and not self._target.was_used:
            self._target.begin_use()
        side = side_of_creation(self._target, call) if self._target.was_used else None
        if side is None or call.kwargs.get("out") is not None:
            return
        data = call.args[0] if call.args else next(iter(call.kwargs.values()), None)
        if call.name.startswith(_ALIASING_FACTORIES) and not isinstance(data, list | tuple | int | float):
            source = sides.of(data) if isinstance(data, torch.Tensor) else HOST
            if _crosses(source, side, call.kwargs.get("device") or side):
                call.afterwards += (_independent,)
            elif isinstance(data, torch.Tensor):
                side = source
        call.afterwards += (_NOTE_AS[id(side)],)

    def _destination(self, move: moves.Move) -> torch.device | None:
        if move.operator == "Tensor.type" and move.device == "cpu":
            move.device = sides.of_type_name(move.type_name)
        return HOST if move.operator == "Tensor.cpu" else _side_named(self._target, move.device)

    def _recall(self, source: torch.device, destination: torch.device) -> torch.device:
        """Learn a followed move's source, or give an unfollowed one the source that it has always had."""
        frame = callsite.caller()
        place: list[tuple[str, int, int]] = []
        while frame is not None and len(place) < _CALLERS_IN_A_PLACE:
            place.append((frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti))
            frame = frame.f_back
        key = tuple(place)
        if source is not UNKNOWN:
            if self._usual_source.setdefault(key, source) is not source:
                self._usual_source[key] = UNKNOWN
            return source
        if key not in self._usual_source and destination is not UNKNOWN:
            self._usual_source[key] = UNKNOWN
            self._follower.resume()
        return self._usual_source.get(key, UNKNOWN)

    def _watch(self, operator: str, tensor: torch.Tensor, side: torch.device, moved: torch.Tensor) -> torch.Tensor:
        """Whether the move should have copied matters only if the copy is written to while the original lives."""
        if moved.layout is torch.strided and moved.dtype is tensor.dtype and not moved.is_inference():
            original = weakref.ref(tensor if tensor._base is None else tensor._base)
            watched, version, site = weakref.ref(moved), moved._version, sites.of_frame(callsite.caller())

            def is_settled() -> bool:
                if (written := watched()) is None or original() is None:
                    return True
                if written._version != version:
                    self._target.log.record(ASSUMED_TRANSFER, operator, site=site)
                return written._version != version

            self._follower.watchers.append(is_settled)
        return sides.note(side, moved)


def _crosses(source: torch.device, destination: torch.device, request: Any) -> bool:
    """Where one side is unknown, the likelier answer. A needless copy does less harm than a missing one."""
    if source is destination:
        return False
    if destination is UNKNOWN:  # a computed tensor is most likely on the GPU
        return source is HOST or request is not UNKNOWN
    if source is UNKNOWN:  # torch's optimizers and sharding see one device, and count on getting the same memory back
        frame = callsite.caller()
        return frame is None or callsite.author_of(frame.f_code.co_filename) is not callsite.TORCH
    return True


_is_on_cpu = _torch.C._TensorBase.is_cpu.__get__ if _torch.VERSION >= (1, 13) else lambda t: t.device.type == "cpu"


def _independent(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad) if tensor.is_leaf else tensor.clone()


def _make_numpy(original: Function) -> Function:
    def numpy(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return original(tensor.detach().cpu() if kwargs.get("force") else tensor, *args, **kwargs)

    return numpy
