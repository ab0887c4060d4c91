"""What `Checkpoints` saves and restores in place of a data loader."""

from __future__ import annotations

import collections
import copy
import functools
import sys
import weakref
from typing import Any, NoReturn

from torch.utils.data import DataLoader, IterableDataset

from torchferry._files.explaining import with_cure
from torchferry.checkpoint.runs.loaders import generators, order, search, workers
from torchferry.errors import UnresumableLoaderError

_MARK = "torchferry.loader"


def has_state(obj: Any) -> bool:
    return hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")


def standing_for(name: str, obj: Any) -> Any:
    """Return the `ResumableLoader` for one of torchdata's loaders, and any other object as it is."""
    if isinstance(obj, DataLoader) and not has_state(obj):
        _refuse(
            f"{name} is a {type(obj).__name__}, which cannot tell where it is",
            "Install torchdata, and give the same arguments to torchdata.stateful_dataloader.StatefulDataLoader",
        )
    # Not `isinstance`: Accelerate's wrapper passes for the loader inside it, but keeps a position of its own.
    if not issubclass(type(obj), getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", ())):
        return obj
    return obj._get_iterator if isinstance(obj._get_iterator, ResumableLoader) else ResumableLoader(name, obj)


class ResumableLoader:
    """Makes a `StatefulDataLoader`'s iterators, so that their state is complete. It changes no order and no draw."""

    def __init__(self, name: str, loader: Any) -> None:
        if not hasattr(loader, "in_order"):
            _refuse(f"{name} is from a torchdata before 0.11, which resumes in another order", "Upgrade torchdata")
        if loader.num_workers and not loader.in_order:
            _refuse(f"{name} has in_order=False, so its order cannot be repeated", "Leave in_order at True")
        self._is_iterable = isinstance(loader.dataset, IterableDataset)
        if self._is_iterable and not (has_state(loader.dataset) or has_state(iter(loader.dataset))):
            _refuse(
                f"{name} reads {type(loader.dataset).__name__}, an IterableDataset that cannot tell where it is",
                "Give it, or its iterator, state_dict() and load_state_dict()",
            )
        # A cycle would leave the loader to the garbage collector, under which each worker takes five seconds to stop.
        self._name, self._weak_loader = name, weakref.ref(loader)
        self._is_replayed = False  # whether the iterator's state has the sampler's in the form of `order.py`
        self._pending_is_replayed = False
        self.may_drop = False  # whether to start a new epoch if the saved one cannot be repeated
        self._unwatched = None  # an iterator from before this, of which torchdata's state is not enough
        if loader.num_workers or not (self._is_iterable or order.is_torchdatas_own(self._sampler)):
            self._unwatched, loader._iterator = loader._iterator, None
            loader._initial_iter_for_state_dict = False
        loader._get_iterator = self

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a copy of the loader torchdata's own method back."""
        return functools.partial, (type(self._loader)._get_iterator, self._loader)

    def state_dict(self) -> dict[str, Any]:
        loader = self._loader
        if self._unwatched is not None:
            _refuse(
                f"{self._name} was started before it was given to Checkpoints, which has missed its random draws",
                "Create the Checkpoints before iterating over the loader",
            )
        # Asking a loader that has not started would start it, which draws random numbers and fixes the epoch.
        is_waiting = loader._iterator is None
        return {
            _MARK: self._settings(),
            "position": loader.next_iter_state if is_waiting else loader.state_dict(),
            "replayed": self._pending_is_replayed if is_waiting else self._is_replayed,
            "epochs": order.epochs_of(self._sampler),
            "generators": generators.capture(self._generators()),
        }

    def changes_since(self, state: Any) -> list[str]:
        """Describe each setting that was different when `state` was saved, so that its position means another."""
        then = state.get(_MARK, {}) if isinstance(state, dict) and state.get("position") else {}
        return [
            f"{key} was {then[key]}, and is {now}" for key, now in self._settings().items() if then.get(key, now) != now
        ]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the position at which the next `iter(loader)` starts. `state` may also be torchdata's own."""
        if _MARK not in state:
            state = {"position": state, "replayed": False, "epochs": [], "generators": {}}
        for stale in (self._loader._iterator, self._unwatched):
            if stale is not None:
                stale._next_data = _refuse_stale
        self._unwatched, self._loader.next_iter_state = None, None
        self._loader.load_state_dict(state["position"] or {})
        self._pending_is_replayed = state["replayed"]
        order.set_epochs(self._sampler, state["epochs"])
        generators.restore(self._generators(state["generators"]), state["generators"])

    @property
    def _loader(self) -> Any:
        return self._weak_loader()

    @property
    def _sampler(self) -> Any:
        return self._loader._index_sampler

    def _settings(self) -> dict[str, Any]:
        loader = self._loader
        length = len(loader.dataset) if hasattr(loader.dataset, "__len__") and not self._is_iterable else None
        return {"the data set's length": length, "batch_size": loader.batch_size, "num_workers": loader.num_workers}

    def _generators(self, saved: dict[str, Any] | None = None) -> generators.Generators:
        parts = ("dataset", "sampler", "batch_sampler", "collate_fn", "generator")
        return search.held_by({part: getattr(self._loader, part) for part in parts}, saved)

    def __call__(self) -> Any:
        """Make the iterator from a copy of the loader, so that the loader's own attributes stay as they are."""
        loader, position = self._loader, copy.deepcopy(self._loader.next_iter_state)
        needs_replay = not self._is_iterable and not any(map(has_state, order.samplers_in(self._sampler)))
        self._unwatched, self._is_replayed = None, self._pending_is_replayed if position else needs_replay
        twin = copy.copy(loader)
        vars(twin).update(next_iter_state=position, _iterator=None)
        if self._is_replayed:
            vars(twin)["batch_sampler" if loader._auto_collation else "sampler"] = order.Replayable(self._sampler)
        if loader.num_workers:
            twin.worker_init_fn = workers.Starter(loader.worker_init_fn, position)
        if not position:
            return type(loader)._get_iterator(twin)
        # The run that saved had made this iterator already, so making it again must leave every generator as it is.
        everything = generators.default() | self._generators()
        before = generators.capture(everything)
        try:
            iterator = type(loader)._get_iterator(twin)
            if iterator._finished and (loader.num_workers or not self._is_iterable):
                # The state is from the last batch, so samplers and workers have yet to run to their end.
                collections.deque(iterator, maxlen=0)
        except UnresumableLoaderError:
            if not self.may_drop:
                raise
            iterator = None
        finally:
            generators.restore(everything, before)
        loader.next_iter_state = None
        return self() if iterator is None else iterator


def _refuse_stale() -> NoReturn:
    _refuse("this iterator was made before restore(), which has moved its loader", "Iterate over the loader again")


def _refuse(problem: str, cure: str) -> NoReturn:
    raise with_cure(UnresumableLoaderError, problem, f"{cure}.")
