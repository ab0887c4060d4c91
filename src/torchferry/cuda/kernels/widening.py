"""16-bit operators that the CPU lacks or would sum in 16 bits, computed in float32 and rounded as a GPU does."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchferry import _release, _torch
from torchferry._patch.interceptor import Function
from torchferry._patch.kernels import register_kernels
from torchferry._patch.ledger import Patches
from torchferry.cuda.kernels import in_pieces, pieces
from torchferry.cuda.kernels.pieces import WIDER, cast, widened

# A name stands for each of its overloads that has a kernel of its own.
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward"
# The CPU sums these in 16 bits, so that a large batch gives inf, or a gradient stops growing at 256.
_INEXACT = """
    nll_loss_forward nll_loss2d_forward embedding_dense_backward _embedding_bag_dense_backward
    native_layer_norm_backward native_group_norm_backward
"""
# What OpInfo lists for CUDA and not for the CPU, in float16 or bfloat16.
_MISSING = """
    avg_pool3d avg_pool3d_backward _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa
    _upsample_bicubic2d_aa_backward multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_forward
    multilabel_margin_loss_backward rrelu_with_noise rrelu_with_noise_ polygamma trace _fft_r2c _fft_c2r _fft_c2c
"""
# The same in complex32, which only the FFT of a float16 tensor is likely to make. Not `div`: a Python
# kernel cannot hand a plain number back to it.
_MISSING_FOR_COMPLEX = """
    acos acosh angle asin asinh atan atanh cos cosh exp lerp log logaddexp nansum pow prod rsqrt sigmoid sin
    sinh sqrt sum tan tanh sigmoid_backward tanh_backward
"""
# These refuse 16-bit input before they reach a kernel, on every device but CUDA.
_FFTS = [f"aten::fft_{kind}fft{axes}" for kind in ("", "i", "r", "ir", "h", "ih") for axes in ("", "2", "n")]

Choice = Callable[[list[Tensor]], bool]


def install(patches: Patches, device_type: str, emulated: set[torch.dtype], on_complex: Callable[[], object]) -> None:
    """`emulated` holds the types that the CPU is slow in. `on_complex` is called when an FFT has made complex32."""
    _register(patches, _MISSING, _has_narrow, on_complex)
    if _release.HAS_SPARSE_SAMPLED_ADDMM_FOR_HALF:
        _register(patches, "sparse_sampled_addmm", _has_narrow, on_complex, "SparseCsrCPU")
    _register(patches, _INEXACT, _are_all_narrow, on_complex)
    # Built before any is registered, or those for autograd would find ours in place of torch's own.
    levels = [prefix + key for key in {"CPU", device_type.upper()} for prefix in ("", "Autograd")]
    ffts = {level: {name: _kernel(name, level, _has_narrow, on_complex) for name in _FFTS} for level in levels}
    for level, kernels in ffts.items():
        register_kernels(patches, level, kernels, with_keyset=True)
    if emulated:
        _register(patches, _ATTENTION, lambda tensors: _are_all_one_of(emulated, tensors[:3]), on_complex)


def install_for_complex(patches: Patches) -> None:
    _register(patches, _MISSING_FOR_COMPLEX, lambda tensors: any(t.dtype is torch.complex32 for t in tensors), bool)


def _register(patches: Patches, names: str, should_widen: Choice, on_complex: Function, key: str = "CPU") -> None:
    overloads = _torch.overloads_of(names, _torch.operators_with(key))
    kernels = {name: _kernel(name, key, should_widen, on_complex) for name in overloads}
    register_kernels(patches, key, kernels, with_keyset=True)


def _kernel(name: str, key: str, should_widen: Choice, on_complex: Function) -> Function:
    native, schema = _torch.kernel_of(name, key), _torch.find_operator(name)._schema
    written = [(n, a.name) for n, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write]
    is_fft, float32_result = "fft" in name, 1 if name.endswith("attention_for_cpu") else None  # its logsumexp
    cut_up = in_pieces.KERNELS.get(name.removeprefix("aten::"))

    def in_one_piece(keys: Any, *args: Any, **kwargs: Any) -> Any:
        narrow = next(each.dtype for each in args if isinstance(each, Tensor) and each.dtype in WIDER)
        wide_args, wide_kwargs = list(map(widened, args)), {k: widened(v) for k, v in kwargs.items()}
        result = native(keys, *wide_args, **wide_kwargs)
        homes = {}  # of the arguments that the operator writes to, by their widened copies
        for position, argument in written:
            home = args[position] if position < len(args) else kwargs[argument]
            wide = wide_args[position] if position < len(args) else wide_kwargs[argument]
            homes[id(wide)] = (home if home.shape == wide.shape else home.resize_(wide.shape)).copy_(wide)
        if is_fft and narrow is not torch.bfloat16:
            on_complex()
        results = [
            homes[id(item)] if id(item) in homes else item if position == float32_result else _rounded(item, narrow)
            for position, item in enumerate(result if isinstance(result, tuple) else [result])
        ]
        return tuple(results) if isinstance(result, tuple) else results[0]

    @pieces.unfollowed
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not should_widen([value for value in args if isinstance(value, Tensor)]):
            return native(keys, *args, **kwargs)
        widening = functools.partial(in_one_piece, keys)
        result = cut_up and cut_up(widening, functools.partial(native, keys), *args, **kwargs)
        return widening(*args, **kwargs) if result is None else result

    return kernel


def _has_narrow(tensors: list[Tensor]) -> bool:
    return any(tensor.dtype in WIDER for tensor in tensors)


def _are_all_narrow(tensors: list[Tensor]) -> bool:
    """With float32 weights beside 16-bit input, the CPU's own kernel already sums in float32."""
    return tensors[0].dtype in WIDER and all(t.dtype is tensors[0].dtype for t in tensors if t.is_floating_point())


def _are_all_one_of(types: set[torch.dtype], tensors: list[Tensor]) -> bool:
    """A call that mixes types goes to the CPU's own kernel, which refuses it as CUDA's does."""
    dtype = tensors[0].dtype
    return dtype in types and all(tensor.dtype is dtype for tensor in tensors)


def _rounded(result: Any, narrow: torch.dtype) -> Any:
    """bfloat16 has no complex type, so such a result stays complex64."""
    if result is None:
        return None
    if result.dtype is torch.complex64 and narrow is not torch.bfloat16:
        return cast(result, torch.complex32)
    if result.dtype is torch.float32:
        return cast(result, torch.float16 if narrow is torch.complex32 else narrow)
    return result
