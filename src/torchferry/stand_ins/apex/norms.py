"""The fused layer and RMS norms. Unlike torch's, they give a 16-bit result under autocast."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchferry import _release, _torch
from torchferry.stand_ins.apex.optimizer import wide_type
from torchferry.stand_ins.definition import refuse_arguments

Shape = Sequence[int]


def _layer_norm(input: Tensor, weight: Any, bias: Any, shape: Shape, eps: float) -> Tensor:
    wide = wide_type(input)
    weight, bias = (None if tensor is None else tensor.to(wide) for tensor in (weight, bias))
    return functional.layer_norm(input.to(wide), tuple(shape), weight, bias, eps)


def _rms_norm(input: Tensor, weight: Any, shape: Shape, eps: float) -> Tensor:
    if tuple(input.shape[-len(shape) :]) != tuple(shape):
        raise RuntimeError(f"Given normalized_shape={list(shape)}, got input of size {list(input.shape)}")
    values = input.to(wide_type(input))
    normalised = values * (values.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return normalised if weight is None else normalised * weight


def _result_type(leader: Tensor) -> torch.dtype:
    kind = leader.device.type
    if _release.HAS_AUTOCAST_BY_DEVICE_NAME:  # the public functions, which the redirect answers for the script's GPU
        dtype = torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None
    else:
        dtype = _torch.autocast_type("cuda")
    return dtype if dtype and leader.dtype is not torch.float64 else leader.dtype


def fused_layer_norm_affine(
    input: Tensor, weight: Any, bias: Any, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _layer_norm(input, weight, bias, normalized_shape, eps).to(_result_type(input))


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return fused_layer_norm_affine(input, None, None, normalized_shape, eps, memory_efficient)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor, weight: Any, bias: Any, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _layer_norm(input, weight, bias, normalized_shape, eps).to(_result_type(weight))


def fused_rms_norm_affine(
    input: Tensor, weight: Any, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _rms_norm(input, weight, normalized_shape, eps).to(_result_type(input))


def fused_rms_norm(input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False) -> Tensor:
    return fused_rms_norm_affine(input, None, normalized_shape, eps, memory_efficient)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor, weight: Any, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _rms_norm(input, weight, normalized_shape, eps).to(_result_type(weight))


# Megatron and its forks call these autograd functions directly, which autocast does not touch.
class FusedLayerNormAffineFunction:
    @staticmethod
    def apply(
        input: Tensor, weight: Any, bias: Any, shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return _layer_norm(input, weight, bias, shape, eps).to(input.dtype)


class FusedLayerNormAffineMixedDtypesFunction:
    @staticmethod
    def apply(
        input: Tensor, weight: Any, bias: Any, shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return _layer_norm(input, weight, bias, shape, eps).to(weight.dtype)


class FusedLayerNormFunction:
    @staticmethod
    def apply(input: Tensor, shape: Shape, eps: float, memory_efficient: bool = False) -> Tensor:
        return _layer_norm(input, None, None, shape, eps).to(input.dtype)


class FusedRMSNormAffineFunction:
    @staticmethod
    def apply(input: Tensor, weight: Tensor, shape: Shape, eps: float, memory_efficient: bool = False) -> Tensor:
        return _rms_norm(input, weight, shape, eps).to(input.dtype)


class FusedRMSNormAffineMixedDtypesFunction:
    @staticmethod
    def apply(input: Tensor, weight: Tensor, shape: Shape, eps: float, memory_efficient: bool = False) -> Tensor:
        return _rms_norm(input, weight, shape, eps).to(weight.dtype)


class FusedRMSNormFunction:
    @staticmethod
    def apply(input: Tensor, shape: Shape, eps: float, memory_efficient: bool = False) -> Tensor:
        return _rms_norm(input, None, shape, eps).to(input.dtype)


class FastLayerNormFN:
    @staticmethod
    def apply(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, memory_efficient: bool = False) -> Tensor:
        return _layer_norm(x, gamma, beta, gamma.shape, epsilon).to(gamma.dtype)


class _Norm(torch.nn.Module):
    """The norms' base. Like apex's it is no torch.nn.LayerNorm: scripts choose decay and initial values by class."""

    _PARAMETERS = tuple[str, ...]()  # an annotation here would stop TorchScript in torch 1.12

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__()
        is_a_number = isinstance(normalized_shape, numbers.Integral)
        self.normalized_shape = torch.Size([normalized_shape] if is_a_number else normalized_shape)
        self.eps, self.elementwise_affine, self.memory_efficient = eps, elementwise_affine, memory_efficient
        for name in self._PARAMETERS:
            parameter = torch.nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name in self._PARAMETERS if self.elementwise_affine else ():
            torch.nn.init.constant_(getattr(self, name), float(name == "weight"))

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class FusedLayerNorm(_Norm):
    _PARAMETERS = ("weight", "bias")

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return fused_layer_norm_affine(input, self.weight, self.bias, self.normalized_shape, self.eps)
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)  # type: ignore[arg-type]


class FusedRMSNorm(_Norm):
    _PARAMETERS = ("weight",)

    def forward(self, input: Tensor) -> Tensor:
        return fused_rms_norm_affine(input, self.weight, self.normalized_shape, self.eps)


class _Mixed(_Norm):
    """A norm whose result has the weight's type."""

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, *, memory_efficient: bool = False, **kwargs: Any
    ) -> None:
        if not kwargs.pop("elementwise_affine", True):
            raise RuntimeError(f"{type(self).__name__} does not support `elementwise_affine = False`")
        refuse_arguments(f"apex.normalization.{type(self).__name__}", **kwargs)
        super().__init__(normalized_shape, eps, True, memory_efficient)


class MixedFusedLayerNorm(_Mixed, FusedLayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return mixed_dtype_fused_layer_norm_affine(input, self.weight, self.bias, self.normalized_shape, self.eps)


class MixedFusedRMSNorm(_Mixed, FusedRMSNorm):
    def forward(self, input: Tensor) -> Tensor:
        return mixed_dtype_fused_rms_norm_affine(input, self.weight, self.normalized_shape, self.eps)


class FastLayerNorm(_Norm):
    _PARAMETERS = ("weight", "bias")

    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__(hidden_size, eps, True, memory_efficient)
        self.epsilon = eps

    def forward(self, x: Tensor) -> Tensor:
        return mixed_dtype_fused_layer_norm_affine(x, self.weight, self.bias, self.normalized_shape, self.epsilon)
