"""Mends the allocator's two ratios, which it reads from the environment on first use and refuses if they disagree."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch import factories, moves
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.on_cpu import names_mps

_HIGH, _LOW = "PYTORCH_MPS_HIGH_WATERMARK_RATIO", "PYTORCH_MPS_LOW_WATERMARK_RATIO"
_DEFAULT_HIGH, _DEFAULT_LOW, _HIGHEST = 1.7, 1.4, 2.0
# These need the allocator, though they allocate nothing.
_BINDINGS = "setMemoryFraction emptyCache currentAllocatedMemory driverAllocatedMemory recommendedMaxMemory"

WATERMARKS = Rule(
    "watermarks",
    "limit",
    "Memory ratios that MPS refuses are mended: the high one is at most 2, and the low one stays below it.",
    f"Keep {_HIGH} between 0 and 2. If it is below 1.4 and not 0, set {_LOW} lower still.",
)


@fix(
    WATERMARKS,
    when=When("mps", torch=Releases("2.0")),
    issue=129008,
    verified="simulator",
    reproducer=f"""
    import os
    from unittest import mock
    with mock.patch.dict(os.environ, {_HIGH}='1.3', {_LOW}='1.4'):
        torch.ones(1, device='mps')  # raises only if it is the first use of the device
        assert float(os.environ['{_LOW}']) <= 1.3
    """,
)
def install(patches: Patches, log: Log) -> None:
    # A script may set the ratios after it has imported torch, so they are judged as late as possible.
    is_started = False

    def before_allocating() -> None:
        nonlocal is_started
        _mend(log)
        is_started = True

    def before_move(move: moves.Move) -> bool:
        if not is_started and names_mps(move.device):
            before_allocating()
        return False

    def before_creation(call: factories.Creation) -> None:
        if not is_started and names_mps(call.kwargs.get("device") or _torch.default_device()):
            before_allocating()

    def make(original: Function) -> Function:
        @functools.wraps(original)
        def mend_first(*args: Any, **kwargs: Any) -> Any:
            if not is_started:
                _mend(log)
            return original(*args, **kwargs)

        return mend_first

    moves.add_handler(patches, before_move, Stage.REPAIR)
    factories.add_handler(patches, before_creation, Stage.REPAIR)
    wrap_method(patches, torch.UntypedStorage, "mps", make)  # as `torch.load` calls it
    for name in _BINDINGS.split():
        patches.wrap(_torch.C, f"_mps_{name}", make)


def _mend(log: Log) -> None:
    def change(variable: str, which: str, old: float, new: float) -> float:
        problem = f"RuntimeError: invalid {which} watermark ratio {old:g}"
        log.record(WATERMARKS, variable, f"set to {new:.3g}", problem)
        os.environ[variable] = f"{new:.3g}"
        return new

    high, low = _ratio(_HIGH, _DEFAULT_HIGH), _ratio(_LOW, _DEFAULT_LOW)
    if not 0 <= high <= _HIGHEST:
        high = change(_HIGH, "high", high, _HIGHEST if high > 0 else _DEFAULT_HIGH)
    if not 0 <= low <= (high or _HIGHEST):  # a high ratio of 0 means no limit
        change(_LOW, "low", low, (high or _DEFAULT_HIGH) * _DEFAULT_LOW / _DEFAULT_HIGH)


def _ratio(variable: str, default: float) -> float:
    try:
        return float(os.environ.get(variable, default))
    except ValueError:
        return 0.0  # as torch reads text that is no number
