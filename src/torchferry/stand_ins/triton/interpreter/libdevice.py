"""The functions of CUDA's libdevice that kernels call, by their symbols."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from torchferry._patch.interceptor import Function
from torchferry.stand_ins.triton.interpreter import NotInterpreted
from torchferry.stand_ins.triton.interpreter.floats import Array

_SAME_IN_NUMPY = """
    floor ceil trunc rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh hypot fmod fabs abs
    copysign signbit isnan isinf ldexp nextafter
"""


def _special(name: str) -> Function:
    return lambda x: getattr(torch.special, name)(torch.from_numpy(x.copy())).numpy()


def _round_half_away(x: Array) -> Array:
    return np.where(np.abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))


def _on_bits(count: Function) -> Function:
    """Return an elementwise function that applies `count` to each value's binary digits."""

    def function(x: Array) -> Array:
        digits = f"0{x.itemsize * 8}b"
        return np.vectorize(lambda bits: count(format(bits, digits)))(x.view(f"u{x.itemsize}"))

    return function


_FUNCTIONS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: _special(name) for name in ("erf", "erfc", "erfcx", "erfinv")},
    "lgamma": _special("gammaln"),
    "normcdf": _special("ndtr"),
    "normcdfinv": _special("ndtri"),
    "cyl_bessel_i0": _special("i0"),
    "cyl_bessel_i1": _special("i1"),
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("nearbyint", "llrint", "float2ll_rn"), np.rint),
    **dict.fromkeys(("round", "llround"), _round_half_away),
    **dict.fromkeys(("finite", "isfinite"), np.isfinite),
    **dict.fromkeys(("fdivide", "fdiv_rn", "ddiv_rn"), np.divide),
    **dict.fromkeys(("fadd_rn", "dadd_rn"), np.add),
    **dict.fromkeys(("fsub_rn", "dsub_rn"), np.subtract),
    **dict.fromkeys(("fmul_rn", "dmul_rn"), np.multiply),
    **dict.fromkeys(("fsqrt_rn", "dsqrt_rn"), np.sqrt),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), np.reciprocal),
    **dict.fromkeys(("rsqrt", "frsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("fma", "fmaf_rn", "fma_rn"), lambda x, y, z: x * y + z),
    **{f"float2int_r{mode}": f for mode, f in zip("nzdu", (np.rint, np.trunc, np.floor, np.ceil), strict=True)},
    **dict.fromkeys(("popc", "popcll"), _on_bits(lambda digits: digits.count("1"))),
    **dict.fromkeys(("clz", "clzll"), _on_bits(lambda digits: len(digits) - len(digits.lstrip("0")))),
    **dict.fromkeys(("ffs", "ffsll"), _on_bits(lambda digits: digits[::-1].find("1") + 1)),
    "llabs": np.abs,
    "scalbn": np.ldexp,
    "exp10": lambda x: 10.0**x,
    "sinpi": lambda x: np.sin(math.pi * x),
    "cospi": lambda x: np.cos(math.pi * x),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "fdim": lambda x, y: np.maximum(x - y, 0),
}
_REINTERPRETS = ("int_as_float", "float_as_int", "uint_as_float", "float_as_uint")


def call(symbol: str, operands: list[Array], result_type: Any) -> Array:
    """Compute a libdevice function in float64, and round once. Its symbol may end in "f" or "d" for its type."""
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if name in _REINTERPRETS:
        return operands[0].view(result_type)
    name = name[:-1] if name not in _FUNCTIONS and name[-1] in "fd" else name
    if name not in _FUNCTIONS:
        raise NotInterpreted(f"The external function {symbol}")
    if name != "nextafter":
        operands = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in operands]
    return _FUNCTIONS[name](*operands).astype(result_type)
