"""Whose code is told that it runs on macOS.

The script's own code is, and so are the modules of libraries in a table. Code that loads native code or runs Apple's
tools never is: what it would look for on a Mac is not here, and that would be a false alarm.
"""

from __future__ import annotations

import functools
import os
import threading
from types import FrameType

from torchferry.findings import callsite

# The modules of libraries that ask about the system in order to choose MPS. Most libraries ask torch instead.
_CHOOSE_MPS = frozenset(
    {
        "lightning.fabric.accelerators.mps",
        "lightning_fabric.accelerators.mps",
        "lightning_lite.accelerators.mps",
        "pytorch_lightning.accelerators.mps",
    }
)
# Names, modules, commands and file suffixes that only a real Mac can serve.
_NEED_A_REAL_MAC = frozenset(
    """CDLL cdll dlopen find_library load_library LoadLibrary cpp_extension cffi dylib mlx objc coremltools
    sysctl sw_vers system_profiler vm_stat ioreg powermetrics caffeinate xcrun""".split()  # noqa: SIM905
)
_BUILD_SCRIPTS = ("setup.py", "hatch_build.py")
_COMPILER = os.path.join("torch", "_dynamo", "")

_judging = threading.local()


def is_own_code(frame: FrameType | None) -> bool:
    """Return whether the frame is the script's own, and is told of macOS."""
    if frame is None or getattr(_judging, "now", False):  # judging imports modules, and a hook must see the truth
        return False
    _judging.now = True
    try:
        file = frame.f_code.co_filename
        if not callsite.is_own(frame) or os.path.basename(file) in _BUILD_SCRIPTS or callsite.is_in_a_library(file):
            return False
        return frame.f_lineno not in _lines_that_need_a_real_mac(file)
    finally:
        _judging.now = False


def decides_about_mps(frame: FrameType | None) -> bool:
    """Return whether the frame is a library's, and asks about the system in order to choose a device."""
    return frame is not None and frame.f_globals.get("__name__") in _CHOOSE_MPS


def asks_for_compiled_code(frame: FrameType | None, name: str) -> bool:
    """Return whether torch.compile looks a name up for the code that it traces or guards. Both must get one answer.

    Code that asks for its own sake, as Inductor does before it builds a library, spells the name out.
    """
    if frame is None or name in frame.f_code.co_names or name in frame.f_code.co_consts:
        return False
    while frame is not None and _COMPILER not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None


@functools.cache
def _lines_that_need_a_real_mac(file: str) -> frozenset[int]:
    """Return the lines of each function, method or top-level statement that uses a word of the table."""
    import ast

    def words_of(node: ast.AST) -> list[str]:
        texts = (text for _, text in ast.iter_fields(node) if isinstance(text, str))
        return "".join(char if char.isalnum() or char == "_" else " " for char in " ".join(texts)).split()

    parts = [
        each
        for node in callsite.syntax_tree(file).body
        for each in (node.body if isinstance(node, ast.ClassDef) else [node])
    ]
    needy = (part for part in parts if any(_NEED_A_REAL_MAC.intersection(words_of(node)) for node in ast.walk(part)))
    return frozenset(line for part in needy for line in range(part.lineno, (part.end_lineno or 0) + 1))
