"""Sending a spawned worker what a forked one would have: its work, with the values of the globals that it names.

Whatever a worker can import goes by name, so its classes stay the parent's, and it can send their objects back. The
script's lambdas and inner functions go as code, and keep their module's real globals. cloudpickle does neither.
"""

from __future__ import annotations

import ctypes
import dis
import enum
import functools
import gc
import importlib
import io
import marshal
import pickle
import socket
import sys
from multiprocessing import current_process
from multiprocessing.reduction import ForkingPickler
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._torch import is_on_mps
from torchferry.findings import callsite
from torchferry.fixes.system import arrays, main_file
from torchferry.fixes.system.main_file import globals_of

# A value under a name, in a module, class or function of the script's own.
Binding = tuple[Any, str, Any]


class Names(NamedTuple):
    read: frozenset[str]  # globals
    written: frozenset[str]
    imported: frozenset[str]


@functools.cache
def names_in(code: CodeType) -> Names:
    """Return the globals and modules that code names, in its inner functions too."""
    steps = list(dis.get_instructions(code))
    inner = [names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    kinds = ("LOAD_GLOBAL", "LOAD_NAME"), ("STORE_GLOBAL",), ("IMPORT_NAME", "IMPORT_FROM")
    own = ({step.argval for step in steps if step.opname in kind} for kind in kinds)
    return Names(*(frozenset(names).union(*(each[n] for each in inner)) for n, names in enumerate(own)))


def is_own(module: Any) -> bool:
    scope = vars(module) if isinstance(module, ModuleType) else {}
    return callsite.is_own_file(scope["__file__"]) if scope.get("__file__") else scope.get("__name__") == "__main__"


def scope_of(owner: Any) -> Any:
    return globals_of(owner) if isinstance(owner, ModuleType) else vars(owner)


def restore(bindings: list[Binding]) -> None:
    for owner, name, value in bindings:
        setattr(owner, name, value)
        if isinstance(owner, ModuleType):
            globals_of(owner)[name] = value


def _home_of(function: FunctionType) -> ModuleType | None:
    """Return the module whose globals a function has, if that is the script's own."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module if is_own(module) and module and globals_of(module) is function.__globals__ else None


def _goes_by_name(definition: Any) -> bool:
    found: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition and main_file.is_defined_again(definition)


class Sender(ForkingPickler):
    """The pickler of multiprocessing, which also takes modules and the script's nameless functions."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, ModuleType):
            return importlib.import_module, (value.__name__,)
        if kind is CellType:
            return _new_cell, (), gc.get_referents(value), None, None, _fill_cell
        if kind is FunctionType and (home := _home_of(value)) and not _goes_by_name(value):
            names = "__defaults__", "__kwdefaults__", "__qualname__", "__name__"
            state = vars(value), {name: getattr(value, name) for name in names}
            return _new_function, (marshal.dumps(value.__code__), home, value.__closure__), state
        if issubclass(kind, type) and not main_file.is_defined_again(value):
            raise pickle.PicklingError(f"a worker cannot import the class {value.__qualname__}")
        if (reduced := arrays.reduced(value)) is not NotImplemented:
            return reduced
        return getattr(super(), "reducer_override", lambda _: NotImplemented)(value)


def _new_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]


def _new_function(code: bytes, home: ModuleType, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(marshal.loads(code), globals_of(home), None, None, closure)


class Survey(Sender):
    """Finds the bindings that some work can reach, by pickling it to nowhere. It raises what sending it would."""

    def __init__(self) -> None:
        super().__init__(_Nowhere())
        self.nameless: str | None = None  # the first function of the work that plain pickle would refuse
        self.unsendable: str | None = None  # the name of the first value that cannot be pickled
        self._bindings: dict[tuple[int, str], Binding] = {}
        self._waiting: list[Binding] = []
        self._seen: dict[int, Any] = {}
        self._has_met_mps = False

    def bindings_for(self, work: Any, takes_any_task: bool = False) -> list[Binding]:
        """Return them. A pool's tasks come later, so with `takes_any_task` all of the script's functions count."""
        self.dump(work)
        nameless, found = self.nameless, []
        for module in filter(is_own, list(sys.modules.values())) if takes_any_task else ():
            for value in list(globals_of(module).values()):
                if not issubclass(type(value), ModuleType):
                    self._enter(value)
        while self._waiting:
            binding, self._has_met_mps = self._waiting.pop(), False
            self.clear_memo()
            try:
                self.dump(binding)
            except Exception:  # a class's own way of pickling may raise anything
                self.unsendable = self.unsendable or (None if self._has_met_mps else binding[1])
                continue
            if not self._has_met_mps:  # a forked worker could not use a GPU's tensor either
                found.append(binding)
        self.nameless = nameless
        return found

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)  # unlike `isinstance`, this wakes no lazy proxy
        is_an_array = issubclass(kind, torch.Tensor) or (issubclass(kind, np.ndarray) and not value.dtype.hasobject)
        is_shared = issubclass(kind, _SHARED_BUFFERS) or any(
            b.__module__ in _SENT_ONLY_AT_THE_START for b in kind.__mro__
        )
        if kind is type(current_process().authkey) or is_an_array or is_shared:
            if issubclass(kind, np.ndarray):
                arrays.mapping_of(value)
            self._has_met_mps |= is_an_array and is_on_mps(value)
            return int, ()
        if not issubclass(kind, ModuleType):  # its functions are entered as they are named
            self._enter(value)
        reduced = super().reducer_override(value)
        if kind is FunctionType and reduced is not NotImplemented:
            self.nameless = self.nameless or value.__qualname__
        return reduced

    def _enter(self, value: Any) -> None:
        """Note the bindings that a function, a class or one of their wrappers names."""
        kind = type(value)
        if not (issubclass(kind, type | ModuleType) or hasattr(kind, "__get__")) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        parts: list[Any] = []
        if kind is FunctionType:
            parts = gc.get_referents(*value.__closure__ or ())
            if home := _home_of(value):
                self._enter_code(value, home)
        elif issubclass(kind, ModuleType):
            self._bind(value, globals_of(value) if is_own(value) else ())
        elif not issubclass(kind, type):
            parts = [*gc.get_referents(value), *getattr(value, "__dict__", {}).values()]
        elif is_own(sys.modules.get(value.__module__)):
            parts = [*value.__bases__, *vars(value).values()]
            is_data = _goes_by_name(value) and not issubclass(value, enum.Enum)
            self._bind(value, [n for n, v in vars(value).items() if is_data and not hasattr(type(v), "__get__")])
        for part in parts:
            self._enter(part if hasattr(type(part), "__get__") or issubclass(type(part), type) else type(part))

    def _enter_code(self, function: FunctionType, home: ModuleType) -> None:
        names = names_in(function.__code__)
        self._bind(home, globals_of(home) if "globals" in names.read else names.read)
        for module in list(sys.modules.values()) if names.imported else ():
            if is_own(module) and {module.__name__, module.__name__.rpartition(".")[2]} & names.imported:
                self._enter(module)
        if function.__defaults__ and _goes_by_name(function):
            self._add((function, "__defaults__", function.__defaults__))
        self._bind(function, list(vars(function)) if _goes_by_name(function) else ())

    def _bind(self, owner: Any, names: Any) -> None:
        scope = scope_of(owner)
        for name in [name for name in names if name in scope and not name.startswith(("__", "_abc_"))]:
            self._add((owner, name, value := scope[name]))
            self._enter(value)

    def _add(self, binding: Binding) -> None:
        if self._bindings.setdefault((id(binding[0]), binding[1]), binding) is binding:
            self._waiting.append(binding)


# Queues, locks, sockets and shared values, whose pickling hands over a file descriptor.
_SHARED_BUFFERS = (ctypes.Array, ctypes._SimpleCData, socket.socket)
_SENT_ONLY_AT_THE_START = tuple(
    f"multiprocessing.{name}" for name in ("queues", "synchronize", "connection", "sharedctypes", "heap", "managers")
)


class _Nowhere(io.RawIOBase):
    def write(self, data: Any) -> int:
        return 0
