"""Recurrent layers as cuDNN makes them behave, computed cell by cell."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from torchferry import _torch
from torchferry._patch.kernels import register_kernels
from torchferry._patch.ledger import Patches
from torchferry.simulator.consulting import by_name, tensors_among

_LAYERS = [f"aten::{name}.{form}" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]


def install(patches: Patches) -> None:
    cells = {"aten::_thnn_fused_lstm_cell": _lstm_cell, "aten::_thnn_fused_gru_cell": _gru_cell}
    for key in ("CUDA", "AutogradCUDA"):  # autograd follows the operators inside
        register_kernels(patches, key, cells)
    for key, kernel in (("AutocastCUDA", _in_float16), ("AutogradCUDA", _layer)):
        register_kernels(patches, key, {name: functools.partial(kernel, name) for name in _LAYERS})


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(of_input: Tensor, of_hidden: Tensor, cell: Tensor, input_bias: Any = None, bias: Any = None) -> Any:
    gates = _biased(of_input, input_bias) + _biased(of_hidden, bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates.detach()


def _gru_cell(of_input: Tensor, of_hidden: Tensor, hidden: Tensor, input_bias: Any = None, bias: Any = None) -> Any:
    input_reset, input_update, input_new = _biased(of_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(of_hidden, bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (hidden - new), new.detach().repeat(1, 5)


def _in_float16(operator: str, *args: Any) -> Any:
    """Run a layer under autocast: cuDNN's take float16 whatever the region's type (ATen/cudnn/AutocastRNN.cpp)."""

    def cast(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(cast, value))
        is_eligible = isinstance(value, Tensor) and value.is_cuda and value.dtype in (torch.float32, torch.bfloat16)
        return value.half() if is_eligible else value

    if not torch.backends.cudnn.enabled:
        return _torch.find_operator(operator).decompose(*args)
    with torch.autocast("cuda", enabled=False):
        return _torch.find_operator(operator)(*map(cast, args))


def _layer(operator: str, *args: Any) -> Any:
    """Run a layer with cuDNN's refusals (ATen/native/cudnn/RNN.cpp), such as of a backward pass in evaluation."""

    def refuse(gradients: Any) -> None:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    named = by_name(operator, list(args))
    for key, tensor in tensors_among(named):
        if key in ("params", "hx") and tensor.device != args[0].device:
            kind = "hidden" if key == "hx" else "parameter"
            raise RuntimeError(
                f"Input and {kind} tensors are not at the same device, found input tensor at {args[0].device} and "
                f"{kind} tensor at {tensor.device}"
            )
    is_traced = _torch.is_compiling() or _torch.C._are_functorch_transforms_active()
    if is_traced or not (torch.backends.cudnn.enabled and torch.is_grad_enabled()):
        return _torch.find_operator(operator).decompose(*args)
    results = _torch.find_operator(operator).decompose(*map(_without_second_derivative, args))
    for node in () if named["train"] else filter(None, (result.grad_fn for result in results)):
        node.register_prehook(refuse)
    return results


def _without_second_derivative(value: Any) -> Any:
    def refuse(gradients: Any) -> None:
        raise NotImplementedError(
            "the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards is not supported for CuDNN "
            "RNNs due to limitations in the CuDNN API. To run double backwards, please disable the CuDNN backend "
            "temporarily while running the forward pass of your RNN."
        )

    def guard(gradient: Tensor | None) -> Tensor | None:
        if gradient is not None and gradient.requires_grad and torch.is_grad_enabled():
            guarded: Any = gradient.clone()
            guarded.grad_fn.register_prehook(refuse)
            return guarded
        return gradient

    if isinstance(value, list):
        return list(map(_without_second_derivative, value))
    if isinstance(value, Tensor) and value.requires_grad:
        (value := value.view_as(value)).register_hook(guard)
    return value
