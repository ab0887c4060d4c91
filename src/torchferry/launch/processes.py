"""The processes that are running under one, as the system lists them."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PYTHON = re.compile(r"(?i)python[\d.]*t?")


class Process(NamedTuple):
    pid: int
    parent: int
    command: str
    is_python: bool


def tree(root: int) -> list[Process]:
    """A process and its descendants, parents first. Empty on Windows."""
    if sys.platform == "linux":
        parents, describe = dict(_parents_in_proc()), _describe_in_proc
    else:
        rows = {int(row[0]): row[1:] for row in _rows_of_ps()}
        parents = {pid: int(row[0]) for pid, row in rows.items()}

        def describe(pid: int) -> tuple[str, str]:
            return rows[pid][1], rows[pid][1].split()[0]

    found, pending = [], [root] * (root in parents)
    for pid in pending:
        pending += [child for child, parent in parents.items() if parent == pid]
        with contextlib.suppress(OSError):  # it has just ended
            command, program = describe(pid)
            found.append(Process(pid, parents[pid], command, bool(_PYTHON.fullmatch(os.path.basename(program)))))
    return found


def _parents_in_proc() -> Iterator[tuple[int, int]]:
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            yield int(name), int(Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()[1])


def _describe_in_proc(pid: int) -> tuple[str, str]:
    command = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ").strip()
    return command, os.readlink(f"/proc/{pid}/exe")


def _rows_of_ps() -> list[list[str]]:
    try:
        listing = subprocess.check_output(["ps", "-axww", "-o", "pid=,ppid=,command="], text=True, errors="replace")
    except (OSError, subprocess.CalledProcessError):
        return []
    return [row for line in listing.splitlines() if len(row := line.split(maxsplit=2)) == 3]
