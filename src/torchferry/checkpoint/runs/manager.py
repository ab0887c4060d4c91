"""`torchferry.Checkpoints`: the order of the steps in saving and restoring a run."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch

from torchferry._files.explaining import explaining, with_cure
from torchferry.checkpoint import files
from torchferry.checkpoint.formats import torch_format
from torchferry.checkpoint.pickling import pickler
from torchferry.checkpoint.pickling.allowlist import Allowed, AllowedNames
from torchferry.checkpoint.runs import background as in_background
from torchferry.checkpoint.runs import folder, randomness, ranks, replicas, restoring, resuming, sharded
from torchferry.checkpoint.runs.folder import Saved
from torchferry.checkpoint.runs.lineage import Lineage
from torchferry.checkpoint.runs.loaders import resumable
from torchferry.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    TorchferryWarning,
    UnsupportedCheckpointError,
)
from torchferry.findings import callsite

# How often `restore` starts again because another process has pruned the checkpoint that it was reading.
_ATTEMPTS = 20


def _checked_step(step: int) -> int:
    if isinstance(step, bool) or (step := operator.index(step)) < 0:
        raise ValueError(f"step must be a whole number, 0 or more, not {step!r}")
    return step


class Checkpoints:
    """Numbered checkpoints of a training run, in a folder.

    The state of Python's, numpy's and torch's random generators is saved too. Under torch.distributed, every rank
    must make each call, and gets its own state back.

    Args:
        folder: Where the checkpoints go. The first `save` creates it.
        keep: How many of the latest checkpoints to keep. None keeps all.
        allow: As for `torchferry.save` and `torchferry.load`.
        **stateful: What to save, by name: anything with `state_dict` and `load_state_dict`, or a `torch.Generator`.
            torchdata's `StatefulDataLoader` resumes at the same sample, with the same random draws.

    Raises:
        ValueError: `keep` is neither None nor a whole number, 1 or more.
        TypeError: A value in `stateful` or an item of `allow` is of the wrong kind.
        UnresumableLoaderError: A data loader could not be resumed exactly.

    Examples:
        >>> import torch, torchferry as ferry
        >>> checkpoints = ferry.Checkpoints("run", keep=2, model=torch.nn.Linear(2, 1))
        >>> for step in range(checkpoints.restore(), 3):  # from 0 on a first run
        ...     path = checkpoints.save(step + 1)
        >>> sorted(file.name for file in path.parent.iterdir())
        ['step-00000002.pt', 'step-00000003.pt']
    """

    def __init__(
        self, folder: str | os.PathLike[str], keep: int | None = None, *, allow: Allowed = (), **stateful: Any
    ) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"keep must be 1 or more, or None to keep every checkpoint, not {keep!r}")
        self._given = stateful  # which keeps the loaders alive
        stateful = {name: resumable.standing_for(name, obj) for name, obj in stateful.items()}
        for name, obj in stateful.items():
            if not resumable.has_state(obj) and not isinstance(obj, torch.Generator):
                raise TypeError(f"{name} is a {type(obj).__name__}, which has no state_dict() and load_state_dict()")
        self._folder = Path(folder).absolute()
        self._keep, self._allowed, self._stateful = keep, AllowedNames(allow), stateful
        self._damaged: set[Path] = set()
        self._lineage = Lineage(self, self._folder, self._given)
        self._writer: in_background.Writer | None = None

    def save(self, step: int, *, background: bool = False) -> Path:
        """Save every object's state, then remove the older checkpoints beyond `keep`.

        Args:
            step: The number that `restore` will return for this checkpoint. An earlier step than the last is the
                newest from now on, and the later ones stay on the disk.
            background: Copy the state, and write it while training goes on. The next `save`, `restore` or `wait`
                raises any error in writing, and if there is no such call the process fails at exit. With several
                ranks or sharded state, and in a child of `multiprocessing`, saving always blocks.

        Returns:
            The checkpoint's path: a file, or a folder if there are several ranks or sharded state.

        Raises:
            ValueError: `step` is negative or a bool.
            TypeError: `step` is not a whole number.
            UnsavableError: A state holds something that could not be loaded again.
            CheckpointConflictError: The folder holds checkpoints that this run neither saved nor restored.
            CheckpointError: This checkpoint cannot be written, or the previous background save failed.
            UnsupportedError: The state is sharded, and torch is older than 2.5.

        Examples:
            >>> import torch, torchferry as ferry
            >>> checkpoints = ferry.Checkpoints("run", model=torch.nn.Linear(2, 1))
            >>> checkpoints.save(500).name
            'step-00000500.pt'
        """
        with ranks.on_own_gpu(self._stateful.values()), in_background.counting_after_the_end():
            steps = ranks.gathered(ranks.together(lambda: _checked_step(step)))
            if len(set(steps)) > 1:
                with explaining("save", self._folder):
                    raise with_cure(
                        CheckpointError, f"the ranks gave the steps {steps}", "Give every rank the same step"
                    )
            self.wait()
            return self._save(steps[0], background and in_background.is_possible())

    def wait(self) -> None:
        """Wait for the background save to finish, if there is one.

        Raises:
            CheckpointIOError: The background save could not write its file.

        Examples:
            >>> import torch, torchferry as ferry
            >>> checkpoints = ferry.Checkpoints("run", model=torch.nn.Linear(2, 1))
            >>> path = checkpoints.save(1, background=True)
            >>> checkpoints.wait()
            >>> path.exists()
            True
        """
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.wait()

    def restore(self, step: int | None = None, *, may_drop: Iterable[str] = ()) -> int:
        """Load the checkpoint that was saved last into the objects. A damaged one is skipped, with a warning.

        Args:
            step: Load this step instead.
            may_drop: The names whose saved state may be lost where it cannot be restored: what has no object now,
                what differed between another number of ranks, and the position of a loader that has changed.

        Returns:
            The checkpoint's step, or 0 if there is no checkpoint.

        Raises:
            CheckpointMismatchError: The checkpoint does not match the objects. The error's `keys` say where.
                Also if the number of ranks has changed, and each had state of its own.
            CheckpointNotFoundError: There is no checkpoint of `step`.
            DamagedCheckpointError: Every checkpoint in the folder is damaged.
            CheckpointError: Any other error of `torchferry.load`, or the previous background save failed.
            UnsupportedError: The checkpoint is sharded, and torch is older than 2.5.

        Examples:
            >>> import torch, torchferry as ferry
            >>> checkpoints = ferry.Checkpoints("run", model=torch.nn.Linear(2, 1))
            >>> checkpoints.restore()
            0
            >>> _ = checkpoints.save(500)
            >>> checkpoints.restore()
            500
        """
        self.wait()
        wanted = None if step is None else _checked_step(step)
        droppable = {may_drop} if isinstance(may_drop, str) else set(may_drop)
        with ranks.on_own_gpu(self._stateful.values()):
            for _ in range(_ATTEMPTS):
                if (restored := self._restore_newest(wanted, droppable)) is not None:
                    return restored
        cure = "Give the process that saves there a larger `keep`"
        problem = f"cannot load {self._folder}: its checkpoints are removed before they can be read"
        raise CheckpointNotFoundError(f"{problem}. {cure}.", path=str(self._folder), cure=cure)

    def _save(self, step: int, background: bool) -> Path:
        states = ranks.together(lambda: {name: restoring.state_of(obj) for name, obj in self._stateful.items()})
        states, shards = sharded.take_out(states)
        about = {name: restoring.describe(obj, states[name], self._stateful) for name, obj in self._stateful.items()}
        contents = {"step": step, "state": states, "about": about, "random": randomness.capture()}
        if shards or ranks.rank_and_size()[1] > 1:
            return self._save_distributed(step, contents, shards)
        path = folder.file_for(self._folder, step)
        with explaining("save", path):
            pickled = pickler.pickle_object(contents, self._allowed)
        with contextlib.ExitStack() as stack:
            stack.enter_context(folder.locked(self._folder))
            self._present_before(step)
            if background:
                pickled = torch_format.snapshot(pickled)
            lock = stack.pop_all()

        def write() -> None:
            with lock:
                self._write(pickled, path, folder.MARKS)
                self._finish(path, step)

        if background:
            self._writer = in_background.Writer(write)
        else:
            write()
        return path

    def _present_before(self, step: int) -> list[Saved]:
        """Return the folder's checkpoints, once it is certain that saving `step` loses none of another run's."""
        with explaining("save", self._folder):
            present = folder.listed(self._folder)
            self._lineage.check_save(step, present)
        return present

    def _restore_newest(self, step: int | None, may_drop: Collection[str]) -> int | None:
        """Restore the newest usable checkpoint. Return its step, 0 if there are none, or None if pruned meanwhile."""
        skipped: list[CheckpointError] = []
        present = ranks.gathered(ranks.together(self._listed))[0]
        if step is not None and step not in (steps := sorted({saved.step for saved in present})):
            with explaining("restore", self._folder):
                cure = f"Name one of the steps {steps}" if steps else "Name the folder that the run saved to"
                raise with_cure(CheckpointNotFoundError, f"it has no step {step}", cure)
        current = [saved for saved in present if not saved.is_abandoned] or present
        for saved in current if step is None else [saved for saved in present if saved.step == step]:
            try:
                contents = ranks.together(
                    functools.partial(resuming.read, saved, self._stateful, self._allowed, may_drop)
                )
                if all(ranks.gathered(contents is not None)) and contents is not None:
                    for error in skipped:
                        callsite.warn(f"{error} Resuming from step {saved.step} instead.", TorchferryWarning)
                    self._lineage.continues(saved.step, present, False, self._load(saved, contents, may_drop))
                    return int(contents["step"])
            except Exception as error:
                if any(ranks.gathered(not os.path.lexists(saved.path))):
                    return None
                if not isinstance(error, DamagedCheckpointError):
                    raise
                self._damaged.add(saved.path)
                skipped.append(error)
            else:
                message = f"cannot load {saved.path}: it was not written by torchferry.Checkpoints."
                skipped.append(UnsupportedCheckpointError(message, path=str(saved.path)))
        if not skipped:
            return 0
        if step is not None:
            raise skipped[0]
        is_damage = all(isinstance(error, DamagedCheckpointError) for error in skipped)
        raise (DamagedCheckpointError if is_damage else UnsupportedCheckpointError)(
            f"every checkpoint in {self._folder} is {'damaged' if is_damage else 'unusable'}; "
            f"to start afresh, move them away. The newest: {skipped[0]}",
            path=str(self._folder),
            cure="To start afresh, move them away",
        )

    def _listed(self) -> list[Saved]:
        with explaining("load", self._folder):
            return folder.listed(self._folder)

    def _write(self, pickled: pickler.Pickled, path: Path, marks: dict[str, int]) -> None:
        with explaining("save", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.sink_for(path) as sink:
                torch_format.write(sink, pickled, marks)

    def _finish(self, newest: Path, step: int) -> None:
        self._damaged.discard(newest)
        with explaining("save", self._folder):
            self._lineage.continues(step, present := folder.listed(self._folder), has_saved=True)
            folder.prune(present, newest, step, self._keep, self._damaged)
            folder.abandon_later(present, newest, step)

    def _save_distributed(self, step: int, contents: dict[str, Any], shards: dict[str, Any]) -> Path:
        rank, size = ranks.rank_and_size()

        def prepare() -> str | None:
            if rank:
                return None
            stack.enter_context(folder.locked(self._folder))
            present = self._present_before(step)
            with explaining("save", self._folder):
                folder.clear_unfinished(self._folder)
            return folder.folder_for(self._folder, step, present).name

        def write_own() -> None:
            path = unfinished / f"rank-{rank}.pt"
            with explaining("save", path):
                pickled = pickler.pickle_object({**contents, **mine, "ranks": size, "shards": checksums}, self._allowed)
            self._write(pickled, path, folder.RANK_MARKS)

        def commit() -> None:
            if rank == 0:
                with explaining("save", final):
                    folder.commit(unfinished, final, size)
                self._finish(final, step)

        with contextlib.ExitStack() as stack:
            name = next(filter(None, ranks.gathered(ranks.together(prepare))))
            final, unfinished = self._folder / name, self._folder / f".{name}.unfinished"
            checksums = sharded.write(unfinished / "shards", shards) if any(ranks.gathered(bool(shards))) else {}
            mine = replicas.divide(self._stateful, contents["state"])
            ranks.together(write_own)
            ranks.together(commit)
        return final

    def _load(self, saved: Saved, contents: dict[str, Any], may_drop: Collection[str]) -> list[str]:
        """Load a checkpoint's contents. Return the names in it that have no object, and may not be dropped."""
        contents = resuming.with_own_generators(saved, contents, self._stateful)
        random_before, placer = randomness.capture(), sharded.Placer()
        states = sharded.mark_shards(contents["state"]) if contents.get("shards") else contents["state"]

        def prepare() -> restoring.Restoration:
            with explaining("restore", saved.path):
                return restoring.Restoration(self._stateful, states, contents["about"], placer, may_drop)

        try:
            restoration = ranks.together(prepare)
            placer.fill(saved.path / "shards")
            with explaining("restore", saved.path):
                restoration.load()
        except BaseException:
            randomness.restore(random_before)
            raise
        randomness.restore(contents["random"] or random_before)
        unused = [name for name in states if name not in self._stateful and name not in may_drop]
        if unused:
            names = ", ".join(map(repr, unused))
            callsite.warn(f"{saved.path} also holds {names}, which was not restored", TorchferryWarning)
        return list(dict.fromkeys(name for names in ranks.gathered(unused) for name in names))
