"""How a side looks: as a CUDA device to the script's own code, and as the real device to everyone else.

It is one object for both, so a device that a library hands the script compares as on a GPU, and one that the script
hands a library leads it into no CUDA-only code.
"""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from typing import Any

import torch

from torchferry._patch import c_types
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.target import Target
from torchferry.findings import callsite

_Device: Any = torch.device
_equals, _hash, _str, _repr = _Device.__eq__, _Device.__hash__, _Device.__str__, _Device.__repr__


def install(patches: Patches, target: Target) -> None:
    real_hash = _hash(target.device)
    is_gpu = sides.is_gpu

    def shows_cuda() -> bool:
        """Return whether the code that called one of the members below is to see CUDA."""
        is_own = callsite.is_on_the_scripts_behalf(_getframe(1).f_back)
        return is_own and target.tensor_device == "cuda" and target.view.settle_on("mps") == "cuda"

    def get_type(device: torch.device) -> str:
        if not is_gpu(device):
            return sides.real_type(device)
        return "cuda" if shows_cuda() else sides.name_for(target.device, sides.real_type(device))

    def get_index(device: torch.device) -> int | None:
        if not is_gpu(device) or shows_cuda():
            return sides.real_index(sides.as_cuda(device) if is_gpu(device) else device)
        # Libraries name a GPU by its index. MPS has only one, so its others are free to lead back to their sides.
        return sides.index_of(device) if sides.real_type(device) == "mps" else sides.real_index(device)

    def as_text(spell: Callable[[torch.device], str]) -> Callable[[torch.device], str]:
        def text(device: torch.device) -> str:
            if not is_gpu(device):
                return spell(device)
            return spell(sides.as_cuda(device)) if shows_cuda() else sides.name_for(device, spell(device))

        return text

    def comparing(if_equal: bool) -> Callable[[torch.device, Any], Any]:
        def compare(device: torch.device, other: Any) -> Any:
            if type(other) is not _Device:
                return NotImplemented
            if device is other or not (is_gpu(device) or is_gpu(other)):
                return _equals(device, other) is if_equal
            if shows_cuda():
                return _equals(*(sides.as_cuda(d) if is_gpu(d) else d for d in (device, other))) is if_equal
            # A library that compares two tensors' devices is deciding on a move, and must make it.
            if sides.is_side(device) and sides.is_side(other) and sides.running.side is None:
                return (sides.destination(device) is sides.destination(other)) is if_equal
            return _equals(device, other) is if_equal

        return compare

    def get_hash(device: torch.device) -> int:
        """Hash a GPU's side, the CUDA device and the real one alike, since the side equals both."""
        return real_hash if sides.real_type(device) == "cuda" else _hash(device)

    members = {
        "type": property(get_type),
        "index": property(get_index),
        "__hash__": get_hash,
        "__str__": as_text(_str),
        "__repr__": as_text(_repr),
        "__eq__": comparing(True),
        "__ne__": comparing(False),
    }
    for name, member in members.items():
        c_types.set_member(patches, torch.device, name, member)
    for name, copier in {"__copy__": lambda device: device, "__deepcopy__": lambda device, memo: device}.items():
        c_types.set_member(patches, torch.device, name, copier)  # a copied model's `self.device` names its side
