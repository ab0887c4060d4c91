"""Copies from MPS into a float64 tensor on the CPU. A Mac would convert on the device, which has no such type."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from torchferry import _release, _torch, tensors
from torchferry._patch import factories, moves
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.missing.dtypes import FLOAT64
from torchferry.fixes.on_cpu import is_on_mps, names_cpu, names_mps, needs_gradient

FLOAT64_COPY = Rule(
    "float64-copy",
    "limit",
    "A tensor that goes from MPS into float64 on the CPU is moved first, and then converted. "
    "torch 2.14 silently copies nothing, and other releases raise.",
    "Call `.cpu()` before the conversion or the assignment.",
    "moved to the CPU first",
)


@fix(
    FLOAT64_COPY,
    when=When("mps", torch=Releases("2.2")),
    issue=197715,
    verified="upstream",
    reproducer="""
    rows = torch.zeros(2, 3, dtype=torch.float64)
    rows[1] = torch.arange(3.0, device='mps')
    assert rows[1].tolist() == [0, 1, 2]
    """,
)
def install(patches: Patches, log: Log) -> None:
    problem = FLOAT64.problem
    if _release.MPS_REFUSES_FLOAT64_COPIES:
        problem = "RuntimeError: Undefined type Double"
    elif _release.MPS_SKIPS_FLOAT64_COPIES:
        problem = "Wrong values, silently: nothing is copied."

    def record(operator: str, gradient: Tensor | None = None) -> None:
        log.record(FLOAT64_COPY, operator, problem=problem)

    def staged(source: Any, operator: str) -> Any:
        if not is_on_mps(source) or not source.numel():
            return source
        record(operator)
        return source.cpu()

    def move_first(move: moves.Move) -> bool:
        source = move.tensor
        if move.dtype is None or move.device is None:
            return False
        if move.dtype in tensors.NARROWED:
            if names_cpu(move.device):
                move.tensor = staged(source, move.operator)
        elif source.dtype in tensors.NARROWED and names_mps(move.device) and needs_gradient(source):
            # Its gradient makes such a copy on the way back.
            move.tensor = source.to(move.dtype)
            if move.tensor.requires_grad:
                move.tensor.register_hook(functools.partial(record, move.operator))
            move.options.pop("non_blocking", None)  # the converted tensor would be freed before the copy had run
        return move.tensor is not source

    def create_from_host(call: factories.Creation) -> None:
        if call.name not in ("tensor", "as_tensor", "asarray"):
            return
        like, device = call.source, call.kwargs.get("device")
        dtype = call.kwargs.get("dtype") or getattr(like, "dtype", None)
        if dtype in tensors.NARROWED and names_cpu(device or getattr(like, "device", None)):
            call.args = tuple(staged(arg, call.operator) for arg in call.args)

    def make_copy(original: Function) -> Function:
        def copy_(target: Tensor, *args: Any, **kwargs: Any) -> Any:
            if args and _is_wide(target):
                args = staged(args[0], "Tensor.copy_"), *args[1:]
            return original(target, *args, **kwargs)

        return copy_

    def make_assign(original: Function) -> Function:
        def assign(target: Tensor, index: Any, source: Any) -> Any:
            if isinstance(source, Tensor) and _is_wide(target) and not _gathers(index):
                source = staged(source, "Tensor.__setitem__")
            return original(target, index, source)

        return assign

    moves.add_handler(patches, move_first, Stage.REPAIR, ["type", "type_as"])
    factories.add_handler(patches, create_from_host, Stage.REPAIR)
    wrap_method(patches, Tensor, "copy_", make_copy)
    wrap_method(patches, Tensor, "__setitem__", make_assign)


def _is_wide(target: Tensor) -> bool:
    return type(target) in _torch.PLAIN_TENSORS and target.dtype in tensors.NARROWED and target.is_cpu


def _gathers(index: Any) -> bool:
    """Return whether an index holds a list or an array. Assigning by one is no copy, and never crosses types."""
    items = index if isinstance(index, tuple) else (index,)
    return any(isinstance(item, list) or getattr(item, "ndim", 0) for item in items)
