"""Python's own unpickler, with every instruction that could run code or touch an object put under the allow-list."""

from __future__ import annotations

import collections
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from torchferry.checkpoint import allowlist, rebuild
from torchferry.checkpoint.allowlist import check_keys, require
from torchferry.checkpoint.arrays import Arrays
from torchferry.checkpoint.rebuild import Builder, Stored
from torchferry.errors import CheckpointError, DamagedCheckpointError, UnsafeCheckpointError
from torchferry.tensors import nests

# Given a storage's key, type, number of elements, device tag and, before torch 1.6, its view.
FindStorage = Callable[..., Stored]

_PythonUnpickler: Any = pickle._Unpickler
_GUARDED = "reduce newobj newobj_ex build setitem setitems dict append appends additems frozenset bytearray8 frame"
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
        self._arrays = Arrays()
        self._bare_storages = 0
        self._functions: dict[str, Callable[..., Any]] = {
            **allowlist.FUNCTIONS,
            **self._arrays.functions,
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": self._tensor_of_type,
            "torch._utils._rebuild_parameter": self._parameter,
            "torch._utils._rebuild_parameter_with_state": self._parameter,
            "torch._utils._rebuild_sparse_tensor": builder.sparse,
            "torch._utils._rebuild_sparse_csr_tensor": builder.sparse,
            "torch._utils._rebuild_qtensor": self._quantized,
            "torch._utils._rebuild_meta_tensor_no_storage": _meta_tensor,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": builder.from_host,
            "torch._utils._rebuild_device_tensor_from_numpy": lambda data, *rest: builder.from_host(
                rebuild.from_numpy(data), *rest
            ),
            "torch._tensor._rebuild_from_type": self._with_state,
            "torch._tensor._rebuild_from_type_v2": self._with_state,
        }

    def read_object(self) -> Any:
        try:
            result = self.load()
        except (CheckpointError, OSError):
            raise
        except Exception as error:
            if "out of memory" in str(error):
                raise
            raise DamagedCheckpointError(
                f"its pickle is malformed ({type(error).__name__}: {str(error)[:200]})"
            ) from error
        check_depth(result)
        if self._bare_storages:
            return nests.Rebuilder(lambda leaf: self._builder.bare_storage(leaf) if type(leaf) is Stored else leaf)(
                result
            )
        return result

    def load(self) -> Any:
        """pickle's main loop without its frame buffering, which doubles the time. Frames are safe to ignore."""
        self.read, self.readline = self._file_read, self._file_readline
        self.metastack: list[list[Any]] = []
        self.stack: list[Any] = []
        self.append = self.stack.append
        read, dispatch = self.read, self.dispatch
        while (instruction := read(1)) != pickle.STOP:
            if not instruction:
                raise DamagedCheckpointError("its pickle is cut short")
            dispatch[instruction[0]](self)
        return self.stack.pop()

    def load_frame(self) -> None:
        self.read(8)

    def find_class(self, module: str, name: str) -> Any:
        module = "builtins" if module == "__builtin__" else module
        dotted = f"{module}.{name}"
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
        substitute = self._allowed.substitute(dotted[:200])
        self._trusted[id(substitute)] = substitute
        return substitute

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # before torch 1.6, a module's class came with its source
            return reference[1]
        _, kind, key, tag, count, *view = reference
        require(type(kind) is _StorageType and type(count) is int and count >= 0, "storage reference")
        require(type(key) in (str, int) and type(tag) is str, "storage reference")
        self._bare_storages += 1
        return self._find_storage(str(key), kind.dtype, count, tag, *view)

    def _call(self, function: Any, args: Any) -> Any:
        require(type(args) is tuple, "call")
        if type(function) is _Function:
            return function.call(*args)
        if id(function) in self._trusted:
            return function(*args)
        require(isinstance(function, type) and function in allowlist.CONSTRUCTORS, "call")
        return allowlist.CONSTRUCTORS[function](*args)

    def _is_trusted(self, value: Any) -> bool:
        """An instance of an allowed class, or what an allowed function may have returned."""
        kind = type(value)
        is_from_function = any(not isinstance(item, type) for item in self._trusted.values())
        return id(kind) in self._trusted or (is_from_function and not callable(value) and kind is not _Function)

    # Tensors

    def _tensor(
        self,
        stored: Stored,
        offset: int,
        size: Any,
        stride: Any,
        requires_grad: bool = False,
        hooks: Any = None,
        bits: Any = None,
    ) -> torch.Tensor:
        return self._tensor_of_type(stored, offset, size, stride, requires_grad, hooks, stored.dtype, bits)

    def _tensor_of_type(
        self,
        stored: Stored,
        offset: int,
        size: Any,
        stride: Any,
        requires_grad: bool,
        hooks: Any,
        dtype: torch.dtype,
        bits: Any = None,
    ) -> torch.Tensor:
        require(
            type(stored) is Stored
            and isinstance(size, tuple)
            and type(stride) is tuple
            and dtype not in rebuild.QUANTIZED_AS,
            "tensor",
        )
        self._bare_storages -= 1
        conj, neg = (bool(bits.get("conj")), bool(bits.get("neg"))) if bits else (False, False)
        tensor = self._builder.tensor(stored, dtype, offset, size, stride, conj, neg)
        return tensor.requires_grad_() if requires_grad else tensor

    def _quantized(self, stored: Stored, offset: int, size: Any, stride: Any, scheme: Any, *rest: Any) -> torch.Tensor:
        self._bare_storages -= 1
        return self._builder.quantized(stored, offset, size, stride, scheme)

    def _parameter(self, data: torch.Tensor, requires_grad: bool, hooks: Any, state: Any = None) -> torch.Tensor:
        parameter = self._builder.derived(data, torch.nn.Parameter(data, requires_grad))
        self._set_attributes(parameter, state or {})
        return parameter

    def _with_state(self, function: Any, kind: Any, args: Any, state: Any) -> torch.Tensor:
        tensor = self._call(function, args)
        require(
            isinstance(tensor, torch.Tensor)
            and (kind in (torch.Tensor, torch.nn.Parameter) or id(kind) in self._trusted),
            "tensor",
        )
        if not issubclass(kind, torch.Tensor):  # a placeholder for a class that is not allowed
            return tensor
        if type(tensor) is not kind:
            tensor = self._builder.derived(tensor, torch.Tensor._make_subclass(kind, tensor, tensor.requires_grad))
        if type(state) is dict and "requires_grad" in state:
            tensor.requires_grad_(state.pop("requires_grad"))
        if id(kind) in self._trusted and "__setstate__" in vars(kind):
            tensor.__setstate__(state)
        else:
            self._set_attributes(tensor, state or {})
        return tensor

    def _set_attributes(self, target: Any, state: Any) -> None:
        require(isinstance(state, dict) and all(isinstance(name, str) for name in state), "set of attributes")
        # Refuse an attribute that shadows a method, since it would be called in the method's place.
        require(not any(callable(getattr(type(target), name, None)) for name in state), "set of attributes")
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
            self.append(kind.__new__(kind, *args, **(kwargs or {})))
        elif any(kind is record for record in allowlist.RECORDS):
            self.append(object.__new__(kind))
        else:
            self.append(self._call(kind, args))

    def load_newobj_ex(self) -> None:
        self.load_newobj(self.stack.pop())

    def load_build(self) -> None:
        target = self.stack[-2]
        if isinstance(target, np.ndarray | np.dtype):
            self._arrays.set_state(target, self.stack.pop())
        elif self._is_trusted(target):
            super().load_build()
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
        check_keys(items[::2])
        for key, value in zip(items[::2], items[1::2], strict=True):
            target[key] = value

    def load_append(self) -> None:
        self._extend([self.stack.pop()])

    def load_appends(self) -> None:
        self._extend(self.pop_mark())

    def _extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        # Refuse nested deques: Python frees them by unbounded recursion, which can overflow the stack.
        is_deque = type(target) is collections.deque and not any(type(item) is collections.deque for item in items)
        require(type(target) is list or is_deque or self._is_trusted(target), "list")
        target.extend(items)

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


def _meta_tensor(dtype: torch.dtype, size: Any, stride: Any, requires_grad: bool) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="meta", requires_grad=requires_grad)


def check_depth(root: Any) -> None:
    """Refuse deep nesting, which would overflow the stack in recursive code such as printing and deepcopy."""
    level, seen = [root], set()
    for _ in range(allowlist.MAX_DEPTH + 1):
        below: list[Any] = []
        for node in level:
            if (items := nests.children(node)) is not None and id(node) not in seen:
                seen.add(id(node))
                below += [value for _, value in items]
        if not below:
            return
        level = below
    raise DamagedCheckpointError(allowlist.TOO_DEEP)
