"""`torchferry.to`, which stands above export because it also takes exported programs."""

from __future__ import annotations

import sys
from typing import TypeVar

from torchferry import _nests, devices, tensors

T = TypeVar("T")


def to(obj: T, device: devices.DeviceLike) -> T:
    """Move a tensor, module, optimizer, exported program, or any nest of them, to a device.

    The same tensor stays the same tensor, and views stay views of one storage. Modules and optimizers
    change in place; everything else is returned anew. A type that the device lacks is replaced, with a warning.

    >>> import torch
    >>> table = torch.zeros(2, 3)
    >>> moved = to({"table": table, "again": table}, "meta")
    >>> moved["table"] is moved["again"], moved["table"].device.type
    (True, 'meta')
    """
    target = devices.resolve(device)
    program_type = getattr(sys.modules.get("torch.export"), "ExportedProgram", ())
    if any(isinstance(leaf, program_type) for _, leaf in _nests.leaves(obj)):
        from torchferry.export.moving import move_program

        obj = _nests.Rebuilder(lambda leaf: move_program(leaf, target) if isinstance(leaf, program_type) else leaf)(obj)
    return tensors.move(obj, target)
