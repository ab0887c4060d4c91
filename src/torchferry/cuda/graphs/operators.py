"""What a capture must know of one of the dispatcher's operators: what it writes, and whether CUDA can capture it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchferry import _torch
from torchferry.cuda.graphs.steps import tensors_in

READS_A_VALUE = "it reads a GPU tensor's value on the host"
_SHAPE_VARIES = "a shape in it depends on a GPU tensor's values"

# Batch norm and RReLU write to these, though some of their schemas do not say so.
_WRITTEN_IN_SECRET = ("running_mean", "running_var", "noise")
_ALLOCATORS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_TRANSFERS = ("copy_", "_to_copy", "_foreach_copy_")
# These give a sparse result with as many entries as their argument.
_KEEP_ENTRIES = ("_sparse_coo_tensor_with_dims_and_tensors", "clone", "_to_copy", "mul", "div", "neg")
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm")  # they give the largest gradients
_MASKS = (torch.bool, torch.uint8)


class Operator:
    def __init__(self, overload: Any) -> None:
        schema, tags, tag = overload._schema, overload.tags, _torch.TORCH.Tag
        self.overload = overload
        namespace, _, self.name = schema.name.partition("::")
        self.is_torchs = namespace == "aten"
        self.is_collective = namespace in ("c10d", "_c10d_functional") and self.name != "wait_tensor"
        self.is_a_message = namespace == "c10d" and self.name.startswith(("send", "recv"))
        self.is_random = tag.nondeterministic_seeded in tags
        self.is_transfer = self.is_torchs and self.name in _TRANSFERS
        self.is_literal = schema.name == "aten::lift_fresh"  # how `torch.tensor` announces its result
        self.only_allocates = self.is_torchs and self.name in _ALLOCATORS
        is_product = overload.name() in _PRODUCTS
        self.with_out = overload.overloadpacket.out._op if is_product else None
        self.keeps_entries = self.name in _KEEP_ENTRIES
        self.host_result = "[1]" if self.name == "_pack_padded_sequence" else None  # its batch sizes
        self.returns_nothing = not schema.returns
        is_view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
        is_bookkeeping = namespace in ("profiler", "prim") or self.name in ("_coalesced_", "_unsafe_view")
        self.computes = self.is_literal or not (is_view or is_bookkeeping or tag.inplace_view in tags)
        self._reads_a_value = tag.data_dependent_output in tags or self.name == "_linalg_check_errors"
        self._shape_varies = tag.dynamic_output_shape in tags
        self._names = [argument.name for argument in schema.arguments]
        # Another library's operator may write to anything.
        self._written = [
            argument.name
            for argument in schema.arguments
            if (argument.alias_info and argument.alias_info.is_write)
            or (argument.name in _WRITTEN_IN_SECRET and "backward" not in self.name)
            or not self.is_torchs
        ]

    def is_composite_on(self, device: torch.device) -> bool:
        """Return whether it is only made of other operators there. Inference mode passes such an operator whole."""
        has_kernel = functools.partial(_torch.C._dispatch_has_kernel_for_dispatch_key, self.overload.name())
        is_dispatched = _torch.C._dispatch_has_kernel(self.overload.name())
        return is_dispatched and has_kernel("CompositeImplicitAutograd") and not has_kernel(device.type.upper())

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self._names, args, strict=False)), **kwargs}

    def blocking(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments without `non_blocking`."""
        # A Mac's copies are not ordered with the host's work as a graph's are.
        if not self.is_transfer:
            return args, kwargs
        return args[:2], {name: value for name, value in kwargs.items() if name != "non_blocking"}

    def written(self, given: dict[str, Any]) -> list[torch.Tensor]:
        return tensors_in([given.get(name) for name in self._written])

    def why_forbidden(self, given: dict[str, Any], is_on_gpu: Callable[[torch.Tensor], bool]) -> str:
        """Return why CUDA cannot capture this call, or "" if it can."""
        if self.name in ("index", "index_put", "index_put_", "_index_put_impl_"):
            has_mask = any(index.dtype in _MASKS and is_on_gpu(index) for index in tensors_in(given["indices"]))
            is_a_fill = "values" in given and given["values"].numel() == 1
            return _SHAPE_VARIES if has_mask and not is_a_fill else ""
        if self.name == "_ctc_loss":
            return READS_A_VALUE if any(map(is_on_gpu, tensors_in(given["target_lengths"]))) else ""
        if self._shape_varies and given.get("output_size") is None:
            return _SHAPE_VARIES
        return READS_A_VALUE if self._reads_a_value else ""


describe = functools.cache(Operator)
