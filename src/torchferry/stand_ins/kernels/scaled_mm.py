"""torch's scaled products of float8 matrices, summed in float32 as a GPU sums them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from torchferry import _release, _torch
from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.stand_ins.definition import refusal, refuse_arguments

SCALED_MM = Rule(
    "scaled-mm",
    "substitute",
    "A scaled product of float8 matrices is computed in float32.",
    "Multiply in bfloat16 or float32 where CUDA is absent.",
    "computed in float32",
)
_NO_KERNEL = "NotImplementedError: The operator 'aten::{}' is not currently implemented for the MPS device."
_PLAIN_SCALES = "Use one float32 scale for each matrix, or one for each row and column."
_BLOCK = 128
_TENSOR_WISE, _ROW_WISE = 0, 1  # values of `torch.nn.functional.ScalingType`


def install(patches: Patches, log: Log) -> None:
    def scaled_mm(
        input: Tensor,
        mat2: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        bias: Tensor | None = None,
        scale_result: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        use_fast_accum: bool = False,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        dtype = _result_type("_scaled_mm", input, out_dtype, out)
        refuse_arguments("torch._scaled_mm", scale_result=scale_result is not None and dtype in _torch.FLOAT8_TYPES)
        return _product(log, "_scaled_mm", input, mat2, scale_a, scale_b, bias, dtype, out)

    def scaled_mm_v2(
        input: Tensor,
        mat2: Tensor,
        scale_a: list[Tensor],
        recipe_a: list[int],
        swizzle_a: list[int],
        scale_b: list[Tensor],
        recipe_b: list[int],
        swizzle_b: list[int],
        bias: Tensor | None,
        out_dtype: torch.dtype | None,
        contraction_dim: Any = (),
        use_fast_accum: bool = False,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        operator = "torch._scaled_mm_v2"
        if any(list(recipe) not in ([_TENSOR_WISE], [_ROW_WISE]) for recipe in (recipe_a, recipe_b)):
            raise refusal(operator, "Scaling by blocks", _PLAIN_SCALES)
        is_transposed = [dim % 2 for dim in contraction_dim] not in ([], [1, 0])
        refuse_arguments(operator, swizzle_a=any(swizzle_a), swizzle_b=any(swizzle_b), contraction_dim=is_transposed)
        dtype = _result_type("_scaled_mm_v2", input, out_dtype, out)
        rows, columns = scale_a[0].reshape(-1, 1), scale_b[0].reshape(1, -1)
        return _product(log, "_scaled_mm_v2", input, mat2, rows, columns, bias, dtype, out)

    def make(replacement: Function, original: Function) -> Function:
        def multiply(*args: Any, **kwargs: Any) -> Any:
            matrices = [*args[:2], *(kwargs[name] for name in ("input", "mat2") if name in kwargs)]
            return (replacement if all(map(_holds_float8, matrices)) else original)(*args, **kwargs)

        return multiply

    if _release.SCALED_MM_RETURNS_ONE_TENSOR:
        wrap_function(patches, torch, "_scaled_mm", functools.partial(make, scaled_mm))
        wrap_function(patches, torch, "_scaled_mm_v2", functools.partial(make, scaled_mm_v2))


def _holds_float8(matrix: Any) -> bool:
    """Return whether it is a float8 tensor, or the float16 one that stands in for that on MPS."""
    return isinstance(matrix, Tensor) and (
        matrix.dtype in _torch.FLOAT8_TYPES or (matrix.dtype == torch.float16 and matrix.is_mps)
    )


def _result_type(name: str, input: Tensor, out_dtype: torch.dtype | None, out: Tensor | None) -> torch.dtype:
    dtype = out_dtype or (input if out is None else out).dtype
    if out_dtype is None and dtype == torch.float16 and out is None:
        raise refusal(f"torch.{name}", "A result in the input's float8 type, which MPS lacks,", "Pass `out_dtype`.")
    return dtype


def _product(
    log: Log,
    name: str,
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    out: Tensor | None,
) -> Tensor:
    operator = f"torch.{name}"
    if left.dim() != 2 or right.dim() != 2:
        raise RuntimeError(f"{operator} takes two matrices, not {left.dim()}-D and {right.dim()}-D tensors")
    left_scale, right_scale = _spread(operator, left_scale, left, 1), _spread(operator, right_scale, right, 0)
    log.record(SCALED_MM, operator, problem=_NO_KERNEL.format(name) if left.is_mps else "")
    with torch.autocast("mps" if left.is_mps else "cpu", enabled=False):
        result = (left.float() * left_scale) @ (right.float() * right_scale)
        if bias is not None:
            result = result + bias.float().reshape(-1)
    if dtype in _torch.FLOAT8_TYPES:
        result = result.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)  # a GPU saturates
    result = result.to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _spread(operator: str, scale: Tensor, matrix: Tensor, summed_dim: int) -> Tensor:
    """Return the scale in a shape that broadcasts over its matrix, or refuse it."""
    if scale.dtype == torch.float32 and scale.numel() == 1:
        return scale.reshape(())
    if scale.dtype == torch.float32 and scale.dim() == 2:
        for dim, size in enumerate(matrix.shape):
            if scale.shape[dim] == (size + _BLOCK - 1) // _BLOCK > 1:
                scale = scale.repeat_interleave(_BLOCK, dim).narrow(dim, 0, size)
        scales, lines = scale.shape[1 - summed_dim], matrix.shape[1 - summed_dim]
        fits_the_rest = scales == lines or (scales == 1 and lines <= _BLOCK)
        if fits_the_rest and scale.shape[summed_dim] in (1, matrix.shape[summed_dim]):
            return scale
    what = f"A {_torch.dtype_name(scale.dtype)} scale of shape {list(scale.shape)} for a matrix of {list(matrix.shape)}"
    raise refusal(operator, what, _PLAIN_SCALES)
