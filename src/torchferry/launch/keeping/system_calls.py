"""Noting the paths that any program changes, such as a shell or a library in C, by Linux's seccomp notifications.

The kernel holds each call that would change a path until this process has let the guard see it. If this process dies,
those calls fail. Where the kernel refuses the filter, only the guard inside each Python is left.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import platform
import select
import struct
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from torchferry.launch.keeping.guard import Guard
from torchferry.launch.keeping.ledger import Ledger

T = TypeVar("T")

# Each call's number on x86-64 and on arm64, what it does, and its arguments: d is the open folder that the next path
# starts at, p a path, f the flags of `open`, h a structure that starts with those, and - anything else.
_CALLS = (
    (2, None, "open", "pf"),
    (85, None, "open", "p"),  # creat
    (257, 56, "open", "dpf"),
    (437, 437, "open", "dph"),
    (76, 45, "truncate", "p"),
    (82, None, "rename", "pp"),
    (264, 38, "rename", "dpdp"),
    (316, 276, "rename", "dpdp"),
    (84, None, "remove", "p"),  # rmdir
    (87, None, "remove", "p"),
    (263, 35, "remove", "dp"),
    (83, None, "make", "p"),  # mkdir
    (258, 34, "make", "dp"),
    (86, None, "make", "-p"),  # link
    (265, 37, "make", "--dp"),
    (88, None, "make", "-p"),  # symlink
    (266, 36, "make", "-dp"),
)
# The column above, the name of the architecture in a filter, and the number of `seccomp`.
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_FILTER_FLAGS = 4 | 8 | 32  # SPEC_ALLOW, NEW_LISTENER, and WAIT_KILLABLE_RECV, which came with Linux 5.19
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTICE, _ANSWER = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_WORKING_FOLDER, _LONGEST_PATH = -100, 4096


def watching(start: Callable[[], T], folder: str, ours: list[str], say: Callable[[str], object]) -> T:
    """Call `start`, and guard the files against each process that it starts, for the ledger in `folder`."""
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        return start()
    column, architecture, seccomp = _MACHINES[platform.machine()]
    calls = {number: row[2:] for row in _CALLS if (number := (row[0], row[1])[column])}
    # A filter holds for the thread that installs it and all that this starts, so it gets a thread of its own.
    with ThreadPoolExecutor(1) as filtered:
        if (listener := filtered.submit(_install_filter, calls, architecture, seccomp).result()) >= 0:
            threading.Thread(target=_Watcher(listener, calls, folder, ours, say).serve, daemon=True).start()
        return filtered.submit(start).result()


def _install_filter(calls: dict[int, tuple[str, str]], architecture: int, seccomp: int) -> int:
    """Have the kernel hold these calls, but for an `open` that only reads. Return where it tells of them, or -1."""
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), (_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, 0)]
    for number, (_, form) in calls.items():
        then = [(_RETURN, 0, 0, _NOTIFY)]
        if "f" in form:
            flags = _LOAD, 0, 0, 16 + 8 * form.index("f")
            then = [flags, (_IF_ANY_BIT, 0, 1, os.O_WRONLY | os.O_RDWR), *then, (_RETURN, 0, 0, _ALLOW)]
        steps += [(_IF_EQUAL, 0, len(then), number), *then]
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, word = ctypes.CDLL(None), ctypes.c_long
    libc.prctl(_SET_NO_NEW_PRIVS, *map(word, (1, 0, 0, 0)))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    return libc.syscall(*map(word, (seccomp, _SET_MODE_FILTER, _FILTER_FLAGS)), program)


class _Watcher:
    def __init__(
        self,
        listener: int,
        calls: dict[int, tuple[str, str]],
        folder: str,
        ours: list[str],
        say: Callable[[str], object],
    ) -> None:
        self._listener, self._calls, self._say = listener, calls, say
        self._ledger = Ledger(folder)
        # Semaphores and shared tensors are files there, which must not be given a second link.
        self._guard = Guard(self._ledger, [folder, "/dev/shm", *ours])

    def serve(self) -> None:
        """Answer each call, until the last process has ended."""
        import fcntl

        (poll := select.poll()).register(self._listener, select.POLLIN)
        while poll.poll()[0][1] & select.POLLIN:
            with contextlib.suppress(OSError):  # the caller has been interrupted or killed
                fcntl.ioctl(self._listener, _RECEIVE, notice := bytearray(_NOTICE.size))
                # In a thread, since it may wait for the ledger, whose holder needs answers too.
                threading.Thread(target=self._answer, args=_NOTICE.unpack(notice), daemon=True).start()
        os.close(self._listener)

    def _answer(self, key: int, thread: int, _: int, number: int, *rest: int) -> None:
        import fcntl

        error, (action, form) = errno.EIO, self._calls[number]
        try:
            if thread != self._ledger.holder() and (call := _read_call(thread, form, rest[2:])):
                self._note(action, *call)
            error = 0
        except OSError as refusal:
            self._say(f"refused to change {refusal.filename}. {refusal.strerror}.")
            error = refusal.errno or errno.EIO
        finally:
            with contextlib.suppress(OSError):  # the caller has been killed
                fcntl.ioctl(self._listener, _SEND, _ANSWER.pack(key, 0, -error, not error))

    def _note(self, action: str, paths: list[str], flags: int) -> None:
        if paths[0] in self._ledger.own_files:  # a Python is about to take the lock
            return
        if action == "rename":
            self._guard.before_renaming(paths[0], paths[1], -1, -1)
        elif action in ("open", "truncate"):
            self._guard.before_opening(paths[0], flags if action == "open" else os.O_RDWR)
        else:
            self._guard.before_changing(paths[0], -1, only_if_absent=action == "make")


def _read_call(thread: int, form: str, arguments: tuple[int, ...]) -> tuple[list[str], int] | None:
    """Return a waiting call's absolute paths and its flags, or None if its memory cannot be read."""
    paths, flags, folder = [], os.O_WRONLY | os.O_TRUNC, _WORKING_FOLDER
    try:
        with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
            for kind, value in zip(form, arguments, strict=False):
                if kind == "d":
                    folder = ctypes.c_int(value).value
                elif kind in "fh":
                    flags = value if kind == "f" else int.from_bytes(os.pread(memory.fileno(), 8, value), sys.byteorder)
                elif kind == "p":
                    path = os.fsdecode(os.pread(memory.fileno(), _LONGEST_PATH, value).partition(b"\0")[0])
                    start = f"/proc/{thread}/" + ("cwd" if folder == _WORKING_FOLDER else f"fd/{folder}")
                    paths.append(path if os.path.isabs(path) else os.path.join(os.readlink(start), path))
    except (OSError, OverflowError):
        return None
    return paths, flags
