"""Adding a worker's random generators to the state that torchdata's worker sends with each batch."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from torchferry.checkpoint.runs.loaders import generators, search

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
        make_state, saved = worker._make_state_dict, self._saved.get(number)

        def with_generators(worker_id: int, kind: Any, fetcher: Any, dataset: Any) -> dict[str, Any]:
            nonlocal saved
            # Searched each time, since a data set may make or replace a generator as it goes.
            roots = {"dataset": dataset, "collate_fn": fetcher.collate_fn}
            found = generators.default() | search.held_by(roots, saved[0] if saved else None)
            if saved:
                (draws, fetcher.ended), saved = saved, None
                generators.restore(found, draws)
            state = make_state(worker_id, kind, fetcher, dataset)
            return {**state, "dataset_state": {"own": state["dataset_state"], _DRAWS: generators.capture(found)}}

        worker._make_state_dict = with_generators
