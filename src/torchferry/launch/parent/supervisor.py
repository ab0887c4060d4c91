"""Running a program as a child: signals and the exit status pass through, and this process stays to report."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchferry._patch import children
from torchferry.errors import TorchferryError
from torchferry.launch import job as jobs
from torchferry.launch.keeping import system_calls
from torchferry.launch.parent import processes, shims
from torchferry.launch.parent.group_witness import GroupWitness
from torchferry.launch.parent.program import Program
from torchferry.launch.parent.roll_call import RollCall
from torchferry.launch.reporting import summary

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_SECONDS_FOR_ORPHANS = 10
_MOST_RANKS = 16  # of a batch script; each takes hundreds of MB


class Outcome(NamedTuple):
    status: int  # negative for a signal
    has_reached_all: bool


def run(
    program: Program, variables: dict[str, str], is_a_trial: bool = False, is_one_rank: bool = False, **streams: Any
) -> Outcome:
    """Run a program to its end. A trial is not passed signals: one ends it at once, and raises KeyboardInterrupt."""
    if program.request and program.request.processes > _MOST_RANKS and not is_one_rank:
        raise TorchferryError(
            f"{program.name} asks for {program.request.processes} ranks, which is too many for one machine. "
            f"Ask for up to {_MOST_RANKS}, as in: sbatch --nodes=1 {program.name}"
        )
    with _scratch_folder() as folder:
        rolls = os.pathsep.join([folder, os.environ.get(children.ROLL_VARIABLE, "")])
        environment = program.environment({**variables, children.ROLL_VARIABLE: rolls})
        if folder and not program.is_our_python:
            path = environment.get("PATH", os.defpath)
            environment["PATH"] = shims.on_path(os.path.join(folder, "bin"), path)
            if program.request:
                environment |= shims.for_a_batch_script(os.path.join(folder, "slurm"), environment["PATH"])
        elif program.request:
            raise TorchferryError("cannot stand in for Slurm's commands. Set TMPDIR to a writable folder.")
        roll_call = RollCall(folder)
        start = functools.partial(_start, program.command, environment, {**streams, "cwd": program.folder})
        if kept := variables.get(children.LEDGER_VARIABLE):
            ours = [*rolls.split(os.pathsep), *(job.journal.folder for job in jobs.inherited(environment))]
            start = functools.partial(system_calls.watching, start, kept, ours, summary.say)
        with (_ended_by_signals if is_a_trial else _forwarding_signals)(start) as child:
            pause = 0.05
            while _is_running_after(pause, child):
                if os.path.isdir(folder):
                    roll_call.take(processes.tree(child.pid))
                pause = min(pause * 1.1, 1)
        if os.path.isdir(folder):
            roll_call.take([])
        status = child.returncode or (roll_call.status_of_a_failed_step() if folder else 0)
        return Outcome(status, not roll_call.unreached)


def _start(command: list[str], environment: dict[str, str], streams: dict[str, Any]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=environment, close_fds=False, **streams)
    except OSError as error:
        raise TorchferryError(f"cannot start {command[0]!r}: {error.strerror}") from None


def end_as(status: int) -> int:
    """Die of the signal that the program died of, so that a calling shell stops too. Otherwise return its status."""
    if status < 0:
        sys.stdout.flush()
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status


@contextlib.contextmanager
def _scratch_folder() -> Iterator[str]:
    """Yield a temporary folder, or "" if none can be made. The job's journal is then lost too, which is reported."""
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="torchferry-", ignore_cleanup_errors=True))
        except OSError:
            folder = ""
        yield folder


def _is_running_after(seconds: float, child: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)
    return child.returncode is None


@contextlib.contextmanager
def _ended_by_signals(start: Callable[[], subprocess.Popen[bytes]]) -> Iterator[subprocess.Popen[bytes]]:
    numbers = [getattr(signal, name) for name in _FORWARDED[:3] if hasattr(signal, name)]
    heeded = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    before = {number: signal.signal(number, signal.default_int_handler) for number in heeded}
    try:
        with start() as child:
            try:
                yield child
            finally:
                child.kill()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _forwarding_signals(start: Callable[[], subprocess.Popen[bytes]]) -> Iterator[subprocess.Popen[bytes]]:
    """Start the child. Pass signals on to it, and to the Pythons that it leaves behind, as a terminated shell does."""
    orphans: dict[int, int] = {}

    def forward(number: int, frame: Any) -> None:
        is_a_key = signal.Signals(number).name in ("SIGINT", "SIGQUIT")
        if is_a_key and os.name == "nt":
            return  # the console has sent it to all
        below = [process for process in processes.tree(child.pid) if process.pid != child.pid]
        pythons = {process.pid for process in below if process.is_python}
        if witness.has_received(number) and not _has_left_our_group(child.pid):
            orphans.update(dict.fromkeys(pythons, 0))  # to be waited for, with no second signal
            return
        child.send_signal(number)
        for process in below:
            if is_a_key:  # as a terminal would; a shell acts on it only after its command has ended
                _signal(process.pid, number)
            elif process.is_python and process.parent not in pythons:  # `tee` must stay, for a last checkpoint's log
                orphans[process.pid] = number

    numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
    importlib.import_module("psutil")  # now, or a signal could have `forward` use it half imported
    witness = GroupWitness()
    early: list[int] = []  # on a busy machine, the child may be at work before this process runs again
    heeded = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    before = {number: signal.signal(number, lambda number, frame: early.append(number)) for number in heeded}
    try:
        child = start()
        for number in heeded:
            signal.signal(number, forward)
        for number in early:
            forward(number, None)
        yield child
        was_ended = child.returncode < 0
        left = {pid: number for pid, number in list(orphans.items()) if was_ended and number in (0, -child.returncode)}
        alive = [pid for pid, number in left.items() if _signal(pid, number)]
        deadline = time.monotonic() + _SECONDS_FOR_ORPHANS
        while any(map(processes.tree, alive)) and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        witness.close()


def _signal(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def _has_left_our_group(pid: int) -> bool:
    """Return whether a process has moved to another process group, as `timeout` does."""
    try:
        return os.getpgid(pid) != os.getpgrp()
    except OSError:  # it has ended
        return False
