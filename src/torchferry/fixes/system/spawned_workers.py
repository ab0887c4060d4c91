"""Forks a worker, or on Windows does without, if a script that was written for Linux would not survive spawning it."""

from __future__ import annotations

import os
import pickle
from typing import Any

import torch

from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.system import main_file

SPAWNED_WORKERS = Rule(
    "spawned-workers",
    "unsupported",
    "A worker that could not be spawned, for want of a `__main__` guard or because of a lambda, is forked as on Linux.",
    "Put the script's work under `if __name__ == '__main__':`, and give workers only top-level functions and classes.",
    problem="The workers fail: a spawned one imports the script again, and is sent its work by pickle.",
)
NO_WORKERS = Rule(
    "no-workers",
    "fallback",
    "On Windows, which cannot fork, such a DataLoader loads in the main process, and `worker_init_fn` is not called.",
    SPAWNED_WORKERS.cure,
    problem=SPAWNED_WORKERS.problem,
)

_PICKLING_ERRORS = (pickle.PicklingError, AttributeError, TypeError)


@fix(
    SPAWNED_WORKERS,
    NO_WORKERS,
    when=When("cpu", "mps", "xpu", torch=Releases("1.12")),
    issue=162612,
    verified="cpu",
    reproducer="""
    options = {'num_workers': 1, 'multiprocessing_context': 'spawn', 'collate_fn': lambda items: sum(items)}
    assert list(torch.utils.data.DataLoader(range(4), 2, **options)) == [1, 5]
    """,
)
def install(patches: Patches, log: Log) -> None:
    def make_start(spawn: Function) -> Any:
        def start(process: Any) -> Any:
            # A rank that the script spawns would be spawned on Linux too, and must not inherit the device.
            is_a_rank = getattr(vars(process).get("_target"), "__module__", "") == "torch.multiprocessing.spawn"
            if is_a_rank:
                return spawn(process)
            if not (reason := main_file.why_not_spawn([process, *vars(process).values()])):
                try:
                    return spawn(process)  # which pickles before it starts anything
                except _PICKLING_ERRORS as error:
                    reason = f"its work cannot be pickled ({error})"
            from multiprocessing import popen_fork

            log.record(SPAWNED_WORKERS, "multiprocessing", f"forked a worker, since {reason}")
            process._start_method = "fork"
            return popen_fork.Popen(process)

        return staticmethod(start)

    def make_iterator(original: Function) -> Function:
        def get_iterator(loader: Any) -> Any:
            work = [loader.dataset, loader.collate_fn, loader.worker_init_fn]
            if loader.num_workers and (reason := main_file.why_not_spawn(work) or _why_not_pickle(work)):
                log.record(NO_WORKERS, "DataLoader", f"loaded in the main process, since {reason}")
                vars(loader).update(num_workers=0, persistent_workers=False, timeout=0)
            return original(loader)

        return get_iterator

    def patch(contexts: Any) -> None:
        for kind in (contexts.SpawnProcess, contexts.ForkServerProcess):
            patches.wrap(kind, "_Popen", make_start)

    if hasattr(os, "fork"):
        patches.when_imported("multiprocessing.context", patch)
    else:
        wrap_method(patches, torch.utils.data.DataLoader, "_get_iterator", make_iterator)


def _why_not_pickle(work: list[Any]) -> str:
    class Trial(pickle.Pickler):
        def persistent_id(self, obj: Any) -> Any:
            is_sent_specially = type(obj).__module__.startswith(("multiprocessing", "numpy"))
            return 0 if is_sent_specially or isinstance(obj, torch.Tensor) else None

    try:
        with open(os.devnull, "wb") as nowhere:
            Trial(nowhere).dump(work)
    except _PICKLING_ERRORS as error:
        return f"its work cannot be pickled ({error})"
    return ""
