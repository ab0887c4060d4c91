"""Sends another process a copy of an MPS tensor, since MPS lacks CUDA's IPC, and refuses if sharing was meant."""

from __future__ import annotations

import contextlib
import functools
import pickle
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.on_cpu import MPS, is_on_mps

_ONLY_ON_CPU = "RuntimeError: _share_filename_: only available on CPU"

SHARE_MEMORY = Rule(
    "share-memory",
    "unsupported",
    "`share_memory` passes, and another process gets a copy of an MPS tensor; real sharing is refused.",
    "Keep tensors on the CPU until they are in the process that uses them.",
    "did nothing, as on CUDA",
    _ONLY_ON_CPU,
)
SENT_AS_A_COPY = Rule(
    "sent-as-a-copy",
    "fallback",
    "An MPS tensor is sent to another process, which gets a copy of it.",
    "Keep tensors on the CPU until they are in the process that uses them.",
    "sent a copy by way of the CPU",
    _ONLY_ON_CPU,
)
SHARED_MODEL = Rule(
    "shared-model",
    "refused",
    "An MPS tensor that was marked as shared is sent to another process, where a copy would train alone.",
    "Train shared models on the CPU.",
)


@fix(
    SHARE_MEMORY,
    SENT_AS_A_COPY,
    SHARED_MODEL,
    when=When("mps", torch=Releases("1.12")),
    issue=87688,
    verified="simulator",
    reproducer="""
    from multiprocessing.reduction import ForkingPickler
    torch.nn.Linear(2, 2).to('mps').share_memory()
    assert ForkingPickler.loads(ForkingPickler.dumps(torch.ones(2, device='mps'))).is_mps
    """,
)
def install(patches: Patches, log: Log) -> None:
    meant_to_share: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def make_share(original: Function) -> Function:
        def share_memory_(tensor: torch.Tensor) -> torch.Tensor:
            if not is_on_mps(tensor):
                return original(tensor)
            meant_to_share[id(tensor)] = tensor
            with contextlib.suppress(RuntimeError):  # in recent releases it already does nothing
                return original(tensor)
            log.record(SHARE_MEMORY, "Tensor.share_memory_")
            return tensor

        return share_memory_

    def reduce(original: Function, tensor: torch.Tensor) -> Any:
        if not is_on_mps(tensor):
            return original(tensor)
        if id(tensor) in meant_to_share:
            raise log.refusal(SHARED_MODEL, "share_memory", "Processes cannot share MPS memory")
        log.record(SENT_AS_A_COPY, "multiprocessing")
        # By value: shared memory would be freed with the copy, before a new process had opened it.
        host = pickle.dumps(tensor.detach().cpu())
        return _arrive, (host, isinstance(tensor, torch.nn.Parameter), tensor.requires_grad)

    wrap_method(patches, torch.Tensor, "share_memory_", make_share)
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    originals = {kind: reducers[kind] for kind in (torch.Tensor, torch.nn.Parameter)}
    reducers.update({kind: functools.partial(reduce, original) for kind, original in originals.items()})
    patches.on_undo(lambda: reducers.update(originals))


def _arrive(host: bytes, is_parameter: bool, requires_grad: bool) -> torch.Tensor:
    tensor = pickle.loads(host).to(MPS)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
