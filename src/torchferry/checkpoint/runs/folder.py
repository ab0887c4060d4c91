"""The checkpoints in a folder: their names, which of them are ours, and removing old ones."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from torchferry._files import atomic
from torchferry._files.explaining import with_cure
from torchferry.checkpoint import files
from torchferry.checkpoint.formats import archive
from torchferry.errors import CheckpointError

# In the zip comment of each file that `Checkpoints` writes. Only a rank's file needs a reader of version 2.
NEWEST_FORMAT = 2
MARKS, RANK_MARKS = {"checkpoints": 1}, {"checkpoints": NEWEST_FORMAT}

# A folder cannot be replaced atomically, so saving a step again makes a new folder with a numeric suffix.
_NAME = re.compile(r"step-(\d{8,})(?:\.pt|\.(\d+))?")
_UNFINISHED = re.compile(r"\.step-\d{8,}(\.\d+)?\.(unfinished|pruned)")


class Saved(NamedTuple):
    step: int
    repeat: int
    path: Path

    def file_of(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.pt" if self.path.is_dir() else self.path


def listed(folder: Path) -> list[Saved]:
    """Return the checkpoints in a folder, newest first."""
    matches = filter(None, map(_NAME.fullmatch, os.listdir(folder) if folder.exists() else ()))
    found = [Saved(int(match[1]), int(match[2] or 0), folder / match[0]) for match in matches]
    return sorted(found, key=lambda saved: (saved.step, saved.repeat, _modified(saved.path)), reverse=True)


def file_for(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}.pt"


def folder_for(folder: Path, step: int) -> Path:
    repeats = [saved.repeat for saved in listed(folder) if saved.step == step and saved.path.is_dir()]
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


def prune(newest: Path, step: int, keep: int | None, damaged: Collection[Path]) -> None:
    """Remove our checkpoints beyond `keep`. Later steps stay, and damaged ones do not count towards `keep`."""
    kept = {step}
    for saved in listed(newest.parent):
        if saved.path == newest or saved.step > step:
            continue
        has_room = keep is None or len(kept) < keep
        if has_room and saved.step not in kept:
            if saved.path not in damaged and (keep is None or _is_ours(saved)):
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


def _modified(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0
