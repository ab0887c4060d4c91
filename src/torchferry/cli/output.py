"""Where a command's report goes."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

from torchferry.errors import TorchferryError, TorchferryWarning


def show(text: str, stream: TextIO) -> None:
    """Print text, escaping what the stream cannot encode."""
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def show_bytes(content: bytes, stream: TextIO) -> None:
    stream.buffer.write(content)
    stream.buffer.flush()


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def survive_closed_pipes() -> None:
    """Make a reader that has gone, as `head` does, change nothing: no error, and the same exit status."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) and os.name != "nt":
            raw = io.BufferedWriter(_Forgiving(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(raw, stream.encoding, stream.errors, line_buffering=True))


@contextlib.contextmanager
def warnings_as_notes() -> Iterator[None]:
    """Print the library's warnings as the command's own lines, without a place in the source."""
    from torchferry.findings.reports import plain

    with warnings.catch_warnings():
        warnings.simplefilter("always", TorchferryWarning)
        warnings.showwarning = lambda message, *_, **__: show(plain(f"torchferry: {message}"), sys.stderr)
        yield


def has_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (stream.isatty() and os.environ.get("TERM") != "dumb")


def deliver(report: str, summary: str, path: str | None, terminal: TextIO | None = None) -> None:
    """Print a report, or write it to a file and print its summary."""
    from torchferry._files import atomic

    if path:
        with atomic.replacing(path) as file:
            file.write(report.encode(errors="backslashreplace") + b"\n")
    show(summary if path else report, terminal or sys.stdout)


def require_writable(path: str) -> None:
    """Raise unless a path can be written. Call it before the program runs, so that the result is not lost."""
    target = path if os.path.exists(path) else os.path.dirname(os.path.abspath(path))
    if os.path.isdir(path) or not os.access(target, os.W_OK):
        raise TorchferryError(f"cannot write to {path}: name a file in a folder that exists")
