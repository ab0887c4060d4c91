"""The calls by which torch's pickles turn storages into tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchferry.checkpoint.pickling import rebuild
from torchferry.checkpoint.pickling.allowlist import require
from torchferry.checkpoint.pickling.rebuild import Builder, Stored
from torchferry.tensors import nests


class TensorCalls:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self.bare_storages = 0  # those that the pickle has named and no tensor has taken

    def functions(self) -> dict[str, Callable[..., Any]]:
        """Return our stand-in for each of torch's rebuilding functions, by dotted name."""
        # Not an attribute, since that cycle would keep every tensor until the next collection.
        return {
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": self._tensor_of_type,
            "torch._utils._rebuild_sparse_tensor": self._builder.sparse,
            "torch._utils._rebuild_sparse_csr_tensor": self._builder.sparse,
            "torch._utils._rebuild_qtensor": self._quantized,
            "torch._utils._rebuild_meta_tensor_no_storage": _meta_tensor,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": self._builder.from_host,
            "torch._utils._rebuild_device_tensor_from_numpy": lambda data, *rest: self._builder.from_host(
                rebuild.from_numpy(data), *rest
            ),
        }

    def with_real_storages(self, nest: Any) -> Any:
        if not self.bare_storages:
            return nest
        return nests.Rebuilder(lambda leaf: self._builder.bare_storage(leaf) if type(leaf) is Stored else leaf)(nest)

    def _tensor(
        self,
        stored: Stored,
        offset: int,
        size: Any,
        stride: Any,
        requires_grad: bool = False,
        hooks: Any = None,
        bits: Any = None,
    ) -> torch.Tensor:
        return self._tensor_of_type(stored, offset, size, stride, requires_grad, hooks, stored.dtype, bits)

    def _tensor_of_type(
        self,
        stored: Stored,
        offset: int,
        size: Any,
        stride: Any,
        requires_grad: bool,
        hooks: Any,
        dtype: torch.dtype,
        bits: Any = None,
    ) -> torch.Tensor:
        require(type(stored) is Stored and isinstance(size, tuple) and type(stride) is tuple, "tensor")
        require(dtype not in rebuild.QUANTIZED_AS, "tensor")
        self.bare_storages -= 1
        conj, neg = (bool(bits.get("conj")), bool(bits.get("neg"))) if bits else (False, False)
        tensor = self._builder.tensor(stored, dtype, offset, size, stride, conj, neg)
        return tensor.requires_grad_() if requires_grad else tensor

    def _quantized(self, stored: Stored, offset: int, size: Any, stride: Any, scheme: Any, *rest: Any) -> torch.Tensor:
        self.bare_storages -= 1
        return self._builder.quantized(stored, offset, size, stride, scheme)


def _meta_tensor(dtype: torch.dtype, size: Any, stride: Any, requires_grad: bool) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="meta", requires_grad=requires_grad)
