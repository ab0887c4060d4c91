"""16-bit operators on the CPU, computed in float32 and rounded, as a GPU accumulates.

That is tens of times faster on most CPUs, and it supplies the kernels that only CUDA has. A Python kernel also slows
float32 calls of its operator, so none is in place until the script has a 16-bit tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch import factories, moves
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.kernels import register_kernels
from torchferry._patch.ledger import Patches
from torchferry.cuda.target import Target

# A name stands for each of its overloads that has a kernel of its own.
_MATRIX_PRODUCTS = "mm addmm addmm_ bmm baddbmm baddbmm_ addbmm addbmm_ _addmm_activation"
_SLOW = "convolution convolution_backward"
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

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
# With this few rows, the CPU's own kernel is done before the other matrix could be converted.
_FEW_ROWS = 2

_cast = _torch.C._TensorBase.to


class HalfKernels:
    def __init__(self, patches: Patches, target: Target) -> None:
        self._patches, self._target = patches, target
        self._prepared: set[torch.dtype] = set()
        if not target.pretend:
            return
        moves.add_handler(patches, self._on_move, Stage.OBSERVE, ["half", "bfloat16", "type"])
        factories.add_handler(patches, self._on_creation, Stage.OBSERVE)
        wrap_method(patches, _torch.TORCH._utils, "_rebuild_tensor", self._make_rebuild)

    def prepare_for(self, dtype: torch.dtype) -> None:
        if dtype not in _WIDER or dtype in self._prepared or not (_release.CAN_WRAP_KERNELS and self._target.pretend):
            return
        is_first, device = not self._prepared, self._target.device
        self._prepared.add(dtype)
        if dtype is torch.complex32:
            self._register(_MISSING_FOR_COMPLEX, lambda tensors: any(t.dtype is torch.complex32 for t in tensors))
        if not is_first:
            return
        self._register(_MISSING, _has_narrow)
        if _release.HAS_SPARSE_SAMPLED_ADDMM_FOR_HALF:
            self._register("sparse_sampled_addmm", _has_narrow, "SparseCsrCPU")
        self._register(_INEXACT, _are_all_narrow)
        # Built before any is registered, or those for autograd would find ours in place of torch's own.
        levels = [prefix + key for key in {"CPU", device.type.upper()} for prefix in ("", "Autograd")]
        ffts = {level: {name: self._kernel(name, level, _has_narrow) for name in _FFTS} for level in levels}
        for level, kernels in ffts.items():
            register_kernels(self._patches, level, kernels, with_keyset=True)
        if device.type == "cpu":
            able = self._target.capabilities
            native = {torch.float16: able.native_float16, torch.bfloat16: able.native_bfloat16}
            if emulated := {dtype for dtype, is_native in native.items() if not is_native}:
                self._register(_SLOW, functools.partial(_are_all_one_of, emulated))
                self._register(_MATRIX_PRODUCTS, functools.partial(_is_slow_product, emulated))
                self._register(_ATTENTION, lambda tensors: _are_all_one_of(emulated, tensors[:3]))
        for key in {"CPU", device.type.upper()}:  # last, since the kernels above would round their results
            register_kernels(self._patches, key, _products_with_a_result_type())

    def _note(self, dtype: torch.dtype) -> None:
        self._target.types_named.add(dtype)
        self.prepare_for(dtype)

    def _on_move(self, move: moves.Move) -> bool:
        if (dtype := move.dtype or move.tensor.dtype) in _WIDER:
            self._note(dtype)
        return False

    def _on_creation(self, call: factories.Creation) -> None:
        dtype = call.kwargs.get("dtype") or (torch.get_default_dtype() if call.source is None else call.source.dtype)
        if type(dtype) is torch.dtype and dtype in _WIDER:
            self._note(dtype)
        elif call.args and str(getattr(call.args[0], "dtype", "") if call.source is None else "") == "float16":
            self._note(torch.float16)  # a numpy array

    def _make_rebuild(self, original: Function) -> Function:
        def rebuild_tensor(storage: Any, *args: Any) -> Any:
            if storage.dtype in _WIDER:
                self._note(storage.dtype)
            return original(storage, *args)

        return rebuild_tensor

    def _register(self, names: str, should_widen: Callable[[list[torch.Tensor]], bool], key: str = "CPU") -> None:
        having = _torch.operators_with(key) | {"aten::convolution", "aten::convolution_backward"}
        kernels = {name: self._kernel(name, key, should_widen) for name in _torch.overloads_of(names, having)}
        register_kernels(self._patches, key, kernels, with_keyset=True)

    def _kernel(self, name: str, key: str, should_widen: Callable[[list[torch.Tensor]], bool]) -> Function:
        native, schema = _torch.kernel_of(name, key), _torch.find_operator(name)._schema
        written = [(n, a.name) for n, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write]
        is_fft, float32_result = "fft" in name, 1 if name.endswith("attention_for_cpu") else None  # its logsumexp

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            tensors = [value for value in args if isinstance(value, torch.Tensor)]
            if not should_widen(tensors):
                return native(keys, *args, **kwargs)
            narrow = next(tensor.dtype for tensor in tensors if tensor.dtype in _WIDER)
            wide_args, wide_kwargs = list(map(_widened, args)), {k: _widened(v) for k, v in kwargs.items()}
            result = native(keys, *wide_args, **wide_kwargs)
            homes = {}  # of the arguments that the operator writes to, by their widened copies
            for position, argument in written:
                home = args[position] if position < len(args) else kwargs[argument]
                wide = wide_args[position] if position < len(args) else wide_kwargs[argument]
                homes[id(wide)] = (home if home.shape == wide.shape else home.resize_(wide.shape)).copy_(wide)
            if is_fft and narrow is not torch.bfloat16:
                self.prepare_for(torch.complex32)
            results = [
                homes[id(item)] if id(item) in homes else item if position == float32_result else _rounded(item, narrow)
                for position, item in enumerate(result if isinstance(result, tuple) else [result])
            ]
            return tuple(results) if isinstance(result, tuple) else results[0]

        return kernel


def _has_narrow(tensors: list[torch.Tensor]) -> bool:
    return any(tensor.dtype in _WIDER for tensor in tensors)


def _are_all_narrow(tensors: list[torch.Tensor]) -> bool:
    """With float32 weights beside 16-bit input, the CPU's own kernel already sums in float32."""
    return tensors[0].dtype in _WIDER and all(t.dtype is tensors[0].dtype for t in tensors if t.is_floating_point())


def _products_with_a_result_type() -> dict[str, Function]:
    """`torch.mm(a, b, out_dtype=torch.float32)` and its kin, which only CUDA has."""

    def product(plain: Function, *args: Any, **kwargs: Any) -> torch.Tensor:
        return _cast(plain(*map(_widened, args[:-1]), **kwargs), args[-1])

    names = [name for name in ("mm", "bmm", "addmm", "baddbmm") if hasattr(getattr(torch.ops.aten, name), "dtype")]
    return {f"aten::{name}.dtype": functools.partial(product, getattr(torch, name)) for name in names}


def _are_all_one_of(types: set[torch.dtype], tensors: list[torch.Tensor]) -> bool:
    """A call that mixes types goes to the CPU's own kernel, which refuses it as CUDA's does."""
    dtype = tensors[0].dtype
    return dtype in types and all(tensor.dtype is dtype for tensor in tensors)


def _is_slow_product(types: set[torch.dtype], tensors: list[torch.Tensor]) -> bool:
    if not _are_all_one_of(types, tensors):
        return False
    left, right = tensors[-2:]
    return not (left.dim() == right.dim() == 2 and len(left) <= _FEW_ROWS and right.stride(0) == 1)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _cast(value, _WIDER[value.dtype]) if value.dtype in _WIDER else value
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _rounded(result: Any, narrow: torch.dtype) -> Any:
    """bfloat16 has no complex type, so such a result stays complex64."""
    if result is None:
        return None
    if result.dtype is torch.complex64 and narrow is not torch.bfloat16:
        return _cast(result, torch.complex32)
    if result.dtype is torch.float32:
        return _cast(result, torch.float16 if narrow is torch.complex32 else narrow)
    return result
