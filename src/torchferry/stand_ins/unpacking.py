"""For a function whose releases return different numbers of values: what the calling line does with them."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Iterable
from types import CodeType
from typing import Any

from torchferry import _release, _torch

TAKES_THE_FIRST = "[0]"
UNPACKS_SOME = "*"


def use_by_caller() -> int | str | None:
    """Return how the caller's result is used: TAKES_THE_FIRST, UNPACKS_SOME, a count of unpacked names, or None."""
    if _release.HAS_IS_COMPILING and _torch.TORCH.compiler.is_dynamo_compiling():
        return _use_in_traced_code()
    frame = sys._getframe(2)
    return _use_after(frame.f_code, frame.f_lasti)


def _use_in_traced_code() -> int | str | None:
    """Find the use under torch.compile, which has translators in place of frames."""
    root = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    caller = getattr(root.output.current_tx.parent, "parent", None)
    return caller and _use_in(caller.instructions[caller.instruction_pointer :])


# As `torch.compiler.assume_constant_result` does, without the seconds that importing the compiler takes.
vars(_use_in_traced_code)["_dynamo_marked_constant"] = True


@functools.lru_cache(maxsize=256)
def _use_after(code: CodeType, offset: int) -> int | str | None:
    return _use_in(step for step in dis.get_instructions(code) if step.offset > offset and step.opname != "CALL")


def _use_in(instructions: Iterable[Any]) -> int | str | None:
    later = iter(instructions)
    step = next(later)
    if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and step.argval == 0:
        operation = next(later)
        is_indexed = operation.opname == "BINARY_SUBSCR" or getattr(operation, "argrepr", "") == "[]"
        return TAKES_THE_FIRST if is_indexed else None
    return {"UNPACK_SEQUENCE": step.arg, "UNPACK_EX": UNPACKS_SOME}.get(step.opname)
