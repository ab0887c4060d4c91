"""Writing a checkpoint in a thread, in such a way that a failure is never missed."""

from __future__ import annotations

import atexit
import multiprocessing
import sys
import threading
from collections.abc import Callable
from typing import Any


def is_possible() -> bool:
    """Return whether Python will wait for a thread at exit, and then call the functions registered with `atexit`."""
    return threading.main_thread().is_alive() and multiprocessing.parent_process() is None


class Writer:
    """Runs `write` in a thread. Its error is raised by `wait` or, if nobody waits, fails the process at exit."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(write,), daemon=False)
        self._thread.start()
        atexit.register(self._fail_the_process)

    def wait(self) -> None:
        self._thread.join()
        atexit.unregister(self._fail_the_process)
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            self._failure = error

    def _fail_the_process(self) -> None:
        if self._failure is not None:
            # `atexit` ignores SystemExit, and `os._exit` would skip the other handlers and lose unflushed files.
            # Python exits with status 120 if its last flush of a standard stream fails, after all of that.
            stream, sys.stderr = sys.stderr, _FailsItsLastFlush(sys.stderr)
            print(f"torchferry: the last background save failed: {self._failure}", file=stream)


class _FailsItsLastFlush:
    closed = False

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("a background save failed")
