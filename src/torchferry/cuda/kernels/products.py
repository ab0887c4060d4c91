"""Matrix products on the CPU, in float32 tiles.

A 16-bit type that the CPU has no arithmetic for is tens of times faster that way. So is float32 twice as fast on AMD's
cores with AVX-512, which oneDNN uses and MKL does not.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from torchferry import _machine, _torch
from torchferry._patch.interceptor import Function
from torchferry.cuda.kernels import pieces
from torchferry.cuda.kernels.pieces import cast, raw, widened

_TILE = 2**20  # elements
_FEWEST_FOR_ONEDNN = 2**24  # multiplications; it generates code for each new shape
_NARROWEST_FOR_ONEDNN = 16
# With this few rows, the CPU's own kernel is done before the other matrix could be converted.
_FEW_ROWS = 2


@functools.cache
def is_onednn_faster() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_amds = _machine.processor_info().get("vendor_id") == "AuthenticAMD"
    return has_both and is_amds and torch.backends.cpu.get_cpu_capability() == "AVX512"


def kernels(emulated: set[torch.dtype]) -> dict[str, Function]:
    """Return the CPU's kernels. Each takes the dispatch keys first. `emulated` holds the types to widen."""
    names = "mm addmm addmm_" + " bmm baddbmm baddbmm_ addbmm addbmm_ _addmm_activation" * bool(emulated)
    multiply = functools.partial(_multiply, _torch.kernel_of("aten::mm", "CPU"), _torch.kernel_of("aten::bmm", "CPU"))
    overloads = _torch.overloads_of(names, _torch.operators_with("CPU")) if emulated or is_onednn_faster() else []
    return {name: _kernel(name, emulated, multiply) for name in overloads if ".dtype" not in name}


def _kernel(name: str, emulated: set[torch.dtype], multiply: Function) -> Function:
    native, stem = _torch.kernel_of(name, "CPU"), name.removeprefix("aten::").partition(".")[0]
    dimensions = 3 if "bmm" in stem else 2

    @pieces.unfollowed
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        *added, left, right = args
        out: Any = added[0] if stem.endswith("_") else kwargs.get("out")
        if left.dtype in emulated:
            is_ours = not (left.dim() == right.dim() == 2 and len(left) <= _FEW_ROWS and right.stride(0) == 1)
        else:
            is_ours = left.dtype is torch.float32 and dimensions == 2 and _suits_onednn(left, right)
        shape = _shape_of(left, right, dimensions, sums_the_batch=stem.startswith("addbmm")) if is_ours else None
        # torch's own kernel says what is wrong with a call, in the words that CUDA's uses.
        if not shape or any(each.dtype is not left.dtype for each in (*args, left if out is None else out)):
            return native(keys, *args, **kwargs)
        if added and not (added[0].shape == shape if out is added[0] else pieces.broadcasts(added[0], shape)):
            return native(keys, *args, **kwargs)
        if stem.startswith("addbmm"):
            left, right = left.transpose(0, 1).flatten(1), right.flatten(0, 1)
        scales = kwargs.get("beta", 1), kwargs.get("alpha", 1)
        result = _product(functools.partial(multiply, keys), left, right, added[0] if added else None, *scales)
        if stem == "_addmm_activation":
            result = torch.nn.functional.gelu(result) if kwargs.get("use_gelu") else result.relu_()
        return result if out is None else (out if out.shape == shape else out.resize_(shape)).copy_(result)

    return kernel


def _shape_of(left: Tensor, right: Tensor, dimensions: int, sums_the_batch: bool) -> tuple[int, ...] | None:
    """Return the result's shape, or None if a factor is empty or they do not fit."""
    fit = left.dim() == right.dim() == dimensions and (*left.shape[:-2], left.shape[-1]) == right.shape[:-1]
    return (*left.shape[sums_the_batch:-1], right.shape[-1]) if fit and left.numel() and right.numel() else None


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if not (left.dim() == right.dim() == 2 and left.numel() * right.shape[1] >= _FEWEST_FOR_ONEDNN):
        return False
    # With `set_float32_matmul_precision("medium")`, torch itself multiplies in bfloat16 where it can.
    is_free = torch.backends.mkldnn.enabled and _torch.C._get_fp32_precision_getter("mkldnn", "matmul") != "bf16"
    return is_onednn_faster() and bool(is_free) and min(*left.shape, right.shape[1]) >= _NARROWEST_FOR_ONEDNN


def _product(multiply: Function, left: Tensor, right: Tensor, added: Tensor | None, beta: Any, alpha: Any) -> Tensor:
    """Return `beta * added + alpha * left @ right`, rounded once."""
    shape = *left.shape[:-1], right.shape[-1]
    added = None if added is None or beta == 0 else added.expand(shape)

    def of(left: Tensor, right: Tensor, added: Tensor | None) -> Tensor:
        product = multiply(widened(left), widened(right))
        product = product if alpha == 1 else product.mul_(alpha)
        return product if added is None else product.add_(_widened_once(added), alpha=beta)

    def of_tiles(rows: slice, columns: slice, summed: slice) -> Tensor:
        is_first = added is not None and not summed.start
        return of(left[rows, summed], right[summed, columns], added[rows, columns] if is_first else None)  # type: ignore[index]

    largest = max(left.numel(), right.numel(), torch.Size(shape).numel())
    if largest <= _TILE:
        return cast(of(left, right, added), left.dtype)
    if left.dim() == 2:
        lengths = *shape, len(right)
        return pieces.contract(lengths, pieces.tile_sizes(lengths, (1, 1, 1), _TILE), of_tiles, left.dtype)
    result, step = raw.empty(shape, dtype=left.dtype, device=left.device), pieces.PIECE * len(left) // largest
    for at in pieces.slices(len(left), step) if step > 1 else range(len(left)):
        part = None if added is None else added[at]
        result[at].copy_(_product(multiply, left[at], right[at], part, beta, alpha))
    return result


def _widened_once(tensor: Tensor) -> Tensor:
    """Widen a broadcast tensor without repeating its values."""
    return widened(tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())])


def _multiply(mm: Function, bmm: Function, keys: Any, left: Tensor, right: Tensor) -> Tensor:
    if not _suits_onednn(left, right):
        return (mm if left.dim() == 2 else bmm)(keys, left, right)
    if not (right.is_contiguous() or right.mT.is_contiguous()):  # oneDNN would fall back to its reference kernel
        right = right.mT.contiguous().mT if right.stride(0) == 1 else right.contiguous()
    # With a third dimension torch transposes in threads.
    return torch.ops.mkldnn._linear_pointwise(left[None].contiguous()[0], right.mT, None, "none", [], "")


def with_a_result_type() -> dict[str, Function]:
    """Return `torch.mm(a, b, out_dtype=torch.float32)` and its kin, which only CUDA has."""

    def product(plain: Function, *args: Any, **kwargs: Any) -> Tensor:
        return cast(plain(*map(widened, args[:-1]), **kwargs), args[-1])

    names = [name for name in ("mm", "bmm", "addmm", "baddbmm") if hasattr(getattr(torch.ops.aten, name), "dtype")]
    return {f"aten::{name}.dtype": functools.partial(product, getattr(torch, name)) for name in names}
