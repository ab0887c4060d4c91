"""Types that CUDA's kernel takes although the CPU's may not. Where the CPU's refuses one, the core uses float64."""

from __future__ import annotations

import re

from torchferry.simulator.limit import INTEGERS, SIXTEEN_BIT

# cuSOLVER has no 16-bit types, and these other kernels dispatch on float and double alone.
_WITHOUT_16_BITS = re.compile(
    r"_*(linalg_(?!cross|vector_norm)|cholesky|triangular_solve|geqrf|ormqr|lu_|[cp]dist|histc|bincount|special_|polar"
    r"|complex|ctc_loss|sparse_|coalesce)"
)
# Complex kernels that CUDA compiles at run time, where it has ComplexHalf too.
_WITH_COMPLEX_HALF = re.compile(
    r"(a?(cos|sin|tan)h?|exp|log|logaddexp|r?sqrt|sigmoid|angle|div|pow|lerp|sum|prod|trace|_fft_..."
    r"|(sigmoid|tanh)_backward)_?(\.|$)"
)
_WITH_INTEGERS = {"abs": ("Bool",), "trace": ("Bool",), "histc": INTEGERS[1:]}


def types_of(operator: str) -> tuple[str, ...]:
    floats = () if _WITHOUT_16_BITS.match(operator) else SIXTEEN_BIT
    complex_half = ("ComplexHalf",) if _WITH_COMPLEX_HALF.match(operator) else ()
    return *floats, *complex_half, *_WITH_INTEGERS.get(operator.partition(".")[0], ())
