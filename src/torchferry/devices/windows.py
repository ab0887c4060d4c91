"""Memory figures on Windows, which has neither `sysconf` nor `resource`."""

from __future__ import annotations

import ctypes
from typing import Any

_ctypes: Any = ctypes  # `windll` exists only on Windows


class _MemoryStatus(ctypes.Structure):  # MEMORYSTATUSEX
    _fields_ = (
        ("size", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("physical", ctypes.c_uint64),
        ("others", ctypes.c_uint64 * 6),
    )


class _ProcessCounters(ctypes.Structure):  # PROCESS_MEMORY_COUNTERS
    _fields_ = (
        ("size", ctypes.c_uint32),
        ("page_faults", ctypes.c_uint32),
        ("peak_working_set", ctypes.c_size_t),
        ("working_set", ctypes.c_size_t),
        ("others", ctypes.c_size_t * 6),
    )


def physical_memory() -> int:
    status = _MemoryStatus(size=ctypes.sizeof(_MemoryStatus))
    _ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status))
    return status.physical


def resident_memory() -> int:
    counters, this_process = _ProcessCounters(size=ctypes.sizeof(_ProcessCounters)), ctypes.c_void_p(-1)
    _ctypes.windll.kernel32.K32GetProcessMemoryInfo(this_process, ctypes.byref(counters), counters.size)
    return counters.working_set
