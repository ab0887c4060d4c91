"""Counting skipped steps without waiting for the device, and explaining a scale that keeps collapsing."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torchferry import _torch
from torchferry.errors import TorchferryWarning
from torchferry.findings import callsite
from torchferry.tensors import nests

# Warn after this many skips once the scale is down to 1, where it cannot be what causes the overflow.
_SKIPS_TO_WARN = 3
# Also warn after this many skips in a row, since a scaler that backs off slowly takes long to reach 1.
_STREAK_TO_WARN = 32
# Steps between asynchronous reads of a fused optimizer's overflow flag.
_POLL_EVERY = 4


class Skips:
    """Counts skipped steps.

    A step's outcome is a bool or, after a fused optimizer, a flag that is still on the device.
    A pickled GradScaler holds one of these, so the attributes' names must stay as they are.
    """

    def __init__(self) -> None:
        self.last: bool | torch.Tensor = False
        self._seen_on_host = 0
        self._unseen: torch.Tensor | None = None  # the sum of the flags that stayed on the device
        self._streak = 0
        self._steps_since_look = 0
        self._in_flight: tuple[torch.Tensor, Any] | None = None  # a flag being copied to the host, and its event
        self._suspicious = False  # an overflow was seen, so synchronise at every step until one is clean
        self._warned = False

    @property
    def total(self) -> int:
        return self._seen_on_host + (0 if self._unseen is None else int(self._unseen.item()))

    def record(self, outcome: bool | torch.Tensor, scale: torch.Tensor, optimizers: Iterable[Any]) -> None:
        """Record one step's outcome. Call it before the gradients are cleared, since the warning examines them."""
        if isinstance(outcome, torch.Tensor) and (outcome.device.type == "cpu" or self._suspicious):
            outcome = bool(outcome.tolist())
        self.last = outcome
        if isinstance(outcome, torch.Tensor):
            self._poll(outcome)
            return
        self._seen_on_host += outcome
        self._streak = self._streak + 1 if outcome else 0
        self._suspicious &= outcome
        if outcome and not self._warned:
            now = scale.item()
            if self._streak >= _STREAK_TO_WARN or (now <= 1 and self.total >= _SKIPS_TO_WARN):
                self._warned = True
                callsite.warn(_collapse_message(now, self.total, optimizers), TorchferryWarning)

    def _poll(self, flag: torch.Tensor) -> None:
        """Copy a flag to the host asynchronously every few steps. Synchronise only after one shows an overflow."""
        self._unseen = flag.clone() if self._unseen is None else self._unseen.to(flag.device).add_(flag)
        self._steps_since_look += 1
        if self._in_flight is not None:
            copy, arrived = self._in_flight
            if arrived.query():
                self._suspicious, self._in_flight = bool(copy.tolist()), None
        elif self._steps_since_look >= _POLL_EVERY and not self._warned:
            event_type = getattr(getattr(torch, flag.device.type, None), "Event", None)
            if event_type is not None:
                self._in_flight = flag.to("cpu", non_blocking=True), event_type()
                self._in_flight[1].record()
                self._steps_since_look = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "last": bool(self.last), "_seen_on_host": self.total, "_unseen": None, "_in_flight": None}


def _collapse_message(scale: float, skipped: int, optimizers: Iterable[Any]) -> str:
    culprits = nests.name_some(_non_finite_names(optimizers))
    return (
        f"The loss scale keeps collapsing: it is {scale:g} after {skipped} skipped steps. "
        + (f"These parameters have non-finite gradients: {culprits}. " if culprits else "")
        + "A smaller scale will not help. Look for inf or NaN in the data, the loss and the forward pass "
        "(`torch.autograd.detect_anomaly()` finds the operator), or run that part in float32."
    )


def _non_finite_names(optimizers: Iterable[Any]) -> Iterator[str]:
    for optimizer in optimizers:
        in_model = _names_in_models({id(p) for group in optimizer.param_groups for p in group["params"]})
        for number, group in enumerate(optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                gradient = parameter.grad
                if gradient is None:
                    continue
                values = gradient.to_local() if _torch.is_dtensor(gradient) else gradient
                if not (values._values() if values.is_sparse else values).isfinite().all():
                    position = f"param_groups[{number}]['params'][{index}] of shape {tuple(parameter.shape)}"
                    given = group.get("param_names")
                    yield given[index] if given else in_model.get(id(parameter), position)


def _names_in_models(wanted: set[int]) -> dict[int, str]:
    """Return each wanted parameter's longest name in any live module, by id. An optimizer rarely knows the names."""
    names: dict[int, str] = {}
    for candidate in gc.get_objects():
        if issubclass(type(candidate), torch.nn.Module) and "_modules" in vars(candidate):
            for name, parameter in torch.nn.Module.named_parameters(candidate):
                if id(parameter) in wanted and len(name) > len(names.get(id(parameter), "")):
                    names[id(parameter)] = name
    return names
