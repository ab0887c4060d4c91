"""Adding a worker's random generators to the state that torchdata's worker sends with each batch."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from torchferry.checkpoint.runs.loaders import generators

_DRAWS = "torchferry.generators"


class Starter:
    """A `worker_init_fn` that calls the loader's own, and then has the worker restore and report its generators.

    Building one takes the generators out of `position`, torchdata's state, which then has the data set's own again.
    """

    def __init__(self, own: Callable[[int], None] | None, position: dict[str, Any] | None) -> None:
        self._own = own
        self._saved: dict[int, tuple[dict[str, Any], bool]] = {}
        for state in position["_snapshot"]["_worker_snapshots"].values() if position else ():
            if isinstance(both := state["dataset_state"], dict) and _DRAWS in both:
                has_ended = bool(state["fetcher_state"] and state["fetcher_state"]["fetcher_ended"])
                self._saved[state["worker_id"]], state["dataset_state"] = (both[_DRAWS], has_ended), both["own"]

    def __call__(self, number: int) -> None:
        if self._own is not None:
            self._own(number)
        # The worker calls this function once it has loaded its state, and after each batch. There is no public hook.
        worker: Any = importlib.import_module("torchdata.stateful_dataloader.worker")
        make_state, found = worker._make_state_dict, generators.default()
        is_first = True

        def with_generators(worker_id: int, kind: Any, fetcher: Any, dataset: Any) -> dict[str, Any]:
            nonlocal is_first
            if is_first:
                is_first = False
                found.update(generators.held_by(dataset=dataset, collate_fn=fetcher.collate_fn))
                if number in self._saved:
                    draws, fetcher.ended = self._saved[number]
                    generators.restore(found, draws)
            state = make_state(worker_id, kind, fetcher, dataset)
            return {**state, "dataset_state": {"own": state["dataset_state"], _DRAWS: generators.capture(found)}}

        worker._make_state_dict = with_generators
