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
from torchferry.launch import tracebacks

if TYPE_CHECKING:
    from torchferry.launch.process import Member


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
        _start_job(patches, os.environ[children.JOB_VARIABLE])


def _exit_on_error(step: Callable[[], object]) -> None:
    """An error here is the command line's, not the script's, and `except ImportError` must not swallow it."""
    try:
        step()
    except TorchferryError as error:
        print(f"torchferry: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def _start_job(patches: Patches, settings: str) -> None:
    owner = os.environ.get(children.OWNER_VARIABLE)
    members: list[Member] = []

    def member() -> Member:
        from torchferry.launch.job import Job
        from torchferry.launch.process import Member

        if not members:
            members.append(Member(Job.from_text(settings), owner))
        return members[0]

    def on_torch(_: ModuleType) -> None:
        from torchferry import _torch

        with _torch.gc_paused():
            _exit_on_error(member().begin)

    def finish() -> None:
        if members or owner == str(os.getpid()):
            member().finish()

    def exit_at_once(code: int, exit: Callable[[int], None] = os._exit) -> None:
        try:
            finish()  # forked workers leave this way, past every exit handler
        finally:
            exit(code)

    imports.after_import("torch", on_torch)
    tracebacks.on_uncaught.append(lambda error: member().note_crash(error))
    atexit.register(finish)
    patches.set(os, "_exit", exit_at_once)
