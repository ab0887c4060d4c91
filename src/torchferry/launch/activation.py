"""`torchferry.activate`: the runner, switched on from code."""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torchferry.launch.job import PRECISIONS, new_job
from torchferry.launch.process import Member

if TYPE_CHECKING:
    import torch


class Activation:
    """What `activate` returns. Leaving its `with` block undoes it."""

    def __init__(self, member: Member) -> None:
        self._member = member
        atexit.register(member.finish)

    @property
    def device(self) -> torch.device:
        """The device that really runs the work."""
        assert self._member.device is not None
        return self._member.device

    def undo(self) -> None:
        """Put torch back as it was, and print the summary of what was changed."""
        self._member.end()
        self._member.finish()
        atexit.unregister(self._member.finish)

    def __enter__(self) -> Activation:
        return self

    def __exit__(self, *error: Any) -> None:
        self.undo()


def activate(
    device: str | torch.device = "auto",
    *,
    precision: str = "auto",
    gpus: int | None = None,
    strict: bool = False,
    quiet: bool = False,
    own: Iterable[str] = (),
) -> Activation:
    """Redirect CUDA in this process and its children, as `torchferry run` does with the same options.

    >>> import torch
    >>> with activate("cpu", quiet=True):
    ...     torch.ones(2).cuda().device
    device(type='cpu')
    """
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    if gpus is not None and (not isinstance(gpus, int) or gpus < 0):
        raise ValueError(f"gpus must be a whole number, 0 or more, not {gpus!r}")
    packages = [own] if isinstance(own, str) else list(own)
    member = Member(new_job(str(device), precision, gpus, strict, quiet, packages), owner=str(os.getpid()))
    member.begin()
    return Activation(member)
