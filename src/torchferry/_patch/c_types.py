"""Changing what one of torch's C types does, while it stays the same type.

A stand-in class for `torch.device` would break `type(d) is torch.device`, which torch.compile, TorchScript and
`torch.load` all rely on. So the type's slot is pointed at CPython's own "call the special method" function instead.
"""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable
from typing import Any

from torchferry._patch.ledger import Patches
from torchferry.findings import callsite

# Each special method's slot in CPython's stable ABI.
_SLOTS = {"__getitem__": 5, "__hash__": 59, "__new__": 65, "__repr__": 66, "__eq__": 67, "__ne__": 67, "__str__": 70}
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
_type_modified = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))
_NewFunction = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object, ctypes.py_object)
_WrittenInPython = type("_WrittenInPython", (), dict.fromkeys(_SLOTS, lambda *args: None))


def _slot_of(kind: type, number: int) -> ctypes.c_void_p:
    """Return a slot's field, located by its value in a known type rather than by an assumed offset."""
    width = ctypes.sizeof(ctypes.c_void_p)
    fields = (ctypes.c_void_p * (type.__basicsize__ // width)).from_address(id(_WrittenInPython))
    slot = ctypes.c_void_p.from_address(id(kind) + width * list(fields).index(_get_slot(_WrittenInPython, number)))
    if slot.value != _get_slot(kind, number):
        raise RuntimeError(f"cannot find the slots of {kind.__name__} in this Python")
    return slot


def set_member(patches: Patches, kind: type, name: str, member: Any) -> None:
    """Give a type a property, a method, or one of the special methods in `_SLOTS`."""
    members = gc.get_referents(vars(kind))[0]
    slot = _slot_of(kind, _SLOTS[name]) if name in _SLOTS else ctypes.c_void_p()
    old_pointer, old_member = slot.value, members.get(name)

    def point_at(pointer: int | None, member: Any) -> None:
        members[name], slot.value = member, pointer
        if member is None:  # it was inherited
            del members[name]
        _type_modified(kind)

    point_at(_get_slot(_WrittenInPython, _SLOTS[name]) if name in _SLOTS else None, member)
    patches.on_undo(lambda: point_at(old_pointer, old_member))


def wrap_constructor(patches: Patches, kind: type, build: Callable[..., Any]) -> None:
    """Have `build` make a type's instances. It is given the original constructor, and then the call's arguments."""
    construct = _NewFunction(_get_slot(kind, _SLOTS["__new__"]))

    @callsite.entry_point
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return build(lambda *args, **kwargs: construct(cls, args, kwargs), *args, **kwargs)

    set_member(patches, kind, "__new__", staticmethod(new))
