"""Linux's limit on a process's data (`ulimit -d`), lowered for a while. On other systems, nothing here does anything.

The CPU's allocator takes no limit, so this is how an allocation fails before the system has to find memory for it. It
is lowered only while torch is at work, since it also counts mapped files and untouched memory, and children inherit it.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from typing import Any

import torch

from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches

resource: Any = __import__("resource") if sys.platform == "linux" else None

# OpenMP ends the process if it cannot start a thread, and the limit counts each one's whole stack.
_STACK = 2**23 + 2**20


class _State:
    lock = threading.RLock()
    users: tuple[int, int] | None = None  # the soft and the hard limit, while they are replaced
    starting = 0  # how many child processes are being started


def users() -> int | None:
    """Return the limit that the user has set, if any."""
    with _State.lock:
        soft = (_State.users or resource.getrlimit(resource.RLIMIT_DATA))[0] if resource else -1
    return None if soft < 0 else soft


def lower(mapped: int, room: int) -> None:
    """Let the process map `room` bytes beyond the `mapped` that it has."""
    if resource:
        limit = mapped + max(room, 0) + _STACK * (torch.get_num_threads() + 2)
        with _State.lock:
            if _State.starting:
                return
            soft, hard = _State.users = _State.users or resource.getrlimit(resource.RLIMIT_DATA)
            resource.setrlimit(resource.RLIMIT_DATA, (limit if soft < 0 else min(limit, soft), hard))


def restore() -> None:
    with _State.lock:
        if _State.users:
            resource.setrlimit(resource.RLIMIT_DATA, _State.users)
            _State.users = None


def keep_from_children(patches: Patches) -> None:
    """Keep the user's limit in place while any thread starts a process, which would hold ours for life."""

    def make(original: Function) -> Function:
        @functools.wraps(original)
        def start(*args: Any, **kwargs: Any) -> Any:
            with _State.lock:
                _State.starting += 1
                restore()
            try:
                return original(*args, **kwargs)
            finally:
                with _State.lock:
                    _State.starting -= 1

        return start

    if resource:
        patches.when_imported("subprocess", lambda module: patches.wrap(module.Popen, "_execute_child", make))
        patches.when_imported("multiprocessing.util", lambda module: patches.wrap(module, "spawnv_passfds", make))
        for name in ("system", "posix_spawn", "posix_spawnp"):
            patches.wrap(os, name, make)


def _after_fork() -> None:
    _State.lock, _State.starting = threading.RLock(), 0
    restore()


if resource:
    os.register_at_fork(after_in_child=_after_fork)
