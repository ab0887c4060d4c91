"""Setting glibc's allocator for tensors. With any other C library, nothing here does anything.

By default it keeps blocks of up to 32 MB in its heap, whose holes add a fifth to a step's memory. Larger ones it maps
anew each time, and their page faults take a fifth of the step.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from typing import Any

_TUNABLES = "GLIBC_TUNABLES"
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # as malloc.h numbers them
_MB = 2**20


def with_huge_pages(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that makes a new process ask for huge pages, unless the user has set the allocator."""
    tunables = environment.get(_TUNABLES, "")
    if sys.platform != "linux" or "glibc.malloc.hugetlb" in tunables:
        return {}
    return {_TUNABLES: f"{tunables}:glibc.malloc.hugetlb=1".lstrip(":")}


def map_large_blocks(is_on: bool) -> None:
    """Give each block above a kernel's pieces back as it is freed. Off is where glibc's own adjusting would end."""
    if library := _glibc():
        library.mallopt(_MMAP_THRESHOLD, 4 * _MB + _MB // 8 if is_on else 32 * _MB)
        library.mallopt(_TRIM_THRESHOLD, 64 * _MB)


def trim() -> None:
    """Give the system the freed memory that the heap keeps."""
    if library := _glibc():
        library.malloc_trim(0)


@functools.cache
def _glibc() -> Any:
    import ctypes

    return library if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim") else None
