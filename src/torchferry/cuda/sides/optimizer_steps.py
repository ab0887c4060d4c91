"""Keeping the step of torch's own optimizers quick, though every operator is followed.

Such a step is hundreds of small calls whose only lasting results are the optimizer's state, so it is followed as a
whole. A GPU would also batch those calls, and on the CPU Adam's fused kernel does that.
"""

from __future__ import annotations

import functools
from importlib import import_module
from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch import call_hooks, modes
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.sides.following import Follower
from torchferry.tensors import nests

# They use only elementwise operators, and keep their state beside each parameter.
_PLAIN = ("SGD", "Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "NAdam", "RAdam", "RMSprop")


def install(patches: Patches, follower: Follower, kind: str) -> None:
    module: Any = import_module("torch.optim.optimizer")
    plain, wrapped = {getattr(torch.optim, name) for name in _PLAIN}, set()
    global_hooks = [getattr(module, f"_global_optimizer_{when}_hooks", None) for when in ("pre", "post")]

    def make_step(original: Function) -> Function:
        @functools.wraps(original)
        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            members = vars(optimizer)
            hooks = *global_hooks, members.get("_optimizer_step_pre_hooks"), members.get("_optimizer_step_post_hooks")
            is_plain = not (args or kwargs or any(hooks)) and type(optimizer) in plain
            if not is_plain or (sides.held.is_used and _has_float64(optimizer)) or not _step_aside(follower):
                return original(optimizer, *args, **kwargs)
            known = len(optimizer.state)
            try:
                run = follower.guard.call if follower.guard.must_watch_a_step() else call_hooks.plainly
                return call_hooks.make(original, [optimizer], {}, run)
            finally:
                for parameter, state in optimizer.state.items() if len(optimizer.state) != known else ():
                    if (momentum := state.get("momentum_buffer")) is not None:  # the rest come from factories
                        sides.mark(sides.of(parameter), momentum)
                modes.add_lowest(follower)

        return step

    def make_zero_grad(original: Function) -> Function:
        def zero_grad(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            if not _step_aside(follower):
                return original(optimizer, *args, **kwargs)
            try:
                return original(optimizer, *args, **kwargs)
            finally:
                modes.add_lowest(follower)

        return zero_grad

    def make_init(original: Function) -> Function:
        def init(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)  # the first one also wraps its class's `step`, for good
            home = next(base for base in type(optimizer).__mro__ if "step" in vars(base))
            if home in plain and home not in wrapped:
                wrapped.add(home)
                patches.wrap(home, "step", make_step)

        return init

    wrap_method(patches, torch.optim.Optimizer, "__init__", make_init)
    wrap_method(patches, torch.optim.Optimizer, "zero_grad", make_zero_grad)
    wrap_method(patches, _torch.C, "_group_tensors_by_device_and_dtype", _make_grouping)
    if kind == "cpu" and _release.ADAMW_IS_ADAM:
        wrap_method(patches, import_module("torch.optim.adam"), "adam", _make_fused)


def _has_float64(optimizer: Any) -> bool:
    return any(map(sides.is_held, nests.operands(v for group in optimizer.param_groups for v in group.values())))


def _step_aside(follower: Follower) -> bool:
    """Take the follower off, and return whether that was done. It stays in a graph's capture, which needs all sides."""
    return not (modes.HAS_A_STACK and _torch.C._len_torch_dispatch_stack()) and modes.remove(follower)


def _make_grouping(original: Function) -> Function:
    """Name each group of tensors by its side, since clipping and the optimizers move their scalars there."""

    def group(lists: list[list[Any]], with_indices: bool = False) -> dict[Any, Any]:
        if sides.held.is_used and any(map(sides.is_held, nests.operands(lists))):
            return _grouped_by_side(lists, with_indices)
        groups = original(lists, with_indices).items()
        return {(sides.of(lists[0][0]), dtype): (lists, indices) for (_, dtype), (lists, indices) in groups}

    return group


def _grouped_by_side(lists: list[list[Any]], with_indices: bool) -> dict[Any, Any]:
    """Group as torch does. Its own function refuses a float64 parameter, on the CPU, whose count of steps is on MPS."""
    rows: dict[Any, list[int]] = {}
    for row, tensor in enumerate(lists[0]):
        rows.setdefault((sides.of(tensor), tensor.dtype), []).append(row)
    return {
        key: ([[column[row] for row in chosen] if column else [] for column in lists], chosen if with_indices else [])
        for key, chosen in rows.items()
    }


def _make_fused(original: Function) -> Function:
    def adam(*lists: Any, **options: Any) -> None:
        is_unchosen = len(lists) == 6 and options.get("fused") is None and options.get("foreach") is None
        params, grads, averages, squares, _, steps = lists if is_unchosen else [()] * 6
        numbers = options["lr"], options["beta1"], options["beta2"]
        if (
            not (params and all(type(number) is float for number in numbers))
            or any(map(options.get, ("capturable", "differentiable", "amsgrad", "maximize")))
            or not all(map(_suits_the_fused_kernel, params, grads, averages, squares, steps))
        ):
            return original(*lists, **options)
        torch._foreach_add_(steps, 1)
        kernel = torch._fused_adamw_ if options.get("decoupled_weight_decay") else torch._fused_adam_
        settings = {name: options[name] for name in ("lr", "beta1", "beta2", "weight_decay", "eps")}
        kernel(params, grads, averages, squares, [], steps, **settings, amsgrad=False, maximize=False)
        return _torch.C._increment_version(params)  # the kernel leaves that out, and autograd checks it

    return adam


def _suits_the_fused_kernel(*tensors: Any) -> bool:
    """Return whether all are contiguous float32. In 16 bits the kernel would spare them a GPU's underflow."""
    for tensor in tensors:
        if type(tensor) not in _torch.PLAIN_TENSORS or tensor.dtype is not torch.float32 or not tensor.is_contiguous():
            return False
    return sides.is_gpu(sides.of(tensors[0]))
