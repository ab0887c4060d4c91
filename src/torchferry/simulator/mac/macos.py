"""What Python says about the system: Darwin on arm64, without Linux's own functions. `audience` decides who is told."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from torchferry._patch.ledger import Patches
from torchferry.findings.callsite import PACKAGE_FOLDER
from torchferry.simulator.mac import audience
from torchferry.simulator.mac.settings import Mac

IsTold = Callable[[FrameType | None, str], bool]  # of the code that asks, and the name that it asks for

# Python's documentation gives these for Linux and not for macOS.
_LINUX_ONLY = {
    "os": """sched_getaffinity sched_setaffinity sched_getscheduler sched_setscheduler sched_getparam sched_setparam
        sched_rr_get_interval sched_param SCHED_BATCH SCHED_IDLE SCHED_RESET_ON_FORK posix_fadvise posix_fallocate
        POSIX_FADV_NORMAL POSIX_FADV_SEQUENTIAL POSIX_FADV_RANDOM POSIX_FADV_NOREUSE POSIX_FADV_WILLNEED
        POSIX_FADV_DONTNEED fdatasync pipe2 memfd_create eventfd pidfd_open copy_file_range splice getrandom getxattr
        setxattr listxattr removexattr getresuid setresuid getresgid setresgid unshare setns O_DIRECT O_NOATIME
        O_TMPFILE""",
    "resource": "prlimit RUSAGE_THREAD RLIMIT_MSGQUEUE RLIMIT_NICE RLIMIT_RTPRIO RLIMIT_RTTIME RLIMIT_SIGPENDING",
    "select": "epoll",
    "mmap": "MAP_POPULATE MADV_HUGEPAGE MADV_DONTFORK",
    "fcntl": "F_GETPIPE_SZ F_SETPIPE_SZ",
    "time": "CLOCK_BOOTTIME CLOCK_TAI pthread_getcpuclockid",
    "signal": "sigwaitinfo sigtimedwait pidfd_send_signal SIGRTMIN SIGRTMAX SIGPWR",
}
_LINUX_ONLY_IN_PSUTIL = ("cpu_affinity", "cpu_num", "io_counters", "ionice", "rlimit")


def install(patches: Patches, mac: Mac) -> None:
    if mac.keeps_linux:  # Lightning uses MPS only if this says arm
        patches.when_imported("platform", lambda module: _answer(patches, module, "processor", "arm", _chooses_mps))
        return
    _answer_by_caller(patches, sys, {"platform": "darwin"}, _sees_macos)
    _answer(patches, os, "uname", os.uname_result(_uname(mac)), _sees_macos)
    patches.when_imported("platform", functools.partial(_describe_system, patches, mac))
    if hasattr(os, "process_cpu_count"):  # it looks for a name that is about to go
        affinity = os.sched_getaffinity
        patches.set(os, "process_cpu_count", lambda: len(affinity(0)))
    for module, names in _LINUX_ONLY.items():
        patches.when_imported(module, functools.partial(_hide, patches, names.split()))
    patches.when_imported("psutil", functools.partial(_hide_from_processes, patches))
    patches.when_imported("resource", lambda module: patches.wrap(module, "getrusage", _make_usage_in_bytes))


def _lacks_linux_names(frame: FrameType | None, name: str) -> bool:
    return audience.is_own_code(frame) or audience.asks_for_compiled_code(frame, name)


def _chooses_mps(frame: FrameType | None, name: str) -> bool:
    return audience.decides_about_mps(frame)


def _sees_macos(frame: FrameType | None, name: str) -> bool:
    return audience.is_own_code(frame) or audience.asks_for_compiled_code(frame, name) or _chooses_mps(frame, name)


def _uname(mac: Mac) -> tuple[str, str, str, str, str]:
    """Return the fields of the Mac's `uname`. macOS 15 is Darwin 24, and macOS 26, which followed it, is Darwin 25."""
    major, minor = mac.macos
    release = f"{major + 9 if major < 26 else major - 1}.{minor}.0"
    return "Darwin", os.uname().nodename, release, f"Darwin Kernel Version {release}: simulated; ARM64", "arm64"


def _describe_system(patches: Patches, mac: Mac, platform: Any) -> None:
    system, _, release, version, machine = fields = _uname(mac)
    uname = platform.uname_result(*fields)
    vars(uname)["processor"] = "arm"
    macos = "{}.{}".format(*mac.macos)
    answers = {
        "system": system,
        "release": release,
        "version": version,
        "machine": machine,
        "processor": "arm",
        "uname": uname,
        "mac_ver": (macos, ("", "", ""), machine),
        "libc_ver": ("", ""),
        "platform": f"macOS-{macos}-arm64-arm-64bit",
    }
    for name, answer in answers.items():
        _answer(patches, platform, name, answer, _sees_macos)


def _answer(patches: Patches, module: ModuleType, name: str, answer: Any, is_told: IsTold) -> None:
    def make(original: Any) -> Any:
        @functools.wraps(original)
        def ask(*args: Any, **kwargs: Any) -> Any:
            return answer if is_told(sys._getframe().f_back, name) else original(*args, **kwargs)

        vars(ask)["_dynamo_marked_constant"] = True  # torch.compile cannot trace it, and calls it instead
        return ask

    patches.wrap(module, name, make)


_ABSENT = object()


def _hide(patches: Patches, names: list[str], module: ModuleType) -> None:
    present = [name for name in names if name in vars(module)]
    _answer_by_caller(patches, module, dict.fromkeys(present, _ABSENT), _lacks_linux_names)
    patches.wrap(module, "__all__", lambda public: [name for name in public if name not in present])


def _answer_by_caller(patches: Patches, module: ModuleType, on_a_mac: dict[str, Any], is_told: IsTold) -> None:
    """Make a module's names depend on who asks, by taking them out so that its `__getattr__` is asked for them."""
    real = {name: vars(module)[name] for name in on_a_mac}
    get_frame = sys._getframe

    def __getattr__(name: str) -> Any:
        answer = real.get(name, _ABSENT)
        if answer is not _ABSENT:
            frame = get_frame().f_back
            while frame and frame.f_code.co_name == "__getattr__" and PACKAGE_FOLDER in frame.f_code.co_filename:
                frame = frame.f_back
            answer = on_a_mac[name] if is_told(frame, name) else answer
        if answer is _ABSENT:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return answer

    patches.set(module, "__getattr__", __getattr__)
    patches.on_undo(lambda: vars(module).update(real))
    for name in real:
        del vars(module)[name]


def _hide_from_processes(patches: Patches, psutil: Any) -> None:
    class OnlyOnLinux:
        def __init__(self, method: Any) -> None:
            self._method = method

        def __get__(self, process: Any, kind: type | None = None) -> Any:
            if audience.is_own_code(sys._getframe().f_back):
                raise AttributeError(f"'Process' object has no attribute {self._method.__name__!r}")
            return self._method.__get__(process, kind)

    for name in _LINUX_ONLY_IN_PSUTIL:
        patches.wrap(psutil.Process, name, OnlyOnLinux)


def _make_usage_in_bytes(original: Any) -> Any:
    """Make `getrusage` give the peak memory in bytes, not Linux's kilobytes, to code that sees macOS."""

    def getrusage(who: int) -> Any:
        usage = original(who)
        if _sees_macos(sys._getframe().f_back, "getrusage"):
            return type(usage)((*usage[:2], usage.ru_maxrss * 1024, *usage[3:]))
        return usage

    return getrusage
