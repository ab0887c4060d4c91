"""The checkpoints in a folder: their names and order, which of them are ours, and removing old ones."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torchferry._files import atomic
from torchferry._files.explaining import with_cure
from torchferry.checkpoint import files
from torchferry.checkpoint.formats import archive
from torchferry.errors import CheckpointError

if sys.platform != "win32":
    import fcntl

# In the zip comment of each file that `Checkpoints` writes. Only a rank's file needs a reader of version 2.
NEWEST_FORMAT = 2
MARKS, RANK_MARKS = {"checkpoints": 1}, {"checkpoints": NEWEST_FORMAT}

# The checksums, by name, of the checkpoints that the run has gone back from. It is there only while they are.
_ABANDONED = "abandoned.json"

# A folder cannot be replaced atomically, so saving a step again makes a new folder with a numeric suffix.
_NAME = re.compile(r"step-(\d{8,})(?:\.pt|\.(\d+))?")
_UNFINISHED = re.compile(r"\.step-\d{8,}(\.\d+)?\.(unfinished|pruned)")


class Saved(NamedTuple):
    step: int
    repeat: int
    path: Path
    checksum: str  # of its contents; empty if it is damaged, or `Checkpoints` did not write it
    is_abandoned: bool

    def file_of(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.pt" if self.path.is_dir() else self.path


def listed(folder: Path) -> list[Saved]:
    """Return the checkpoints in a folder, newest first, and those that the run has gone back from last."""
    found, modified, abandoned = [], {}, _abandoned_in(folder)
    for match in filter(None, map(_NAME.fullmatch, os.listdir(folder) if folder.exists() else ())):
        path = folder / match[0]
        marks, modified[path] = _marks_and_time(path if path.suffix == ".pt" else path / "rank-0.pt")
        checksum = str(marks.get("structure")) if "checkpoints" in marks else ""
        is_abandoned = path.name in abandoned and checksum in ("", abandoned[path.name])
        found.append(Saved(int(match[1]), int(match[2] or 0), path, checksum, is_abandoned))
    return sorted(found, key=lambda s: (not s.is_abandoned, s.step, s.repeat, modified[s.path]), reverse=True)


def abandon_later(present: list[Saved], newest: Path, step: int) -> None:
    """Record that the run has left the steps after the one just saved. Those that it left before stay so."""
    left = (saved for saved in present if saved.path != newest and (saved.is_abandoned or saved.step > step))
    abandoned = {saved.path.name: saved.checksum for saved in left if saved.path.exists()}
    if not abandoned:
        newest.with_name(_ABANDONED).unlink(missing_ok=True)
    elif abandoned != _abandoned_in(newest.parent):
        with atomic.replacing(newest.with_name(_ABANDONED)) as file:
            file.write(json.dumps(abandoned, indent=2).encode())


def _abandoned_in(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / _ABANDONED).read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, TypeError):
        cure = "Delete it, and name the step to resume from in restore(step)"
        raise with_cure(CheckpointError, f"its {_ABANDONED} is damaged", cure) from None


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder, and keep other writers out of it where the file system has locks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # if it cannot be written, writing will say why
            folder.mkdir(parents=True, exist_ok=True)
            if sys.platform != "win32":
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked worker may keep the descriptor
        yield


def file_for(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}.pt"


def folder_for(folder: Path, step: int, present: list[Saved]) -> Path:
    repeats = [saved.repeat for saved in present if saved.step == step and saved.path.is_dir()]
    return folder / (f"step-{step:08d}" + (f".{max(repeats) + 1}" if repeats else ""))


def clear_unfinished(folder: Path) -> None:
    for name in filter(_UNFINISHED.fullmatch, os.listdir(folder)):
        shutil.rmtree(folder / name, ignore_errors=True)


def commit(unfinished: Path, final: Path, ranks: int) -> None:
    if absent := [rank for rank in range(ranks) if not (unfinished / f"rank-{rank}.pt").exists()]:
        problem = f"rank 0 cannot see the file that rank {absent[0]} wrote"
        raise with_cure(CheckpointError, problem, "Give every rank the same folder, on a disk that they share")
    for written, _, _ in os.walk(unfinished):
        atomic.sync_folder(written)
    unfinished.rename(final)
    atomic.sync_folder(str(final.parent))


def prune(present: list[Saved], newest: Path, step: int, keep: int | None, damaged: Collection[Path]) -> None:
    """Remove our checkpoints beyond `keep`. Later steps stay, and damaged ones do not count towards `keep`."""
    kept = {step}
    for saved in present:
        if saved.path == newest or saved.step > step:
            continue
        has_room = keep is None or len(kept) < keep
        if has_room and saved.step not in kept:
            if saved.path not in damaged and not saved.is_abandoned and (keep is None or _is_ours(saved)):
                kept.add(saved.step)
        elif _is_ours(saved):
            _remove(saved.path)


def _is_ours(saved: Saved) -> bool:
    try:
        with files.source_for(saved.file_of(0)) as source:
            return "checkpoints" in archive.Archive(source).marks
    except (CheckpointError, OSError):
        return False


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):  # a failure to prune must not fail the save
        if path.is_dir():
            # Rename it first, so that a half-deleted folder is never taken for a checkpoint.
            shutil.rmtree(path.rename(path.with_name(f".{path.name}.pruned")))
        else:
            path.unlink()


def _marks_and_time(file: Path) -> tuple[dict[str, Any], int]:
    try:
        found = file.stat()
        return _marks(file, found.st_ino, found.st_size, found.st_ctime_ns, found.st_mtime_ns), found.st_mtime_ns
    except (CheckpointError, OSError):
        return {}, 0


@functools.lru_cache(maxsize=2**16)  # each save lists the folder, and must not open all of its files
def _marks(file: Path, *version: int) -> dict[str, Any]:
    with files.source_for(file) as source:
        return archive.peek_at_marks(source)
