"""Copies between the CPU and MPS that read the wrong memory: those that do not block, and strided uploads."""

from __future__ import annotations

from typing import Any

import torch

from torchferry._patch import moves
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.on_cpu import is_on_mps, names_mps


def _uploads(move: moves.Move) -> bool:
    return names_mps(move.device) and move.tensor.device.type == "cpu"


def _downloads(move: moves.Move) -> bool:
    return is_on_mps(move.tensor) and move.device is not None and not names_mps(move.device)


NON_BLOCKING = Rule(
    "non-blocking",
    "hazard",
    "Copies to and from MPS are made blocking, since they can read freed memory, or be read before they land.",
    "Pass `non_blocking=True` only on CUDA.",
    "made the copy blocking",
    "Wrong values, silently, if the CPU tensor is freed or changed before the copy has run.",
)
_READ_TOO_EARLY = "Wrong values, silently, if the CPU tensor is read before the copy has run. CUDA waits for this one."


@fix(
    NON_BLOCKING,
    when=When("mps", torch=Releases("1.12")),
    issue=189690,
    verified="upstream",
    reproducer="""
    moved = [torch.full((4,), float(n)).to('mps', non_blocking=True) for n in range(50)]
    assert torch.stack(moved)[:, 0].tolist() == list(range(50))
    """,
)
def install_blocking_copies(patches: Patches, log: Log) -> None:
    def block(move: moves.Move) -> bool:
        if not (move.options and move.options.get("non_blocking") and (_uploads(move) or _downloads(move))):
            return False
        # CUDA does not wait for such a download either, so a script that is right there waits itself.
        log.record(NON_BLOCKING, "Tensor.to(non_blocking=True)", problem=None if _uploads(move) else "")
        move.options["non_blocking"] = False
        return True

    def make_copy(original: Function) -> Function:
        def copy_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if args[1] if len(args) > 1 else kwargs.get("non_blocking"):
                source = args[0] if args else kwargs.get("other", kwargs.get("src"))
                if is_on_mps(tensor) != is_on_mps(source):
                    problem = None if is_on_mps(tensor) else "" if tensor.is_pinned() else _READ_TOO_EARLY
                    log.record(NON_BLOCKING, "Tensor.copy_(non_blocking=True)", problem=problem)
                    return original(tensor, source)
            return original(tensor, *args, **kwargs)

        return copy_

    moves.add_handler(patches, block, Stage.REPAIR)
    wrap_method(patches, torch.Tensor, "copy_", make_copy)


STRIDED_COPIES = Rule(
    "strided-copies",
    "hazard",
    "Tensors are made contiguous before they are copied to MPS.",
    "Call `.contiguous()` first.",
    "made the tensor contiguous first",
    "Wrong values, silently, when a tensor that is not contiguous is copied to MPS.",
)


@fix(
    STRIDED_COPIES,
    when=When("mps", torch=Releases("1.12", before="1.13")),
    issue=79383,
    verified="upstream",
    reproducer="""
    x = torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)[1:]
    assert torch.equal(x.to('mps').cpu(), x)
    """,
)
def install_strided_copies(patches: Patches, log: Log) -> None:
    def make_contiguous(move: moves.Move) -> bool:
        if not (_uploads(move) and move.tensor.layout is torch.strided and not move.tensor.is_contiguous()):
            return False
        log.record(STRIDED_COPIES, "Tensor.to")
        move.tensor = move.tensor.contiguous()
        return True

    moves.add_handler(patches, make_contiguous, Stage.REPAIR)
