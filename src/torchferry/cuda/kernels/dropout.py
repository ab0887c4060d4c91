"""A GPU's dropout, which keeps one byte for each element. The CPU's and MPS's keep a mask of the input's type.

On the CPU its masks come from raw random bits. torch draws a double for each element, which takes ten times as long.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry import _torch
from torchferry._patch.interceptor import Function
from torchferry._patch.kernels import register_kernels
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.kernels import pieces
from torchferry.cuda.kernels.pieces import raw
from torchferry.cuda.target import Target

_LEVELS = 2**16


class Masks:
    """A stream of masks that keep each element with the probability `1 - p`. The same seed repeats it."""

    def __init__(self, seed: int, p: float) -> None:
        self._bits = np.random.SFC64(seed)
        # Rounding at random keeps the rate exact, though each element has only 16 bits.
        self._lowest_kept = math.floor(p * _LEVELS + self._bits.random_raw() / 2**64)

    def next(self, count: int) -> Tensor:
        """Return `count` ones and zeros as bytes, which torch converts four times as fast as bools."""
        drawn = self._bits.random_raw((count + 3) // 4).view(np.uint16)[:count]
        return raw.from_numpy((drawn >= self._lowest_kept).view(np.uint8))


def new_seed() -> Tensor:
    """Draw a seed from the CPU's generator, which holds the GPU's stream while that GPU's operator runs."""
    return raw.empty((), dtype=torch.int64, device="cpu").random_()


def install(patches: Patches, target: Target) -> None:
    def is_for_a_gpu(input: Tensor, p: float, train: bool) -> bool:
        is_dense = input.is_floating_point() and input.layout is torch.strided and input.numel() > 0
        return train and 0 < p < 1 and is_dense and target.is_on_a_gpu() and not _torch.is_compiling()

    def out_of_place(input: Tensor, p: float, train: bool) -> Tensor | None:
        return raw.native_dropout(input, p, True)[0] if is_for_a_gpu(input, p, train) else None

    def in_place(input: Tensor, p: float, train: bool) -> Tensor | None:
        return None if (result := out_of_place(input, p, train)) is None else input.copy_(result)

    key, composite = target.kind.upper(), {"aten::dropout": out_of_place, "aten::dropout_": in_place}
    plain = {"aten::native_dropout": _dropout, "aten::native_dropout_backward": _backward} if key == "CPU" else {}
    levels: dict[str, dict[str, Any]] = {key: {**plain, **composite}, f"Autograd{key}": composite}
    built = {level: {name: _kernel(name, level, ours[name]) for name in ours} for level, ours in levels.items()}
    for level, kernels in built.items():
        register_kernels(patches, level, kernels, with_keyset=True)


def _kernel(name: str, key: str, ours: Function) -> Function:
    native, ours = _torch.kernel_of(name, key), pieces.unfollowed(ours)

    def kernel(keys: Any, *args: Any) -> Any:
        return native(keys, *args) if (result := ours(*args)) is None else result

    return kernel


def _dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor] | None:
    # A graph's replay is on no side.
    if train is False or not (0 < p < 1 and input.is_floating_point()) or sides.running.side is sides.HOST:
        return None
    mask, masks = raw.empty_like(input, dtype=torch.bool), Masks(int(new_seed()), p)
    in_memory_order = mask.view(torch.uint8).as_strided([mask.numel()], [1])
    for part in in_memory_order.split(pieces.PIECE):
        part.copy_(masks.next(len(part)))
    return _masked(input, mask, 1 / (1 - p)), mask


def _backward(gradient: Tensor, mask: Tensor, scale: float) -> Tensor | None:
    is_plain = mask.dtype is torch.bool and gradient.is_floating_point() and gradient.shape == mask.shape
    return _masked(gradient, mask, scale) if is_plain else None


def _masked(input: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Return `input * mask * scale`, rounded once, with no other tensor of that size."""
    result = raw.empty_like(input).copy_(mask.view(torch.uint8))
    return result.mul_(input).mul_(scale)
