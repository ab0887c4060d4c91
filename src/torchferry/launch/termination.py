"""Reporting before SIGTERM ends the process, with a handler that the script cannot tell from the default."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` is slow to import
import os
from collections.abc import Callable
from typing import Any

from torchferry._patch.ledger import Patches


def install(patches: Patches, finish: Callable[[], object]) -> None:
    """Libraries such as Lightning call the handler that they find, which would end the run before they had saved."""
    if _signal.getsignal(_signal.SIGTERM) != _signal.SIG_DFL:
        return
    set_handler, get_handler, owner = _signal.signal, _signal.getsignal, os.getpid()

    def terminate(number: int, frame: Any) -> None:
        set_handler(number, _signal.SIG_DFL)
        try:
            finish()
        finally:
            os.kill(os.getpid(), number)

    def disguised(handler: Any) -> Any:
        return _signal.SIG_DFL if handler is terminate else handler

    def signal(number: int, handler: Any) -> Any:
        is_default = number == _signal.SIGTERM and handler == _signal.SIG_DFL and os.getpid() == owner
        return disguised(set_handler(number, terminate if is_default else handler))

    def leave_to_the_parent() -> None:
        if get_handler(_signal.SIGTERM) is terminate:
            set_handler(_signal.SIGTERM, _signal.SIG_DFL)

    set_handler(_signal.SIGTERM, terminate)
    patches.set(_signal, "signal", signal)
    patches.set(_signal, "getsignal", lambda number: disguised(get_handler(number)))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=leave_to_the_parent)
