"""The first thing that a launched process runs. It waits for `import torch`, so the script can set its environment."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from torchferry._patch import children, imports
from torchferry._patch.ledger import Patches
from torchferry.errors import TorchferryError
from torchferry.launch import job as jobs
from torchferry.launch import tracebacks

if TYPE_CHECKING:
    from torchferry.launch.process import JobScope


def start() -> None:
    has_job, is_simulated = (name in os.environ for name in (children.JOB_VARIABLE, children.SIMULATOR_VARIABLE))
    if not (has_job or is_simulated):
        return
    patches = Patches()
    children.survive_path_changes(patches)
    tracebacks.install(patches)
    if is_simulated:
        from torchferry.simulator import startup

        startup.on_import(os.environ[children.SIMULATOR_VARIABLE], guard=_exit_on_error)
    if has_job:
        _join_jobs(patches)


def _exit_on_error(step: Callable[[], object]) -> None:
    """An error here is the command line's, not the script's, and `except ImportError` must not swallow it."""
    try:
        step()
    except TorchferryError as error:
        print(f"torchferry: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def _join_jobs(patches: Patches) -> None:
    inherited = jobs.inherited()
    opened: list[JobScope] = []

    def scopes() -> list[JobScope]:
        from torchferry.launch.process import JobScope

        if not opened:
            opened.extend(map(JobScope, inherited))
        return opened

    def on_torch(_: ModuleType) -> None:
        from torchferry import _torch

        with _torch.gc_paused():
            for scope in scopes():
                _exit_on_error(scope.begin)

    def finish() -> None:
        if opened or any(job.owner == (os.getppid() if job.checking else os.getpid()) for job in inherited):
            for scope in reversed(scopes()):
                scope.finish(at_exit=True)

    def exit_at_once(status: int, exit: Callable[[int], None] = os._exit) -> None:
        try:
            finish()  # forked workers end this way, which skips every exit handler
        finally:
            exit(status)

    imports.after_import("torch", on_torch)
    tracebacks.on_uncaught.append(lambda error: _report_crash(error, scopes()))
    atexit.register(finish)
    patches.set(os, "_exit", exit_at_once)


def _report_crash(error: BaseException, scopes: list[JobScope]) -> None:
    from torchferry._patch.session import SESSION
    from torchferry.launch import crashes

    for scope in scopes:
        if scope.device is None:  # it opens when torch is imported, which never happened
            SESSION.open(scope)
    if checks := [scope for scope in scopes if scope.job.checking]:
        crashes.record(error, SESSION.log)
        if not crashes.is_about_the_setup(error):
            checks[-1].note_fact(crashed=True)
    elif scopes[-1].job.gpus != 0 and getattr(scopes[-1].device, "type", None) != "cuda":
        crashes.explain(error, SESSION.log, scopes[-1].job.tensor_device)
