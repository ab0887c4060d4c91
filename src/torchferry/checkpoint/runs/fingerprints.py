"""Digests by which ranks compare their state without sending it."""

from __future__ import annotations

import hashlib
import pickle
from typing import Any

import numpy as np
import torch

from torchferry.checkpoint.disk import raw
from torchferry.tensors import aliasing, nests


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Fingerprints:
    """Digests any value, so that equal values get equal digests in every process. Each object is read once."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, str]] = {}

    def __call__(self, node: Any) -> str:
        if type(node) in nests.ATOMS:
            return repr(node)
        if id(node) not in self._known:
            self._known[id(node)] = node, "a cycle"
            self._known[id(node)] = node, digest(type(node).__name__, self._contents(node))
        return self._known[id(node)][1]

    def _contents(self, node: Any) -> Any:
        if isinstance(node, torch.Tensor):
            return self._tensor(node)
        if isinstance(node, np.ndarray) and not node.dtype.hasobject:
            return node.dtype.str, node.shape, hashlib.sha256(node.tobytes()).hexdigest()
        if isinstance(node, set | frozenset):  # their order changes from one process to the next
            return sorted(map(self, node))
        if (items := nests.children(node)) is not None:
            return [(self(step), self(value)) for step, value in items]
        try:
            reduced = node.__reduce_ex__(2)
        except (TypeError, pickle.PicklingError):  # a class, a function, or something that saving will refuse
            return getattr(node, "__qualname__", None)
        return reduced if isinstance(reduced, str) else self(reduced[1:3])

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if aliasing.is_lazy(tensor):
            return None
        if aliasing.is_dense(tensor):
            return tensor.dtype, tuple(tensor.shape), raw.with_bytes(tensor, lambda data: hashlib.sha256(data).digest())
        # Sparse, quantized and wrapping tensors reduce to dense ones.
        return self(tensor.dequantize() if tensor.is_quantized else tensor.__reduce_ex__(2)[1])
