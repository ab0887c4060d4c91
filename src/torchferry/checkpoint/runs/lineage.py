"""Which of a folder's checkpoints a run continues, so that it overwrites and hides no other run's."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torchferry._files.explaining import with_cure
from torchferry.checkpoint.runs.folder import Saved
from torchferry.errors import CheckpointConflictError
from torchferry.tensors import nests

# A run is its objects and not its `Checkpoints`, so a new one for the same objects goes on where the last one was.
_LINEAGES: list[Lineage] = []


class Lineage:
    """What some live objects have been restored from, or saved to, in one folder."""

    def __init__(self, folder: Path, live: dict[str, Any]) -> None:
        self._folder = os.path.realpath(folder)
        self._objects = {name: _reference(obj) for name, obj in live.items()}
        self._checksums: dict[str, str] = {}
        self._passed_over: list[str] = []

    @classmethod
    def of(cls, folder: Path, live: dict[str, Any]) -> Lineage:
        """Return these objects' lineage. A new one inherits from that of any part of them."""
        _LINEAGES[:] = [old for old in _LINEAGES if all(obj() is not None for obj in old._objects.values())]
        new = cls(folder, live)
        for old in _LINEAGES:
            if old._folder == new._folder and all(obj() is live.get(name) for name, obj in old._objects.items()):
                if old._objects.keys() == live.keys():
                    return old
                if old._objects:
                    new._checksums.update(old._checksums)
                    new._passed_over += [name for name in old._passed_over if name not in live]
        _LINEAGES.append(new)
        return new

    def continues(self, present: Iterable[Saved], passed_over: Iterable[str] = ()) -> None:
        """Note that the objects follow from these checkpoints, in which the names `passed_over` have no object."""
        self._checksums = {saved.path.name: saved.checksum for saved in present}
        self._passed_over = list(passed_over)

    def check_save(self, step: int, present: list[Saved]) -> None:
        """Raise if saving `step` could replace, hide or prune state that the objects do not follow from."""
        if others := [saved.path.name for saved in present if self._is_anothers(saved, step)]:
            raise with_cure(
                CheckpointConflictError,
                f"it holds {nests.name_some(others, most=3)}, which this run neither saved nor restored. "
                "Nothing was changed",
                "To continue that run, call restore() first. Give any other run, or other Checkpoints, its own folder",
            )
        if self._passed_over and present:
            raise with_cure(
                CheckpointConflictError,
                f"its checkpoints also hold {', '.join(map(repr, self._passed_over))}, which would be lost. "
                "Nothing was changed",
                f"Pass that to Checkpoints too, save to another folder, or call restore(may_drop={self._passed_over})",
                keys=tuple(self._passed_over),
            )

    def _is_anothers(self, saved: Saved, step: int) -> bool:
        if not saved.checksum:  # it is never pruned, so only a name or a place in the order can clash
            return saved.path.name not in self._checksums and saved.step >= step
        return self._checksums.get(saved.path.name) != saved.checksum


def _reference(obj: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(obj)
    except TypeError:
        return lambda: obj
