"""Workers that a script leaves to the default way of starting, which on Linux is to fork, and elsewhere to spawn.

Such a worker is still spawned, since MPS and some of Apple's libraries do not survive a fork, and is sent what a forked
one would have had. It is forked only where that cannot be done. A script that names a way of starting gets that one.
"""

from __future__ import annotations

import copy
import io
import os
import pickle
import sys
from multiprocessing import context, process
from typing import Any

import numpy as np
import torch

from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry._patch.session import SESSION
from torchferry.findings import sites
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.system import by_value, forks, main_file, missed_globals

SPAWNED_WORKERS = Rule(
    "spawned-workers",
    "unsupported",
    "A worker that Linux would fork is sent its lambdas, and the globals that the script has set. One that cannot be "
    "spawned, as without a `__main__` guard, is forked.",
    "Put the script's work under `if __name__ == '__main__':`, give workers only top-level functions and classes, and "
    "pass them what they need as arguments.",
    problem="The workers fail: a spawned one imports the script again, and is sent its work by pickle.",
)
NO_WORKERS = Rule(
    "no-workers",
    "fallback",
    "On Windows, which cannot fork, a DataLoader whose workers cannot be spawned loads in the main process, unless "
    "it has a `worker_init_fn` or an iterable data set.",
    SPAWNED_WORKERS.cure,
    problem=SPAWNED_WORKERS.problem,
)

_POOLS = ("multiprocessing.pool", "concurrent.futures.process")
_DEFAULT: Any = context._default_context


@fix(
    SPAWNED_WORKERS,
    NO_WORKERS,
    forks.FORKED_DEVICE,
    when=When("cpu", "mps", "xpu", torch=Releases("1.12")),
    issue=162612,
    verified="cpu",
    reproducer="""
    import multiprocessing.context as contexts
    default = contexts._default_context
    before, default._default_context = dict(vars(default)), contexts._concrete_contexts['spawn']
    default._actual_context = None
    try:
        loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1, collate_fn=lambda items: sum(items))
        assert list(loader) == [1, 5]
    finally:
        vars(default).update(before)
    """,
)
def install(patches: Patches, log: Log) -> None:
    def read_default(chooser: Any) -> Any:
        """Return a twin of the default context, by which its workers are told from those that asked to be spawned."""
        plain = vars(chooser)["_default_context"]
        if plain._name == "fork":
            return plain
        (twin := copy.copy(plain)).Process = _DefaultProcess
        return twin

    def write_default(chooser: Any, plain: Any) -> None:
        vars(chooser)["_default_context"] = plain

    def forget_the_twin() -> None:
        if getattr(_DEFAULT._actual_context, "Process", None) is _DefaultProcess:
            _DEFAULT._actual_context = None

    def make_iterator(original: Function) -> Function:
        def get_iterator(loader: Any) -> Any:
            is_default = (loader.multiprocessing_context or _DEFAULT.get_context()).Process is _DefaultProcess
            work = [loader.dataset, loader.collate_fn, loader.worker_init_fn]
            # Either could give other samples without workers, so those are spawned, and fail as in plain Python.
            needs_workers = loader.worker_init_fn or isinstance(loader.dataset, torch.utils.data.IterableDataset)
            if loader.num_workers and is_default and not needs_workers and (reason := _Parcel(work).obstacle):
                log.record(NO_WORKERS, "DataLoader", f"loaded in the main process, since {reason}")
                vars(loader).update(num_workers=0, persistent_workers=False, timeout=0)
            return original(loader)

        return get_iterator

    patches.set(context.DefaultContext, "_default_context", property(read_default, write_default))
    patches.on_undo(forget_the_twin)
    if vars(_DEFAULT)["_default_context"]._name != "fork":
        main_file.watch_writes(patches)
    forks.refuse_mps_in_children(patches, log)
    if not hasattr(os, "fork"):
        wrap_method(patches, torch.utils.data.DataLoader, "_get_iterator", make_iterator)


class _DefaultProcess(process.BaseProcess):
    _start_method = None

    @staticmethod
    def _Popen(worker: Any) -> Any:
        target = getattr(vars(worker).get("_target"), "__module__", "")
        parcel = _Parcel(worker, takes_any_task=target in _POOLS)
        if parcel.obstacle and hasattr(os, "fork"):
            from multiprocessing import popen_fork

            SESSION.log.record(SPAWNED_WORKERS, "multiprocessing", f"forked a worker, since {parcel.obstacle}")
            return popen_fork.Popen(worker)
        if parcel.nameless:
            action = f"sent `{parcel.nameless}` as code, since it cannot be pickled"
            SESSION.log.record(SPAWNED_WORKERS, "multiprocessing", action)
        return vars(_DEFAULT)["_default_context"].Process._Popen(parcel)


class _Parcel:
    """A worker with its bindings, for multiprocessing to pickle in its place. `obstacle` says why it cannot be."""

    def __init__(self, work: Any, takes_any_task: bool = False) -> None:
        self._work, self._name = work, getattr(work, "name", "")
        self.obstacle, self._bindings, survey = "", [], by_value.Survey()
        try:
            self._bindings = survey.bindings_for(work, takes_any_task)
        except Exception as error:  # a class's own way of pickling may raise anything
            self.obstacle = f"its work cannot be pickled ({error})"
        self.nameless, self._is_checked = survey.nameless, SESSION.log.watcher is not None
        if main_file.lacks_a_guard():
            self.obstacle = "the script has no `__main__` guard"
        elif main_file.unguarded_writes:
            self.obstacle = f"a spawned one would write {main_file.unguarded_writes[0]} again, outside the guard"
        elif survey.unsendable and not (self.obstacle or self._is_checked):  # a check sees whether its own will do
            self.obstacle = f"it may use `{survey.unsendable}`, which cannot be pickled"

    def __reduce__(self) -> Any:
        (sender := by_value.Sender(file := io.BytesIO())).dump(self._bindings)
        sender.dump(self._work)  # by one pickler, so that an object in both stays one
        host_stream = torch.default_generator.get_state().numpy()
        settings = torch.get_default_dtype(), torch.is_grad_enabled(), np.random.get_state(), host_stream
        return _unpack, (file.getvalue(), settings, sites.of_frame(sys._getframe()) if self._is_checked else None)


def _unpack(data: bytes, settings: tuple[Any, ...], site: sites.Site | None) -> Any:
    def report(name: str) -> None:
        action = f"sent the worker `{name}`, which it would not have had as it is here"
        problem = f"A spawned worker imports the script again, and so misses the value that `{name}` has by now."
        SESSION.log.record(SPAWNED_WORKERS, "multiprocessing", action, problem, site=site)

    def set_host_stream(state: np.ndarray) -> None:
        torch.default_generator.set_state(torch.from_numpy(state))

    bindings = (reader := pickle.Unpickler(io.BytesIO(data))).load()
    if site:
        missed_globals.watch(bindings, report)
    by_value.restore(bindings)
    setters: Any = torch.set_default_dtype, torch.set_grad_enabled, np.random.set_state, set_host_stream
    for set_it, value in zip(setters, settings, strict=True):
        set_it(value)
    _DEFAULT._actual_context = None  # its own workers are default ones too
    return reader.load()
