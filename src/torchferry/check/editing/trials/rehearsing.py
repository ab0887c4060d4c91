"""Running the edited program with no repair in place, on a Mac, a CPU and a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torchferry.check import verdict
from torchferry.check.running import Check
from torchferry.errors import SimulatorError
from torchferry.findings.reports import plain
from torchferry.launch.checking.facts import LOSSES, TRAINED_ON

MACHINES = {**verdict.MACHINES, "cpu": "CPU"}


class Result(NamedTuple):
    machine: str
    failure: str = ""
    losses: dict[str, list[str]] = {}  # noqa: RUF012  # by rank
    devices: tuple[str, ...] = ()  # where the losses were
    was_tried: bool = True

    def in_words(self) -> str:
        if self.failure:
            return f"on {self.machine} it {'fails' if self.was_tried else 'was not tried'}: {plain(self.failure)[:300]}"
        return f"on {self.machine} it " + (f"trains, on {' and '.join(self.devices)}" if self.devices else "runs")


def rehearse(
    check: Check, device: str, simulate: Callable[[str], dict[str, str]], legacy: str = "off", **streams: int
) -> Result:
    """Run a check's program on a device. `simulate` returns the variables that give a process that device."""
    try:
        variables = {"CUDA_VISIBLE_DEVICES": "-1"} if device == "cpu" else simulate(device)
    except SimulatorError as error:
        return Result(f"a {MACHINES[device]}", str(error), was_tried=False)
    plainly = check._replace(device=device, variables={**variables, "PYTHONHASHSEED": "0"}, stand_ins=())
    outcome, journal = plainly.watch({"legacy": legacy, "is_rehearsal": True}, **streams)
    crashes = [finding.problem for finding in journal.findings if finding.kind == "crash"]
    crashes = [said.splitlines()[-1] if "Traceback" in said else said for said in crashes]
    causes = [*crashes, *(journal.facts.get(name) for name in ("beyond_the_simulator", "not_the_device"))]
    failure = next(filter(None, causes), f"exit status {outcome.status}") if outcome.status else ""
    losses = {name: values for name, values in journal.facts.items() if name.startswith(LOSSES)}
    devices = tuple(name.removeprefix(TRAINED_ON) for name in sorted(journal.facts) if name.startswith(TRAINED_ON))
    return Result(f"{'the simulated' if plainly.is_simulated else 'this'} {MACHINES[device]}", failure, losses, devices)


def is_unchanged(before: Result, after: Result) -> bool:
    """Return whether a run gave the losses that it gave before. One that failed before may now go further."""
    if not before.failure:
        return not after.failure and (after.losses, after.devices) == (before.losses, before.devices)
    return all(after.losses.get(rank, [])[: len(losses)] == losses for rank, losses in before.losses.items())
