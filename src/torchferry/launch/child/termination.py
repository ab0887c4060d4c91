"""Reporting before SIGTERM ends the process, with a handler that the script cannot tell from the default."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` is slow to import
import _thread
import os
import time
from _signal import SIG_DFL, SIGTERM
from collections.abc import Callable
from typing import Any

from torchferry._patch.ledger import Patches

_NO_FILE = -1
_SECONDS_FOR_THE_MAIN_THREAD = 0.5
_SECONDS_TO_REPORT = 5


def install(patches: Patches, finish: Callable[[], object]) -> None:
    """Have SIGTERM call `finish` first, unless it has a handler. Windows has no such signal that can be handled."""
    if os.name != "nt" and _signal.getsignal(SIGTERM) == SIG_DFL:
        _Termination(patches, finish)


class _Termination:
    """A hidden SIGTERM handler. Lightning and others call one that they find, which would end the run unsaved."""

    def __init__(self, patches: Patches, finish: Callable[[], object]) -> None:
        self._finish, self._owner, self._ending = finish, os.getpid(), _thread.allocate_lock()
        self._set_handler, self._get_handler = _signal.signal, _signal.getsignal
        self._set_wakeup_file, self._scripts_wakeup_file = _signal.set_wakeup_fd, _NO_FILE
        self._was_blocked: dict[int, bool] = {}  # for each thread that is forking
        signals, self._wakeup_file = os.pipe()
        os.set_blocking(self._wakeup_file, False)
        _thread.start_new_thread(self._watch, (signals,))
        self._signal(SIGTERM, SIG_DFL)
        patches.set(_signal, "signal", self._signal)
        patches.set(_signal, "getsignal", lambda number: self._disguised(self._get_handler(number)))
        patches.when_imported("signal", lambda signal: patches.set(signal, "set_wakeup_fd", self._set_wakeup_fd))
        os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._leave_to_parent)

    def _terminate(self, *_: Any) -> None:
        import ctypes

        ctypes.pythonapi.PyOS_setsig(SIGTERM, None)  # the default; `signal` works only in the main thread
        try:
            if self._ending.acquire(timeout=_SECONDS_TO_REPORT):  # the other thread may be reporting already
                self._finish()
        finally:
            os.kill(os.getpid(), SIGTERM)

    def _watch(self, signals: int) -> None:
        """Report from this thread if the main one does not handle SIGTERM soon."""
        # Python runs a handler only between calls, and a long operator or a stuck collective may never return.
        while numbers := os.read(signals, 256):
            if SIGTERM in numbers:
                time.sleep(_SECONDS_FOR_THE_MAIN_THREAD)
                self._terminate()

    def _signal(self, number: int, handler: Any) -> Any:
        is_default = number == SIGTERM and handler == SIG_DFL and os.getpid() == self._owner
        before = self._set_handler(number, self._terminate if is_default else handler)
        self._watch_only_for_our_handler()
        return self._disguised(before)

    def _disguised(self, handler: Any) -> Any:
        return SIG_DFL if handler == self._terminate else handler

    def _set_wakeup_fd(self, file: int, /, **options: Any) -> int:
        self._set_wakeup_file(file, **options)
        before, self._scripts_wakeup_file = self._scripts_wakeup_file, file
        self._watch_only_for_our_handler()
        return before

    def _watch_only_for_our_handler(self) -> None:
        if self._scripts_wakeup_file == _NO_FILE:
            is_ours = self._get_handler(SIGTERM) == self._terminate
            self._set_wakeup_file(self._wakeup_file if is_ours else _NO_FILE, warn_on_full_buffer=False)

    def _block(self) -> None:
        """Hold SIGTERM back during a fork. A new child forgets caught signals, so a Pool would wait for ever."""
        self._was_blocked[_thread.get_ident()] = SIGTERM in _signal.pthread_sigmask(_signal.SIG_BLOCK, [SIGTERM])

    def _unblock(self) -> None:
        if not self._was_blocked.pop(_thread.get_ident()):
            _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [SIGTERM])

    def _leave_to_parent(self) -> None:
        if self._get_handler(SIGTERM) == self._terminate:
            self._signal(SIGTERM, SIG_DFL)
        self._unblock()
