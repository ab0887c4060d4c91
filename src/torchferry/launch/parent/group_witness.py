"""Telling a signal for this process alone from one for its whole group, which must not be passed on a second time."""

from __future__ import annotations

import os
import subprocess
import time

_SECONDS_FOR_THE_SENDER = 0.05  # a scheduler signals a job's processes one by one


class GroupWitness:
    """An idle process in our process group, which a signal to the whole group ends."""

    def __init__(self) -> None:
        self._process = _start()

    def has_received(self, number: int) -> bool:
        time.sleep(_SECONDS_FOR_THE_SENDER)
        process, self._process = self._process, _start()
        return _end(process) == -number

    def close(self) -> None:
        _end(self._process)


def _start() -> subprocess.Popen[bytes] | None:
    return None if os.name == "nt" else subprocess.Popen("ulimit -c 0; exec cat", shell=True, stdin=subprocess.PIPE)


def _end(process: subprocess.Popen[bytes] | None) -> int | None:
    if process is None:
        return None
    process.communicate()
    return process.returncode
