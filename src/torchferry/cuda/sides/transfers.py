"""A move to another side makes a copy, and a move within a side makes none. Factories mark what they make."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry import _torch, devices
from torchferry._patch import factories, moves
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry._patch.moves import is_on_cpu
from torchferry.cuda import sides
from torchferry.cuda.sides import HOST, float64, following, gradients
from torchferry.cuda.sides.following import Follower
from torchferry.tensors import nests

# These can return their argument's memory.
_ALIASING_FACTORIES = ("as_tensor", "asarray", "from_dlpack", "sparse_")


def install(patches: Patches, follower: Follower) -> None:
    is_on_a_mac = follower.keeper is not None

    def on_move(move: moves.Move) -> bool:
        follower.join_this_thread()
        return _place_move(move, follower.keeper)

    def on_creation(call: factories.Creation) -> None:
        follower.join_this_thread()
        _place_creation(call)

    moves.add_handler(patches, on_move, Stage.REPAIR, ["cpu", "type", "type_as", *["double", "cdouble"] * is_on_a_mac])
    factories.add_handler(patches, on_creation, Stage.RETYPE)  # after the fixes have chosen its device
    wrap_method(patches, torch.Tensor, "numpy", _make_numpy)
    wrap_method(patches, torch.Tensor, "set_", _make_set)
    patches.wrap(torch.Tensor, "_make_wrapper_subclass", _make_wrapping)
    _follow_capsules(patches)

    def patch_functionalize(module: Any) -> None:
        for name in ("_wrap_functional_tensor", "_unwrap_functional_tensor"):
            patches.wrap(module, name, _make_keeping_the_side)

    patches.when_imported("torch._functorch.eager_transforms", patch_functionalize)


def _place_move(move: moves.Move, keeper: float64.Keeper | None) -> bool:
    tensor = move.tensor
    if move.operator == "Tensor.type":
        if move.dtype is None and not move.type_name:
            move.afterwards = functools.partial(sides.name_for, sides.of(tensor))
            return False
        if sides.is_gpu(named := sides.named_by(move.type_name)):
            move.device = named
    source = sides.of(tensor)
    destination = source if move.device is None else sides.destination(move.device)
    if destination is None and sides.is_gpu(source) and torch.device(move.device).type == sides.real_type(source):
        destination = source  # MPS, by a name that tells no side
    named = sides.named_by(move.device)
    move.is_varying |= named is not None and named is not destination  # it is whichever GPU is current
    if hasattr(move, "type_name") and sides.is_gpu(source) and sides.is_gpu(destination):
        destination = source  # a type names no index
    if keeper and keeper.carry(move, source, destination):
        if destination is not source and is_on_cpu(tensor) and move.tensor.requires_grad:
            gradients.send_back_through(move.tensor, source)
        return True
    if move.tensor is not tensor:  # it is converted, and has yet to go to MPS
        move.afterwards = functools.partial(_arrive, None, move.device, move.afterwards)
        return True
    if destination is None or not sides.is_side(destination):
        return False
    if source is destination and move.dtype in (None, tensor.dtype) and move.options.keys() <= {"non_blocking"}:
        return False
    needs_a_copy = source is not destination and sides.real_type(source) == sides.real_type(destination)
    move.afterwards = functools.partial(_arrive, source if needs_a_copy else None, destination, move.afterwards)
    if move.device is not None:
        move.device = destination
    if needs_a_copy:
        move.options["copy"] = True
    return needs_a_copy


def _arrive(source: torch.device | None, destination: torch.device, next_step: Any, moved: Any) -> Any:
    if isinstance(moved, torch.Tensor):
        sides.mark(destination, moved)
        if source is not None and moved.requires_grad:
            gradients.send_back_through(moved, source)
    return next_step(moved) if next_step else moved


def _place_creation(call: factories.Creation) -> None:
    request = call.kwargs.get("device")
    if request is None and call.source is None:
        parts = nests.operands(call.args[:1]) if call.name.endswith(("nested_tensor", "dlpack")) else None
        request = sides.of(parts[0]) if parts and sides.is_side(sides.of(parts[0])) else _torch.default_device()
    if request is not None:
        side = sides.destination(request)
        if side is None and devices.pretended.holds_float64:
            side = float64.gpu_named_by(request)
        if side is not None and call.name != "from_dlpack":
            call.kwargs["device"] = side
    else:
        side = None if call.source is None else sides.of(call.source)
        if (
            sides.held.is_used
            and call.source is not None
            and call.operator != "Tensor.new"
            and sides.is_held(call.source)
        ):
            call.kwargs["device"] = side
    if side is None or not sides.is_side(side) or call.kwargs.get("out") is not None:
        return
    data = call.args[0] if call.args else next(iter(call.kwargs.values()), None)
    if call.name.startswith(_ALIASING_FACTORIES) and not isinstance(data, list | tuple | int | float):
        source = sides.of(data) if isinstance(data, torch.Tensor) else HOST
        if source is not side:
            call.afterwards += (functools.partial(_independent, data),)
    if side is not HOST or not following.takes_no_operands(call.name) or call.source is not None:
        call.afterwards += (functools.partial(_arrive, None, side, None),)


def _independent(data: Any, tensor: torch.Tensor) -> torch.Tensor:
    """Copy a factory's result if it may share the data's memory. A new leaf stays a leaf, and gradients flow back."""
    if is_on_cpu(tensor) != (not isinstance(data, torch.Tensor) or is_on_cpu(data)):
        return tensor
    if tensor is data or not tensor.is_leaf:
        return tensor.clone()
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _make_keeping_the_side(original: Function) -> Function:
    def convert(tensor: torch.Tensor, *args: Any) -> torch.Tensor:
        converted, side = original(tensor, *args), sides.of(tensor)
        return sides.mark(side, converted) if sides.is_gpu(side) else converted

    return convert


def _follow_capsules(patches: Patches) -> None:
    """Give what is made from a DLPack capsule the side of the tensor whose memory it has."""
    sent: dict[int, tuple[int, torch.device]] = {}  # by a capsule's id; the address tells if that was used again

    def make_export(original: Function) -> Function:
        def to_dlpack(data: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            capsule = original(data, *args, **kwargs)
            sent[id(capsule)] = data.data_ptr(), sides.of(data)
            return capsule

        return to_dlpack

    def make_import(original: Function) -> Function:
        def from_dlpack(capsule: Any) -> torch.Tensor:
            tensor, (address, side) = original(capsule), sent.pop(id(capsule), (0, HOST))
            return sides.mark(side, tensor) if sides.is_gpu(side) and tensor.data_ptr() == address else tensor

        return from_dlpack

    for owner in (torch, _torch.TORCH.utils.dlpack):
        patches.wrap(owner, "to_dlpack", make_export)
    patches.wrap(_torch.C, "_from_dlpack", make_import)


def _make_numpy(original: Function) -> Function:
    def numpy(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return original(tensor.detach().cpu() if kwargs.get("force") else tensor, *args, **kwargs)

    return numpy


def _make_wrapping(original: Function) -> Any:
    """Mark a subclass's wrapper, which has no memory of its own and whose making no mode sees."""

    def wrap(*args: Any, **kwargs: Any) -> torch.Tensor:
        wrapper, side = original(*args, **kwargs), sides.destination(kwargs.get("device"))
        is_marked_by_its_parts = hasattr(wrapper, "__tensor_flatten__")
        return sides.mark(side, wrapper) if side and sides.is_gpu(side) and not is_marked_by_its_parts else wrapper

    return staticmethod(wrap)


def _make_set(original: Function) -> Function:
    """Keep a tensor's side through `set_()`, which gives it new memory without any mode seeing the call."""

    def set_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args or kwargs:
            return original(tensor, *args, **kwargs)
        return sides.mark(sides.of(tensor), original(tensor))

    return set_
