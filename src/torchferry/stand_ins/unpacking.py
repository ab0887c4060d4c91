"""For a function whose releases return different numbers of values: how many the calling line expects."""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType

from torchferry import _torch


def expected_by_caller() -> int | None:
    """The number of names that the result of the function which calls this is unpacked into, if it is."""
    if _torch.is_compiling():
        return None
    frame = sys._getframe(2)
    return _unpacked_after(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _unpacked_after(code: CodeType, offset: int) -> int | None:
    later = (step for step in dis.get_instructions(code) if step.offset > offset and step.opname != "CALL")
    following = next(later)
    return following.arg if following.opname == "UNPACK_SEQUENCE" else None
