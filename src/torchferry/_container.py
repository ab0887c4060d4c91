"""The limits that Linux's control groups put on this process, as a container or a cluster's scheduler sets them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP, ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# In each version of control groups: the files of the limit and the usage, and the start of the names of the totals.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_NO_LIMIT = 2**60  # version 1 writes a number above this, and version 2 "max"


def memory_limits() -> Iterator[tuple[int, int]]:
    """Yield the free bytes and the limit of each group that has one. The file cache counts as free."""
    for folder in _groups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                if (limit := int((folder / limit_file).read_text())) < _NO_LIMIT:
                    totals = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    cache = sum(int(totals.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                    yield limit - int((folder / usage_file).read_text()) + cache, limit


def cores() -> int | None:
    """Return how many cores the quota of CPU time keeps busy, or None if there is no quota."""
    quotas = []
    for folder in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(word) for file in files for word in (folder / file).read_text().split())
                quotas += [math.ceil(quota / period)] * (quota > 0)
    return min(quotas, default=None)


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of those above it. A container may show only the last."""
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group, mount = Path(path.lstrip("/")), ROOT / controller if controllers else ROOT
                yield from (mount / folder for folder in (group, *group.parents))
