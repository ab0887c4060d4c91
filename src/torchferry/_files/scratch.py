"""A private place to write a file, on the file system where it will stay."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_LOCK = ".lock"


@contextlib.contextmanager
def folder_in(parent: str) -> Iterator[str]:
    """Yield an empty folder below `parent` that only this user can enter, and remove what killed writers left.

    A user's writers share one hidden folder, so finding their leftovers needs no listing of `parent`.
    """
    while True:
        shared = _shared_folder(parent)
        with contextlib.suppress(FileNotFoundError):  # another writer has just finished, and removed it
            _clear_leftovers(shared)
            lock = _new_lock(shared)
            break
    own = lock.name.removesuffix(_LOCK)
    try:
        os.mkdir(own, 0o700)
        yield own
    finally:
        shutil.rmtree(own, ignore_errors=True)
        lock.close()
        with contextlib.suppress(OSError):
            os.unlink(lock.name)
            os.rmdir(shared)  # fails while another writer uses it


def _shared_folder(parent: str) -> str:
    user = 0 if sys.platform == "win32" else os.geteuid()
    shared = os.path.join(parent, f".ferry-partial-{user}")
    with contextlib.suppress(FileExistsError):
        os.mkdir(shared, 0o700)
        return shared
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR((found := os.lstat(shared)).st_mode) and found.st_uid == user:
            return shared
    return tempfile.mkdtemp(prefix=".ferry-partial-", dir=parent)  # whoever owns that one could swap our file


def _new_lock(shared: str) -> BinaryIO:
    lock = open(os.path.join(shared, os.urandom(6).hex() + _LOCK), "xb")  # noqa: SIM115
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # without locks no leftover is removed, so this is safe
            fcntl.flock(lock, fcntl.LOCK_EX)
    if not os.path.exists(lock.name):  # another writer took it for a leftover before it was locked
        lock.close()
        raise FileNotFoundError(lock.name)
    return lock


def _clear_leftovers(shared: str) -> None:
    """Remove the folders of killed writers. A running writer holds its lock, and so keeps its folder."""
    for path in (os.path.join(shared, name) for name in os.listdir(shared) if name.endswith(_LOCK)):
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                os.unlink(path)  # fails while it is open
            else:
                with open(path, "r+b") as leftover:
                    fcntl.flock(leftover, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.unlink(path)
            shutil.rmtree(path.removesuffix(_LOCK), ignore_errors=True)
