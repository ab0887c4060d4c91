"""Reading this rank's part of one checkpoint in a `Checkpoints` folder."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch

from torchferry._files.explaining import explaining, with_cure
from torchferry.checkpoint import files
from torchferry.checkpoint.pickling.allowlist import AllowedNames
from torchferry.checkpoint.pickling.rebuild import CPU, Builder
from torchferry.checkpoint.runs import folder, optimizer_state, ranks, replicas, sharded
from torchferry.checkpoint.runs.fingerprints import Fingerprints
from torchferry.checkpoint.runs.folder import Saved
from torchferry.checkpoint.runs.loaders.resumable import ResumableLoader
from torchferry.errors import (
    CheckpointMismatchError,
    DamagedCheckpointError,
    TorchferryWarning,
    UnsupportedCheckpointError,
)
from torchferry.findings import callsite

_KEYS = {"step", "state", "about", "random"}


def read(saved: Saved, live: dict[str, Any], allowed: AllowedNames, may_drop: Collection[str]) -> dict[str, Any] | None:
    """Return a checkpoint's contents for this rank, or None if `Checkpoints` did not write the file."""
    rank, size = ranks.rank_and_size()
    file_of = functools.cache(lambda number: _read_file(saved.file_of(number), allowed))
    has_own = saved.path.is_dir() and saved.file_of(rank).exists()
    if (first := file_of(rank if has_own else 0)) is None:
        return None

    def part(number: int) -> dict[str, Any]:
        if (found := file_of(number)) is None:
            with explaining("load", saved.file_of(number)):
                raise DamagedCheckpointError("it is not a rank's part of this checkpoint")
        return found

    def whole_part(number: int) -> dict[str, Any]:
        if not (found := part(number)).get("lenders"):
            return found
        return {**found, "state": replicas.borrow(found["state"], lambda lender: part(lender)["lends"])}

    sharded.verify(saved.path / "shards", first.get("shards", {}))
    saved_size = first.get("ranks", 1)
    own = whole_part(rank) if rank < saved_size else None
    if own is None or size != saved_size:
        joined = _with_partitions_joined(part(0), whole_part)
        differs = (
            joined["differs"] if "differs" in joined else _differing_in_version_1(map(part, range(saved_size)), live)
        )
        with explaining("restore", saved.path):
            return _for_another_size(joined, own, live, differs, may_drop)
    if "differs" not in own:  # in version 1, only rank 0 stored modules and optimizers
        return {**part(0), "random": own["random"], "state": {**part(0)["state"], **own["state"]}}
    return own


def with_own_generators(saved: Saved, contents: dict[str, Any], live: dict[str, Any]) -> dict[str, Any]:
    """Return the contents, changed so that a rank that the saving run lacked keeps its own generators.

    Only a checkpoint that does not record what differs by rank needs this: one of version 1, or of a single process.
    """
    (rank, size), then = ranks.rank_and_size(), contents.get("ranks", 1)
    if "differs" in contents or size == 1:
        return contents
    if then > 1 and (names := replicas.differing(live, torch.nn.Module)):
        problem = f"{saved.path} is from a torchferry that saved only rank 0's {', '.join(map(repr, names))}"
        callsite.warn(f"{problem}. Every rank gets that, though the ranks' weights differ now", TorchferryWarning)
    kept = {name: live[name].get_state() for name in replicas.differing(live, torch.Generator) if rank >= then}
    return {**contents, "state": {**contents["state"], **kept}}


def _read_file(path: Path, allowed: AllowedNames) -> dict[str, Any] | None:
    with explaining("load", path):
        if not path.exists():
            raise DamagedCheckpointError("it is missing")
    found = files.read(path, Builder(CPU), allowed)
    with explaining("load", path):
        if found.marks.get("checkpoints", 0) > folder.NEWEST_FORMAT:
            raise with_cure(UnsupportedCheckpointError, "a newer torchferry wrote it", "Upgrade torchferry")
    # Judged by its keys, since a tool that re-packs or edits the file drops the mark.
    return found.obj if isinstance(found.obj, dict) and found.obj.keys() >= _KEYS else None


def _with_partitions_joined(first: dict[str, Any], part_of: Callable[[int], dict[str, Any]]) -> dict[str, Any]:
    """Return rank 0's contents, with all of each optimizer that was divided among the ranks."""
    for name in [name for name, about in first["about"].items() if about.get("partitioned")]:
        states = [part_of(number)["state"] for number in range(first.get("ranks", 1))]
        if whole := optimizer_state.joined(state[name] for state in states if name in state):
            changes = {"state": whole, "about": {**first["about"][name], "partitioned": False}}
            first = {**first, **{key: {**first[key], name: value} for key, value in changes.items()}}
            first["differs"] = {key: value for key, value in first.get("differs", {}).items() if key != name}
    return first


def _differing_in_version_1(parts: Iterable[dict[str, Any]], live: dict[str, Any]) -> dict[str, bool]:
    """Return `differs` for a checkpoint that does not record it. `with_own_generators` sees to its generators."""
    first, *others = [part["state"] for part in parts]
    fingerprint, names = Fingerprints(), [name for name in first if not isinstance(live.get(name), torch.Generator)]
    return {
        name: False
        for name in names
        if any(name in other and fingerprint(other[name]) != fingerprint(first[name]) for other in others)
    }


def _for_another_size(
    first: dict[str, Any],
    own: dict[str, Any] | None,
    live: dict[str, Any],
    differs: dict[str, bool],
    may_drop: Collection[str],
) -> dict[str, Any]:
    """Return this rank's contents when the number of ranks has changed: rank 0's state, but its own generators."""
    then, now = first.get("ranks", 1), ranks.rank_and_size()[1]
    state, lost = dict(first["state"]), []
    for name, obj in live.items():
        if name not in state:
            continue
        if isinstance(obj, ResumableLoader):  # even an equal position means other samples once they are divided anew
            if state[name].get("position", state[name]):
                lost.append(name)
            state[name] = {}
        elif name in differs and isinstance(obj, torch.Generator):
            # A new rank keeps its live generators, since with rank 0's it would repeat that rank's draws.
            state[name] = own["state"][name] if own else obj.get_state()
        elif name in differs and (differs[name] or not isinstance(obj, torch.nn.Module)):
            lost.append(name)
    if lost := [name for name in lost if name not in may_drop]:
        saved_on = f"{then} rank{'s' * (then > 1)}"
        raise with_cure(
            CheckpointMismatchError,
            f"it was saved on {saved_on}, each with its own {', '.join(map(repr, lost))}, "
            f"which cannot be divided among {now}. Nothing was changed",
            f"Restore it on {saved_on}, or call restore(may_drop={lost}) to give every rank rank 0's, "
            "and a data loader a new epoch",
            keys=tuple(lost),
        )
    return {**first, "state": state, "random": own and own["random"]}
