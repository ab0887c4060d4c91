"""Keeping a script working after its autocast type was replaced.

The script's explicit 16-bit tensors then meet results of another type, in operators that autocast leaves alone.
"""

from __future__ import annotations

from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch import moves
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.kernels import register_kernels
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.target import Target

_SIXTEEN_BIT = (torch.float16, torch.bfloat16)

# The argument whose type the others take: the one that is written to, or the weight.
_FOLLOW_ARGUMENT = {
    **dict.fromkeys(("index_put_", "index_add_", "index_add", "index_copy_", "index_copy", "scatter_.src"), 0),
    **dict.fromkeys(
        ("scatter.src", "scatter_add_", "masked_scatter_", "masked_scatter", "lerp_.Scalar", "lerp.Scalar"), 0
    ),
    **dict.fromkeys(("batch_norm", "instance_norm"), 1),
}


def install(patches: Patches, target: Target, replacement: torch.dtype, first: bool) -> None:
    if replacement is torch.bfloat16:
        _keep_numpy_working(patches, target)
    if first and _release.AUTOCASTS_CPU_TO_ANY_TYPE:
        key = f"Autocast{target.device.type.upper()}"
        # These promote their inputs by themselves, while autocast's kernel rejects a third type.
        kernels: dict[str, Any] = dict.fromkeys(("aten::cat", "aten::stack"), torch.library.fallthrough_kernel)
        kernels.update({f"aten::{name}": _aligning(f"aten::{name}", at, key) for name, at in _FOLLOW_ARGUMENT.items()})
        register_kernels(patches, key, kernels)


def _keep_numpy_working(patches: Patches, target: Target) -> None:
    """Make bfloat16 results reach the host as float32, since numpy has no such type."""

    def widen(move: moves.Move) -> bool:
        names_the_host = sides.named_by(move.device) is sides.HOST
        is_result = move.dtype is None and move.tensor.dtype is torch.bfloat16 and sides.is_gpu(sides.of(move.tensor))
        if names_the_host and is_result:
            move.dtype = torch.float32
        return names_the_host and is_result

    def make_numpy(original: Function) -> Function:
        def numpy(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensor.dtype is not torch.bfloat16:
                return original(tensor, *args, **kwargs)
            array = original(tensor.float(), *args, **kwargs)
            array.flags.writeable = kwargs.get("force", False)  # a write would not reach the tensor
            return array

        return numpy

    if torch.bfloat16 not in target.types_named:  # the script's own bfloat16 tensors must keep their type
        moves.add_handler(patches, widen, Stage.REDIRECT, ["cpu"])
    wrap_method(patches, torch.Tensor, "numpy", make_numpy)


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
