"""Finding the Pythons under a command that torchferry did not reach. One that it reaches signs in with its pid."""

from __future__ import annotations

import os
import time
from pathlib import Path

from torchferry._patch import children
from torchferry.findings.reports import plain
from torchferry.launch.parent import processes
from torchferry.launch.reporting import summary

_SECONDS_TO_START = 5
_MOST_CHARACTERS = 200


class RollCall:
    def __init__(self, folder: str) -> None:
        self.unreached: list[str] = []  # their command lines
        self._folder = Path(folder)
        self._waiting_since: dict[processes.Process, float] = {}

    def take(self, running: list[processes.Process]) -> None:
        """Name each Python that has ended, or has had time to start, and has not signed in."""
        now, commands = time.monotonic(), {process.pid: process.command for process in running}
        for process in running:
            is_forked = commands.get(process.parent) == process.command
            if process.is_python and process.command and not is_forked:
                self._waiting_since.setdefault(process, now)
        for process, since in list(self._waiting_since.items()):
            if (self._folder / str(process.pid)).exists():
                del self._waiting_since[process]
            elif process.pid not in commands or now - since > _SECONDS_TO_START:
                del self._waiting_since[process]
                self._name(process.command)
        for name in os.listdir(self._folder) if self._folder.is_dir() else ():
            if name.endswith(".too-old") and name not in self.unreached:  # it has said so itself
                self.unreached.append(name)

    def status_of_a_failed_step(self) -> int:
        """Name a Python that has failed under a checked command, and return its status. Return 0 if none has."""
        for file in sorted(self._folder.glob(f"*{children.STATUS_SUFFIX}")):
            arguments, _, statuses = file.read_bytes().rpartition(children.BEFORE_THE_STATUS)
            if any(statuses[-1:]):  # any earlier one is that of a fork
                step = plain(os.fsdecode(arguments))[:_MOST_CHARACTERS]
                summary.say(f"`{step}` exited with status {statuses[-1]}, and the command went on.", on_a_new_line=True)
                return statuses[-1]
        return 0

    def _name(self, command: str) -> None:
        if command not in self.unreached and not command.endswith((" -V", " --version")):
            self.unreached.append(command)
            summary.say(
                f"could not reach `{plain(command)[:_MOST_CHARACTERS]}`, which runs as plain Python. Leave out -I, -E, "
                "-S and `env -i`, and extend PYTHONPATH rather than replace it, or install torchferry beside it.",
                on_a_new_line=True,
            )
