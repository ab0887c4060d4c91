"""A gradient is on the side of the tensor that it is the gradient of.

Autograd computes gradients in C++, where the follower does not see them. They are marked wherever Python meets them.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry import _torch, devices
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.sides.following import Arguments, Follower
from torchferry.tensors import nests

_node_of = _torch.C._TensorBase.grad_fn.__get__


def install(patches: Patches, follower: Follower) -> None:
    follower.handlers.update(
        {
            _torch.TORCH.Tensor.grad.__get__: _read_gradient,
            _torch.TORCH.Tensor._grad.__get__: _read_gradient,
            _node_of: _read_node,
            torch.Tensor.register_hook: _register_hook,
            torch.autograd.grad: _differentiate,
        }
    )
    variable = _torch.TORCH.autograd.Variable
    patches.set(variable, "_execution_engine", _Engine(variable._execution_engine, follower))
    _patch_custom_functions(patches)
    wrap_method(patches, torch.autograd.graph.saved_tensors_hooks, "__init__", functools.partial(_make_hooks, follower))
    wrap_method(patches, getattr(torch.distributed, "GradBucket", None), "buffer", _make_bucket_buffer)


def send_back_through(moved: torch.Tensor, source: torch.device) -> None:
    """Have a move between sides copy the gradient that it hands back, as it copied the tensor."""

    def copy(gradients: Arguments, _: Arguments) -> tuple[Any, ...]:
        return tuple(gradient if gradient is None else sides.mark(source, gradient.clone()) for gradient in gradients)

    with _torch.C.DisableTorchFunction():
        if (node := _node_of(moved)) is not None:
            node.register_hook(copy)


class _Engine:
    """Autograd's engine, with the follower on in the hooks and functions that it calls."""

    def __init__(self, engine: Any, follower: Follower) -> None:
        self._engine, self.run_backward = engine, follower.resumed(self._run_backward)

    def _run_backward(self, *args: Any, **kwargs: Any) -> Any:
        if sides.held.is_used and len(args) > 1:
            args = args[0], tuple(map(_converted, args[1], map(_type_of, args[0]))), *args[2:]
        return self._engine.run_backward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def _type_of(value: Any) -> torch.dtype | None:
    with _torch.C.DisableTorchFunction():
        return value.dtype if isinstance(value, torch.Tensor) else None


def _converted(gradient: Any, dtype: torch.dtype | None) -> Any:
    """Give a gradient its tensor's type. Autograd would too, but not move it to or from the CPU, where float64 is."""
    pair = {_type_of(gradient), dtype}
    return (
        gradient.to(dtype) if None not in pair and len(pair & _torch.HELD_TYPES) == 1 and len(pair) == 2 else gradient
    )


def _mark(side: torch.device | None, *gradients: Any) -> None:
    for gradient in gradients:
        if side is not None and sides.is_gpu(side) and isinstance(gradient, torch.Tensor):
            # A kernel in Python takes what autograd hands it for the current GPU's.
            (sides.mark if sides.is_gpu(sides.of(gradient)) else sides.mark_if_new)(side, gradient)


def _read_gradient(read: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if (gradient := read(*args)) is not None:
        _mark(sides.of(args[0]), gradient)
    return gradient


def _read_node(read: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Return `grad_fn`, with hooks that mark its gradients before any hook that its new holder may add."""
    node = read(*args)
    if node is not None and sides.is_gpu(side := sides.of(args[0])) and "torchferry" not in node.metadata:
        node.metadata["torchferry"] = True
        node.register_hook(lambda inputs, outputs: _mark(side, *inputs, *outputs))
        if hasattr(node, "register_prehook"):
            node.register_prehook(lambda outputs: _mark(side, *outputs))
    return node


def _register_hook(register: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
    tensor, hook = args[0], args[1] if len(args) > 1 else kwargs["hook"]
    side = sides.of(tensor)

    @functools.wraps(hook)
    def marking(gradient: Any) -> Any:
        _mark(side, gradient)
        return hook(gradient)

    return register(tensor, marking if sides.is_gpu(side) else hook)


def _differentiate(grad: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
    gradients, inputs = grad(*args, **kwargs), args[1] if len(args) > 1 else kwargs["inputs"]
    pairs = [(inputs[k], gradients[k]) for k in gradients] if isinstance(gradients, dict) else zip(inputs, gradients)  # noqa: B905
    for tensor, gradient in pairs:
        _mark(sides.of(tensor) if isinstance(tensor, torch.Tensor) else None, gradient)
    return gradients


def _patch_custom_functions(patches: Patches) -> None:
    function: Any = torch.autograd.Function
    own_apply = vars(function).get("apply")  # before torch 2.0 it is inherited

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        results = (own_apply.__get__(None, kind) if own_apply else super(function, kind).apply)(*args, **kwargs)
        for position, output in enumerate(results if isinstance(results, tuple) else (results,)):
            with _torch.C.DisableTorchFunction():
                context = _node_of(output) if isinstance(output, torch.Tensor) else None
            if isinstance(context, _torch.C._FunctionBase):
                vars(context).setdefault("_output_sides", {})[position] = sides.of(output)
                if devices.pretended.holds_float64:
                    vars(context)["_input_types"] = list(map(_type_of, args))
        return results

    def make_backward(original: Function) -> Function:
        def backward(context: Any, *gradients: Any) -> Any:
            for position, side in vars(context).get("_output_sides", {}).items():
                _mark(side, *gradients[position : position + 1])
            results, types = original(context, *gradients), vars(context).get("_input_types")
            if not (types and sides.held.is_used):
                return results
            each = results if isinstance(results, tuple) else (results,)
            return tuple(map(_converted, each, [*types, *[None] * len(each)]))

        return backward

    apply.__annotations__ = {}  # TorchScript reads them when a scripted function calls it
    patches.set(function, "apply", classmethod(apply))
    wrap_method(patches, torch.autograd.function.BackwardCFunction, "apply", make_backward)


def _make_hooks(follower: Follower, original: Function) -> Function:
    """Mark what an operator saves before a pack hook sees it. The follower marks only once the operator returns."""

    def init(hooks: Any, pack_hook: Function, unpack_hook: Function) -> None:
        followed = follower.resumed(pack_hook)

        def pack(tensor: torch.Tensor) -> Any:
            if (side := sides.running.side) is not None and side is not sides.HOST:
                sides.mark_if_new(side, tensor, nests.operands(sides.running.args))
            was_staged, sides.running.is_staged = sides.running.is_staged, False  # a hook sees float64 on the GPU
            try:
                return followed(tensor)
            finally:
                sides.running.is_staged = was_staged

        original(hooks, pack, unpack_hook)

    return init


def _make_bucket_buffer(original: Function) -> Function:
    def buffer(bucket: Any) -> torch.Tensor:
        _mark(sides.of(bucket.parameters()[0]), gradients := original(bucket))
        return gradients

    return buffer
