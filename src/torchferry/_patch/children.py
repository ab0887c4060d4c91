"""Reaching child processes: a variable holds the settings, and a `sitecustomize` on PYTHONPATH reads it."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping, MutableMapping
from typing import Any

from torchferry._patch.ledger import Patches
from torchferry.findings.callsite import PACKAGE_FOLDER

JOB_VARIABLE = "TORCHFERRY_JOB"  # a line for each job that the process is part of, outermost first
SIMULATOR_VARIABLE = "TORCHFERRY_SIMULATOR"
REAL_GPU = "real-gpu"  # its value where a GPU was to be simulated, and the machine has one
BOOT_VARIABLE = "TORCHFERRY_BOOT"  # the boot folder, for torchferry.pth to put back where PYTHONPATH was replaced
LEDGER_VARIABLE = "TORCHFERRY_LEDGER"  # where `check` keeps the files that the program changes
ROLL_VARIABLE = "TORCHFERRY_ROLL"  # where a process signs in, if a command is watching for those that it misses
# A file there has a Python's arguments and then, once it has ended, its exit status.
STATUS_SUFFIX, BEFORE_THE_STATUS = ".status", b"\nstatus: "

_BOOT_FOLDER = os.path.join(PACKAGE_FOLDER, "_boot")


def simulated_type(variables: Mapping[str, str] = os.environ) -> str | None:
    """Return the type of the device that a process with these variables simulates, if it does."""
    settings = variables.get(SIMULATOR_VARIABLE, REAL_GPU)
    if settings.startswith("cuda"):
        return "cuda"
    return None if settings == REAL_GPU or sys.platform == "darwin" else "mps"


def with_boot_folder(environment: MutableMapping[str, str]) -> MutableMapping[str, str]:
    entries = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    if entries[:1] != [_BOOT_FOLDER]:
        environment["PYTHONPATH"] = os.pathsep.join([_BOOT_FOLDER, *(e for e in entries if e != _BOOT_FOLDER)])
    environment[BOOT_VARIABLE] = _BOOT_FOLDER
    return environment


def pass_on(patches: Patches, variables: dict[str, str]) -> None:
    """Make every Python process started from now on boot torchferry with these variables."""
    for name in (*variables, BOOT_VARIABLE):
        patches.on_undo(functools.partial(_restore, name, os.environ.get(name)))
    if _BOOT_FOLDER not in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        patches.on_undo(functools.partial(_remove_boot_folder, "PYTHONPATH" in os.environ))
    os.environ.update(variables)
    with_boot_folder(os.environ)


def survive_path_changes(patches: Patches) -> None:
    """Put the boot folder back as each child starts, since launchers often overwrite PYTHONPATH before that."""

    def is_wanted(environment: Any) -> bool:
        return JOB_VARIABLE in environment or SIMULATOR_VARIABLE in environment

    def make(original: Any) -> Any:
        @functools.wraps(original)
        def start(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("env") is not None:
                if is_wanted(kwargs["env"]):
                    kwargs["env"] = with_boot_folder(dict(kwargs["env"]))
            elif is_wanted(os.environ):
                with_boot_folder(os.environ)
            return original(*args, **kwargs)

        return start

    patches.when_imported("subprocess", lambda module: patches.wrap(module.Popen, "__init__", make))
    patches.when_imported("multiprocessing.process", lambda module: patches.wrap(module.BaseProcess, "start", make))


def _remove_boot_folder(was_set: bool) -> None:
    """Take the boot folder off PYTHONPATH, and keep what the script has added in the meantime."""
    entries = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != _BOOT_FOLDER]
    _restore("PYTHONPATH", os.pathsep.join(entries) or ("" if was_set else None))


def _restore(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
