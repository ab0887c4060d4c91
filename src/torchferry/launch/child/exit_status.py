"""Telling `check` how each Python that a shell started has ended, since the shell may go on after a failure."""

from __future__ import annotations

import os
import sys

from torchferry._patch import children, imports
from torchferry.findings import callsite

_STEP_VARIABLE = "TORCHFERRY_STEP"  # the roll of the command in which a Python above answers for this one


def install() -> None:
    """Note the status of a script, or of what imports torch. A `-c` is commonly a probe, and pip is no part of it."""
    roll, program = os.environ.get(children.ROLL_VARIABLE, "").partition(os.pathsep)[0], sys.argv[0]
    if not roll or os.environ.get(_STEP_VARIABLE) == roll or program == "-c":
        return
    os.environ[_STEP_VARIABLE] = roll
    if program.endswith(".py") and callsite.is_own_file(program):
        _note_at_exit(roll)
    else:
        imports.after_import("torch", lambda _: _note_at_exit(roll))


def _note_at_exit(roll: str) -> None:
    """Have glibc end a file with the status, as one byte. Python's own exit handlers are not told it."""
    import ctypes

    if os.name == "nt" or not hasattr(libc := ctypes.CDLL(None), "on_exit"):
        return
    name = os.path.join(roll, f"{os.getpid()}{children.STATUS_SUFFIX}")
    libc.fopen.restype = ctypes.c_void_p
    if file := ctypes.c_void_p(libc.fopen(os.fsencode(name), b"ae")):
        libc.fputs(os.fsencode(" ".join(sys.orig_argv[1:])) + children.BEFORE_THE_STATUS, file)
        libc.fflush(file)
        libc.on_exit(libc.fputc, file)
