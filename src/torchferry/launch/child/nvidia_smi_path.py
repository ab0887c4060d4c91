"""Putting the stand-in for nvidia-smi on a job's PATH, where the script finds it and libraries' probes do not."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from torchferry.findings import callsite
from torchferry.launch import hardware
from torchferry.launch.job import Job

if TYPE_CHECKING:
    from torchferry._patch.ledger import Patches
    from torchferry.findings.log import Log

Function = Callable[..., Any]

_COMMAND, _FOLDER = "nvidia-smi", "torchferry-stand-ins"
# These read it on the script's behalf, and choose no kernels by it.
_MONITORS = ("GPUtil", "nvgpu", "nvsmi", "IPython", "ipykernel")


def for_job(path: str, job: Job) -> str:
    """Return the PATH with this job's stand-in, if it needs one. That lies in the journal's folder and goes with it."""
    path = _without_stand_ins(path)
    if _is_on(path) or not _wants_one(job):
        return path
    folder = os.path.join(job.journal.folder, _FOLDER)
    try:
        if not os.path.isdir(folder):
            os.mkdir(folder)
            _write(os.path.join(folder, _COMMAND), job.device, job.gpus)
    except OSError:
        return path  # a script that runs it then fails as it would without torchferry
    return path + os.pathsep + folder


def for_simulated_gpus(path: str) -> str:
    """Return the PATH with a stand-in that everyone may run. It lies in the cache: no process stays to remove it."""
    from pathlib import Path

    from torchferry import _machine

    folder = _machine.cache_folder() / "commands" / Path(sys.executable).parent.relative_to(os.sep)
    if _is_on(path):
        return path
    try:
        if not (folder / _COMMAND).exists():
            folder.mkdir(parents=True, exist_ok=True)
            _write(str(folder / _COMMAND), "cuda", None)
    except OSError:
        return path
    return path + os.pathsep + str(folder)


def _is_on(path: str) -> bool:
    return any(os.access(os.path.join(entry, _COMMAND), os.X_OK) for entry in path.split(os.pathsep))


def install(job: Job, patches: Patches, log: Log) -> None:
    before = os.environ.get("PATH", os.defpath)
    if (path := for_job(before, job)) != before:
        os.environ["PATH"] = path
        patches.on_undo(functools.partial(_restore, before))
    if path != _without_stand_ins(path):
        patches.when_imported("shutil", lambda module: patches.wrap(module, "which", _make_which))
        make_start = functools.partial(_make_start, log)
        patches.when_imported("subprocess", lambda module: patches.wrap(module.Popen, "__init__", make_start))
        patches.wrap(os, "system", functools.partial(_make_system, log))


def _wants_one(job: Job) -> bool:
    is_redirected = job.gpus != 0 and not job.checking and not hardware.leads_to_cuda(job.device)
    return is_redirected and not job.device.startswith("xpu") and os.name != "nt" and bool(job.journal.folder)


def _write(file: str, device: str, gpus: int | None) -> None:
    import shlex

    count = "" if gpus is None else str(gpus)
    command = shlex.join([sys.executable, "-m", "torchferry.stand_ins.nvidia.smi", device, count])
    with open(os.open(file, os.O_WRONLY | os.O_CREAT, 0o700), "w") as script:
        script.write(f'#!/bin/sh\ncd /\nexec {command} "$@"\n')  # `-m` would import the script's own modules


def _without_stand_ins(path: str) -> str:
    return os.pathsep.join(entry for entry in path.split(os.pathsep) if os.path.basename(entry) != _FOLDER)


def _restore(before: str) -> None:
    """Take this job's stand-in off PATH, and keep what the script has added in the meantime."""
    outer = [entry for entry in before.split(os.pathsep) if os.path.basename(entry) == _FOLDER]
    os.environ["PATH"] = os.pathsep.join([_without_stand_ins(os.environ.get("PATH", before)), *outer])


def _is_asked_by_a_library() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and callsite.author_of(frame.f_code.co_filename) is callsite.PLUMBING:
        frame = frame.f_back
    package = frame and str(frame.f_globals.get("__name__")).partition(".")[0]
    return frame is not None and not callsite.is_own(frame) and package not in _MONITORS


def _make_which(original: Function) -> Function:
    @functools.wraps(original)
    def which(*args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        is_ours = found and os.fsdecode(found).endswith(os.path.join(_FOLDER, _COMMAND))
        return None if is_ours and _is_asked_by_a_library() else found

    return which


def _make_start(log: Log, original: Function) -> Function:
    @functools.wraps(original)
    def start(process: Any, args: Any, *more: Any, **options: Any) -> None:
        if _COMMAND in str(args) and not _is_asked_by_a_library():
            _record(log)
        elif _COMMAND in str(args):
            environment = os.environ if options.get("env") is None else options["env"]
            options["env"] = {**environment, "PATH": _without_stand_ins(environment.get("PATH", os.defpath))}
        original(process, args, *more, **options)

    return start


def _make_system(log: Log, original: Function) -> Function:
    @functools.wraps(original)
    def system(command: Any) -> int:
        if _COMMAND in str(command) and not _is_asked_by_a_library():
            _record(log)
        elif _COMMAND in str(command):
            import shlex

            command = f"PATH={shlex.quote(_without_stand_ins(os.environ.get('PATH', '')))}; {os.fsdecode(command)}"
        return original(command)

    return system


def _record(log: Log) -> None:
    from torchferry.stand_ins.definition import STAND_IN

    log.record(STAND_IN, _COMMAND, "gave the real device's name and memory; its load and memory in use read 0")
