"""On the CPU, a move between the host and the pretended GPU makes a copy, and a move within a side makes none."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch import factories, moves
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.guesses import Guesses
from torchferry.cuda.sides import GPU, HOST, UNKNOWN
from torchferry.cuda.target import Target
from torchferry.findings import callsite

# These can return their argument's memory.
_ALIASING_FACTORIES = ("as_tensor", "asarray", "from_dlpack", "sparse_")
_NOTE_AS = {id(side): functools.partial(sides.note, side) for side in (HOST, GPU, UNKNOWN)}
_clone = _torch.C._TensorBase.clone


def install(patches: Patches, target: Target) -> None:
    """Nothing changes for a script that never uses the GPU."""
    if target.device is GPU:
        transfers = _Transfers(patches, target)
        moves.add_handler(patches, transfers.on_move, Stage.REPAIR, ["cpu", "type", "type_as"])
        factories.add_handler(patches, transfers.on_creation, Stage.REPAIR)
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
        self._guesses = target.guesses = Guesses(patches, target.log)
        self._follower = self._guesses.follower
        target.on_first_use += [sides.note_all_as_host, self._follower.resume]
        target.on_new_call = self._follower.resume

    def on_move(self, move: moves.Move) -> bool:
        request, tensor, move.depends_on_side = move.device, move.tensor, True
        if request is GPU and not self._target.was_used:
            self._target.begin_use()
        if not self._target.was_used:
            self._target.notice_earlier_use(tensor)
        if not self._target.was_used:
            return False
        if self._follower.watchers and not self._follower.is_on:
            self._follower.run_watchers()
        if request is None:
            if move.dtype is not None and move.dtype is not tensor.dtype:
                move.afterwards = _NOTE_AS[id(sides.of(tensor))]
            elif move.dtype is None and move.operator == "Tensor.type" and not move.type_name:
                move.afterwards = functools.partial(sides.type_name_on, sides.of(tensor))
            return False
        destination = GPU if request is GPU else self._destination(move)
        if destination is None:
            return False
        if type(tensor).__name__ == "FunctionalTensor":  # compiled code is used again for tensors on either side
            move.options["copy"] = True
            return True
        noted = source = sides.of(tensor)
        if source is UNKNOWN or destination is UNKNOWN or self._follower.is_on:
            source = self._guesses.recall("from", source)
            if destination is not UNKNOWN or move.device is UNKNOWN:  # not a library's own word for the CPU
                destination = self._guesses.recall("to", destination)
        elif destination is HOST:
            self._guesses.follow_if_new()
        is_guess = source is UNKNOWN or destination is UNKNOWN
        is_doubted = is_guess and self._guesses.can_watch and self._target.caller_sees_cuda()
        if not _crosses(source, destination, move.device):
            if move.dtype is not None and move.dtype is not tensor.dtype:
                move.afterwards = _NOTE_AS[id(source)]
            elif is_doubted and not move.options.get("copy"):
                self._guesses.doubt(move.operator, tensor, tensor)
            # A function mode sends the call through here again, and it must then stay where it is too.
            move.device = noted if moves.is_on_cpu(tensor) else request
            return move.device is not request
        move.device = destination
        if not (is_guess or move.dtype or move.options) and type(tensor) is torch.Tensor and moves.is_on_cpu(tensor):
            move.tensor = sides.note(destination, _clone(tensor))  # the usual case, and faster than `to`
            return True
        move.afterwards = _NOTE_AS[id(destination)]
        if is_doubted and not move.options.get("copy"):
            move.afterwards = functools.partial(self._doubt, move.operator, tensor, destination)
        move.options["copy"] = True
        return True

    def on_creation(self, call: factories.Creation) -> None:
        if call.kwargs.get("device") is GPU and not self._target.was_used:
            self._target.begin_use()
        side = side_of_creation(self._target, call) if self._target.was_used else None
        if side is None or call.kwargs.get("out") is not None:
            return
        if side is HOST:
            self._guesses.follow_if_new()
            if call.kwargs.get("device") is not None:
                call.kwargs["device"] = HOST  # a function mode sends the call through here again
        data = call.args[0] if call.args else next(iter(call.kwargs.values()), None)
        if call.name.startswith(_ALIASING_FACTORIES) and not isinstance(data, list | tuple | int | float):
            side = self._alias_or_copy(call, data, side)
        else:
            side = self._guesses.recall("to", side)
        call.afterwards += (_NOTE_AS[id(side)],)

    def _alias_or_copy(self, call: factories.Creation, data: Any, side: torch.device) -> torch.device:
        """Returns the result's side."""
        is_tensor, request = isinstance(data, torch.Tensor), call.kwargs.get("device")
        if is_tensor and request is None and call.source is not None:
            return sides.of(data)
        source = self._guesses.recall("from", sides.of(data)) if is_tensor else HOST
        side = self._guesses.recall("to", side)
        crosses = _crosses(source, side, request or side)
        if crosses:
            call.afterwards += (functools.partial(_independent, data),)
        if (
            is_tensor
            and (source is UNKNOWN or side is UNKNOWN)
            and self._guesses.can_watch
            and self._target.caller_sees_cuda()
        ):
            call.afterwards += (functools.partial(self._doubt, call.operator, data, side if crosses else source),)
        return side if crosses or not is_tensor else source

    def _destination(self, move: moves.Move) -> torch.device | None:
        if move.operator == "Tensor.type" and move.device == "cpu":
            move.device = sides.of_type_name(move.type_name)
        return HOST if move.operator == "Tensor.cpu" else _side_named(self._target, move.device)

    def _doubt(self, operator: str, tensor: torch.Tensor, side: torch.device, moved: torch.Tensor) -> torch.Tensor:
        self._guesses.doubt(operator, tensor, sides.note(side, moved))
        return moved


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


def _independent(data: Any, tensor: torch.Tensor) -> torch.Tensor:
    """A factory's new leaf stays a leaf, while gradients flow back to the tensor that it was given."""
    if tensor is data or not tensor.is_leaf:
        return tensor.clone()
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _make_numpy(original: Function) -> Function:
    def numpy(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return original(tensor.detach().cpu() if kwargs.get("force") else tensor, *args, **kwargs)

    return numpy
