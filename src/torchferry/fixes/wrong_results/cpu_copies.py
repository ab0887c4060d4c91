"""Copies from MPS to the CPU that also change the type, or that go from one view with gaps to another."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchferry import _release, _torch, tensors
from torchferry._patch import moves
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.on_cpu import is_on_mps, names_cpu

CPU_COPIES = Rule(
    "cpu-copies",
    "hazard",
    "A copy to the CPU that changes the type, or is between views with the same gaps, is made in two steps.",
    "Call `.cpu()` first, or upgrade to torch 2.14.",
    "copied to the CPU first",
    "The wrong elements are silently copied, and those between them are overwritten.",
)


@fix(
    CPU_COPIES,
    when=When("mps", torch=Releases("2.9", before="2.14")),
    issue=189563,
    verified="upstream",
    reproducer="""
    source = torch.arange(8.0, device='mps')
    torch.zeros(10, dtype=torch.float16)[2:].copy_(source)
    assert source.tolist() == list(range(8))
    assert torch.zeros(8)[::2].copy_(source[::2]).tolist() == [0, 2, 4, 6]
    """,
)
def install(patches: Patches, log: Log) -> None:
    def move_first(move: moves.Move) -> bool:
        source = move.tensor
        is_cast = move.dtype is not None and names_cpu(move.device) and _is_plain_on_mps(source)
        if is_cast and _is_dense(source) and (problem := _casting_fault(source, move.dtype)):
            log.record(CPU_COPIES, move.operator, problem=problem)
            move.tensor = source.cpu()
            return True
        return False

    def staged(target: Tensor, source: Tensor, operator: str) -> Tensor:
        # With other strides, torch goes by way of a new tensor itself.
        if target.stride() != source.stride() or target.shape != source.shape:
            return source
        if problem := _casting_fault(source, target.dtype) if _is_dense(source) else CPU_COPIES.problem:
            log.record(CPU_COPIES, operator, problem=problem)
            return source.contiguous().cpu()
        return source

    def is_download(target: Tensor, source: Any) -> bool:
        return _is_plain_on_mps(source) and type(target) in _torch.PLAIN_TENSORS and target.is_cpu

    def make_copy(original: Function) -> Function:
        def copy_(target: Tensor, *args: Any, **kwargs: Any) -> Any:
            if args and is_download(target, args[0]):
                args = staged(target, args[0], "Tensor.copy_"), *args[1:]
            return original(target, *args, **kwargs)

        return copy_

    def make_assign(original: Function) -> Function:
        def assign(target: Tensor, index: Any, source: Any) -> Any:
            if is_download(target, source) and _selects_a_view(index):
                source = staged(target.detach()[index], source, "Tensor.__setitem__")
            return original(target, index, source)

        return assign

    moves.add_handler(patches, move_first, Stage.REPAIR, ["type", "type_as"])
    wrap_method(patches, Tensor, "copy_", make_copy)
    wrap_method(patches, Tensor, "__setitem__", make_assign)


def _casting_fault(source: Tensor, dtype: Any) -> str:
    """Describe what silently goes wrong in a cast on the way to the CPU, or return "". MPS refuses types it lacks."""
    if dtype is source.dtype or dtype in tensors.NARROWED or not source.numel():
        return ""
    if source.storage_offset() and _release.MPS_CASTS_IGNORE_OFFSETS:
        return "Wrong values, silently: the cast reads a view from the wrong address."
    if dtype.itemsize <= source.dtype.itemsize:
        return "The cast can silently overwrite the tensor on MPS, depending on the address of the copy."
    return ""


def _is_plain_on_mps(value: Any) -> bool:
    return type(value) in _torch.PLAIN_TENSORS and is_on_mps(value) and value.layout is torch.strided


def _is_dense(tensor: Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def _selects_a_view(index: Any) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    return all(item is None or item is ... or type(item) in (int, slice) for item in items)
