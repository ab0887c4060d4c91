"""What to do about an error that the device raised."""

from __future__ import annotations

import re

MOVE_THEM = "Move every tensor to one device. `Module.to` skips plain tensor attributes: register them as buffers."
CPU_FIRST = "Call `.cpu()` before converting to numpy."
OWN_GENERATOR = "Make the generator on the device that it draws for: `torch.Generator(device)`."

_CURES = {
    r"same device|Placeholder storage|should be the same|but expected (it to be )?on|Passed CPU tensor|is_mps\(\)"
    r"|must be a MPS tensor": MOVE_THEM,
    r"device type tensor to numpy": CPU_FIRST,
    r"device type for generator": OWN_GENERATOR,
    r"MPS backend out of memory|Invalid buffer size": (
        "Use a smaller batch or model. `--memory` sets the simulated Mac's size."
    ),
    r"MPS.*float64": "Use float32 on MPS (`.float()` before the move), or do this part on the CPU.",
    r"not compiled with CUDA": "Choose the device at run time: CUDA if it is available, then MPS, then the CPU.",
    r"deserialize object on a CUDA device": "Pass `map_location` to `torch.load`.",
    r"only available on CPU": "Keep tensors on the CPU until they are in the process that uses them.",
    r"\bMPS\b": "Run this call on the CPU: `.cpu()` before it, and `.to(device)` after.",
}


def of(error: BaseException) -> str | None:
    """None for an error that does not seem to be the device's."""
    return next((cure for pattern, cure in _CURES.items() if re.search(pattern, str(error))), None)
