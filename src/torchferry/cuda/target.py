"""The device that stands in for CUDA, and the decision that every handler shares: which requests go there."""

from __future__ import annotations

import numbers
import os
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch

from torchferry import devices
from torchferry.cuda import sides
from torchferry.cuda.guesses import Guesses
from torchferry.errors import UnsupportedError
from torchferry.findings import callsite
from torchferry.findings.log import Log
from torchferry.findings.records import Finding
from torchferry.findings.rules import CUDA_ONLY, TAKE_THE_OTHER_BRANCH, Rule

GUARD_THE_CALL = "Call it only `if torch.cuda.is_available()`, or use torch.accelerator's equivalent."

CUDA_DEVICE = Rule(
    "cuda-device",
    "redirect",
    "A tensor, module or generator is put on a device that is not here, so it goes to the one that is.",
    "Choose the device at run time, as in `device = 'cuda' if torch.cuda.is_available() else "
    "'mps' if torch.backends.mps.is_available() else 'cpu'`, and use `device` here.",
    problem="AssertionError: Torch not compiled with CUDA enabled",
)
DEVICE_INDEX = Rule(
    "device-index",
    "redirect",
    "A device is named by its index, and every index is the one device that is here.",
    "Nothing needs to change: a Mac accepts an index too.",
)

_COMMON_SPELLINGS = frozenset({str, int, torch.device})
_NO_DEVICES = frozenset({type(None), bool, torch.dtype, torch.Tensor})


class Options(Protocol):
    """The job's settings. `precision` and `gpus` can change while the redirect stays in place."""

    @property
    def precision(self) -> str: ...

    @property
    def gpus(self) -> int | None: ...

    @property
    def tensor_device(self) -> str: ...

    @property
    def visible_gpus(self) -> str | None: ...


class _OfThread(threading.local):
    index = 0  # of the current GPU


class Target:
    """`pretend` tells the script's own code that CUDA is here. Without it, CUDA requests are only repaired."""

    def __init__(self, device: torch.device, log: Log, options: Callable[[], Options], pretend: bool) -> None:
        self.device = sides.GPU if device.type == "cpu" else device
        self.backend = devices.backend_of(device)
        self.log = log
        self.redirects = options().gpus != 0 and device.type != "cuda"
        self.pretend = pretend and self.redirects
        # Until the script has asked about CUDA, none of its tensors can be there.
        self.cuda_was_mentioned = False
        self.current = _OfThread()
        self.tensor_device = options().tensor_device
        # Much is put off until the script first uses the device, so that one that never does pays nothing.
        self.was_used = False
        self.on_first_use: list[Callable[[], object]] = []
        self.on_new_call: Callable[[], object] = lambda: None  # a call in the script names CUDA for the first time
        self.has_compiled_draws = False  # random numbers in TorchScript or under torch.compile
        self.guesses: Guesses | None = None  # only on the CPU
        self.types_named: set[torch.dtype] = set()  # the 16-bit types that tensors were given outside autocast
        # What a function tells the script's own code, for a compiler that must ask ahead of time.
        self.answers: dict[Any, Callable[..., Any]] = {}
        self._options = options
        # A Mac that is told to use another device keeps off MPS, where the fixes are not in place.
        has_mps = device.type == "mps" or (torch.backends.mps.is_available() and not self.pretend)
        self.absent_types = ("cuda",) * self.redirects + ("mps",) * (self.redirects and not has_mps)
        self._verdicts: dict[Any, tuple[Rule, str] | None] = {}

    @property
    def precision(self) -> str:
        return self._options().precision if self.pretend or not self.redirects else "keep"

    @property
    def capabilities(self) -> devices.Capabilities:
        """Not `devices.capabilities`, whose probe would count as the script's first use of the GPU."""
        return self.backend.capabilities(self.device)

    def count(self) -> int:
        gpus = self._options().gpus
        return gpus if gpus is not None else int(os.environ.get("LOCAL_WORLD_SIZE") or 1)

    def is_hidden(self) -> bool:
        """Whether the script has asked to see no GPU. The same setting from outside may just keep it off a real one."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return visible in ("", "-1") and visible != self._options().visible_gpus and not self.was_used

    def caller_sees_cuda(self) -> bool:
        """Whether the entry point that is running was called by the script's own code, which is told of CUDA."""
        return self.pretend and callsite.is_own(callsite.caller())

    def holds(self, tensor: torch.Tensor, if_unknown: bool = True) -> bool:
        """Whether a tensor would be on CUDA. On the CPU, one whose side is unknown most likely would."""
        if self.device is sides.GPU:
            self.notice_earlier_use(tensor)
            if not (self.guesses and self.was_used and tensor.device == self.device):
                return False
            side = self.guesses.recall("on", sides.of(tensor))
            return if_unknown if side is sides.UNKNOWN else side is sides.GPU
        return self.cuda_was_mentioned and tensor.device == self.device

    def with_side(self, request: Any) -> Any:
        """On the CPU, the script's own "cpu" names the host. Anything else comes back as it is."""
        if not (self.device is sides.GPU and self.pretend and sides.is_literally_cpu(request)):
            return request
        frame, callee = callsite.caller(), "to"
        while frame is not None and not callsite.is_own(frame):
            callee, frame = frame.f_code.co_name, frame.f_back
        # A library's own `to`, which may be decorated, hands the script's word on.
        return sides.HOST if frame is not None and callee in ("to", "wrapper") else request

    def redirect(self, request: Any, operator: str) -> Any:
        """The real device for a request that names an absent one. Anything else comes back as it is."""
        kind = type(request)
        if kind not in _COMMON_SPELLINGS and (kind in _NO_DEVICES or not isinstance(request, str | numbers.Integral)):
            return request
        try:
            verdict = self._verdicts[request]
        except KeyError:
            verdict = self._verdicts[request] = self._judge(request)
        if verdict is None:
            return request
        is_new = self.log.record(verdict[0], operator, verdict[1])
        if not self.was_used:
            self.begin_use()
        elif is_new:
            self.on_new_call()
        return self.device

    def repeated_redirect(self, request: Any, operator: str) -> list[Finding] | None:
        """As `Log.repeated`, for a request that the running call has just had redirected."""
        verdict, frame = self._verdicts[request], callsite.caller()
        return verdict and frame and self.log.repeated(verdict[0], operator, verdict[1], frame)

    def notice_earlier_use(self, tensor: torch.Tensor) -> None:
        """In a notebook, an earlier activation may have put the tensor on the GPU."""
        if not self.was_used and sides.of(tensor) is sides.GPU:
            self.begin_use()

    def begin_use(self) -> None:
        self.was_used = self.cuda_was_mentioned = True
        while self.on_first_use:
            self.on_first_use.pop(0)()

    def refuse(self, operator: str, feature: str, way_round: str) -> UnsupportedError:
        problem = f"{feature} cannot run on {self.device.type}"
        return self.log.refusal(CUDA_ONLY, operator, problem, f"{way_round} {TAKE_THE_OTHER_BRANCH}")

    def _judge(self, request: Any) -> tuple[Rule, str] | None:
        if isinstance(request, numbers.Integral):
            return (DEVICE_INDEX, f"index {request} -> {self.device}") if int(request) >= 0 else None
        try:
            named = torch.device(request)
        except RuntimeError:
            return None  # torch will say what is wrong with it
        if named.type in self.absent_types:
            return CUDA_DEVICE, f"{named.type} -> {self.device}"
        if named.type == self.device.type == "mps" and named.index:
            return DEVICE_INDEX, f"{named} -> {self.device}"
        return None
