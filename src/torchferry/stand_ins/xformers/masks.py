"""The classes that describe an attention mask without holding it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchferry.stand_ins.attention import packed
from torchferry.stand_ins.attention.dense import Band
from torchferry.stand_ins.definition import refusal

M = TypeVar("M", bound="BlockDiagonalMask")


class AttentionBias:
    """The masks' base. A script's own subclass defines `materialize`."""

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        raise NotImplementedError


class Banded(AttentionBias):
    """The masks that need not be materialized."""

    band = Band()

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Return the mask itself, which holds nothing that the attention reads on the device."""
        return self

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        queries, keys = shape[-2:]
        mask = torch.full((queries, keys), -math.inf, dtype=dtype, device=device)
        for (top, rows), (left, columns) in self._blocks(queries, keys):
            positions = torch.arange(rows, device=device)[:, None] + self.band.shift(rows, columns)
            allowed = self.band.allows(positions, torch.arange(columns, device=device))
            mask[top : top + rows, left : left + columns].masked_fill_(allowed, 0)
        return mask.expand(shape).clone()

    def _blocks(self, queries: int, keys: int) -> Iterable[Any]:
        return [((0, queries), (0, keys))]


def _causal_window(window_size: int, from_top_left: bool) -> Band:
    if window_size <= 0:
        raise ValueError(f"Expected `window_size > 0`, but window_size={window_size}")
    return Band(window_size - 1, 0, from_top_left)


class LowerTriangularMask(Banded):
    band = Band(right=0, from_top_left=True)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Ignore the shape and device that early releases took, which only sized their `to_tensor`."""

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def to(self, *args: Any, **kwargs: Any) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(self._bias.to(*args, **kwargs))

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias


class LowerTriangularFromBottomRightMask(Banded):
    band = Band(right=0)

    def make_local_attention(self, window_size: int) -> LowerTriangularFromBottomRightLocalAttentionMask:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    def __init__(self, _window_size: int) -> None:
        self._window_size, self.band = _window_size, _causal_window(_window_size, from_top_left=False)


class LocalAttentionFromBottomRightMask(Banded):
    def __init__(self, window_left: int, window_right: int) -> None:
        if min(window_left, window_right) < 0:
            raise ValueError(f"the windows must not be negative, and are {window_left} and {window_right}")
        self.window_left, self.window_right, self.band = window_left, window_right, Band(window_left, window_right)


@dataclass
class SeqLenInfo:
    seqstart_py: list[int]
    seqlen_py: list[int]  # each may be less than its room
    device: Any = None

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Any = None) -> SeqLenInfo:
        lengths = [int(length) for length in seqlens]
        return cls([0, *itertools.accumulate(lengths)], lengths, device)

    @property
    def seqstart(self) -> Tensor:
        return torch.tensor(self.seqstart_py, dtype=torch.int32, device=self.device or "cuda")

    @property
    def seqlen(self) -> Tensor:
        """Refuse this tensor: decoders write to it, which the attention here would not see."""
        raise refusal("xformers.ops.fmha.attn_bias", "The tensor `seqlen`", "Make a new mask with `from_seqlens`.")

    @property
    def max_seqlen(self) -> int:
        return max(self.seqlen_py)

    @property
    def min_seqlen(self) -> int:
        return min(self.seqlen_py)

    @property
    def spans(self) -> packed.Spans:
        return packed.spans_of(self.seqstart_py, self.seqlen_py)

    def intervals(self) -> Iterable[tuple[int, int]]:
        return ((start, start + length) for start, length in self.spans)

    def to(self, device: Any) -> SeqLenInfo:
        return SeqLenInfo(self.seqstart_py, self.seqlen_py, device)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        if x.shape[:2] != (1, self.seqstart_py[-1]):
            raise ValueError(f"expected a tensor of shape (1, {self.seqstart_py[-1]}, ...), not {tuple(x.shape)}")
        sizes = [1] * len(self.seqlen_py) if batch_sizes is None else batch_sizes
        cuts = [self.seqstart_py[sequence] for sequence in (0, *itertools.accumulate(sizes))]
        pieces = x.split([end - start for start, end in itertools.pairwise(cuts)], dim=1)
        return [piece.reshape(size, -1, *x.shape[2:]) for size, piece in zip(sizes, pieces, strict=True)]


class Blocks(Banded):
    """A mask in which each sequence of queries sees only its own keys, through the band."""

    def __init__(self, q_seqinfo: SeqLenInfo, k_seqinfo: SeqLenInfo) -> None:
        self.q_seqinfo, self.k_seqinfo = q_seqinfo, k_seqinfo

    def check_size(self, queries: int, keys: int) -> None:
        expected = self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]
        if (queries, keys) != expected:
            raise ValueError(f"the mask is for {expected[0]} queries and {expected[1]} keys, not {queries} and {keys}")

    def _blocks(self, queries: int, keys: int) -> Iterable[Any]:
        self.check_size(queries, keys)
        return zip(self.q_seqinfo.spans, self.k_seqinfo.spans, strict=True)


class BlockDiagonalMask(Blocks):
    def __init__(self, q_seqinfo: SeqLenInfo, k_seqinfo: SeqLenInfo, _batch_sizes: Sequence[int] | None = None) -> None:
        super().__init__(q_seqinfo, k_seqinfo)
        self._batch_sizes = _batch_sizes

    @classmethod
    def from_seqlens(
        cls: type[M], q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> M:
        queries = SeqLenInfo.from_seqlens(q_seqlen, device=device)
        return cls(queries, queries if kv_seqlen is None else SeqLenInfo.from_seqlens(kv_seqlen, device=device))

    @classmethod
    def from_tensor_list(cls: type[M], tensors: Sequence[Tensor]) -> tuple[M, Tensor]:
        return cls.from_tensor_lists_qkv(tensors, tensors)[:2]

    @classmethod
    def from_tensor_lists_qkv(
        cls: type[M],
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[M, Tensor, Tensor, Tensor | None]:
        def lengths(tensors: Sequence[Tensor]) -> list[int]:
            return [tensor.shape[1] for tensor in tensors for _ in range(len(tensor))]

        def joined(tensors: Sequence[Tensor]) -> Tensor:
            return torch.cat([tensor.flatten(0, 1) for tensor in tensors])[None]

        mask = cls.from_seqlens(lengths(tensors_q), lengths(tensors_k))
        mask._batch_sizes = [len(tensor) for tensor in tensors_q]
        return mask, joined(tensors_q), joined(tensors_k), None if tensors_v is None else joined(tensors_v)

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def make_causal(self) -> BlockDiagonalMask:
        return BlockDiagonalCausalMask(*self._parts())

    def make_causal_from_bottomright(self) -> BlockDiagonalMask:
        return BlockDiagonalCausalFromBottomRightMask(*self._parts())

    def make_local_attention(self, window_size: int) -> BlockDiagonalMask:
        return BlockDiagonalCausalLocalAttentionMask(*self._parts(), _window_size=window_size)

    def make_local_attention_from_bottomright(self, window_size: int) -> BlockDiagonalMask:
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*self._parts(), _window_size=window_size)

    def _parts(self) -> tuple[SeqLenInfo, SeqLenInfo, Sequence[int] | None]:
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes


class BlockDiagonalCausalMask(BlockDiagonalMask):
    band = Band(right=0, from_top_left=True)


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    band = Band(right=0)


class _Windowed(BlockDiagonalMask):
    def __init__(self, *args: Any, _window_size: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._window_size, self.band = _window_size, _causal_window(_window_size, self.band.from_top_left)


class BlockDiagonalCausalLocalAttentionMask(_Windowed, BlockDiagonalCausalMask):
    pass


class BlockDiagonalCausalLocalAttentionFromBottomRightMask(_Windowed, BlockDiagonalCausalFromBottomRightMask):
    pass


class BlockDiagonalPaddedKeysMask(Blocks):
    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,  # xformers no longer reads it either
        *,
        device: Any = None,
    ) -> BlockDiagonalPaddedKeysMask:
        keys = SeqLenInfo([n * kv_padding for n in range(len(kv_seqlen) + 1)], list(map(int, kv_seqlen)), device)
        return cls(SeqLenInfo.from_seqlens(q_seqlen, device=device), keys)


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    band = Band(right=0)
