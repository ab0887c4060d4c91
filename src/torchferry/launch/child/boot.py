"""The first thing that a launched process runs. It waits for `import torch`, so the script can set its environment."""

from __future__ import annotations

import atexit
import collections
import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from torchferry._patch import children, imports
from torchferry._patch.ledger import Patches
from torchferry.errors import TorchferryError
from torchferry.findings import callsite
from torchferry.launch import hardware
from torchferry.launch import job as jobs
from torchferry.launch.child import exit_status, own_project, termination, tracebacks
from torchferry.stand_ins import options
from torchferry.stand_ins.importing import finder

if TYPE_CHECKING:
    from torchferry.findings.log import Log
    from torchferry.launch.child.process import JobScope


def start() -> None:
    has_job, is_simulated = (name in os.environ for name in (children.JOB_VARIABLE, children.SIMULATOR_VARIABLE))
    if not (has_job or is_simulated):
        return
    patches = Patches()
    children.survive_path_changes(patches)
    tracebacks.install(patches)
    if is_simulated:
        from torchferry.simulator import startup

        callsite.adopt(own_project.packages())
        startup.on_import(os.environ[children.SIMULATOR_VARIABLE], guard=_exit_on_error)
    if kept := os.environ.get(children.LEDGER_VARIABLE):
        from torchferry.launch.keeping import guard

        rolls = os.environ.get(children.ROLL_VARIABLE, "").split(os.pathsep)
        guard.install(patches, kept, [*rolls, *(job.journal.folder for job in jobs.inherited())])
    if has_job:
        _join_jobs(patches)


def _exit_on_error(step: Callable[[], object]) -> None:
    """Run a step. On a TorchferryError, print it and exit with 2."""
    # Such an error is the command line's, not the script's, and `except ImportError` must not swallow it.
    try:
        step()
    except TorchferryError as error:
        print(f"torchferry: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def _join_jobs(patches: Patches) -> None:
    inherited = jobs.inherited()
    project = own_project.packages()
    opened: list[JobScope] = []

    def scopes() -> list[JobScope]:
        from torchferry.launch.child.process import JobScope

        if not opened:
            opened.extend(JobScope(job, project) for job in inherited)
        return opened

    def open_early(_: ModuleType) -> None:
        """Open the scopes before torch is imported, for what they restore in modules that a script uses first."""
        from torchferry._patch.session import SESSION

        if "torch" not in sys.modules and not opened:
            for scope in scopes():
                SESSION.open(scope)

    def open_for_collections(name: str) -> object:
        """Open the scopes when a class is missing from `collections`, which is imported before any script."""
        if name[:1].isupper() and not opened and "torch" not in sys.modules:
            open_early(collections)
            if vars(collections)["__getattr__"] is not open_for_collections:
                return getattr(collections, name)
        raise AttributeError(f"module 'collections' has no attribute {name!r}")

    def open_for_linux_functions(next_in_line: Callable[[str], object] | None) -> Callable[[str], object]:
        def __getattr__(name: str) -> object:
            is_linuxs = name.startswith(("sched_", "posix_", "POSIX_", "fdata"))
            if is_linuxs and callsite.is_own(sys._getframe(1)) and not opened and "torch" not in sys.modules:
                open_early(os)
                return vars(os)["__getattr__"](name)
            if next_in_line:
                return next_in_line(name)
            raise AttributeError(f"module 'os' has no attribute {name!r}")

        return __getattr__

    def on_torch(_: ModuleType) -> None:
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
    _supply_stand_ins_before_torch(inherited[-1])
    if inherited[-1].is_estimating:
        from torchferry.launch.estimating import one_rank

        one_rank.install(patches, inherited[-1].ranks)
    if checks := [job for job in inherited if job.checking]:
        from torchferry.launch.checking import drafts, idle_gpu, own_files, workers

        callsite.adopt([*project, *(package for job in inherited for package in job.own)])
        exit_status.install()
        drafts.install(patches, checks[-1].drafts)
        if checks[-1].device == "mps" and not checks[-1].is_rehearsal:
            idle_gpu.install(patches)
        own_files.install(patches, checks[-1].journal)
        workers.install(patches, lambda error: _report_unseen(error, scopes()))
    tracebacks.on_uncaught.append(lambda error: _report_crash(error, scopes()))
    for module in ("numpy", "argparse", "yaml", "PIL.Image"):
        imports.after_import(module, open_early)
    patches.set(collections, "__getattr__", open_for_collections)
    if "sched_getaffinity" not in vars(os):
        patches.set(os, "__getattr__", open_for_linux_functions(vars(os).get("__getattr__")))
    atexit.register(finish)
    if any(job.owner == os.getpid() for job in inherited):
        termination.install(patches, finish)
    patches.set(os, "_exit", exit_at_once)


def _supply_stand_ins_before_torch(job: jobs.Job) -> None:
    """Import torch if the script first imports a CUDA-only package: only torch can tell if it needs a stand-in."""

    def supply(dotted: str, error: BaseException) -> ModuleType:
        importlib.import_module("torch")  # which opens the session
        return importlib.import_module("torchferry.stand_ins.installing").supply(dotted, error)

    def open_for_the_script(_: ModuleType) -> None:
        """Import torch when the script imports pynvml, which loads without a driver and may be called first."""
        if callsite.is_own(finder.importer_of(sys._getframe())) and not hardware.leads_to_cuda(job.device):
            importlib.import_module("torch")

    if job.gpus != 0 and not job.is_rehearsal:
        finder.Finder(options.files_of(job.stand_ins), supply).install(patches := Patches())
        imports.before_import("torch", lambda _: patches.undo())
        patches.when_imported("pynvml", open_for_the_script)


def _log_of(scopes: list[JobScope]) -> Log:
    from torchferry._patch.session import SESSION

    for scope in scopes:
        if scope.device is None:  # it opens when torch is imported, which never happened
            SESSION.open(scope)
    return SESSION.log


def _report_unseen(error: BaseException, scopes: list[JobScope]) -> None:
    from torchferry.launch.reporting import crashes

    crashes.record_unseen(error, _log_of(scopes))


def _report_crash(error: BaseException, scopes: list[JobScope]) -> None:
    from torchferry.launch.reporting import crashes, summary
    from torchferry.legacy import explanations

    log = _log_of(scopes)
    if checks := [scope for scope in scopes if scope.job.checking]:
        if crashes.is_beyond_the_simulator(error):
            return
        if crashes.is_the_hosts(error):
            checks[-1].note_fact(not_the_device=f"{type(error).__name__}: {error}")
            return
        crashes.record(error, log)
        if not crashes.is_about_the_setup(error):
            checks[-1].note_fact(crashed=True)
    elif scopes[-1].job.is_estimating and "Invalid buffer size" in str(error):
        from torchferry.launch.checking import facts

        scopes[-1].note_fact(**{facts.TOO_LARGE: True})
    elif explanation := explanations.of(error):
        summary.say(explanation)
    elif scopes[-1].job.gpus != 0 and getattr(scopes[-1].device, "type", None) != "cuda":
        crashes.explain(error, log)
