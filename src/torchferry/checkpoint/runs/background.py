"""Writing a checkpoint in a thread, in such a way that a failure is never missed."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any


def is_possible() -> bool:
    """Return whether Python will wait for a thread at exit, and then call the functions registered with `atexit`."""
    return threading.main_thread().is_alive() and multiprocessing.parent_process() is None


@contextlib.contextmanager
def counting_after_the_end() -> Iterator[None]:
    """Make an error fail the process once the main thread has ended, when Python would only print it."""
    try:
        yield
    except Exception as error:
        if not threading.main_thread().is_alive():
            _fail_the_process(error)
        raise


class Writer:
    """Runs `write` in a thread. Its error is raised by `wait` or, if nobody waits, fails the process at exit."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(write,), daemon=False)
        self._thread.start()
        atexit.register(self._at_exit)

    def wait(self) -> None:
        self._thread.join()
        atexit.unregister(self._at_exit)
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            self._failure = error

    def _at_exit(self) -> None:
        if self._failure is not None:
            _fail_the_process(self._failure)


def _fail_the_process(error: BaseException) -> None:
    # `atexit` ignores SystemExit, and `os._exit` would skip the other handlers and lose unflushed files.
    # Python exits with status 120 if its last flush of a standard stream fails, after all of that.
    stream, sys.stderr = sys.stderr, _FailsItsLastFlush(sys.stderr)
    print(f"torchferry: the last background save failed: {error}", file=stream)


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
