"""Finding the moves whose copy matters. On a CPU, `x.to(device)` is `x` itself, so a write to either changes both."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchferry._patch import moves
from torchferry._patch.interceptor import Stage
from torchferry._patch.ledger import Patches
from torchferry.findings import callsite, sites
from torchferry.launch.checking import facts

_MOST_WATCHED = 32  # of each call's latest moves


class _Watch(NamedTuple):
    counter: torch.Tensor  # has no memory, and shares the tensor's count of writes
    start: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Watch:
        counter = tensor.detach()
        counter.data = tensor.new_empty(0)
        return cls(counter, counter._version)

    @property
    def was_written(self) -> bool:
        return self.counter._version != self.start


def install(
    patches: Patches, note_fact: Callable[..., None], at_the_end: Callable[[Callable[[], None]], object]
) -> None:
    watched: dict[sites.Site, collections.deque[tuple[_Watch, _Watch, Callable[[], Any]]]] = {}
    note = facts.noting(note_fact)

    def look(site: sites.Site) -> None:
        if any(
            moved.was_written or (source.was_written and alive() is not None) for moved, source, alive in watched[site]
        ):
            note(facts.WRITTEN, site)

    def handle(move: moves.Move) -> bool:
        source, frame, earlier = move.tensor, callsite.caller(), move.afterwards
        is_plain = type(source) is torch.Tensor and source.layout is torch.strided and not source.is_inference()
        if move.device is None or not is_plain or not callsite.is_own(frame) or move.options.get("copy"):
            return False
        site = sites.of_frame(frame)._replace(caller="")

        def afterwards(result: Any) -> Any:
            result = earlier(result) if earlier else result
            if not source.is_cpu:
                note(facts.STAYED, site)
            elif not (result.is_cpu or result.is_inference()) and result.dtype is source.dtype:
                latest = watched.setdefault(site, collections.deque(maxlen=_MOST_WATCHED))
                look(site)
                latest.append((_Watch.of(result), _Watch.of(source), weakref.ref(result)))
            return result

        move.afterwards = afterwards
        return False

    def finish() -> None:
        for site in watched:
            look(site)

    moves.add_handler(patches, handle, Stage.OBSERVE)
    at_the_end(finish)
