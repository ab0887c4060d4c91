"""The device that stands in for CUDA, and the one decision that every wrapper shares."""

from __future__ import annotations

import numbers
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from torchferry import devices
from torchferry.errors import UnsupportedError
from torchferry.findings import callsite
from torchferry.findings.records import Change, Log

NO_CUDA = "AssertionError: Torch not compiled with CUDA enabled"
PICK_A_DEVICE = (
    "Choose the device at run time, as in `device = 'cuda' if torch.cuda.is_available() else "
    "'mps' if torch.backends.mps.is_available() else 'cpu'`, and use `device` here."
)
GUARD_THE_CALL = "Call it only `if torch.cuda.is_available()`, or use torch.accelerator's equivalent."

_COMMON_SPELLINGS = frozenset({str, int, torch.device})
_NO_DEVICES = frozenset({type(None), bool, torch.dtype, torch.Tensor})


class Target:
    """`pretend` tells the script's own code that CUDA is here. Without it, CUDA requests are only repaired."""

    def __init__(
        self, device: torch.device, log: Log, precision: str = "auto", gpus: int | None = None, pretend: bool = True
    ) -> None:
        self.device = device
        self.backend = devices.backend_of(device)
        self.log = log
        self.precision = precision
        self.redirects = gpus != 0 and device.type != "cuda"
        self.pretend = pretend and self.redirects
        # Until the script has asked about CUDA, none of its tensors can be there.
        self.cuda_was_mentioned = False
        self.current_index = 0
        self.current_stream: Any = None
        # Work put off until the script first uses the device.
        self.before_first_use: Callable[[], object] | None = None
        self.was_used = False
        # What a function tells the script's own code, for a compiler that must ask ahead of time.
        self.answers: dict[Any, Callable[..., Any]] = {}
        self._gpus = gpus
        has_mps = device.type == "mps" or torch.backends.mps.is_available()
        self.absent_types = ("cuda",) * self.redirects + ("mps",) * (self.redirects and not has_mps)
        self._changes: dict[tuple[str, Any], Change | None] = {}

    def retire(self) -> None:
        """Wrappers can outlive an undo, through `from torch import zeros`. They must then do nothing."""
        self.absent_types, self.redirects, self.pretend = (), False, False
        self._changes.clear()

    def count(self) -> int:
        return self._gpus if self._gpus is not None else int(os.environ.get("LOCAL_WORLD_SIZE") or 1)

    def is_own(self, depth: int = 2) -> bool:
        """Whether the script's own code, which is to see CUDA, called the function that asks."""
        try:
            return self.pretend and callsite.author_of(sys._getframe(depth).f_code.co_filename) is callsite.OWN
        except ValueError:  # called straight from C, as a thread's target or at exit
            return False

    def looks_like_cuda(self, device: torch.device) -> bool:
        return self.cuda_was_mentioned and device == self.device

    def redirect(self, request: Any, operator: str) -> Any:
        """The real device for a request that names an absent one. Anything else comes back as it is."""
        kind = type(request)
        if kind not in _COMMON_SPELLINGS and (kind in _NO_DEVICES or not isinstance(request, str | numbers.Integral)):
            return request
        try:
            change = self._changes[operator, request]
        except KeyError:
            change = self._changes[operator, request] = self._change_for(request, operator)
        if change is None:
            return request
        if not self.pretend and (frame := callsite.outside_caller()) and callsite.is_probing(frame):
            return request  # the program has a way out, and a Mac would take it
        self.log.note(change, sys._getframe(1).f_back)
        if not self.was_used:
            self.begin_use()
        return self.device

    def begin_use(self) -> None:
        self.was_used = self.cuda_was_mentioned = True
        work, self.before_first_use = self.before_first_use, None
        if work:
            work()

    def note(self, operator: str, action: str, problem: str = "", advice: str = GUARD_THE_CALL) -> None:
        self.log.note(Change("cuda" if problem else "substitute", operator, action, problem, advice))

    def refuse(self, operator: str, feature: str, way_round: str) -> UnsupportedError:
        advice = f"{way_round} If the script has a branch for machines without CUDA, `--gpus 0` lets it take that."
        return self.log.refusal(operator, f"{feature} cannot run on {self.device.type}", advice)

    def _change_for(self, request: Any, operator: str) -> Change | None:
        if not self.redirects:
            return None
        if isinstance(request, numbers.Integral):
            # A bare index names the current accelerator, so a Mac accepts it.
            return Change("redirect", operator, f"index {request} -> {self.device}") if int(request) >= 0 else None
        try:
            named = torch.device(request)
        except RuntimeError:
            return None  # torch will say what is wrong with it
        if named.type in self.absent_types:
            return Change("redirect", operator, f"{named.type} -> {self.device}", NO_CUDA, PICK_A_DEVICE)
        if named.type == self.device.type == "mps" and named.index:
            return Change("redirect", operator, f"{named} -> {self.device}")
        return None
