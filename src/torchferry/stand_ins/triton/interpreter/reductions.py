"""Reductions and scans. A kernel's combining function is applied to whole blocks, in a tree as on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from torchferry._patch.interceptor import Function
from torchferry.stand_ins.triton.interpreter import NotInterpreted
from torchferry.stand_ins.triton.interpreter.floats import Array
from torchferry.stand_ins.triton.interpreter.operators import handle_of, numbers_in

_IN_NUMPY = {
    "_sum_combine": np.add,
    "_prod_combine": np.multiply,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
}


class BranchOnBlock(ValueError):
    """An `if` was given a block of values, and needs a scalar."""


def tensor_of(data: Array, dtype: Any) -> Any:
    """Wrap an array as a Triton tensor. The interpreter holds a scalar as an array of one element."""
    kind = tl.block_type(dtype, list(data.shape)) if data.shape else dtype
    return tl.tensor(TensorHandle(np.atleast_1d(data), dtype), kind)


def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    inputs, axis = _as_list(input), getattr(axis, "value", axis)
    dtypes, shape = [x.dtype for x in inputs], inputs[0].handle.data.shape
    if function := _numpy_function(combine_fn):
        arrays = [handle_of(function.reduce(_widened(input), axis, keepdims=True), input.dtype).data]
    else:
        arrays = [x.handle.data.reshape(-1) if axis is None else np.moveaxis(x.handle.data, axis, 0) for x in inputs]
        while len(arrays[0]) > 1:  # every size is a power of two
            arrays = _apply(combine_fn, [x[::2] for x in arrays] + [x[1::2] for x in arrays], dtypes * 2)[0]
    is_reduced = [axis is None or dim == axis % len(shape) for dim in range(len(shape))]
    sizes = [1 if gone else size for size, gone in zip(shape, is_reduced, strict=True) if keep_dims or not gone]
    return _like(input, [tensor_of(x.reshape(sizes), dtype) for x, dtype in zip(arrays, dtypes, strict=True)])


def associative_scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
    inputs, axis, step = _as_list(input), getattr(axis, "value", axis), -1 if reverse else 1
    dtypes = [x.dtype for x in inputs]
    if function := _numpy_function(combine_fn):
        arrays = [handle_of(function.accumulate(np.moveaxis(_widened(input), axis, 0)[::step]), input.dtype).data]
    else:
        arrays, distance = [np.moveaxis(x.handle.data, axis, 0)[::step] for x in inputs], 1
        while distance < len(arrays[0]):
            combined = _apply(combine_fn, [np.roll(x, distance, 0) for x in arrays] + arrays, dtypes * 2)[0]
            arrays = [np.concatenate([x[:distance], y[distance:]]) for x, y in zip(arrays, combined, strict=True)]
            distance *= 2
    arrays = [np.ascontiguousarray(np.moveaxis(x[::step], 0, axis)) for x in arrays]
    return _like(input, [tensor_of(x, dtype) for x, dtype in zip(arrays, dtypes, strict=True)])


def map_elementwise(scalar_fn: Any, *args: Any, pack: Any = 1, **_: Any) -> Any:
    if pack != 1:
        raise NotInterpreted("`map_elementwise` with `pack`")
    arrays = np.broadcast_arrays(*(x.handle.data for x in args))
    results = tuple(map(tensor_of, *_apply(scalar_fn, arrays, [x.dtype for x in args])))
    return results if len(results) > 1 else results[0]


def _apply(function: Function, arrays: Sequence[Array], dtypes: list[Any]) -> tuple[list[Array], list[Any]]:
    """Return the arrays and types that a function of scalars gives. One that branches is called for each element."""
    shape = arrays[0].shape
    try:
        results = _as_list(function(*map(tensor_of, arrays, dtypes)))
        return [np.broadcast_to(x.handle.data, shape) for x in results], [x.dtype for x in results]
    except BranchOnBlock:
        rows = [_as_list(function(*map(tensor_of, (x[at] for x in arrays), dtypes))) for at in np.ndindex(shape)]
    columns = [np.concatenate([x.handle.data for x in column]).reshape(shape) for column in zip(*rows, strict=True)]
    return columns, [x.dtype for x in rows[0]]


def _numpy_function(combine_fn: Any) -> Any:
    function = getattr(combine_fn, "value", combine_fn).fn
    return _IN_NUMPY.get(function.__name__) if function.__module__ == tl.standard.__name__ else None


def _widened(tensor: Any) -> Array:
    """Return its numbers, with float16 as float32. NumPy adds in sequence, which loses far more than a GPU's tree."""
    numbers = numbers_in(tensor.handle)
    return numbers.astype(np.float32) if numbers.dtype == np.float16 else numbers


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, tl.tensor) else list(value)


def _like(input: Any, results: list[Any]) -> Any:
    return results[0] if isinstance(input, tl.tensor) else tuple(results)
