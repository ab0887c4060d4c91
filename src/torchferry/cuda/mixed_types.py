"""Keeping a script working after its autocast type was replaced.

The script's explicit 16-bit tensors then meet results of another type, in operators that autocast leaves alone.
"""

from __future__ import annotations

from typing import Any

import torch

from torchferry import _torch
from torchferry._patch import interceptor
from torchferry._patch.interceptor import Function
from torchferry._patch.kernels import register_kernels
from torchferry._patch.ledger import Patches

_SIXTEEN_BIT = (torch.float16, torch.bfloat16)

# The argument whose type the others take: the one that is written to, or the weight.
_FOLLOW_ARGUMENT = {
    **dict.fromkeys(("index_put_", "index_put", "index_add_", "index_add", "index_copy_", "index_copy"), 0),
    **dict.fromkeys(("scatter_.src", "scatter.src", "scatter_add_", "scatter_add", "masked_scatter_"), 0),
    **dict.fromkeys(("masked_scatter", "lerp_.Scalar", "lerp.Scalar", "mv", "dot", "addmv", "bilinear"), 0),
}
_NORM_WEIGHT = {"layer_norm": 2, "group_norm": 2, "batch_norm": 1, "instance_norm": 1}


def install(patches: Patches, device_type: str, replacement: torch.dtype, first: bool) -> None:
    if replacement is torch.bfloat16:
        interceptor.wrap_method(patches, torch.Tensor, "numpy", _make_numpy)
    if first and _torch.VERSION >= (2, 2):
        key = f"Autocast{device_type.upper()}"
        # These promote their inputs by themselves, while autocast's kernel rejects a third type.
        kernels: dict[str, Any] = dict.fromkeys(("aten::cat", "aten::stack"), torch.library.fallthrough_kernel)
        for name, anchor in {**_FOLLOW_ARGUMENT, **_NORM_WEIGHT}.items():
            if device_type == "cpu" or not _torch.has_kernel(f"aten::{name}", key):
                kernels[f"aten::{name}"] = _aligning(f"aten::{name}", anchor, key)
        register_kernels(patches, key, kernels)


def _make_numpy(original: Function) -> Function:
    def numpy(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return original(tensor.float() if tensor.dtype is torch.bfloat16 else tensor, *args, **kwargs)

    return numpy


def _aligning(name: str, anchor: int, key: str) -> Function:
    operator = _torch.find_operator(name)
    autocast_key = _torch.C.DispatchKeySet(_torch.C._dispatch_key_parse(key))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        leader = args[anchor] if anchor < len(args) else None
        # A norm takes 16-bit input with float32 weights as it is.
        if leader is not None and leader.dtype in (_SIXTEEN_BIT if anchor else (*_SIXTEEN_BIT, torch.float32)):
            dtype = leader.dtype
            args = tuple(
                arg.to(dtype)
                if isinstance(arg, torch.Tensor) and arg.dtype is not dtype and arg.is_floating_point()
                else arg
                for arg in args
            )
        with _torch.C._ExcludeDispatchKeyGuard(autocast_key):
            return operator(*args, **kwargs)

    return kernel
