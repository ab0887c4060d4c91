"""Every limit that the simulated Mac has. A real Mac can import this, to run their reproducers."""

from __future__ import annotations

from torchferry._versions import Version
from torchferry.simulator.limit import Limit
from torchferry.simulator.mac import device_limits, kernel_limits, vision

LIMITS = (*device_limits.LIMITS, *kernel_limits.LIMITS, *vision.LIMITS)

# Operators that torch decomposes before any backend sees them.
COMPOSITES = frozenset({"lstm.input"})


def applicable(torch_version: Version, macos: Version) -> dict[str, list[Limit]]:
    by_operator: dict[str, list[Limit]] = {}
    for limit in LIMITS:
        if limit.applies(torch_version, macos):
            for operator in limit.operators.split():
                by_operator.setdefault(operator, []).append(limit)
    return by_operator
