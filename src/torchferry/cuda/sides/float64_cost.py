"""Saying when float64, which a Mac computes on the CPU, takes much of a run's time."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

from torchferry.findings import records, reports, sites
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule

FLOAT64_ON_CPU = Rule(
    "float64-on-cpu",
    "fallback",
    "A GPU's float64, complex128 and float8 keep their values, and are computed on the CPU. This is reported only if "
    "it takes much of the time.",
    "Use float32 there, or pass `--float64 narrow`, which makes all of it float32 on the GPU and changes results.",
    "float64 is computed on the CPU",
)
# Only forward calls are timed, and their backward passes take about twice as long again.
_LARGE_SHARE, _LEAST_SECONDS = 0.15, 0.5


class Cost:
    def __init__(self, log: Log, say: Callable[[str], object]) -> None:
        self._log, self._say = log, say
        self._started, self._seconds, self._longest = time.perf_counter(), 0.0, 0.0
        self._slowest: tuple[str, sites.Site] | None = None
        self._has_spoken = False

    def begin(self, operator: str) -> None:
        """Raise StrictError if a strict listener refuses every use of the CPU."""
        if any(tally.strict and tally.takes(FLOAT64_ON_CPU) for tally in self._log.tallies):
            self._log.record(FLOAT64_ON_CPU, operator)

    def add(self, operator: str, seconds: float) -> None:
        """Count a call's time. It leaves out the copies from MPS, which also wait for all earlier work there."""
        self._seconds += seconds
        if seconds > self._longest:
            self._longest, self._slowest = seconds, (operator, sites.of_frame(sys._getframe()))
        if self._seconds < _LEAST_SECONDS or self._has_spoken or self._slowest is None:
            return
        if (share := self._seconds / (time.perf_counter() - self._started)) >= _LARGE_SHARE:
            self._has_spoken, (operator, site) = True, self._slowest
            self._log.record(FLOAT64_ON_CPU, operator, site=site)
            self._say(
                reports.plain(
                    f"{records.short_path(site.file)}:{site.line}: float64, which MPS lacks, has taken {share:.0%} of "
                    f"the time on the CPU, and the slowest call is here. {FLOAT64_ON_CPU.cure}"
                )
            )
