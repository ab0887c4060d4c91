"""The IPython shell that runs a notebook's magics, without a screen and without hiding errors."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

# They would open a window, start a server or wait for the user.
_PASSED_OVER = frozenset(
    """matplotlib config autoreload aimport tensorboard watermark pinfo pinfo2 psource pdb autosave history
    unload_ext tensorflow_version""".split()  # noqa: SIM905
)


class Shell(InteractiveShell):
    system = InteractiveShell.system_raw
    _cell_stack: contextlib.ExitStack

    @classmethod
    def start(cls, cell_stack: contextlib.ExitStack) -> Shell:
        """Return a shell for `__main__`'s names. `cell_stack` is closed at the end of each cell."""
        shell = cls.instance(user_module=sys.modules["__main__"], config=Config(HistoryManager={"enabled": False}))
        shell._cell_stack = cell_stack
        return shell

    def capture(self, line: str) -> None:
        """Do what `%%capture` does, for the rest of the cell."""
        captured = self._cell_stack.enter_context(capture_output())
        self.user_ns.update(dict.fromkeys(filter(str.isidentifier, line.split()), captured))

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        is_other_extension = magic_name in ("load_ext", "reload_ext") and line.strip() != "torchferry"
        if magic_name in _PASSED_OVER or is_other_extension:
            return None
        return super().run_line_magic(magic_name, "-f " * (magic_name == "reset") + line, _stack_depth + 1)

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        """Let the error end the notebook. `%run` would print it and go on."""
        raise
