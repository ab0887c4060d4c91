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
from torchferry._patch import modes
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.sides.following import Follower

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
            if args or kwargs or any(hooks) or type(optimizer) not in plain or not _step_aside(follower):
                return original(optimizer, *args, **kwargs)
            known = len(optimizer.state)
            try:
                guard = follower.guard
                return guard.call(original, [optimizer], {}) if guard.must_watch_a_step() else original(optimizer)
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


def _step_aside(follower: Follower) -> bool:
    """Take the follower off, and return whether that was done. It stays in a graph's capture, which needs all sides."""
    return not (modes.HAS_A_STACK and _torch.C._len_torch_dispatch_stack()) and modes.remove(follower)


def _make_grouping(original: Function) -> Function:
    """Name each group of tensors by its side, since clipping and the optimizers move their scalars there."""

    def group(*args: Any, **kwargs: Any) -> dict[Any, Any]:
        groups = original(*args, **kwargs).items()
        return {(sides.of(lists[0][0]), dtype): (lists, indices) for (_, dtype), (lists, indices) in groups}

    return group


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
