"""Following new code operator by operator, to learn which side each computed tensor is on.

That costs a few microseconds an operator, so it pauses once the script only repeats itself, as in its training loop.
It resumes when the script reaches a move or a factory that it has not called before. In strict mode it never pauses.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch import modes
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.findings import callsite
from torchferry.tensors import nests

_REPEATS_BEFORE_PAUSING = 200  # operators in a row, all from calls in the script that have run before
_CAN_FOLLOW = _torch.VERSION >= (2, 3)
_Mode: Any = torch.overrides.TorchFunctionMode if _CAN_FOLLOW else object  # torch 1.12's cannot be constructed


class Follower(_Mode):  # type: ignore[misc]
    def __init__(self, patches: Patches, may_pause: Callable[[], bool]) -> None:
        # Each is called after every operator (or move, without following) until it returns True, or following pauses.
        self.watchers: list[Callable[[], bool]] = []
        self.is_on = False
        self.is_possible = _CAN_FOLLOW
        self._thread = threading.current_thread()  # each thread has its own stack of modes
        self._seen: dict[tuple[int, int], object] = {}
        self._repeats, self._may_pause = 0, may_pause
        self._is_counting = False
        patches.on_undo(self._stop)
        if self.is_possible:
            wrap_method(patches, torch.overrides, "has_torch_function", self._make_has_torch_function)
            patches.when_imported("torch._dynamo", lambda dynamo: self._stop_when_compiling(patches, dynamo))

    def resume(self) -> None:
        self._repeats, self._is_counting = 0, self._may_pause()
        if not self._thread.is_alive():  # as in a process that another thread forked
            self._thread, self.is_on = threading.current_thread(), False
        if self.is_possible and not self.is_on and self._may_join_the_stack():
            _torch.C._push_on_torch_function_stack(self)
            self.is_on = True

    def never_pause(self) -> None:
        """For a script whose loop turns out to depend on sides that only following can tell."""
        self._may_pause = lambda: False
        self.resume()

    def run_watchers(self) -> None:
        watchers, self.watchers = self.watchers, []  # they call operators, and may raise
        self.watchers += [watch for watch in watchers if not watch()]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if not self.is_on:
            return result
        if not (args and result is args[0]) and (results := nests.operands([result])):
            operands = nests.operands([*args, *kwargs.values()] if kwargs else args)
            for tensor in results if operands else ():
                sides.inherit(tensor, operands)
        if self.watchers:
            self.run_watchers()
        if self._is_counting:
            self._count(sys._getframe().f_back)
        return result

    def _count(self, frame: FrameType | None) -> None:
        while frame is not None and callsite.author_of(frame.f_code.co_filename) is not callsite.OWN:
            frame = frame.f_back
        if frame is not None and (place := (id(frame.f_code), frame.f_lasti)) not in self._seen:
            self._seen[place] = frame.f_code  # holding the code keeps its id unique
            self._repeats = 0
        self._repeats += 1
        if self._repeats > _REPEATS_BEFORE_PAUSING and self._may_pause() and sys.getprofile() is None:
            # torch has taken this mode off the stack for the call, and puts it back afterwards. Leave it then.
            sys.setprofile(self._pause_once_returned)

    def _pause_once_returned(self, *event: Any) -> None:
        if self._pause():
            sys.setprofile(None)

    def _pause(self) -> bool:
        if modes.remove(self):
            self.is_on = False
            self.watchers.clear()
        return not self.is_on

    def _stop(self) -> None:
        self.is_possible = False
        if self.is_on:
            self._pause()
            self.is_on = False

    def _may_join_the_stack(self) -> bool:
        """Another mode would take this one off in place of itself. A default device stays at the bottom."""
        from torch.utils import _device

        in_backward = _torch.C._current_graph_task_id() != -1
        if threading.current_thread() is not self._thread or in_backward or _torch.is_compiling():
            return False
        return list(map(type, modes.stack())) == [_device.DeviceContext] * (_device.CURRENT_DEVICE is not None)

    def _stop_when_compiling(self, patches: Patches, dynamo: Any) -> None:
        """torch.compile would trace this mode, and compile again whenever it came or went."""

        def make(original: Function) -> Function:
            def convert(*args: Any, **kwargs: Any) -> Any:
                self._stop()
                _introduce_has_torch_function(dynamo)
                return original(*args, **kwargs)

            return convert

        wrap_method(patches, dynamo.convert_frame.CatchErrorsWrapper, "__call__", make)

    def _make_has_torch_function(self, original: Function) -> Function:
        """Transformer layers avoid their fast path under any mode, and its results differ slightly."""

        def has_torch_function(values: Any) -> bool:
            if not (self.is_on and modes.stack() == [self]):
                return original(values)
            with _torch.TORCH.overrides._pop_mode_temporarily():
                return original(values)

        return has_torch_function


def _introduce_has_torch_function(dynamo: Any) -> None:
    """The compiler's table lists our wrapper, but `Tensor.__floordiv__` and its kin still call torch's own."""
    functions = getattr(dynamo.variables, "TorchInGraphFunctionVariable", None)
    handlers: dict[Any, Any] = getattr(functions, "_get_handlers", dict)()
    if handler := handlers.get(torch.overrides.has_torch_function):
        handlers.setdefault(_torch.C._has_torch_function, handler)
