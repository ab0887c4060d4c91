"""Where a command's report goes."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import TextIO

from torchferry.errors import TorchferryError, TorchferryWarning
from torchferry.findings.reports import plain


def show(text: str, stream: TextIO) -> None:
    """Print text, escaping what the stream cannot encode."""
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        _discard_the_rest(stream)


def show_bytes(content: bytes, stream: TextIO) -> None:
    try:
        stream.buffer.write(content)
        stream.buffer.flush()
    except BrokenPipeError:
        _discard_the_rest(stream)


def _discard_the_rest(stream: TextIO) -> None:
    # A reader that has gone, as `head` does, must change no exit status.
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def warnings_as_notes() -> Iterator[None]:
    """Print the library's warnings as the command's own lines, without a place in the source."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", TorchferryWarning)
        warnings.showwarning = lambda message, *_, **__: show(plain(f"torchferry: {message}"), sys.stderr)
        yield


def has_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (stream.isatty() and os.environ.get("TERM") != "dumb")


def require_writable(path: str) -> None:
    """Raise unless a path can be written. Call it before the program runs, so that the result is not lost."""
    target = path if os.path.exists(path) else os.path.dirname(os.path.abspath(path))
    if os.path.isdir(path) or not os.access(target, os.W_OK):
        raise TorchferryError(f"cannot write to {path}: name a file in a folder that exists")
