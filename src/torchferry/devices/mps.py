"""The backend of a Mac's GPU."""

from __future__ import annotations

import functools

import torch

from torchferry import _machine, _release
from torchferry.devices.base import Backend, Capabilities


@functools.cache
def _chip() -> str:
    if hasattr(torch.backends.mps, "get_name"):
        return torch.backends.mps.get_name()
    return _machine.processor_name()


def is_virtual() -> bool:
    """Return whether this is a virtual Mac, such as a hosted CI runner."""
    mps = torch.backends.mps
    return mps.is_available() and "virtual" in (mps.get_name() if hasattr(mps, "get_name") else _chip()).lower()


class MPS(Backend):
    type = "mps"

    def count(self) -> int:
        return int(torch.backends.mps.is_available())

    def name(self, device: torch.device) -> str:
        return _chip()

    def capabilities(self, device: torch.device) -> Capabilities:
        # Metal has bfloat16 from macOS 14, but the M1 family emulates it.
        has_bfloat16 = torch.bfloat16 in self.autocast_types(device)
        return Capabilities(
            float64=False,
            float8=False,
            native_float16=True,
            native_bfloat16=has_bfloat16 and "M1" not in _chip().split(),
            pinned_memory=False,
            distributed_backend=None,
        )

    def autocast_types(self, device: torch.device) -> tuple[torch.dtype, ...]:
        if not _release.MPS_AUTOCASTS:
            return ()
        if _release.MPS_AUTOCASTS_TO_BFLOAT16 and torch.backends.mps.is_macos_or_newer(14, 0):
            return torch.bfloat16, torch.float16
        return (torch.float16,)

    def float8_types(self) -> frozenset[torch.dtype]:
        return frozenset({torch.float8_e4m3fn, torch.float8_e8m0fnu} if _release.MPS_HAS_FLOAT8 else ())

    def synchronize(self, device: torch.device) -> None:
        if self.module:
            self.module.synchronize()
        else:
            torch.ones(1, device=device).cpu()  # before torch 2.0, only a copy waits for the queue

    def generator(self, device: torch.device) -> torch.Generator | None:
        return self.module._get_default_mps_generator() if self.module else None

    def total_memory(self, device: torch.device) -> int:
        return getattr(self.module, "recommended_max_memory", _machine.physical_memory)()

    def used_memory(self, device: torch.device) -> int:
        return self.module.current_allocated_memory() if self.module else 0

    def empty_cache(self) -> None:
        if self.module:
            self.module.empty_cache()
