"""The interceptor of `Tensor.to` and of its other spellings, such as `.cuda()`, `.type()` and `.double()`."""

from __future__ import annotations

import functools
import numbers
import operator
import re
from collections.abc import Callable, Iterable
from sys import _getframe
from typing import Any

import torch
from torch.overrides import has_torch_function_unary

from torchferry import _release, _torch
from torchferry._patch import call_hooks, modes
from torchferry._patch.interceptor import Function, Handlers, Stage, has_a_proxy, intercept
from torchferry._patch.ledger import Patches
from torchferry.tensors import nests

PYTHON_TYPES: dict[Any, torch.dtype] = {
    float: torch.float64,
    complex: torch.complex128,
    int: torch.int64,
    bool: torch.bool,
}
_CASTS = {name: getattr(torch, name) for name in ("float", "double", "cdouble", "half", "bfloat16")}
_TYPE_NAME = re.compile(r"torch\.(?:(cuda|mps)\.)?([A-Z]\w+Tensor)")

_plain_to = _torch.C._TensorBase.to
is_on_cpu = _torch.C._TensorBase.is_cpu.__get__ if _release.HAS_IS_CPU else lambda t: t.device.type == "cpu"
_is_tracing = _torch.C._is_tracing
_Tensor, _dtype = torch.Tensor, torch.dtype


class Move:
    """One call, as the arguments of `Tensor.to`. Handlers edit it, and it then runs once."""

    __slots__ = ("afterwards", "device", "dtype", "is_varying", "operator", "options", "tensor", "through", "type_name")

    operator: str
    tensor: torch.Tensor
    device: Any  # as the caller spelled it, or None to stay where the tensor is
    dtype: torch.dtype | None
    options: dict[str, Any]  # non_blocking, copy and memory_format
    type_name: str  # only for `Tensor.type`: the name that it was given, such as "torch.cuda.FloatTensor"
    afterwards: Callable[[Any], Any] | None  # is given the result, and returns it
    through: Callable[[Function, Any, dict[str, Any]], Any] | None  # makes the call, given its function and arguments
    is_varying: bool  # the same arguments, device and type may need the handlers next time, though they did not now


# Returns whether it changed the move. One that nobody changed runs exactly as it was spelled.
Handler = Callable[[Move], bool]

_MOST_REPEATS = 4096  # code that is compiled at run time has no end of call sites
# The moves that did nothing, by call site: the arguments, the tensor's type and device, and the code that has that id.
_repeats: dict[tuple[int, int, str, type], tuple[Any, ...]] = {}
_handlers: Handlers[Handler] = Handlers(on_change=_repeats.clear)


def add_handler(patches: Patches, handler: Handler, stage: Stage, spellings: Iterable[str] = ()) -> None:
    """Handle `Tensor.to` and the named methods. A handler also sees those that other handlers named."""
    _handlers.add(patches, handler, stage)
    for name in ("to", *spellings):
        parse = functools.partial(_parse_cast, _CASTS[name]) if name in _CASTS else _PARSERS[name]
        intercept(patches, torch.Tensor, name, True, functools.partial(_entry, f"Tensor.{name}", parse))


def _entry(operator: str, parse: Callable[[Move, tuple[Any, ...]], None], original: Function) -> Function:
    def move_tensor(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        try:
            caller = _getframe(1)
        except ValueError:  # this is a thread's target
            caller = _getframe()
        site = id(caller.f_code), caller.f_lasti, operator, type(tensor)
        if type(tensor) in _torch.PLAIN_TENSORS and modes.are_transparent():
            with _torch.C.DisableTorchFunction():  # or each question about the tensor would go through the mode
                if _is_idle_again(site, tensor, args, kwargs):
                    return tensor
                if not has_a_proxy(*args, *kwargs.values()):
                    if call_hooks.around is None:
                        return run_handlers(tensor, args, kwargs, site, caller.f_code)
                    call = functools.partial(run_handlers, tensor, args, kwargs, site, caller.f_code)
                    return call_hooks.around(operator.removeprefix("Tensor."), (tensor, *args, *kwargs.values()), call)
        elif _is_idle_again(site, tensor, args, kwargs) and not has_torch_function_unary(tensor):
            return tensor
        if has_a_proxy(*args, *kwargs.values()):
            return original(tensor, *args, **kwargs)
        return run_handlers(tensor, args, kwargs, site, caller.f_code)

    def run_handlers(tensor: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any], site: Any, code: Any) -> Any:
        move = Move()  # filled in here, which is faster than through an __init__
        move.operator = operator
        move.tensor = tensor
        move.device = move.dtype = move.afterwards = move.through = None
        move.is_varying = False
        move.options = kwargs.copy() if kwargs else {}
        parse(move, args)
        is_changed = False
        for handle in _handlers.ordered:
            if handle(move):
                is_changed = True
        if move.through is not None:
            call = (_plain_to, (move.tensor, move.device, move.dtype), move.options)
            result = move.through(*(call if is_changed else (original, (tensor, *args), kwargs)))
        elif is_changed:
            result = _plain_to(move.tensor, move.device, move.dtype, **move.options)
        else:
            result = original(tensor, *args, **kwargs)
        may_repeat = result is tensor and not (
            is_changed or move.afterwards or move.is_varying or "memory_format" in kwargs
        )
        if may_repeat and type(tensor) in _torch.PLAIN_TENSORS and not nests.operands([*args, *kwargs.values()]):
            if len(_repeats) > _MOST_REPEATS:
                _repeats.clear()
            _repeats[site] = (*args, *kwargs, *kwargs.values(), tensor.dtype), tensor.device, code
        return result if move.afterwards is None else move.afterwards(result)

    return move_tensor


def _is_idle_again(site: Any, tensor: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether this call did nothing before. Sides are told by identity, so equal arguments will not do."""
    if (repeat := _repeats.get(site)) is None or _is_tracing():
        return False
    known, given, device = repeat[0], (*args, *kwargs, *kwargs.values(), tensor.dtype), tensor.device
    is_there = device is repeat[1] or ("device" not in vars(_Tensor) and device == repeat[1])
    return is_there and len(given) == len(known) and all(map(operator.is_, given, known))


def _parse_to(move: Move, args: tuple[Any, ...]) -> None:
    if len(args) == 1 and type(args[0]) in _PLAIN_DEVICES:
        move.device = args[0]
    elif args:
        _parse_positional(move, args)
    if options := move.options:
        if "device" in options:
            move.device = options.pop("device")
        if "dtype" in options:
            dtype = options.pop("dtype")
            move.dtype = PYTHON_TYPES.get(dtype) if type(dtype) is type else dtype
        if "tensor" in options or "other" in options:
            _parse_positional(move, (options.pop("tensor" if "tensor" in options else "other"),))


_PLAIN_DEVICES = frozenset({str, torch.device, int})


def _parse_positional(move: Move, args: tuple[Any, ...]) -> None:
    flag = "non_blocking"
    for arg in args:
        kind = type(arg)
        if kind is _dtype:
            move.dtype = arg
        elif kind is bool:
            move.options[flag] = arg
            flag = "copy"
        elif kind is type:
            move.dtype = PYTHON_TYPES.get(arg)
        elif kind not in _PLAIN_DEVICES and isinstance(arg, _Tensor):
            move.device, move.dtype = arg.device, arg.dtype
        elif arg is not None:
            move.device = arg


def cuda_request(device: Any) -> Any:
    """Return the device that `.cuda(device)` names."""
    return "cuda" if device is None else f"cuda:{device}" if isinstance(device, numbers.Integral) else device


def _parse_cuda(move: Move, args: tuple[Any, ...]) -> None:
    move.device = cuda_request(args[0] if args else move.options.pop("device", None))
    if len(args) > 1:
        move.options["non_blocking"] = args[1]


def _parse_cpu(move: Move, args: tuple[Any, ...]) -> None:
    move.device = "cpu"


def _parse_cast(dtype: torch.dtype, move: Move, args: tuple[Any, ...]) -> None:
    move.dtype = dtype


def _parse_type(move: Move, args: tuple[Any, ...]) -> None:
    kind = args[0] if args else move.options.pop("dtype", None)
    if len(args) > 1:
        move.options["non_blocking"] = args[1]
    if isinstance(kind, type) and hasattr(kind, "is_cuda"):
        kind = f"{kind.__module__}.{kind.__name__}"
    move.type_name = kind if isinstance(kind, str) else ""
    if isinstance(kind, torch.dtype):
        move.dtype = kind
    elif (named := _TYPE_NAME.fullmatch(move.type_name)) and hasattr(torch, named[2]):
        move.device, move.dtype = named[1] or "cpu", getattr(torch, named[2]).dtype


_PARSERS = {"to": _parse_to, "type_as": _parse_to, "cuda": _parse_cuda, "cpu": _parse_cpu, "type": _parse_type}
