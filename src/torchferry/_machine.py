"""What can be told of this machine and the user's choice of device without importing torch."""

from __future__ import annotations

import contextlib
import functools
import glob
import importlib
import mmap
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pathlib import Path

DEVICE_VARIABLE = "TORCHFERRY_DEVICE"
GPU_DRIVERS = ("/dev/nvidia[0-9]*", "/dev/kfd", "/usr/lib/wsl/lib/libcuda.so.1", "C:/Windows/System32/nvcuda.dll")


def requested_device(request: str = "auto") -> str:
    """Return the name of the device that is asked for. "auto" yields to `TORCHFERRY_DEVICE`."""
    return request if request != "auto" else os.environ.get(DEVICE_VARIABLE, "").strip().lower() or "auto"


def requested_type(request: str = "auto") -> str:
    return requested_device(request).partition(":")[0]


def cache_folder() -> Path:
    from pathlib import Path

    shared = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TORCHFERRY_CACHE") or Path(shared, "torchferry")).absolute()


def has_gpu_driver() -> bool:
    """Return whether there is a GPU that `torch.cuda` could drive: NVIDIA's or AMD's."""
    return any(map(glob.glob, GPU_DRIVERS))


@functools.cache
def processor_info() -> dict[str, str]:
    """Return what Linux says of the first processor. It is empty on other systems."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        rows = (line.partition(":") for line in iter(lambda: file.readline().strip(), ""))
        return {key.strip(): value.strip() for key, _, value in rows}
    return {}


@functools.cache
def processor_name() -> str:
    import platform
    import subprocess

    name = processor_info().get("model name")
    if not name and sys.platform == "darwin":
        name = subprocess.getoutput("/usr/sbin/sysctl -n machdep.cpu.brand_string 2>/dev/null")
    return name or platform.machine()


def physical_memory() -> int:
    if os.name == "nt":
        return psutil().virtual_memory().total
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def resident_memory() -> int:
    """Return the bytes of this process that are in memory."""
    return _pages()[1] * mmap.PAGESIZE if sys.platform == "linux" else psutil().Process().memory_info().rss


def private_memory() -> tuple[int, int]:
    """Return the bytes of this process that no file backs: those in memory and, on Linux, all that it has mapped."""
    if sys.platform != "linux":
        return resident_memory(), 0
    _, resident, of_files, _, _, mapped, _ = _pages()
    return (resident - of_files) * mmap.PAGESIZE, mapped * mmap.PAGESIZE


def free_memory(with_swap: bool) -> int:
    """Return the bytes that the system can still give out."""
    memory = psutil().virtual_memory()
    if hasattr(memory, "wired"):  # macOS compresses whatever is not wired, and so reports little as available
        return max(memory.available, memory.total * 3 // 4 - memory.wired - resident_memory())
    return memory.available + (psutil().swap_memory().free if with_swap else 0)


def _pages() -> list[int]:
    """Return Linux's counts of this process's pages. psutil takes ten times as long."""
    file = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        return list(map(int, os.read(file, 256).split()))
    finally:
        os.close(file)


@functools.cache
def psutil() -> Any:
    """Import psutil. In a Python that `run` lends torchferry to, it may be only beside torchferry."""
    sys.path.append(os.path.dirname(os.path.dirname(__file__)))
    try:
        return importlib.import_module("psutil")
    finally:
        sys.path.pop()
