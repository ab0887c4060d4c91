"""CUDA's autocast table, on the real device: which operators run in the region's type, and which in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch.interceptor import Function
from torchferry._patch.kernels import register_kernels
from torchferry._patch.ledger import Patches
from torchferry.cuda.kernels import losses
from torchferry.cuda.precision import autocast_state
from torchferry.tensors import nests

# From aten/src/ATen/autocast_mode.h. A name counts in the overloads that this torch autocasts on CUDA.
_IN_THE_REGIONS_TYPE = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu
    addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
"""
_IN_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus layer_norm
    native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
    margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d upsample_nearest2d
    upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa
    prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum norm
"""
_IN_THE_WIDEST_TYPE = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
# CUDA leaves these alone, while the CPU's or MPS's table casts them. Where CUDA refuses 16-bit input, as in linear
# algebra, the real device's cast to float32 is kept.
_NOT_CAST = """
    cat stack index_copy trace batch_norm grid_sampler_2d grid_sampler_3d reflection_pad1d reflection_pad2d
    replication_pad1d replication_pad2d replication_pad3d avg_pool3d max_pool3d adaptive_avg_pool3d adaptive_max_pool3d
    fractional_max_pool2d fractional_max_pool3d max_unpool2d max_unpool3d
"""
# On CUDA, cuDNN's own operator is cast in their place.
_RECURRENT = [f"aten::{cell}.{form}" for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]

_CAST_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_cast = _torch.C._TensorBase.to

ChooseType = Callable[[list[torch.dtype]], torch.dtype]


class CudaTable:
    """Autocast kernels for the real device. On the CPU, the host's own regions still get torch's."""

    def __init__(self, patches: Patches, device_type: str) -> None:
        self._patches, self._kind = patches, device_type
        self._key = f"Autocast{device_type.upper()}"
        self._on_cuda, self._on_device = _torch.operators_with("AutocastCUDA"), _torch.operators_with(self._key)
        products = _torch.overloads_of(_IN_THE_REGIONS_TYPE, self._on_cuda - self._on_device) + _RECURRENT * (
            device_type == "cpu"
        )
        self._register(products, self._regions_type)
        self._register(_torch.overloads_of(_IN_FLOAT32, self._on_cuda), lambda types: torch.float32)
        self._register(
            _torch.overloads_of(_IN_THE_WIDEST_TYPE, self._on_cuda),
            lambda types: functools.reduce(torch.promote_types, types),
        )
        self._register(_torch.overloads_of("cross_entropy_loss", self._on_device) * _release.CAN_WRAP_KERNELS, None)
        passing = dict.fromkeys(_torch.overloads_of(_NOT_CAST, self._on_device), torch.library.fallthrough_kernel)
        register_kernels(patches, self._key, passing)

    def _regions_type(self, types: list[torch.dtype]) -> torch.dtype:
        return _torch.autocast_state(self._kind)[1]

    def _register(self, names: list[str], choose_type: ChooseType | None) -> None:
        kernels = {name: self._kernel(name, choose_type) for name in names}
        if _release.CAN_WRAP_KERNELS:
            register_kernels(self._patches, self._key, kernels, with_keyset=True)
        else:
            register_kernels(self._patches, self._key, {n: functools.partial(k, None) for n, k in kernels.items()})

    def _kernel(self, name: str, choose_type: ChooseType | None) -> Function:
        """Without `choose_type`, only the operators that it is made of are cast."""
        operator = _torch.find_operator(name)
        native = _torch.kernel_of(name, self._key) if name in self._on_device and _release.CAN_WRAP_KERNELS else None
        autocast = _torch.C.DispatchKeySet(_torch.C._dispatch_key_parse(self._key))
        is_nll_loss = name in ("aten::nll_loss", "aten::nll_loss2d")

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            in_host_region = self._kind == "cpu" and not (autocast_state.is_on_loan() or _torch.is_compiling())
            if in_host_region and native:
                return native(keys, *args, **kwargs)
            if choose_type is None:
                return operator.decompose(*args, **kwargs)
            tensors = [] if in_host_region else nests.operands([*args, *kwargs.values()])
            types = [tensor.dtype for tensor in tensors if self._is_cast(tensor)]
            with _torch.C._ExcludeDispatchKeyGuard(autocast):
                if is_nll_loss and types and losses.is_worth_picking(args[0], args[2] if len(args) > 2 else None):
                    return losses.of_picked_scores(operator, *args)[0]
                if types and not any(type(v) is torch.dtype for v in (*args, *kwargs.values())):
                    cast = functools.partial(self._cast, choose_type(types))
                    args, kwargs = tuple(map(cast, args)), {key: cast(value) for key, value in kwargs.items()}
                return operator(*args, **kwargs)

        return kernel

    def _is_cast(self, tensor: torch.Tensor) -> bool:
        return tensor.dtype in _CAST_TYPES and tensor.is_cpu == (self._kind == "cpu")

    def _cast(self, dtype: torch.dtype, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._cast(dtype, item) for item in value]
        needs_cast = isinstance(value, torch.Tensor) and value.dtype is not dtype and self._is_cast(value)
        return _cast(value, dtype) if needs_cast else value
