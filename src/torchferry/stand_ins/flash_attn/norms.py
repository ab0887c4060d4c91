"""Dropout, a residual sum and a layer or RMS norm in one call, computed in float32 as the kernels are."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchferry.stand_ins.definition import refuse_arguments


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    def normalized(weight: Tensor, bias: Tensor | None) -> Tensor:
        weight = weight.float() + 1 if zero_centered_weight else weight.float()
        return _normalized(total, weight, bias, eps, is_rms_norm).to(out_dtype or x.dtype)

    refuse_arguments("layer_norm_fn", out=out is not None, residual_out=residual_out is not None)
    first = x.float() if rowscale is None else x.float() * rowscale.detach().float().reshape(*x.shape[:-1], 1)
    total, mask = _dropped(first, dropout_p)
    second, second_mask = (None, None) if x1 is None else _dropped(x1.float(), dropout_p)
    for term in (second, residual):
        total = total if term is None else total + term.float()
    results: list[Any] = [normalized(weight, bias), *([] if weight1 is None else [normalized(weight1, bias1)])]
    if prenorm:
        dtype = total.dtype if residual_in_fp32 else x.dtype
        results.append(total.to(dtype if residual is None else residual.dtype))
    if return_dropout_mask:
        results += [mask, second_mask]
    return tuple(results) if len(results) > 1 else results[0]


def rms_norm_fn(*args: Any, **kwargs: Any) -> Any:
    """Call `layer_norm_fn` as an RMS norm. It takes the same arguments, without `is_rms_norm`, the fourteenth."""
    later = dict(zip(("return_dropout_mask", "out_dtype", "out", "residual_out"), args[13:], strict=False))
    return layer_norm_fn(*args[:13], **later, **kwargs, is_rms_norm=True)  # type: ignore[misc]


def _dropped(x: Tensor, p: float) -> tuple[Tensor, Tensor | None]:
    if not p:
        return x, None
    factors = F.dropout(torch.ones_like(x), p)
    return x * factors, factors != 0


def _normalized(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, is_rms: bool) -> Tensor:
    if not is_rms:
        return F.layer_norm(x, x.shape[-1:], weight, None if bias is None else bias.float(), eps)
    out = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
    return out if bias is None else out + bias.float()


def _dropout_add_norm(
    is_rms: bool,
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    refuse_arguments("dropout_add_layer_norm", return_dropout_mask=return_dropout_mask)
    x = x0 if layerscale is None else x0.float() * layerscale.float()
    options: dict[str, Any] = {"eps": epsilon, "dropout_p": dropout_p, "rowscale": rowscale, "is_rms_norm": is_rms}
    out, total = layer_norm_fn(
        x, weight, bias, residual, **options, prenorm=True, residual_in_fp32=True, out_dtype=x0.dtype
    )
    if not prenorm:
        return out
    return out, total if residual is not None or residual_in_fp32 else total.to(x0.dtype)


dropout_add_layer_norm = functools.partial(_dropout_add_norm, False)
dropout_add_rms_norm = functools.partial(_dropout_add_norm, True)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return layer_norm_fn(x, weight, bias, eps=epsilon)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return layer_norm_fn(x, weight, None, eps=epsilon, is_rms_norm=True)


class _Norm(torch.nn.Module):
    bias: Any
    zero_centered_weight = False

    def __init__(self, size: int, eps: float, has_bias: bool, device: Any, dtype: Any) -> None:
        super().__init__()
        self.eps, self.weight = eps, torch.nn.Parameter(torch.empty(size, device=device, dtype=dtype))
        self.register_parameter("bias", torch.nn.Parameter(torch.empty_like(self.weight)) if has_bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 0 if self.zero_centered_weight else 1)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)


class RMSNorm(_Norm):
    def __init__(self, hidden_size: int, eps: float = 1e-5, device: Any = None, dtype: Any = None) -> None:
        super().__init__(hidden_size, eps, False, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class TritonRMSNorm(_Norm):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.zero_centered_weight = zero_centered_weight
        super().__init__(hidden_size, eps, False, device, dtype)
        self.drop = torch.nn.Dropout(dropout_p) if dropout_p > 0 else None

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        return rms_norm_fn(
            *(x, self.weight, self.bias, residual),
            eps=self.eps,
            dropout_p=self.drop.p if self.drop is not None and self.training else 0.0,
            prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
            zero_centered_weight=self.zero_centered_weight,
        )


class _DropoutAddNorm(_Norm):
    _is_rms: bool

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(hidden_size, eps, not self._is_rms, device, dtype)
        self.prenorm, self.p, self.residual_in_fp32 = prenorm, p, residual_in_fp32

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:
        given = x0, residual, self.weight, self.bias, self.p if self.training else 0.0, self.eps
        return _dropout_add_norm(self._is_rms, *given, prenorm=self.prenorm, residual_in_fp32=self.residual_in_fp32)


class DropoutAddLayerNorm(_DropoutAddNorm):
    _is_rms = False


class DropoutAddRMSNorm(_DropoutAddNorm):
    _is_rms = True
