"""The interpreter's operators, mended where they differ from a GPU's. Above all, it computes on bfloat16's bits."""

from __future__ import annotations

import dataclasses
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

from torchferry._patch.interceptor import Function
from torchferry.stand_ins.triton.interpreter import NotInterpreted, floats, libdevice
from torchferry.stand_ins.triton.interpreter.floats import Array
from torchferry.stand_ins.triton.interpreter.memory import Memory

# Loads and stores take hints about caching: two before Triton 3.9, and one since.
_NO_HINTS = [None] * (InterpreterBuilder.create_masked_store.__code__.co_argcount - 4)

Handle = Any  # an array, and its type in Triton


def numbers_in(handle: Handle) -> Array:
    dtype = handle.dtype.scalar
    return floats.decode(handle.data, dtype.name) if dtype.is_floating() else handle.data


def handle_of(numbers: Array, dtype: Any, toward_zero: bool = False) -> Handle:
    dtype = dtype.scalar
    if dtype.is_floating():
        return TensorHandle(floats.encode(numbers, dtype.name, toward_zero), dtype)
    return TensorHandle(numbers.astype(_get_np_dtype(dtype), copy=False), dtype)


class Operators(InterpreterBuilder):  # type: ignore[misc]
    def __init__(self, memory: Memory, debug: bool) -> None:
        super().__init__()
        self._memory = memory
        # Triton computes its checks for overflow even where, as on a GPU, it then ignores them.
        self.options: Any = dataclasses.replace(self.options, debug=debug, sanitize_overflow=debug)

    def get_bf16(self, value: float) -> Handle:
        return handle_of(np.array([value]), tl.bfloat16)

    def cast_impl(self, source: Handle, dtype: Any) -> Handle:
        return handle_of(numbers_in(source), dtype)

    def create_fp_to_fp(self, source: Handle, dtype: Any, rounding: Any) -> Handle:
        return handle_of(numbers_in(source), dtype, toward_zero=rounding == ir.ROUNDING_MODE.RTZ)

    def unary_op(self, operand: Handle, function: Function) -> Handle:
        return handle_of(function(numbers_in(operand)), operand.dtype)

    def binary_op(self, left: Handle, right: Handle, function: Function) -> Handle:
        if left.data.dtype == bool and function in (np.add, np.subtract):
            function = np.not_equal  # one bit wraps round
        result = function(numbers_in(left), numbers_in(right))
        return handle_of(result, tl.int1 if result.dtype == bool else left.dtype)

    def ternary_op(self, first: Handle, second: Handle, third: Handle, function: Function) -> Handle:
        if function is np.where:
            return TensorHandle(np.where(first.data, second.data, third.data), third.dtype.scalar)
        return handle_of(function(*map(numbers_in, (first, second, third))), third.dtype)

    def create_fma(self, x: Handle, y: Handle, z: Handle) -> Handle:
        return handle_of(numbers_in(x).astype(np.float64) * numbers_in(y) + numbers_in(z), z.dtype)

    def create_dot(self, left: Handle, right: Handle, total: Handle, *precision: Any) -> Handle:
        wide = np.promote_types(total.data.dtype, np.float32) if total.dtype.is_floating() else total.data.dtype
        product = numbers_in(left).astype(wide, copy=False) @ numbers_in(right).astype(wide, copy=False)
        return handle_of(product + numbers_in(total), total.dtype)

    def create_int_to_ptr(self, source: Handle, dtype: Any) -> Handle:
        pointers = handle_of(source.data, dtype)
        self._memory.admit(pointers.data)
        return pointers

    def create_masked_load(self, pointers: Handle, mask: Handle, *args: Any, **kwargs: Any) -> Handle:
        mask = TensorHandle(self._memory.readable(pointers.data, _flags(mask)), tl.int1)
        return super().create_masked_load(pointers, mask, *args, **kwargs)

    def create_descriptor_load(self, descriptor: Any, indices: Any, *args: Any, **kwargs: Any) -> Handle:
        block = super().create_descriptor_load(descriptor, indices, *args, **kwargs)
        return _padded(block, descriptor, indices, descriptor.padding)

    def create_tensor_pointer_load(self, pointer: Any, checked_dims: Any, padding: Any, *hints: Any) -> Handle:
        block = super().create_tensor_pointer_load(pointer, checked_dims, padding, *hints)
        return _padded(block, pointer, checked_dims, padding)

    def create_masked_store(self, pointers: Handle, value: Handle, mask: Any, *hints: Any) -> Any:
        self._memory.note_write(pointers.data, _flags(mask))
        return super().create_masked_store(pointers, value, TensorHandle(_flags(mask), tl.int1), *hints)

    def create_atomic_cas(self, pointers: Handle, *args: Any) -> Handle:
        self._memory.note_write(pointers.data)
        return super().create_atomic_cas(pointers, *args)

    def create_atomic_rmw(self, kind: Any, pointers: Handle, value: Handle, mask: Handle, *order: Any) -> Handle:
        self._memory.note_write(pointers.data, mask.data)
        if kind == ir.ATOMIC_OP.FADD and value.data.itemsize < 4:
            return self._add_in_turns(pointers, value, mask.data)
        if kind == ir.ATOMIC_OP.XCHG and value.dtype.is_floating():
            bits = TensorHandle(value.data.view(f"u{value.data.itemsize}"), value.dtype)
            old = super().create_atomic_rmw(kind, pointers, bits, mask, *order)
            return TensorHandle(old.data.view(value.data.dtype), value.dtype)
        return super().create_atomic_rmw(kind, pointers, value, mask, *order)

    def _add_in_turns(self, pointers: Handle, value: Handle, mask: Array) -> Handle:
        """Add atomically and return the old values, in turns that each add at most once to each address."""
        old, waiting = np.zeros(pointers.data.shape, value.data.dtype), np.broadcast_to(mask, pointers.data.shape)
        while waiting.any():
            places, turn = np.flatnonzero(waiting), np.zeros(waiting.shape, bool)
            turn.flat[places[np.unique(pointers.data.flat[places], return_index=True)[1]]] = True
            before = self.create_masked_load(pointers, TensorHandle(turn, tl.int1), None, *_NO_HINTS, False)
            self.create_masked_store(pointers, self.create_fadd(before, value), turn, *_NO_HINTS)
            old, waiting = np.where(turn, before.data, old), waiting & ~turn
        return TensorHandle(old, value.dtype.scalar)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, operands: list[Handle], dtype: Any, is_pure: bool
    ) -> Handle:
        return TensorHandle(libdevice.call(symbol, [x.data for x in operands], _get_np_dtype(dtype)), dtype.scalar)

    def create_inline_asm(self, text: str, *args: Any) -> Any:
        raise NotInterpreted(f"Inline assembly ({' '.join(text.split())[:40]})")

    def create_print(self, prefix: str, hex: bool, values: list[Handle], *signs: Any) -> None:
        shown = values if hex else [SimpleNamespace(data=numbers_in(value)) for value in values]
        super().create_print(prefix, hex, shown, *signs)

    def create_assume(self, condition: Handle) -> None:
        """Do nothing: it is a hint, which a GPU never checks."""


def _padded(block: Handle, window: Any, position: Any, padding: Any) -> Handle:
    """Fill in a loaded block's NaN padding, for which Triton gives 0 in a type that is held as bits."""
    if padding != ir.PADDING_OPTION.PAD_NAN:
        return block
    is_inside = _flags(window.materialize_pointers(position)[1])
    return handle_of(np.where(is_inside, numbers_in(block), np.nan), block.dtype)


def _flags(mask: Any) -> Array:
    """Return a mask's array. Triton passes a handle, or a bare array for a tensor descriptor."""
    return mask if isinstance(mask, np.ndarray) else mask.data
