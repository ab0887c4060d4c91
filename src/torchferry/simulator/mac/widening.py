"""Types that a Mac's kernel takes although the CPU's may not. Where the CPU's refuses one, the core uses float64.

MPSGraph takes any of the device's types, and so do most Metal kernels. The exceptions below come from the macOS
wheels: a Metal kernel's name ends in its types, and a kernel that checks them has a message.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from torchferry import _release
from torchferry.simulator.limit import INTEGERS, SIXTEEN_BIT

_ALL = frozenset({*INTEGERS, *SIXTEEN_BIT, "ComplexHalf"})

# Patterns for the start of an operator's name, and the types that those operators lack.
_LACKING: list[tuple[str, Iterable[str]]] = [
    (
        "linalg_(?!cross|vector_norm|householder)|cholesky|triangular_solve|geqrf|lu_|histogram|bincount|bitwise_|gcd|lcm",
        _ALL,
    ),
    ("fft_", (*INTEGERS, "BFloat16")),
    ("torchvision::", _ALL - {"Half"}),
    (
        "cauchy|exponential|log_normal|normal|uniform|poisson|standard_gamma|sample_dirichlet|dropout|fused_|"
        "c?elu|im2col|col2im|ctc_loss|gelu|hardshrink|hardsigmoid|hardswish|leaky_relu|softshrink|softmax|layer_norm|group_norm|renorm|"
        "hypot|igamma|nextafter|polar|frac|logcumsumexp|mse_loss|grid_sampler|upsample_|linalg_householder",
        INTEGERS,
    ),
    ("logaddexp", INTEGERS),  # its kernels for integers give floats, and the operator asks for integers
    ("batch_norm|softplus|silu|glu|mish|log_sigmoid|log_softmax", ("Long",)),
    ("round", set(INTEGERS) - {"Long"}),
    (
        "abs|neg|mm|bmm|addmm|addbmm|baddbmm|addmv|linalg_cross|geometric|histc|index_reduce|scatter_reduce|"
        "log_softmax|searchsorted|bucketize",
        ("Bool",),
    ),
]
if _release.VERSION >= (2, 14):
    _LACKING += [("log_sigmoid|batch_norm", INTEGERS), ("arange|median|nanmedian", ("Bool",))]
if _release.VERSION >= (2, 16):
    _LACKING += [("silu|huber", INTEGERS)]

_PATTERNS = [(re.compile(rf"_*(?:native_)?(?:{names})"), types) for names, types in _LACKING]


def types_of(operator: str) -> frozenset[str]:
    return _ALL.difference(*(types for pattern, types in _PATTERNS if pattern.match(operator)))
