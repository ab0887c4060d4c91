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

# Kept for as long as their objects live, so that a new `Checkpoints` for those can go on where the last one ended.
_LINEAGES: list[Lineage] = []


class Lineage:
    """What one `Checkpoints` has restored its objects from, or saved them to."""

    def __init__(self, manager: object, folder: Path, live: dict[str, Any]) -> None:
        self._manager, self._folder = weakref.ref(manager), os.path.realpath(folder)
        self._objects = {name: _reference(obj) for name, obj in live.items()}
        self._checksums: dict[str, str] = {}
        self._passed_over: list[str] = []
        self._step, self._has_saved = -1, False

    def continues(self, step: int, present: Iterable[Saved], has_saved: bool, passed_over: Iterable[str] = ()) -> None:
        """Note that the objects are at `step` of these checkpoints, in which the names `passed_over` have no object."""
        self._checksums = {saved.path.name: saved.checksum for saved in present}
        self._step, self._has_saved, self._passed_over = step, has_saved or self._has_saved, list(passed_over)
        _LINEAGES[:] = [old for old in _LINEAGES if old is not self and old._is_alive() and not self._takes_over(old)]
        _LINEAGES.append(self)

    def check_save(self, step: int, present: list[Saved]) -> None:
        """Raise if saving `step` could replace, hide or prune state that the objects do not follow from."""
        earlier = (old for old in reversed(_LINEAGES) if self._takes_over(old) and old._step < step)
        known = self if self._step >= 0 else next(earlier, self)
        if others := [saved.path.name for saved in present if known._is_anothers(saved, step)]:
            raise with_cure(
                CheckpointConflictError,
                f"it holds {nests.name_some(others, most=3)}, which this run neither saved nor restored. "
                "Nothing was changed",
                "To continue that run, call restore() first. Give any other run, or other Checkpoints, its own folder",
            )
        if present and (lost := [name for name in known._passed_over if name not in self._objects]):
            raise with_cure(
                CheckpointConflictError,
                f"its checkpoints also hold {', '.join(map(repr, lost))}, which would be lost. Nothing was changed",
                f"Pass that to Checkpoints too, save to another folder, or call restore(may_drop={lost})",
                keys=tuple(lost),
            )

    def _is_alive(self) -> bool:
        return all(obj() is not None for obj in self._objects.values())

    def _takes_over(self, old: Lineage) -> bool:
        """Return whether this has all of an earlier one's objects and its folder, and that one no longer saves."""
        if old._folder != self._folder or (old._has_saved and old._manager() is not None):
            return False
        return all(name in self._objects and obj() is self._objects[name]() for name, obj in old._objects.items())

    def _is_anothers(self, saved: Saved, step: int) -> bool:
        if not saved.checksum:  # it is never pruned, so only a name or a place in the order can clash
            return saved.path.name not in self._checksums and saved.step >= step
        return self._checksums.get(saved.path.name) != saved.checksum


def _reference(obj: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(obj)
    except TypeError:
        return lambda: obj
