"""Calls that fail on a Mac although the operator has an MPS kernel, and that work on the CPU.

Each `source` is a file in PyTorch's aten/src/ATen/native/mps/operations. A limit's torch versions are those
whose macOS wheels hold its message.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Version = tuple[int, ...]

_TYPES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "ComplexHalf": torch.complex32,
    "ComplexFloat": torch.complex64,
}
_INTEGERS = ("Bool", "Byte", "Char", "Short", "Int", "Long")
_SIXTEEN_BIT = ("Half", "BFloat16")
_COMPLEX = ("ComplexHalf", "ComplexFloat")

# Operators that torch decomposes before any backend sees them.
COMPOSITES = frozenset({"lstm.input"})


@dataclass(frozen=True)
class Limit:
    name: str
    operators: str  # empty where the core enforces the limit itself
    message: str
    source: str
    reproducer: str  # raises `error` with `message` on a Mac that has the limit; `torch` and `F` are predefined
    types: tuple[str, ...] = ()  # of the argument below; empty for any
    argument: str = "self"
    when: Callable[[Any], bool] = lambda call: True  # gets the arguments by their schema names
    error: type[Exception] = RuntimeError
    before_torch: Version = (99,)
    before_macos: Version = (99,)
    needs: str = ""  # a package that the reproducer imports

    def applies(self, torch_version: Version, macos: Version) -> bool:
        return torch_version < self.before_torch and macos < self.before_macos

    def is_hit_by(self, call: Any) -> bool:
        is_of_type = not self.types or getattr(call, self.argument).dtype in [_TYPES[name] for name in self.types]
        return is_of_type and self.when(call)


def _pool_sides(call: Any) -> list[tuple[int, int]]:
    """The input's and the output's length along each pooled axis."""
    output = call.output_size if hasattr(call, "output_size") else call.grad_output.shape[-2:]
    is_valid = call.self.dim() in (3, 4) and len(output) == 2 and all(output) and all(call.self.shape[-2:])
    return list(zip(call.self.shape[-2:], output, strict=True)) if is_valid else []


def _shrinks_and_grows(call: Any) -> bool:
    return any(a > b for a, b in _pool_sides(call)) and any(a < b for a, b in _pool_sides(call))


_AVERAGE_POOL = "_adaptive_avg_pool2d adaptive_avg_pool2d.out _adaptive_avg_pool2d_backward"
_NOT_DIVISIBLE = (
    "Adaptive pool MPS: {} sizes must be divisible by {} sizes. Non-divisible input sizes are not implemented on MPS "
    "device yet. For now, you can manually transfer tensor to cpu in this case. Please refer to "
    "[this issue](https://github.com/pytorch/pytorch/issues/96056)"
)
_ONE_DIRECTION = (
    "Adaptive pool MPS: Input height and width must both be greater than, or equal to, or lesser than output "
    "height and width"
)
_CONVOLUTION = "convolution _convolution"

LIMITS = (
    Limit(
        "average-pool-both-ways",
        _AVERAGE_POOL,
        _ONE_DIRECTION,
        "AdaptivePooling.mm",
        "F.adaptive_avg_pool2d(torch.ones(1, 4, 2, device='mps'), (2, 4))",
        when=_shrinks_and_grows,
        before_torch=(2, 16),
    ),
    Limit(
        "max-pool-both-ways",
        "adaptive_max_pool2d adaptive_max_pool2d.out",
        _ONE_DIRECTION,
        "AdaptivePooling.mm",
        "F.adaptive_max_pool2d(torch.ones(1, 4, 2, device='mps'), (2, 4))",
        when=_shrinks_and_grows,
        before_torch=(2, 14),
    ),
    Limit(
        "average-pool-uneven-input",
        _AVERAGE_POOL,
        _NOT_DIVISIBLE.format("input", "output"),
        "AdaptivePooling.mm",
        "F.adaptive_avg_pool2d(torch.ones(1, 5, 5, device='mps'), 3)",
        when=lambda call: any(a > b and a % b for a, b in _pool_sides(call)),
        before_torch=(2, 16),
    ),
    Limit(
        "average-pool-uneven-output",
        _AVERAGE_POOL,
        _NOT_DIVISIBLE.format("output", "input"),
        "AdaptivePooling.mm",
        "F.adaptive_avg_pool2d(torch.ones(1, 3, 3, device='mps'), 5)",
        when=lambda call: any(b > a and b % a for a, b in _pool_sides(call)),
        before_torch=(2, 16),
    ),
    Limit(
        "linear-integer-input",
        "linear",
        "MPS device does not support linear for non-float inputs",
        "Linear.mm",
        "F.linear(*[torch.ones(2, 2, dtype=torch.int64, device='mps')] * 2)",
        _INTEGERS,
        "input",
    ),
    Limit(
        "linear-integer-weight",
        "linear",
        "MPS device does not support linear for non-float weights",
        "Linear.mm",
        "F.linear(torch.ones(2, device='mps'), torch.ones(2, 2, dtype=torch.int64, device='mps'))",
        _INTEGERS,
        "weight",
    ),
    Limit(
        "convolution-integers",
        _CONVOLUTION,
        "Convolution is supported only for Floating types",
        "Convolution.mm",
        "F.conv1d(*[torch.ones(1, 1, 2, dtype=torch.int64, device='mps')] * 2)",
        _INTEGERS,
        "input",
    ),
    Limit(
        "transposed-3d-16-bit",
        _CONVOLUTION,
        "ConvTranspose 3D with BF16 or FP16 types is not supported on MPS",
        "Convolution.mm",
        "F.conv_transpose3d(*[torch.ones(1, 1, 1, 1, 1, device='mps').half()] * 2)",
        _SIXTEEN_BIT,
        "input",
        when=lambda call: call.transposed and call.input.dim() == 5,
    ),
    Limit(
        "convolution-65536",
        _CONVOLUTION,
        "Output channels > 65536 not supported at the MPS device. ",
        "Convolution.mm",
        "F.conv1d(torch.ones(1, 1, 1, device='mps'), torch.ones(65537, 1, 1, device='mps'))",
        when=lambda call: not call.transposed and call.weight.shape[0] > 65536,
        error=NotImplementedError,
        before_macos=(15, 1),
    ),
    Limit(
        "lstm-projections",
        "lstm.input",
        "LSTM with projections is not currently supported with MPS.",
        "RnnOps.mm",
        "torch.nn.LSTM(2, 3, proj_size=1).to('mps')(torch.ones(1, 2, device='mps'))",
        when=lambda call: call.hx[0].shape[-1] != call.hx[1].shape[-1],
    ),
    Limit(
        "attention-dropout",
        "scaled_dot_product_attention",
        "scaled_dot_product_attention for MPS does not support dropout.",
        "Attention.mm",
        "F.scaled_dot_product_attention(*[torch.ones(1, 1, 2, 8, device='mps')] * 3, dropout_p=1.0)",
        # With a gradient to compute, a Mac takes the plain implementation, which has dropout.
        when=lambda call: (
            call.dropout_p > 0
            and not (torch.is_grad_enabled() and any(t.requires_grad for t in (call.query, call.key, call.value)))
        ),
        error=NotImplementedError,
        before_torch=(2, 16),
    ),
    Limit(
        "addr-integers",
        "addr addr.out",
        "MPS device does not support addr for non-float input",
        "LinearAlgebra.mm",
        "torch.addr(*[torch.ones(2, dtype=torch.int64, device='mps')] * 3)",
        _INTEGERS,
        "vec1",
        before_torch=(2, 16),
    ),
    Limit(
        "lu-complex",
        "linalg_lu_factor_ex linalg_lu_factor_ex.out linalg_lu linalg_lu.out _linalg_solve_ex _linalg_solve_ex.result "
        "_linalg_det _linalg_det.result _linalg_slogdet _linalg_slogdet.sign",
        "linalg.lu_factor(): MPS doesn't support complex types.",
        "LinearAlgebra.mm",
        "torch.linalg.lu_factor(torch.eye(2, dtype=torch.complex64, device='mps'))",
        _COMPLEX,
        "A",
        before_torch=(2, 15),
    ),
    Limit(
        "inverse-complex",
        "linalg_inv_ex linalg_inv_ex.inverse",
        "linalg_inv: not supported for complex types yet!",
        "LinearAlgebra.mm",
        "torch.linalg.inv(torch.eye(2, dtype=torch.complex64, device='mps'))",
        _COMPLEX,
        "A",
    ),
    Limit(
        "triangular-solve-complex",
        "linalg_solve_triangular linalg_solve_triangular.out triangular_solve triangular_solve.X",
        "linalg.solve.triangular(); Only float is supported!",
        "LinearAlgebra.mm",
        "torch.linalg.solve_triangular(*[torch.eye(2, dtype=torch.complex64, device='mps')] * 2, upper=True)",
        _COMPLEX,
        before_torch=(2, 15),
    ),
    Limit(
        "qr-complex",
        "linalg_qr linalg_qr.out",
        "linalg_qr: MPS currently supports float32 only",
        "LinearAlgebra.mm",
        "torch.linalg.qr(torch.eye(2, dtype=torch.complex64, device='mps'))",
        _COMPLEX,
        "A",
        before_torch=(2, 14),
    ),
    Limit(
        "cholesky-inverse-complex",
        "cholesky_inverse cholesky_inverse.out",
        "cholesky_inverse: MPS only supports float type!",
        "LinearAlgebra.mm",
        "torch.cholesky_inverse(torch.eye(2, dtype=torch.complex64, device='mps'))",
        _COMPLEX,
    ),
    Limit(
        "index-reduce-int64",
        "index_reduce index_reduce_ index_reduce.out",
        "index_reduce for MPS does not support torch.long dtype",
        "Indexing.mm",
        "x = torch.zeros(2, dtype=torch.int64, device='mps')\nx.index_reduce(0, x, x, 'amax')",
        ("Long",),
    ),
    Limit(
        "antialias-bilinear-integers",
        "_upsample_bilinear2d_aa _upsample_bilinear2d_aa.out",
        "_upsample_bilineard2d_aa_out_mps only supports floating-point dtypes",
        "UpSample.mm",
        "F.interpolate(torch.ones(1, 1, 4, 4, device='mps').byte(), 2, mode='bilinear', antialias=True)",
        _INTEGERS,
        before_torch=(2, 16),
    ),
    Limit(
        "antialias-bicubic-integers",
        "_upsample_bicubic2d_aa _upsample_bicubic2d_aa.out",
        "_upsample_bicubic2d_aa_out_mps only supports floating-point dtypes",
        "UpSample.mm",
        "F.interpolate(torch.ones(1, 1, 4, 4, device='mps').byte(), 2, mode='bicubic', antialias=True)",
        _INTEGERS,
        before_torch=(2, 16),
    ),
)


def applicable(torch_version: Version, macos: Version) -> dict[str, list[Limit]]:
    by_operator: dict[str, list[Limit]] = {}
    for limit in LIMITS:
        if limit.applies(torch_version, macos):
            for operator in limit.operators.split():
                by_operator.setdefault(operator, []).append(limit)
    return by_operator
