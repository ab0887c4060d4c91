"""Changing what the constructor of one of torch's C types does, while it stays the same type.

A stand-in class for `torch.device` would break `type(d) is torch.device`, which torch.compile, TorchScript and
`torch.load` all rely on. So the type's `tp_new` slot is pointed at CPython's own "call `__new__`" function instead.
"""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable
from typing import Any

from torchferry._patch.ledger import Patches
from torchferry.findings import callsite

_TP_NEW = 65  # Py_tp_new in CPython's stable ABI
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
_type_modified = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))
_NewFunction = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object, ctypes.py_object)


class _CallsDunderNew:
    def __new__(cls) -> _CallsDunderNew:
        return super().__new__(cls)


def _slot_of(kind: type) -> ctypes.c_void_p:
    """The `tp_new` field, located by its value in a known type rather than by an assumed offset."""
    width = ctypes.sizeof(ctypes.c_void_p)
    fields = (ctypes.c_void_p * (type.__basicsize__ // width)).from_address(id(_CallsDunderNew))
    slot = ctypes.c_void_p.from_address(id(kind) + width * list(fields).index(_get_slot(_CallsDunderNew, _TP_NEW)))
    if slot.value != _get_slot(kind, _TP_NEW):
        raise RuntimeError(f"cannot find the constructor of {kind.__name__} in this Python")
    return slot


def wrap_constructor(patches: Patches, kind: type, build: Callable[..., Any]) -> None:
    """`build` is given the original constructor, and then the call's arguments."""
    slot = _slot_of(kind)
    members = gc.get_referents(vars(kind))[0]
    old_pointer, old_member = slot.value, members.get("__new__")
    construct = _NewFunction(old_pointer or 0)

    @callsite.entry_point
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return build(lambda *args, **kwargs: construct(cls, args, kwargs), *args, **kwargs)

    def point_at(pointer: int | None, member: Any) -> None:
        members["__new__"], slot.value = member, pointer
        if member is None:  # it was inherited
            del members["__new__"]
        _type_modified(kind)

    point_at(_get_slot(_CallsDunderNew, _TP_NEW), staticmethod(new))
    patches.on_undo(lambda: point_at(old_pointer, old_member))
