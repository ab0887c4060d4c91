"""Python's own unpickler, with every instruction that could run code or touch an object put under the allow-list."""

from __future__ import annotations

import _compat_pickle
import collections
import functools
import pickle
import struct
import types
from collections.abc import Callable
from dataclasses import dataclass
from pickle import BINGET, BININT1, BINUNICODE, LONG_BINPUT, STOP, TUPLE1
from typing import Any, ClassVar

import numpy as np
import torch

from torchferry import _torch
from torchferry._files.explaining import left_to_torch, with_cure
from torchferry.checkpoint.pickling import allowlist, depth, rebuild, stock_layers
from torchferry.checkpoint.pickling.allowlist import check_keys, require
from torchferry.checkpoint.pickling.arrays import Arrays
from torchferry.checkpoint.pickling.placeholders import Placeholder
from torchferry.checkpoint.pickling.rebuild import Builder, Stored
from torchferry.checkpoint.pickling.tensor_calls import TensorCalls
from torchferry.errors import CheckpointError, DamagedCheckpointError, UnsafeCheckpointError, UnsupportedCheckpointError
from torchferry.tensors import nests

# Given a storage's key, type, number of elements, device tag and, before torch 1.6, its view.
FindStorage = Callable[..., Stored]

_PythonUnpickler: Any = pickle._Unpickler
_GUARDED = "reduce newobj newobj_ex build setitem setitems dict append appends additems frozenset bytearray8 frame"
# The instructions that torch's weights_only loader knows. A file that has any other is refused by it.
_USUAL = (
    "PROTO GLOBAL NEWOBJ REDUCE BUILD APPEND APPENDS SETITEM SETITEMS MARK TUPLE TUPLE1 TUPLE2 TUPLE3 NONE NEWFALSE "
    "NEWTRUE EMPTY_TUPLE EMPTY_LIST EMPTY_DICT EMPTY_SET BININT BININT1 BININT2 LONG1 BINFLOAT BINUNICODE "
    "SHORT_BINSTRING BINPERSID LONG_BINGET BINPUT"
)
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)


class _Function:
    """Wraps a function that a file names, so that the loaded object can never hold the callable itself."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call


@dataclass(frozen=True)
class _StorageType:
    dtype: torch.dtype


class Unpickler(_PythonUnpickler):  # type: ignore[misc]
    dispatch: ClassVar[dict[int, Any]] = dict(_PythonUnpickler.dispatch)

    def __init__(self, file: Any, builder: Builder, find_storage: FindStorage, allowed: allowlist.AllowedNames) -> None:
        super().__init__(file, encoding="utf-8", errors="surrogateescape")
        self._builder, self._find_storage, self._allowed = builder, find_storage, allowed
        self._trusted: dict[int, Any] = {}
        self._made: dict[int, Any] = {}
        self._layers: list[torch.nn.Module] = []
        self._chains = depth.Chains()
        self._arrays = Arrays(self._chains)
        self._tensors = TensorCalls(builder)
        self.names: dict[str, None] = {}  # every class and function that the pickle names
        self.has_rare_instructions = False
        self._functions: dict[str, Callable[..., Any]] = {
            **allowlist.FUNCTIONS,
            **self._arrays.functions,
            **self._tensors.functions(),
            "torch._utils._rebuild_parameter": self._parameter,
            "torch._utils._rebuild_parameter_with_state": self._parameter,
            "torch._tensor._rebuild_from_type": self._with_state,
            "torch._tensor._rebuild_from_type_v2": self._with_state,
        }

    def read_object(self) -> Any:
        try:
            result = self.load()
            for layer in self._layers:  # a file can fill a table of hooks after it has given that to the layer
                stock_layers.check(layer, vars(layer), self._may_be_called)
        except (CheckpointError, OSError):
            raise
        except Exception as error:
            if _torch.is_out_of_memory(error):
                raise
            problem = f"its pickle is malformed ({type(error).__name__}: {str(error)[:200]})"
            raise DamagedCheckpointError(problem) from error
        finally:
            # These refer back to this object, and the cycle would keep every tensor until the next collection.
            self._functions.clear()
            self.memo.clear()
            self._layers.clear()
        depth.check_depth(result)
        return self._tensors.with_real_storages(result)

    def load(self) -> Any:
        """Run pickle's main loop without its frame buffering, which doubles the time. Frames are safe to ignore."""
        self.read, self.readline = self._file_read, self._file_readline
        self.metastack: list[list[Any]] = []
        self.stack: list[Any] = []
        self.append = self.stack.append
        read, usual, memo, number = self.read, self._usual, self.memo, int.from_bytes
        # A tensor takes 29 instructions, and a call for each of the commonest would be a fifth of a tiny one's time.
        while (instruction := read(1)) != STOP:
            if instruction == LONG_BINPUT:
                memo[number(read(4), "little")] = self.stack[-1]
            elif instruction == BINGET:
                self.stack.append(memo[read(1)[0]])
            elif instruction == BININT1:
                self.stack.append(read(1)[0])
            elif instruction == BINUNICODE:
                self.stack.append(read(number(read(4), "little")).decode("utf-8", "surrogatepass"))
            elif instruction == TUPLE1:
                self.stack[-1] = (self.stack[-1],)
            elif instruction in usual:
                usual[instruction](self)
            elif instruction:
                self.has_rare_instructions = True
                self.dispatch[instruction[0]](self)
            else:
                raise DamagedCheckpointError("its pickle is cut short")
        return self.stack.pop()

    def load_frame(self) -> None:
        self.read(8)

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._allowed:  # protocol 2 spells the standard library's names as Python 2 did
            renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
            module, name = _compat_pickle.NAME_MAPPING.get((module, name), renamed)
        dotted = f"{module}.{name}"
        self.names[dotted] = None
        if dotted in self._functions:
            return _Function(self._functions[dotted])
        if (trusted := self._allowed.find(module, name)) is not None:
            self._trusted[id(trusted)] = trusted
            return trusted
        if dotted in allowlist.NAMES or dotted == "numpy.ndarray":
            return allowlist.NAMES.get(dotted, np.ndarray)
        if module in ("torch", "torch.cuda", "torch.storage"):
            if name in rebuild.STORAGE_TYPES or name.endswith("UntypedStorage"):
                return _StorageType(rebuild.STORAGE_TYPES.get(name, torch.uint8))
            if module == "torch" and (dtype := rebuild.dtype_named(name)) is not None:
                return dtype
            if name.endswith("Storage"):
                raise left_to_torch(f"it holds a {name[:80]}")
        if (trusted := self._allowed.find_in_packages(module, name)) is not None:
            return self._trusted.setdefault(id(trusted), trusted)
        return (self._allowed.with_layers and stock_layers.find(dotted)) or self._substitute(dotted)

    def _substitute(self, name: str) -> Any:
        substitute = self._allowed.substitute(name[:200])
        self._trusted[id(substitute)] = substitute
        return substitute

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # before torch 1.6, a module's class came with its source
            return reference[1]
        if reference[0] != "storage":
            problem = "it refers to objects that another program stores apart"
            raise with_cure(UnsupportedCheckpointError, problem, "Open it with the program that wrote it")
        _, kind, key, tag, count, *view = reference
        require(type(kind) is _StorageType and type(count) is int and count >= 0, "storage reference")
        require(type(key) in (str, int) and type(tag) is str, "storage reference")
        self._tensors.bare_storages += 1
        return self._find_storage(str(key), kind.dtype, count, tag, *view)

    def _call(self, function: Any, args: Any) -> Any:
        require(type(args) is tuple, "call")
        is_ours = type(function) is _Function or (
            isinstance(function, type) and function in allowlist.CONSTRUCTORS and id(function) not in self._trusted
        )
        # A tensor's later arguments are its attributes, which it can do without.
        if isinstance(function, Placeholder) or (
            is_ours and self._trusted and any(isinstance(arg, Placeholder) for arg in args[:3])
        ):
            return Placeholder(*args)
        if is_ours:
            return function.call(*args) if type(function) is _Function else self._construct(function, args)
        if self._trusted.keys().isdisjoint(map(id, (function, type(function), getattr(function, "__self__", None)))):
            require(callable(function), "call")
            if function not in self._allowed:  # it was only mentioned, or an allowed function returned it
                function = self._substitute(allowlist.name_of(function))
        return self._run_allowed(function, function, *args)

    def _construct(self, kind: type, args: tuple[Any, ...]) -> Any:
        made = allowlist.CONSTRUCTORS[kind](*args)
        if kind is collections.deque:
            self._chains.link(made, (item for item in made if type(item) is kind))
        return made

    def _run_allowed(self, owner: Any, function: Callable[..., Any], *args: Any) -> Any:
        """Call code that the caller allowed. An error in it is reported as `owner`'s, not as damage to the file."""
        args = self._tensors.with_real_storages(args)
        self._builder.finish_reading()
        try:
            result = function(*args)
        except Exception as error:
            if _torch.is_out_of_memory(error):
                raise
            problem = f"{allowlist.name_of(owner)} failed to rebuild it ({type(error).__name__}: {str(error)[:200]})"
            cure = "Use the release of that code that saved it"
            raise with_cure(UnsupportedCheckpointError, problem, cure) from error
        if not isinstance(result, type | types.FunctionType | types.ModuleType):
            self._made[id(result)] = result
        return result

    def _is_trusted(self, value: Any) -> bool:
        """Return whether `value` is an instance of an allowed class, or was returned by allowed code."""
        return id(type(value)) in self._trusted or id(value) in self._made

    def _may_be_called(self, value: Any) -> bool:
        return id(value) in self._trusted or self._is_trusted(value)

    def _is_stock(self, kind: Any) -> bool:
        return self._allowed.with_layers and isinstance(kind, type) and kind in stock_layers.LAYERS

    # Tensors that carry attributes or a class

    def _parameter(self, data: torch.Tensor, requires_grad: bool, hooks: Any, state: Any = None) -> torch.Tensor:
        parameter = self._builder.derived(data, torch.nn.Parameter(data, requires_grad))
        self._set_attributes(parameter, state or {})
        return parameter

    def _with_state(self, function: Any, kind: Any, args: Any, state: Any) -> Any:
        tensor = self._call(function, args)
        if isinstance(tensor, Placeholder):  # a subclass that wraps other tensors
            tensor.__setstate__(state)
            return tensor
        require(isinstance(tensor, torch.Tensor), "tensor")
        require(kind in _torch.PLAIN_TENSORS or id(kind) in self._trusted, "tensor")
        if not issubclass(kind, torch.Tensor):  # a placeholder for a class that is not allowed
            return tensor
        if type(tensor) is not kind:
            tensor = self._builder.derived(tensor, torch.Tensor._make_subclass(kind, tensor, tensor.requires_grad))
        if type(state) is dict and "requires_grad" in state:
            tensor.requires_grad_(state.pop("requires_grad"))
        if id(kind) in self._trusted and kind.__setstate__ is not torch.Tensor.__setstate__:
            self._run_allowed(kind, tensor.__setstate__, state)
        elif id(kind) in self._trusted:
            own, slots = state if type(state) is tuple else (state, None)
            for name, value in {**(own or {}), **(slots or {})}.items():
                self._run_allowed(kind, setattr, tensor, name, value)
        else:
            self._set_attributes(tensor, state or {})
        return tensor

    def _set_attributes(self, target: Any, state: Any) -> None:
        require(isinstance(state, dict) and all(isinstance(name, str) for name in state), "set of attributes")
        if allowlist.shadows_method(target, state):
            require(not isinstance(target, dict), "set of attributes")
            raise left_to_torch(f"it holds a {type(target).__name__} with an attribute that would replace a method")
        if isinstance(target, torch.nn.Module):
            target.__setstate__(state)
        else:
            vars(target).update(state)

    # Instructions

    def load_reduce(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], args)

    def load_newobj(self, kwargs: Any = None) -> None:
        args, kind = self.stack.pop(), self.stack.pop()
        if id(kind) in self._trusted:
            self.append(self._run_allowed(kind, functools.partial(kind.__new__, **(kwargs or {})), kind, *args))
        elif self._is_stock(kind) or any(kind is record for record in allowlist.RECORDS):
            self.append(object.__new__(kind))
        else:
            self.append(self._call(kind, args))

    def load_newobj_ex(self) -> None:
        self.load_newobj(self.stack.pop())

    def load_build(self) -> None:
        target = self.stack[-2]
        if isinstance(target, np.dtype) or (
            isinstance(target, np.ndarray) and type(target).__setstate__ is np.ndarray.__setstate__
        ):
            self._arrays.set_state(target, self.stack.pop())
        elif self._is_trusted(target):
            self.stack[-1] = self._tensors.with_real_storages(self.stack[-1])
            self._run_allowed(type(target), super().load_build)
        elif self._is_stock(type(target)):
            stock_layers.check(target, state := self.stack.pop(), self._may_be_called)
            target.__setstate__(state)
            self._layers.append(target)
        else:
            require(type(target) in allowlist.HAVE_ATTRIBUTES, "set of attributes")
            self._set_attributes(target, self.stack.pop() or {})

    def load_setitem(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self._set_items([key, value])

    def load_setitems(self) -> None:
        self._set_items(self.pop_mark())

    def load_dict(self) -> None:
        items = self.pop_mark()
        self.append({})
        self._set_items(items)

    def _set_items(self, items: list[Any]) -> None:
        target = self.stack[-1]
        require(type(target) in _MAPPINGS or self._is_trusted(target), "dictionary")
        check_keys(keys := items[::2])
        if self._trusted and not nests.ATOMS.issuperset(map(type, keys)):
            self._builder.finish_reading()  # an allowed key's hash may read its tensors
        if type(target) in _MAPPINGS:
            _put_pairs(target, items)
        else:
            self._run_allowed(type(target), _put_pairs, target, items)

    def load_append(self) -> None:
        self._extend([self.stack.pop()])

    def load_appends(self) -> None:
        self._extend(self.pop_mark())

    def _extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if type(target) is collections.deque:
            self._chains.link(target, (item for item in items if type(item) is collections.deque))
        if type(target) in (list, collections.deque):
            target.extend(items)
        else:
            require(self._is_trusted(target), "list")
            self._run_allowed(type(target), _append_each, target, items)

    def load_additems(self) -> None:
        check_keys(self.stack)
        require(type(self.metastack[-1][-1]) is set, "set")
        super().load_additems()

    def load_frozenset(self) -> None:
        check_keys(self.stack)
        super().load_frozenset()

    def load_bytearray8(self) -> None:
        (length,) = struct.unpack("<Q", self.read(8))
        self.append(bytearray(self.read(length)))

    def _refuse(self) -> None:
        raise UnsafeCheckpointError("it uses a pickle instruction that no checkpoint needs, and that could run code")

    for _name in _GUARDED.split():
        dispatch[getattr(pickle, _name.upper())[0]] = vars()[f"load_{_name}"]
    for _name in ("INST", "OBJ", "EXT1", "EXT2", "EXT4", "PERSID", "NEXT_BUFFER", "READONLY_BUFFER"):
        dispatch[getattr(pickle, _name)[0]] = _refuse
    _usual: ClassVar[dict[bytes, Any]] = {}
    for _name in _USUAL.split():
        _usual[getattr(pickle, _name)] = dispatch[getattr(pickle, _name)[0]]


def _put_pairs(target: Any, items: list[Any]) -> None:
    for key, value in zip(items[::2], items[1::2], strict=True):
        target[key] = value


def _append_each(target: Any, items: list[Any]) -> None:
    """Add items as pickle does: with `extend` if the target has it, or else with `append`."""
    if hasattr(target, "extend"):
        target.extend(items)
    else:
        for item in items:
            target.append(item)
