"""How a tensor that is not plain and dense is rebuilt from ones that are."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchferry import _release, _torch
from torchferry._files.explaining import with_cure
from torchferry.checkpoint.pickling import rebuild
from torchferry.checkpoint.pickling.allowlist import AllowedNames
from torchferry.errors import UnsavableError
from torchferry.tensors import aliasing

_utils = _torch.TORCH._utils
_unsavable = functools.partial(with_cure, UnsavableError)


class StorageOf(NamedTuple):
    """Stands for a storage of a type, given a dense tensor that covers all of it."""

    whole: torch.Tensor
    dtype: torch.dtype


class ArgumentsOf(NamedTuple):
    """Stands for the arguments that rebuild a dense tensor."""

    tensor: torch.Tensor


def reduce_tensor(tensor: torch.Tensor, allowed: AllowedNames) -> Any:
    """Return the function and arguments that rebuild a tensor, as `__reduce__` does. Raise if it cannot be saved."""
    kind = type(tensor)
    is_nested = getattr(tensor, "is_nested", False)
    is_special = aliasing.is_lazy(tensor) or aliasing.wraps_other_tensors(kind) or is_nested
    is_allowed = kind in allowed or (is_nested and getattr(_utils, "_rebuild_nested_tensor", None) in allowed)
    if _torch.is_dtensor(tensor):
        raise _unsavable("it is a DTensor", "Use torchferry.Checkpoints, or gather it with `.full_tensor()`")
    if is_allowed and (is_special or _overrides(kind, "__reduce_ex__")):
        return with_storages_marked(tensor.__reduce_ex__(2))
    if aliasing.is_lazy(tensor):
        raise _unsavable("it belongs to a lazy module that has not run yet", "Run one forward pass first")
    if is_special or tensor.is_mkldnn:
        raise _unsavable(f"it is a special kind of tensor ({kind.__name__})", "Convert it to plain tensors first")
    with torch._C.DisableTorchFunction():
        bare = tensor.detach()
    state: Any = tensor.__getstate__() if _overrides(kind, "__getstate__") else dict(vars(tensor))
    hooks: Any = collections.OrderedDict()
    reduced: tuple[Any, Any]
    if kind is torch.nn.Parameter:
        reduced = _utils._rebuild_parameter, (bare, tensor.requires_grad, hooks)
    elif tensor.is_meta:
        arguments = bare.dtype, tuple(bare.shape), bare.stride(), tensor.requires_grad
        reduced = _utils._rebuild_meta_tensor_no_storage, arguments
    elif tensor.is_quantized:
        reduced = _utils._rebuild_qtensor, (*_quantized_parts(bare), False, hooks)
    elif tensor.layout is not torch.strided:
        reduced = _utils._rebuild_sparse_tensor, (tensor.layout, tuple(_sparse_parts(bare)))
        state.update({"requires_grad": True} if tensor.requires_grad else {})
    else:
        reduced = _utils._rebuild_tensor_v2, ArgumentsOf(bare.requires_grad_(tensor.requires_grad))
        if bare.dtype not in rebuild.STORAGE_TYPES.values():
            reduced = _utils._rebuild_tensor_v3, reduced[1]
    if kind in (torch.Tensor, torch.nn.Parameter) and not state:
        return reduced
    return _torch.TORCH._tensor._rebuild_from_type_v2, (reduced[0], kind, reduced[1], state)


def _overrides(kind: type, method: str) -> bool:
    return any(method in vars(base) for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__)


def with_storages_marked(value: Any) -> Any:
    if torch.is_storage(value):
        flat = torch.empty(0, dtype=getattr(value, "dtype", torch.uint8), device=value.device).set_(value)
        return StorageOf(flat, flat.dtype)
    return tuple(map(with_storages_marked, value)) if type(value) is tuple else value


def _sparse_parts(tensor: torch.Tensor) -> Iterator[Any]:
    if tensor.layout is torch.sparse_coo:
        yield from (tensor._indices(), tensor._values(), tensor.shape)
        yield from [True] if tensor.is_coalesced() and _release.PICKLES_IS_COALESCED else ()
        return
    by_rows = str(tensor.layout).endswith("r")
    yield from (
        (tensor.crow_indices(), tensor.col_indices()) if by_rows else (tensor.ccol_indices(), tensor.row_indices())
    )
    yield from (tensor.values(), tensor.shape)


def _quantized_parts(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.dtype not in rebuild.QUANTIZED_AS:
        raise _unsavable(f"{tensor.dtype} packs several values to a byte", "Dequantize it first")
    integers = tensor.int_repr().contiguous()
    scheme: tuple[Any, ...]
    if tensor.qscheme() == torch.per_tensor_affine:
        scheme = torch.per_tensor_affine, tensor.q_scale(), tensor.q_zero_point()
    else:
        scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        scheme = torch.per_channel_affine, scales, zero_points, tensor.q_per_channel_axis()
    return StorageOf(integers, tensor.dtype), 0, tuple(tensor.shape), integers.stride(), scheme
