"""The copies between one process's GPUs that `DataParallel` and `torch.cuda.comm` make: torch/csrc/cuda/comm.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def _on(index: int | None) -> torch.device:
    if index is None:
        return torch.device("cuda")
    return torch.device("cuda", index) if index >= 0 else torch.device("cpu")


def _broadcast(tensor: torch.Tensor, devices: Sequence[int]) -> list[torch.Tensor]:
    return [tensor.to(_on(index)) for index in devices]


def _broadcast_coalesced(tensors: Sequence[torch.Tensor], devices: Sequence[int], buffer_size: int) -> Any:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    copies = [[tensor.detach().to(_on(index), copy=True) for tensor in tensors] for index in devices[1:]]
    return [list(tensors), *copies]


def _scatter(tensor: torch.Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any) -> Any:
    chunks = tensor.split_with_sizes(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return [chunk.to(_on(index)) for chunk, index in zip(chunks, devices, strict=False)]


def _scatter_out(tensor: torch.Tensor, outs: Sequence[torch.Tensor], dim: int, streams: Any) -> Any:
    chunks = tensor.split_with_sizes([out.shape[dim] for out in outs], dim)
    return [out.copy_(chunk) for out, chunk in zip(outs, chunks, strict=True)]


def _gather(tensors: Sequence[torch.Tensor], dim: int, destination: int | None) -> torch.Tensor:
    for position, tensor in enumerate(tensors):
        if not tensor.is_cuda:
            raise RuntimeError(
                "Expected all input tensors to be CUDA tensors, "
                f"but tensor at index {position} has device '{tensor.device}'"
            )
    return torch.cat([tensor.to(_on(destination)) for tensor in tensors], dim)


def _sum(tensors: Sequence[torch.Tensor], operation: int) -> torch.Tensor:
    if operation != 0:
        raise NotImplementedError("The simulated GPU's torch.cuda.nccl only sums.")
    return torch.stack([tensor.detach().cpu() for tensor in tensors]).sum(0)


def _copy_to_all(source: torch.Tensor, outs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [out.copy_(source) for out in outs]


def bindings() -> dict[str, Any]:
    return {
        "_broadcast": _broadcast,
        "_broadcast_out": _copy_to_all,
        "_broadcast_coalesced": _broadcast_coalesced,
        "_scatter": _scatter,
        "_scatter_out": _scatter_out,
        "_gather": _gather,
        "_gather_out": lambda tensors, out, dim: out.copy_(_gather(tensors, dim, -1)),
        "_nccl_reduce": lambda tensors, out, root, operation, *_: out.copy_(_sum(tensors, operation)),
        "_nccl_all_reduce": lambda tensors, outs, operation, *_: _copy_to_all(_sum(tensors, operation), outs),
        "_nccl_broadcast": lambda tensors, root, *_: _copy_to_all(tensors[root], tensors),
        "_nccl_version": lambda: 2 << 32 | 28 << 16,
        "_nccl_version_suffix": lambda: b"",
    }
