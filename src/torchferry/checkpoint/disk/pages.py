"""Advice to Linux about memory. The page faults of fresh memory take longer than reading a cached file into it."""

from __future__ import annotations

import ctypes
import mmap
import os
from typing import Any

_LIBC: Any = ctypes.CDLL(None) if os.name == "posix" else None
_IS_LINUX = hasattr(mmap, "MADV_HUGEPAGE")
_MADV_HUGEPAGE, _MADV_POPULATE_WRITE = 14, 23  # a kernel that does not know one ignores it
_HUGE_PAGE_BYTES = 1 << 21
_WORTH_A_CALL_BYTES = 1 << 17


def prefer_huge(memory: memoryview) -> None:
    """Ask for huge pages, as numpy does, to make the faults fewer."""
    if _IS_LINUX and len(memory) >= _HUGE_PAGE_BYTES:
        start, length = _whole_pages(memory)
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_HUGEPAGE)


def fault_in(memory: memoryview) -> None:
    """Take all the page faults in one call, unless a sample page is resident: the call would slow reused memory."""
    if _IS_LINUX and len(memory) >= _WORTH_A_CALL_BYTES:
        start, length = _whole_pages(memory)
        middle, is_resident = start + length // 2 // mmap.PAGESIZE * mmap.PAGESIZE, ctypes.c_ubyte()
        _LIBC.mincore(ctypes.c_void_p(middle), ctypes.c_size_t(1), ctypes.byref(is_resident))
        if not is_resident.value & 1:
            _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_POPULATE_WRITE)


def release_freed(freed_bytes: int) -> None:
    """Return freed memory to the system. glibc does not reuse a freed aligned block, so copies would pile up."""
    if freed_bytes >= _HUGE_PAGE_BYTES and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def _whole_pages(memory: memoryview) -> tuple[int, int]:
    """Return the address and length of the whole pages inside `memory`."""
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    skipped = -start % mmap.PAGESIZE
    return start + skipped, (len(memory) - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
