"""What each path held before the program first changed it. All of a job's processes write to one ledger."""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import stat
import sys
from collections.abc import Iterator
from typing import NamedTuple

if sys.platform != "win32":
    import fcntl

FOLLOWED = -1  # the mode of a file that was empty and is appended to, which is left as the program leaves it


class Entry(NamedTuple):
    path: str
    mode: int = 0  # 0 if nothing was there
    kept: str = ""  # a hard link to the file, or a copy of it; for a symbolic link, its target
    times: tuple[int, int] = (0, 0)
    grown_from: int | None = None  # the size of a file that is too large to copy, before it was appended to


class Ledger:
    def __init__(self, folder: str) -> None:
        self.folder, self.entries = folder, dict[str, Entry]()
        # The name of a folder for links on another file system, which a hard link cannot leave.
        self.annex = "." + os.path.basename(folder)
        self._file, self._read_to = os.path.join(folder, "ledger.jsonl"), 0
        self._holder_file = os.path.join(folder, "holder")
        self.own_files = self._file, self._holder_file
        self._stores: dict[str, str] = {}  # for each folder of the user's, where its files' links went

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Shut the other processes out, and read what they have added."""
        with open(self._file, "a+b", buffering=0) as self._stream:
            if sys.platform != "win32":
                fcntl.flock(self._stream, fcntl.LOCK_EX)
            holder = os.open(self._holder_file, os.O_WRONLY | os.O_CREAT)
            try:
                os.write(holder, _thread.get_native_id().to_bytes(8, "little"))
                self._stream.seek(self._read_to)
                for line in self._stream.read().splitlines(keepends=True):
                    with contextlib.suppress(ValueError):  # its writer was killed, and so changed nothing
                        entry = Entry(*json.loads(line))
                        self.entries[entry.path] = entry
                    self._read_to += len(line)
                yield
            finally:
                os.ftruncate(holder, 0)
                os.close(holder)
                if sys.platform != "win32":
                    fcntl.flock(self._stream, fcntl.LOCK_UN)  # a fork in another thread may have shared the lock

    def holder(self) -> int:
        """Return the system's number for the thread that holds the lock, whose changes are the ledger's own, or 0."""
        with contextlib.suppress(FileNotFoundError), open(self._holder_file, "rb") as file:
            return int.from_bytes(file.read(), "little")
        return 0

    def note(self, path: str) -> Entry:
        """Return what a path held at the start. If it is not noted yet, that is what it holds now."""
        if path not in self.entries:
            self.write(self._as_it_is(path))
        return self.entries[path]

    def write(self, entry: Entry) -> None:
        line = f"\n{json.dumps(entry)}\n".encode()
        if self._stream.write(line) != len(line):
            raise OSError(f"there is no space for the list of changed files in {self.folder}")
        self.entries[entry.path] = entry

    def _as_it_is(self, path: str) -> Entry:
        if not os.path.lexists(path):
            return Entry(path)
        found = os.lstat(path)
        kept = os.readlink(path) if stat.S_ISLNK(found.st_mode) else ""
        if stat.S_ISREG(found.st_mode):
            kept = self._keep(path, found.st_dev)
        return Entry(path, found.st_mode, kept, (found.st_atime_ns, found.st_mtime_ns))

    def _keep(self, path: str, device: int) -> str:
        """Link a file from the ledger's folder, or else from as high up its own file system as can be written."""
        import shutil

        folder, name = os.path.dirname(path), f"{os.urandom(6).hex()}-{os.path.basename(path)[-60:]}"
        annexes = (os.path.join(each, self.annex) for each in _downwards(folder) if os.stat(each).st_dev == device)
        for store in [self._stores[folder]] if folder in self._stores else [self.folder, *annexes]:
            try:
                os.makedirs(store, 0o700, exist_ok=True)
                os.link(path, kept := os.path.join(store, name))
            except OSError:
                with contextlib.suppress(OSError):
                    os.rmdir(store)  # only if it is empty
                continue
            self._stores[folder] = store
            return kept
        return shutil.copy2(path, os.path.join(self.folder, name))  # this file system has no hard links


def _downwards(folder: str) -> list[str]:
    above = os.path.dirname(folder)
    return [folder] if above == folder else [*_downwards(above), folder]
