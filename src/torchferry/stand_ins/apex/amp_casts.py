"""amp's casts: of a model's weights, around its forward pass, and of the arguments of marked functions."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from torchferry._patch.interceptor import Function
from torchferry.stand_ins.apex.amp_state import STATE
from torchferry.tensors import nests

_SIXTEEN_BIT = (torch.float16, torch.bfloat16)
_UP_TO_FLOAT32 = (*_SIXTEEN_BIT, torch.float32)


def cast(nest: Any, dtype: torch.dtype, only: tuple[torch.dtype, ...] = (*_UP_TO_FLOAT32, torch.float64)) -> Any:
    return nests.Rebuilder(lambda leaf: leaf.to(dtype) if torch.is_tensor(leaf) and leaf.dtype in only else leaf)(nest)


def cast_batch(nest: Any, dtype: torch.dtype) -> Any:
    """Cast the floats that go into or out of a model. A batch of the script's own class is cast by its `to`."""

    def cast_leaf(leaf: Any) -> Any:
        if torch.is_tensor(leaf):
            return leaf.to(dtype) if leaf.is_floating_point() else leaf
        return leaf.to(dtype) if hasattr(leaf, "to") else leaf

    return nests.Rebuilder(cast_leaf)(nest)


def convert_network(network: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """Cast everything but the batch norms that have weights."""
    for module in network.modules():
        if not (isinstance(module, _BatchNorm) and module.affine):
            parameters = list(module.parameters(recurse=False))
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            for tensor in (*parameters, *gradients, *module.buffers(recurse=False)):
                tensor.data = cast(tensor.data, dtype)
    return network


def save_in_float32(module: torch.nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key in [key for key in state_dict if key.startswith(prefix)]:
        state_dict[key] = cast(state_dict[key], torch.float32, only=(torch.float16,))


class CastingForward:
    """Takes the place of a model's `forward`. It is an object so that a copy of the model runs its own weights."""

    def __init__(self, forward: Function, input_type: Any, output_type: Any, autocasts: bool) -> None:
        self.__wrapped__ = forward
        self._input_type, self._output_type, self._autocasts = input_type, output_type, autocasts

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._input_type:
            args, kwargs = cast_batch((args, kwargs), self._input_type)
        if not (self._autocasts and STATE.is_casting):
            output = self.__wrapped__(*args, **kwargs)
        else:
            with torch.autocast("cuda", torch.float16):
                output = self.__wrapped__(*args, **kwargs)
            output = cast(output, torch.float32, only=_SIXTEEN_BIT)  # apex would cast for the loss too
        return cast_batch(output, self._output_type) if self._output_type else output

    def __deepcopy__(self, memo: dict[int, Any]) -> CastingForward:
        forward = copy.deepcopy(self.__wrapped__, memo)
        return CastingForward(forward, self._input_type, self._output_type, self._autocasts)

    def __reduce__(self) -> Any:
        """Pickle as the plain `forward` at O1, where apex leaves no trace, so the model opens without torchferry."""
        if self._input_type or self._output_type:
            return CastingForward, (self.__wrapped__, self._input_type, self._output_type, self._autocasts)
        return functools.partial, (self.__wrapped__,)


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    was_casting, STATE.is_casting = STATE.is_casting, False
    try:
        with torch.autocast("cuda", enabled=False) if was_casting else contextlib.nullcontext():
            yield
    finally:
        STATE.is_casting = was_casting


def _while_casting(function: Function, run: Callable[[Any, Any], Any]) -> Function:
    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return run(args, kwargs) if STATE.is_casting else function(*args, **kwargs)

    return call


def half_function(fn: Function) -> Function:
    def run(args: Any, kwargs: Any) -> Any:
        with (region := torch.autocast("cuda", torch.float16)):
            args, kwargs = cast((args, kwargs), region.fast_dtype, only=_UP_TO_FLOAT32)
            return fn(*args, **kwargs)

    return _while_casting(fn, run)


def float_function(fn: Function) -> Function:
    def run(args: Any, kwargs: Any) -> Any:
        args, kwargs = cast((args, kwargs), torch.float32, only=_SIXTEEN_BIT)
        with torch.autocast("cuda", enabled=False):
            return fn(*args, **kwargs)

    return _while_casting(fn, run)


def promote_function(fn: Function) -> Function:
    def run(args: Any, kwargs: Any) -> Any:
        types = {leaf.dtype for _, leaf in nests.leaves((args, kwargs)) if torch.is_tensor(leaf)}
        if len(types.intersection(_UP_TO_FLOAT32)) > 1:
            args, kwargs = cast((args, kwargs), torch.float32, only=_SIXTEEN_BIT)
        return fn(*args, **kwargs)

    return _while_casting(fn, run)


def _register(module: Any, name: str, decorator: Callable[[Function], Function]) -> None:
    """Decorate a module's function for good: the script asked, so no ledger undoes it. It acts only under O1."""
    if not hasattr(module, name):
        raise ValueError(f"No function named {name} in module {module}.")
    setattr(module, name, decorator(getattr(module, name)))


def register_half_function(module: Any, name: str) -> None:
    _register(module, name, half_function)


def register_float_function(module: Any, name: str) -> None:
    _register(module, name, float_function)


def register_promote_function(module: Any, name: str) -> None:
    _register(module, name, promote_function)
