"""Resuming a sampler that has no `state_dict`, by making its calls again with the random numbers that they had."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from torchferry._files.explaining import with_cure
from torchferry.checkpoint.runs.loaders import generators, search
from torchferry.errors import UnresumableLoaderError
from torchferry.tensors import nests


def samplers_in(sampler: Any) -> Iterator[Any]:
    """Yield a sampler, and each that it wraps, as a batch sampler does."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def is_torchdatas_own(sampler: Any) -> bool:
    """Return whether a sampler is a loader's default, which draws from no global generator."""
    kinds = map(type, samplers_in(sampler))
    return all(kind is torch.utils.data.SequentialSampler or kind.__module__.startswith("torchdata.") for kind in kinds)


def epochs_of(sampler: Any) -> list[int | None]:
    """Return what `set_epoch` gave the sampler, and each that it wraps."""
    found = (getattr(each, "epoch", None) for each in samplers_in(sampler))
    return [int(epoch) if isinstance(epoch, int | np.integer) else None for epoch in found]


def set_epochs(sampler: Any, epochs: list[int | None]) -> None:
    for each, now, epoch in zip(samplers_in(sampler), epochs_of(sampler), epochs, strict=False):
        if epoch is not None and now not in (None, epoch):
            each.epoch = epoch


class Replayable:
    """Yields what a sampler does, from iterators that have a `state_dict`."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> _Pass:
        return _Pass(self._sampler)


class _Pass:
    """One pass over a sampler. Call 0 is `iter`, and each later one is `next`."""

    _iterator: Iterator[Any]
    _checksum: int

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._generators = search.held_by({"sampler": sampler})
        if not is_torchdatas_own(sampler):  # watching these takes as long as loading a tiny batch
            self._generators |= generators.default()
        self._start({})

    def __iter__(self) -> _Pass:
        return self

    def __next__(self) -> Any:
        indices = self._call(next, self._iterator)
        self._checksum = zlib.crc32(repr(_plain(indices)).encode(), self._checksum)
        return indices

    def state_dict(self) -> dict[str, Any]:
        # `draws` is not copied: torchdata asks at each batch, and prefetching adds calls that will be made again too.
        return {"calls": self._calls, "draws": self._draws, "epochs": self._epochs, "checksum": self._checksum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        now = epochs_of(self._sampler)
        set_epochs(self._sampler, state["epochs"])
        try:
            self._start(dict(state["draws"]))
            for _ in range(state["calls"] - 1):
                next(self, None)
        finally:
            set_epochs(self._sampler, now)
        if self._checksum != state["checksum"]:
            raise with_cure(
                UnresumableLoaderError,
                "the loader's sampler no longer gives the order that it gave before the checkpoint",
                "If it keeps state of its own, give it state_dict() and load_state_dict(). "
                "To start a new epoch instead, name the loader in restore(may_drop=[...]).",
            )

    def _start(self, draws: dict[int, dict[str, Any]]) -> None:
        self._calls, self._checksum, self._epochs = 0, 0, epochs_of(self._sampler)
        # By call: the states of the generators that it drew from, unless an earlier call left them so.
        self._draws = draws
        self._left: dict[str, Any] = {}
        self._iterator = self._call(iter, self._sampler)

    def _call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        generators.restore(self._generators, self._draws.get(self._calls, {}))
        before = generators.capture(self._generators)
        result = function(argument)
        for name, after in generators.capture(self._generators).items():
            if after != before[name]:
                if before[name] != self._left.get(name):
                    self._draws.setdefault(self._calls, {})[name] = before[name]
                self._left[name] = after
        self._calls += 1
        return result


def _plain(indices: Any) -> Any:
    """Return indices as values whose text is the same in every process. Any other kind of key counts as None."""
    if type(indices) in nests.ATOMS:
        return indices
    if isinstance(indices, list | tuple):
        return [index if type(index) is int else _plain(index) for index in indices]
    return indices.tolist() if isinstance(indices, torch.Tensor | np.ndarray | np.generic) else None
