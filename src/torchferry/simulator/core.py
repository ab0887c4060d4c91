"""The compiled core, as Python sees it."""

from __future__ import annotations

import ctypes
import enum
import itertools
from collections.abc import Iterable
from pathlib import Path

from torchferry.errors import SimulatorError


class State(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "allocated",
            "peak",
            "high_water",
            "limit",
            "largest_buffer",
            "most_dimensions",
            "missing_types",
            "macos",
            "available",
            "started",
            "pinned_is_device_memory",
        )
    )


class Mode(enum.IntEnum):
    ON_HOST = 0  # the CPU's kernel, on the same memory
    GENERIC = 1  # the CPU's kernel on the device's own tensors: it only handles sizes, strides and storages
    COMPOSITE = 2  # check the arguments, then let torch decompose the operator
    WIDENED = 3  # as ON_HOST, but large 16-bit arguments are multiplied in float32, for speed


class Core:
    def __init__(self, library: Path, torch_folder: Path) -> None:
        """Load the core. This must precede `import torch`, which chooses the accelerator once and for all."""
        try:
            ctypes.CDLL(str(torch_folder / "lib" / "libtorch_global_deps.so"), mode=ctypes.RTLD_GLOBAL)
            ctypes.CDLL(str(torch_folder / "lib" / "libtorch.so"))
            self._library = ctypes.PyDLL(str(library))
        except OSError as error:
            raise SimulatorError(
                f"cannot load the simulated Mac: {error}. Delete {library} to have it rebuilt."
            ) from error
        self.state = State.in_dll(self._library, "torchferry_state")
        self._library.torchferry_register.restype = self._library.torchferry_type_name.restype = ctypes.c_char_p
        self._library.torchferry_register.argtypes = [*[ctypes.c_char_p] * 3, ctypes.c_int, *[ctypes.c_int64] * 2]
        names = (self._library.torchferry_type_name(number).decode() for number in range(63))
        self.type_names = list(itertools.takewhile(lambda name: name not in ("Undefined", "UNKNOWN_SCALAR"), names))

    def type_mask(self, names: Iterable[str]) -> int:
        """A bit for each type, by its C++ name, such as "Double"."""
        wanted = set(names)
        return sum(1 << number for number, name in enumerate(self.type_names) if name in wanted)

    def register(self, operator: str, key: str, mode: Mode, watched_types: int = 0, widenable_types: int = 0) -> None:
        """Give an operator, which is in aten unless it names its namespace, a kernel."""
        name = operator if "::" in operator else f"aten::{operator}"
        host_key = key.replace("MPS", "CPU")
        arguments = (text.encode() for text in (name, key, host_key))
        if error := self._library.torchferry_register(*arguments, mode, watched_types, widenable_types):
            raise SimulatorError(f"cannot simulate {name}: {error.decode().splitlines()[0]}")

    def wait_for_autograd(self) -> None:
        """Called as a C function rather than through PyDLL, so that the GIL is released."""
        ctypes.CFUNCTYPE(None)(("torchferry_wait_for_autograd", self._library))()
