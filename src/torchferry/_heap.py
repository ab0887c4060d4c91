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
_SETTINGS = {
    "glibc.malloc.hugetlb": 1,
    "glibc.malloc.mmap_threshold": 2**22 + 2**17,  # above the pieces that kernels work in, which the heap then reuses
    "glibc.malloc.trim_threshold": 2**26,
}


def variables_for(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that sets a new process's allocator, unless the user has set it."""
    tunables = environment.get(_TUNABLES, "")
    is_users = "glibc.malloc." in tunables or environment.keys() & {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"}
    if sys.platform != "linux" or is_users:
        return {}
    return {_TUNABLES: ":".join([tunables, *(f"{name}={value}" for name, value in _SETTINGS.items())]).lstrip(":")}


def trim() -> None:
    """Give the system the freed memory that the heap keeps."""
    if library := _glibc():
        library.malloc_trim(0)


@functools.cache
def _glibc() -> Any:
    import ctypes

    return library if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim") else None
