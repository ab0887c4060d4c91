"""The side of a tensor that was computed while following was paused: recalled where possible, and else doubted."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch import moves
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.following import Follower
from torchferry.cuda.sides import UNKNOWN
from torchferry.errors import StrictError
from torchferry.findings import callsite, sites
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule

ASSUMED_TRANSFER = Rule(
    "assumed-transfer",
    "guess",
    "On the CPU, torchferry could not tell whether a move was between host and GPU, and so whether it copies. "
    "The tensor was then written to. A computed tensor is taken to be on the other side from the one that it is sent "
    "to, and its own `.device` to be the GPU.",
    "Add `.clone()` where a copy is meant, and leave the move out where none is.",
    "guessed whether this move copies, and the tensor was then written to",
)

_CALLERS_IN_A_PLACE = 4
_SMALL = 2**16  # bytes; comparing values also notices writes through numpy and `.data`
_OPERATORS_TO_WATCH = 1000
_VARIES = torch.device("cpu")


class Guesses:
    def __init__(self, patches: Patches, log: Log) -> None:
        self.follower, self._log = Follower(patches, may_pause=lambda: not log.is_strict), log
        self._usual: dict[tuple[Any, ...], torch.device] = {}
        self._doubted: set[sites.Site] = set()
        self._visited: set[tuple[Any, ...]] = set()
        atexit.register(self._look_a_last_time)
        patches.on_undo(lambda: atexit.unregister(self._look_a_last_time))
        patches.on_undo(self._look_a_last_time)

    @property
    def can_watch(self) -> bool:
        """Not during a pause, when each call has been watched before."""
        return self.follower.is_on or not self.follower.is_possible

    def follow_if_new(self) -> None:
        """The script has left its loop if the running entry point was never called from here before."""
        if (frame := callsite.caller()) is not None:
            place = frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti
            if place not in self._visited:
                self._visited.add(place)
                self.follower.resume()

    def recall(self, role: str, side: torch.device) -> torch.device:
        """Learn a side at the running call, or give an unknown one the side that it has always had there."""
        if side is not UNKNOWN and not self.follower.is_on:
            return side
        frame = callsite.caller()
        place: list[object] = [role]
        while frame is not None and len(place) <= _CALLERS_IN_A_PLACE:
            place.append((frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti))
            frame = frame.f_back
        usual = self._usual.get(key := tuple(place))
        if side is not UNKNOWN:
            self._usual[key] = side if usual is None or usual is UNKNOWN or usual is side else _VARIES
            return side
        if usual is None:
            self._usual[key] = UNKNOWN
            self.follower.resume()
        elif usual is _VARIES:
            self.follower.never_pause()
        else:
            return usual
        return UNKNOWN

    def doubt(self, operator: str, original: torch.Tensor, moved: torch.Tensor) -> None:
        """Whether a move should have copied matters only if either tensor is written to while both are alive."""
        if moved.layout is not torch.strided or moved.dtype is not original.dtype or not moves.is_on_cpu(original):
            return
        if _torch.VERSION < (2, 3) or type(original) not in _torch.PLAIN_TENSORS or sides.storage_of(original) is None:
            return
        if hasattr(original.untyped_storage(), "_torchferry_is_loaded"):
            return  # a file does not tell the side, and what was loaded is hardly ever read again after a move
        if (site := sites.of_frame(callsite.caller())) in self._doubted:
            return
        self._doubted.add(site)
        was_original_written, was_moved_written = _watch(original), _watch(moved)
        storage, result, operators = weakref.ref(original.untyped_storage()), weakref.ref(moved), itertools.count()
        # A write through numpy may be a copy's last use, so its memory is held until it has been compared.
        held = [moved.untyped_storage()] if moved is not original and moved.untyped_storage().nbytes() <= _SMALL else []

        def is_settled() -> bool:
            if storage() is None or next(operators) > _OPERATORS_TO_WATCH:
                held.clear()
                return True
            if is_written := was_moved_written() or (result() is not None and was_original_written()):
                self._log.record(ASSUMED_TRANSFER, operator, site=site)
            return is_written

        self.follower.watchers.append(is_settled)

    def _look_a_last_time(self) -> None:
        with contextlib.suppress(StrictError):  # too late to stop, but it is in the summary
            self.follower.run_watchers()


def _watch(tensor: torch.Tensor) -> Callable[[], bool]:
    """Returns a function that tells whether the tensor's memory has been written to since."""
    reference = weakref.ref(tensor if tensor._base is None else tensor._base)
    version = None if tensor.is_inference() else tensor._version
    memory = weakref.ref(storage := tensor.untyped_storage())
    before = _bytes_of(storage).clone() if storage.nbytes() <= _SMALL else None

    def was_written() -> bool:
        now, storage = reference(), memory()
        if now is not None and version is not None and now._version != version:
            return True
        return storage is not None and before is not None and not torch.equal(_bytes_of(storage), before)

    return was_written


def _bytes_of(storage: Any) -> torch.Tensor:
    return _torch.C._VariableFunctions.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
