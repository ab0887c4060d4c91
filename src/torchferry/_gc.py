"""Sparing Python's garbage collector needless work."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Pause garbage collection, for code that makes many lasting objects: each full pass visits all of torch's too."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def promote_all() -> None:
    """Make every object old without visiting it, which after a long pause saves two slow collections."""
    if not gc.get_freeze_count():  # what the program has frozen must stay so
        gc.freeze()
        gc.unfreeze()
