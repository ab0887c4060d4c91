"""Starting the user's program in a fresh Python, so that it is launched by Python itself."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import NamedTuple

from torchferry._patch import children
from torchferry.errors import TorchferryError

# These would make Python ignore the PYTHONPATH that carries torchferry in.
_ISOLATING_FLAGS = ("-E", "-I", "-S")


class Program(NamedTuple):
    """What follows `python` on a command line."""

    arguments: list[str]

    def validate(self) -> None:
        first = self.arguments[0]
        if first == "-m":
            package = self.arguments[1].partition(".")[0]
            in_folder = importlib.machinery.PathFinder.find_spec(package, [os.getcwd()])
            if not package or not (in_folder or importlib.util.find_spec(package)):
                raise TorchferryError(f"no module named {self.arguments[1]!r} here or in this environment")
        elif first != "-" and not os.path.exists(first):
            hint = " Leave out `python`: torchferry starts it." if first.startswith("python") else ""
            hint = " Use `-m torch.distributed.run` in its place." if first == "torchrun" else hint
            raise TorchferryError(f"cannot open {first!r}: no such file.{hint}")
        require_torch()

    def replace_this_process(self, variables: dict[str, str]) -> None:
        """Signals, the terminal and the exit status are then the program's own. Not for Windows, which has no exec."""
        sys.stdout.flush()
        sys.stderr.flush()
        os.execve(sys.executable, self._command(), _environment(variables))

    def run_as_child(self, variables: dict[str, str], stdout_to_stderr: bool = False) -> int:
        import signal
        import subprocess

        environment = _environment(variables)
        child = subprocess.Popen(self._command(), env=environment, stdout=sys.stderr if stdout_to_stderr else None)
        # Ctrl-C reaches the child through the terminal. Either way this process stays to report.
        interrupt = signal.signal(signal.SIGINT, lambda *_: None)
        terminate = signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        try:
            return child.wait()
        finally:
            signal.signal(signal.SIGINT, interrupt)
            signal.signal(signal.SIGTERM, terminate)

    def _command(self) -> list[str]:
        flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
        kept = [flag for flag in flags if flag not in (*_ISOLATING_FLAGS, "-m", "-c")]
        return [sys.executable, *kept, *self.arguments]


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise TorchferryError(f"torch is not installed. Install it with: {sys.executable} -m pip install torch")


def _environment(variables: dict[str, str]) -> dict[str, str]:
    return dict(children.with_boot_folder({**os.environ, **variables}))
