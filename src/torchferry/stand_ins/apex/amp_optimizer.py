"""An optimizer under amp: float32 masters of 16-bit weights, unscaling after each backward pass, and skipped steps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from torchferry.stand_ins.apex.amp_state import STATE, LossScaler


class Stash:
    """amp's state for one optimizer. It patches that in place, so that schedulers still hold the right object."""

    def __init__(self, optimizer: Any, has_masters: bool) -> None:
        if hasattr(optimizer, "_amp_stash"):
            raise RuntimeError("A given optimizer should only be passed through amp.initialize once.")
        optimizer._amp_stash = self
        self.reason_to_skip = ""
        self._optimizer, self._has_masters = optimizer, has_masters
        self._weight_of: dict[torch.Tensor, torch.Tensor] = {}  # the model's weight for each master
        self._set_aside: dict[torch.Tensor, torch.Tensor] | None = None
        optimizer._lazy_init_maybe_master_weights = self._make_masters  # scripts call it before they restore masters
        self._override("step", self._step)
        self._override("zero_grad", self._zero_grad)

    def before_backward(self) -> None:
        """Set aside earlier passes' gradients, which are unscaled already and must not mix with the new ones."""
        if self._set_aside is not None:  # the last pass had `delay_unscale`, so this one adds to it
            return
        self._make_masters()
        self._set_aside = {p: p.grad for p in self._parameters() if p.grad is not None}
        for parameter in (*self._set_aside, *self._weight_of.values()):
            parameter.grad = None

    def after_backward(self, scaler: LossScaler) -> bool:
        """Unscale the new gradients, add those set aside, and return whether the step must be skipped."""
        for master, weight in self._weight_of.items():
            master.grad = None if weight.grad is None else weight.grad.float()
        overflowed = scaler.unscale([p.grad for p in self._parameters() if p.grad is not None])
        for parameter, earlier in (self._set_aside or {}).items():
            parameter.grad = earlier if parameter.grad is None else parameter.grad.add_(earlier)
        self._set_aside = None
        return overflowed

    def _parameters(self) -> list[Any]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def _make_masters(self) -> None:
        """Swap 16-bit weights for float32 masters. It is called late, as loads and broadcasts follow `initialize`."""
        state = self._optimizer.state
        for group in self._optimizer.param_groups if self._has_masters else ():
            for position, weight in enumerate(group["params"]):
                if weight.requires_grad and weight.element_size() == 2:
                    group["params"][position] = master = weight.detach().float().requires_grad_()
                    self._weight_of[master] = weight
                    if weight in state:
                        state[master] = {name: _widened(value) for name, value in state.pop(weight).items()}

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        closure = args[0] if args else kwargs.get("closure")
        if closure is not None and (self._has_masters or self.reason_to_skip):
            raise RuntimeError("Currently, Amp does not support closure use with optimizers.")
        result = None
        if self.reason_to_skip:
            STATE.say(self.reason_to_skip)
            self.reason_to_skip = ""
        else:
            result = step(*args, **kwargs)
            for master, weight in self._weight_of.items():
                weight.data.copy_(master.data)
        for master in self._weight_of:
            master.grad = None  # `model.zero_grad()` would not reach them
        return result

    def _zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._make_masters()
        zero_grad(*args, **kwargs)
        self._set_aside = None
        for master, weight in self._weight_of.items():
            master.grad = weight.grad = None

    def _override(self, name: str, replacement: Callable[..., Any]) -> None:
        """Replace a method of the optimizer. Schedulers wrap `step` too, so it stays bound and keeps their marks."""
        original = getattr(self._optimizer, name)

        def method(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        functools.update_wrapper(method, getattr(original, "__func__", original))
        setattr(self._optimizer, name, MethodType(method, self._optimizer))


def _widened(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.is_floating_point() else value
