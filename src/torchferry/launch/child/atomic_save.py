"""Under `run`, a `torch.save` that fails or is killed leaves the previous file whole."""

from __future__ import annotations

import os
from typing import Any

import torch

from torchferry._files import atomic
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry._patch.session import Part
from torchferry.findings.log import Log


def _install(patches: Patches, log: Log) -> None:
    def make(original: Function) -> Function:
        def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            if not isinstance(f, str | os.PathLike):
                return original(obj, f, *args, **kwargs)
            with atomic.replacing_by_name(os.fspath(f)) as name:
                return original(obj, name, *args, **kwargs)

        return save

    for owner in (torch, torch.serialization):
        wrap_method(patches, owner, "save", make)


ATOMIC_SAVE = Part("atomic save", _install)
