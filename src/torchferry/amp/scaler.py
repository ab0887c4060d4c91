"""`torchferry.GradScaler`: loss scaling on any device, with torch's interface."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

import torch

from torchferry import devices
from torchferry.amp import fused, kernels, options
from torchferry.amp.skips import Skips
from torchferry.errors import DeviceError, TorchferryWarning
from torchferry.findings import callsite

if TYPE_CHECKING:
    from torch.amp import GradScaler as TorchScaler
else:
    TorchScaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)

# Libraries read a scaler's private state, so ours keeps torch's attribute names and stages.
_torch_module = sys.modules[TorchScaler.__module__]
Stage = _torch_module.OptState

OnCpu = Literal["scale", "disable", "error"]


class GradScaler(TorchScaler):
    """`torch.amp.GradScaler` for every device. It keeps its scale on the device of the tensors that it scales.

    Args:
        device: Accepted for compatibility with torch, and not needed.
        init_scale: The first scale.
        growth_factor: Multiplies the scale after `growth_interval` steps in a row without an overflow.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: How many steps in a row must be free of overflow before the scale grows.
        enabled: With False, nothing is scaled and `step` only calls the optimizer.
        on_cpu: What to do if the first tensor is on the CPU: "scale", "disable" (warn, then act as with
            `enabled=False`) or "error".

    Raises:
        ValueError: An option is out of range, or a scale was passed as `device`.

    Examples:
        >>> import torch, torchferry as ferry
        >>> weight = torch.nn.Parameter(torch.ones(1))
        >>> optimizer, scaler = torch.optim.SGD([weight], lr=0.5), ferry.GradScaler()
        >>> scaler.scale(weight.sum()).backward()
        >>> scaler.step(optimizer)
        >>> scaler.update()
        >>> weight.item()
        0.5
    """

    _mps_obeys: bool | None = None  # found out at the first fused step there

    def __init__(
        self,
        device: str | torch.device | None = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        on_cpu: OnCpu = "scale",
    ) -> None:
        options.check_device(device)
        options.require(on_cpu in ("scale", "disable", "error"), "on_cpu must be 'scale', 'disable' or 'error'", on_cpu)
        if enabled:
            options.check_rule(init_scale, growth_factor, backoff_factor, growth_interval)
        self._device = "" if device is None else str(device).partition(":")[0]
        self._enabled = enabled
        self._init_scale = init_scale
        self._growth_factor = growth_factor
        self._backoff_factor = backoff_factor
        self._growth_interval = growth_interval
        self._init_growth_tracker = 0
        self._scale = self._growth_tracker = None
        self._per_optimizer_states = defaultdict(_torch_module._refresh_per_optimizer_state)
        self._on_cpu = on_cpu
        self._passing_through = False
        self._mid_iteration = False
        self._skips = Skips()

    @property
    def last_step_skipped(self) -> bool:
        """Whether any optimizer's latest step was skipped. Use it to skip the learning-rate scheduler's step too.

        With a fused optimizer, reading it synchronises with the device.

        Examples:
            >>> import torch, torchferry as ferry
            >>> weight = torch.nn.Parameter(torch.ones(1))
            >>> optimizer, scaler = torch.optim.SGD([weight], lr=0.5), ferry.GradScaler()
            >>> scaler.scale(weight.sum() * float("inf")).backward()
            >>> scaler.step(optimizer)
            >>> scaler.last_step_skipped, weight.item()
            (True, 1.0)
        """
        return self._skipping_now() if self._has_stepped() else bool(self._skips.last)

    @property
    def skipped_steps(self) -> int:
        """The number of iterations in which a step was skipped, since this scaler was built.

        With a fused optimizer, reading it synchronises with the device.

        Examples:
            >>> import torch, torchferry as ferry
            >>> weight = torch.nn.Parameter(torch.ones(1))
            >>> optimizer, scaler = torch.optim.SGD([weight], lr=0.5), ferry.GradScaler()
            >>> scaler.scale(weight.sum() * float("inf")).backward()
            >>> scaler.step(optimizer)
            >>> scaler.skipped_steps
            1
        """
        return self._skips.total + (self._has_stepped() and self._skipping_now())

    def scale(self, outputs: Any) -> Any:
        """Multiply a loss by the scale, so that its small gradients do not underflow.

        Args:
            outputs: A tensor, or an iterable of tensors.

        Returns:
            The scaled tensor, list or tuple; an iterator for any other iterable. If disabled, `outputs` itself.

        Raises:
            ValueError: `outputs` holds something other than tensors.
            DeviceError: The first tensor is on the CPU, and `on_cpu` is "error".

        Examples:
            >>> import torch, torchferry as ferry
            >>> ferry.GradScaler(init_scale=8.0).scale(torch.tensor(0.5))
            tensor(4.)
        """
        if not self._enabled:
            return outputs
        if isinstance(outputs, torch.Tensor):
            if not self._mid_iteration:
                self._bind(outputs.device)
            return outputs if self._scale is None else outputs * kernels.copy_to(self._scale, outputs.device)
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ValueError(f"outputs must be a Tensor or an iterable of Tensors, not {type(outputs).__name__}")
        scaled = map(self.scale, outputs)
        return getattr(outputs, "_make", type(outputs))(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Divide gradients by the scale in place, for instance before clipping them. `step` does not repeat it.

        Args:
            optimizer: The optimizer whose parameters hold the gradients.

        Raises:
            RuntimeError: `scale` has never been called, or this optimizer was unscaled or stepped since `update`.
            ValueError: A gradient is float16.

        Examples:
            >>> import torch, torchferry as ferry
            >>> weight = torch.nn.Parameter(torch.ones(1))
            >>> optimizer, scaler = torch.optim.SGD([weight], lr=0.5), ferry.GradScaler()
            >>> scaler.scale(weight.sum()).backward()
            >>> weight.grad
            tensor([65536.])
            >>> scaler.unscale_(optimizer)
            >>> weight.grad
            tensor([1.])
        """
        if not self._enabled:
            return
        scale, _ = self._check_scale_growth_tracker("unscale_")
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is Stage.UNSCALED:
            raise RuntimeError(
                "unscale_() has already been called on this optimizer since the last update(). "
                "Call it once a step, after the last backward pass of any accumulation."
            )
        if state["stage"] is Stage.STEPPED:
            raise RuntimeError(
                "unscale_() is being called after step(). Call it before step(), or call update() first."
            )
        # In float32 the reciprocal equals torch's, which is computed in float64, for every positive finite scale.
        self._check_gradients(optimizer, scale.reciprocal(), allow_float16=False)
        state["stage"] = Stage.UNSCALED

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> float | None:
        """Unscale the gradients unless `unscale_` has, and step the optimizer if all of them are finite.

        Args:
            optimizer: The optimizer to step.
            *args: Passed to `optimizer.step`.
            **kwargs: Passed to `optimizer.step`. `closure` is refused unless the scaler is disabled.

        Returns:
            What `optimizer.step` returned, or None if it was not called.

        Raises:
            RuntimeError: `scale` has never been called, this optimizer was stepped since `update`, it has no
                gradients, or `closure` was given.
            ValueError: A gradient is float16, and the optimizer does not unscale it itself as fused ones do.

        Examples:
            >>> import torch, torchferry as ferry
            >>> weight = torch.nn.Parameter(torch.ones(1))
            >>> optimizer, scaler = torch.optim.SGD([weight], lr=0.5), ferry.GradScaler()
            >>> scaler.scale(weight.sum()).backward()
            >>> scaler.step(optimizer)
            >>> weight.item()
            0.5
        """
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError(
                "Closure use is not currently supported if GradScaler is enabled. "
                "Run the forward and backward passes first, then call step(optimizer)."
            )
        scale, tracker = self._check_scale_growth_tracker("step")
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is Stage.STEPPED:
            raise RuntimeError("step() has already been called since the last update(). Call update() after each step.")
        has_kernels = kernels.has_fused(scale.device.type)
        is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
        if is_fused and has_kernels and (fused.takes_scaler(optimizer) or self._is_obeyed_by(optimizer)):
            result = self._let_optimizer_unscale(optimizer, state, scale, args, kwargs)
        else:
            # A fused optimizer may have float16 gradients, and a factor of the program's own to divide them by.
            own_scale = getattr(optimizer, "grad_scale", None) if is_fused else None
            if state["stage"] is Stage.READY and not is_fused:
                self.unscale_(optimizer)
            elif state["stage"] is Stage.READY:
                self._check_gradients(optimizer, scale.reciprocal(), allow_float16=True)
            if own_scale is not None:
                kernels.unscale(kernels.gradients_of(optimizer), own_scale.reciprocal(), allow_float16=True)
                del optimizer.grad_scale  # type: ignore[attr-defined]
            flag = self._flag_of([state], scale.device)
            if has_kernels:
                state["skipped"] = bool(flag.item())
            else:  # synchronise only once a step: fetch what update() needs along with the flag
                skipped, *state["on_host"] = torch.stack([flag, scale, tracker.float()]).tolist()
                state["skipped"] = bool(skipped)
            result = None if state["skipped"] else optimizer.step(*args, **kwargs)
        state["stage"] = Stage.STEPPED
        return result

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        """End the iteration. The scale shrinks after an overflow, and grows after `growth_interval` steps without one.

        Args:
            new_scale: Set the scale to this instead: a positive number, or a tensor of one element.

        Raises:
            RuntimeError: `scale` has never been called, or there is no `new_scale` and no gradient was checked by
                `step` or `unscale_` in this iteration.
            ValueError: `new_scale` is neither of those, or requires grad.

        Examples:
            >>> import torch, torchferry as ferry
            >>> weight = torch.nn.Parameter(torch.ones(1))
            >>> optimizer, scaler = torch.optim.SGD([weight], lr=0.5), ferry.GradScaler()
            >>> scaler.scale(weight.sum() * float("inf")).backward()
            >>> scaler.step(optimizer)
            >>> scaler.update()
            >>> scaler.get_scale()
            32768.0
        """
        if not self._enabled:
            return
        scale, tracker = self._check_scale_growth_tracker("update")
        if new_scale is not None:
            options.check_new_scale(new_scale)
        states = [state for state in self._per_optimizer_states.values() if state["found_inf_per_device"]]
        if states or new_scale is None:
            flag = self._flag_of(states, scale.device)
            known = all("skipped" in state for state in states)
            outcome = any(state["skipped"] for state in states) if known else flag
            self._skips.record(outcome, scale, [state["optimizer"] for state in states])
        if isinstance(new_scale, torch.Tensor):
            scale.copy_(new_scale.reshape(()))
        elif new_scale is not None:
            scale.fill_(new_scale)
        elif kernels.has_fused(scale.device.type):
            torch._amp_update_scale_(scale, tracker, flag, *self._rule)
        else:
            self._advance_on_host(bool(outcome), states[0].get("on_host"))
        self._per_optimizer_states.clear()
        self._mid_iteration = False

    def state_dict(self) -> dict[str, Any]:
        """The scaler's state, which torch's own scaler can load too.

        Returns:
            The scale, the growth settings and the count of steps towards the next growth. Empty with `enabled=False`.
            A scaler that disabled itself, as with `on_cpu="disable"`, keeps its state for a run on another device.

        Examples:
            >>> import torchferry as ferry
            >>> ferry.GradScaler(init_scale=8.0).state_dict()["scale"]
            8.0
        """
        if not self._passing_through:
            return super().state_dict()
        return {key: getattr(self, attribute) for key, attribute in _STATE_ATTRIBUTES.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the scaler's state. With `enabled=False` this does nothing.

        Args:
            state_dict: What `state_dict` returned, on this class or on torch's.

        Raises:
            RuntimeError: An entry is missing, as in the empty state of a disabled scaler.

        Examples:
            >>> import torchferry as ferry
            >>> scaler = ferry.GradScaler()
            >>> scaler.load_state_dict(ferry.GradScaler(init_scale=8.0).state_dict())
            >>> scaler.get_scale()
            8.0
        """
        if not (self._enabled or self._passing_through):
            return
        if missing := [key for key in _STATE_ATTRIBUTES if key not in state_dict]:
            raise RuntimeError(
                f"The source state dict {'lacks ' + ', '.join(missing) if state_dict else 'is empty'}. "
                "A disabled GradScaler saves an empty one: do not load it, or build this scaler with enabled=False."
            )
        for key, attribute in _STATE_ATTRIBUTES.items():
            setattr(self, attribute, state_dict[key])
        if self._scale is not None:
            self._lazy_init_scale_growth_tracker(self._scale.device)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_mid_iteration": False, "_mps_obeys": None}

    @property
    def _rule(self) -> tuple[float, float, int]:
        return self._growth_factor, self._backoff_factor, self._growth_interval

    def _advance_on_host(self, overflowed: bool, fetched: list[float] | None = None) -> None:
        scale, tracker = self._check_scale_growth_tracker("update")
        now, clean_steps = fetched or (scale.item(), tracker.item())
        now, clean_steps = kernels.next_scale(now, int(clean_steps), overflowed, *self._rule)
        scale.fill_(now)
        tracker.fill_(clean_steps)

    def _bind(self, device: torch.device) -> None:
        if self._scale is not None and self._growth_tracker is not None:
            if self._scale.device != device:
                self._scale, self._growth_tracker = self._scale.to(device), self._growth_tracker.to(device)
        elif device.type == "cpu" and self._on_cpu == "error":
            raise DeviceError(
                "GradScaler got a CPU tensor and on_cpu='error'. Move the model to an accelerator, "
                "turn mixed precision off with enabled=False, or pass on_cpu='scale' or 'disable'.",
                requested=str(device),
                available=devices.available_names(),
            )
        elif device.type == "cpu" and self._on_cpu == "disable":
            self._pass_through("the tensors are on the CPU and on_cpu='disable'")
        elif problem := _why_not_scale(device):
            self._pass_through(f"it cannot check gradients on {device} ({problem})")
        else:
            self._lazy_init_scale_growth_tracker(device)
        self._device, self._mid_iteration = device.type, True

    def _pass_through(self, reason: str) -> None:
        self._enabled, self._passing_through = False, True
        callsite.warn(f"GradScaler is disabled because {reason}. Training goes on unscaled.", TorchferryWarning)

    def _lazy_init_scale_growth_tracker(self, dev: torch.device) -> None:
        self._scale = torch.full((), self._init_scale, dtype=torch.float32, device=dev)
        self._growth_tracker = torch.full((), self._init_growth_tracker, dtype=torch.int32, device=dev)

    def _check_scale_growth_tracker(self, funcname: str) -> tuple[torch.Tensor, torch.Tensor]:
        if self._scale is None or self._growth_tracker is None:
            raise RuntimeError(f"{funcname}() was called before scale(). Use `scaler.scale(loss).backward()` first.")
        return self._scale, self._growth_tracker

    def _check_gradients(self, optimizer: torch.optim.Optimizer, inverse: torch.Tensor, allow_float16: bool) -> None:
        flags = kernels.unscale(kernels.gradients_of(optimizer), inverse, allow_float16)
        self._per_optimizer_states[id(optimizer)].update(found_inf_per_device=flags, optimizer=optimizer)

    def _check_inf_per_device(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        scale, _ = self._check_scale_growth_tracker("step")
        self._check_gradients(optimizer, torch.ones_like(scale), allow_float16=True)
        return self._found_inf_per_device(optimizer)

    def _let_optimizer_unscale(
        self, optimizer: Any, state: dict[str, Any], scale: torch.Tensor, args: Any, kwargs: dict[str, Any]
    ) -> float | None:
        """Step a fused optimizer, which unscales and skips on the device, so there is no need to synchronise."""
        if fused.takes_scaler(optimizer):
            return optimizer.step(*args, **kwargs, grad_scaler=self)
        own_scale = getattr(optimizer, "grad_scale", None)
        if state["stage"] is Stage.READY:
            self._check_inf_per_device(optimizer)
            own_scale = scale if own_scale is None else scale * own_scale
        optimizer.grad_scale, optimizer.found_inf = own_scale, self._flag_of([state], scale.device)
        try:
            return optimizer.step(*args, **kwargs)
        finally:
            del optimizer.grad_scale, optimizer.found_inf

    def _is_obeyed_by(self, optimizer: torch.optim.Optimizer) -> bool:
        if self._mps_obeys or not fused.uses_mps(optimizer):
            return True
        if self._mps_obeys is None:
            self._mps_obeys = fused.mps_obeys_scaler()
        return self._mps_obeys

    @staticmethod
    def _flag_of(states: Iterable[dict[str, Any]], device: torch.device) -> torch.Tensor:
        flags = [flag for state in states for flag in state["found_inf_per_device"].values()]
        if not flags:
            raise RuntimeError(
                "No inf checks were recorded: no optimizer has a gradient. Call `scaler.scale(loss).backward()`, "
                "then `scaler.step(optimizer)` with an optimizer that holds the model's parameters, then `update()`."
            )
        return kernels.combine(flags, device)

    def _has_stepped(self) -> bool:
        return any(state["stage"] is Stage.STEPPED for state in self._per_optimizer_states.values())

    def _skipping_now(self) -> bool:
        return any(
            state["skipped"] if "skipped" in state else any(map(bool, state["found_inf_per_device"].values()))
            for state in self._per_optimizer_states.values()
        )


_STATE_ATTRIBUTES = {
    "scale": "_init_scale",
    "growth_factor": "_growth_factor",
    "backoff_factor": "_backoff_factor",
    "growth_interval": "_growth_interval",
    "_growth_tracker": "_init_growth_tracker",
}


def _why_not_scale(device: torch.device) -> str:
    if kernels.has_fused(device.type) and device.type != "meta":
        return ""
    try:
        probe = torch.ones(2, dtype=torch.float32, device=device)
        kernels.unscale([probe], probe[0].clone(), allow_float16=False)[probe.device].item()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return ""
