"""The settings and the errors of a Mac's allocator, from aten/src/ATen/mps/MPSAllocator.mm and its header."""

from __future__ import annotations

import os
import re

from torchferry._sizes import size_text
from torchferry.simulator.core import Core
from torchferry.simulator.mac.device_limits import HIGH_WATERMARK, LARGEST_BUFFER, LOW_WATERMARK
from torchferry.simulator.mac.settings import Mac

# Multiples of the recommended memory.
_DEFAULT_HIGH, _DEFAULT_LOW, _HIGHEST = 1.7, 1.4, 2.0


class Allocator:
    def __init__(self, core: Core, mac: Mac) -> None:
        self._state, self._recommended = core.state, mac.recommended_memory
        self._memory = core.state.memory[0]
        # Metal's maxBufferLength, as users report it: 16 GiB on a Mac with 32, 27 with 48 and 36 with 64.
        self._state.largest_buffer = self._recommended * 3 // 4

    def start(self) -> None:
        """Read and check the ratios. A Mac does so on first use, so a script may set them after importing torch."""
        high, low = _ratio("HIGH", _DEFAULT_HIGH), _ratio("LOW", _DEFAULT_LOW)
        if not 0 <= high <= _HIGHEST:
            raise HIGH_WATERMARK.refusal(f"{high:g}")
        if not 0 <= low <= (high or _HIGHEST):
            raise LOW_WATERMARK.refusal(f"{low:g}")
        self._state.started = True
        self.set_fraction(high)

    def set_fraction(self, fraction: float) -> None:
        if not self._state.started:
            self.start()
        self._memory.limit = max(int(fraction * self._recommended), 1) if fraction else 0

    def check_buffer(self, size: int) -> None:
        if size >= self._state.largest_buffer:
            raise LARGEST_BUFFER.refusal(size_text(size))

    def out_of_memory(self, size: int) -> Exception:
        return RuntimeError(
            f"MPS backend out of memory (MPS allocated: {size_text(self._memory.allocated)}, "
            f"other allocations: 0 bytes, max allowed: {size_text(self._memory.limit)}). "
            f"Tried to allocate {size_text(size)} on shared pool. Use "
            "PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 to disable upper limit for memory allocations "
            "(may cause system failure)."
        )


def _ratio(which: str, default: float) -> float:
    """Read a watermark ratio from the environment as C's strtod does: text that starts with no number is 0."""
    text = os.environ.get(f"PYTORCH_MPS_{which}_WATERMARK_RATIO", str(default))
    number = re.match(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text)
    return float(number[0]) if number else 0.0
