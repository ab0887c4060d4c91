"""What a limit is: a call that a Mac refuses, on which versions, with what error, and a program that shows it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchferry._versions import Version

_TYPES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "ComplexHalf": "complex32",
    "ComplexFloat": "complex64",
}
INTEGERS = ("Bool", "Byte", "Char", "Short", "Int", "Long")
SIXTEEN_BIT = ("Half", "BFloat16")
COMPLEX = ("ComplexHalf", "ComplexFloat")


@dataclass(frozen=True)
class Limit:
    name: str
    operators: str  # empty where the core, or torch itself, enforces the limit
    message: str  # the part of it that never varies
    source: str  # the file that has the check
    # Raises `error` with `message` on a Mac that has the limit. `torch` and `F` are predefined.
    reproducer: str
    types: tuple[str, ...] = ()  # of the argument below; empty for any
    argument: str = "self"
    when: Callable[[Any], bool] = lambda call: True  # gets the arguments by their schema names
    rest: Callable[[Any], str] = lambda call: ""  # of the message
    error: type[Exception] = RuntimeError
    since_torch: Version = ()
    before_torch: Version = (99,)
    since_macos: Version = ()
    before_macos: Version = (99,)
    needs: str = ""  # a package that the reproducer imports
    needs_new_process: bool = False  # the reproducer must be the first to use the device

    def applies(self, torch_version: Version, macos: Version) -> bool:
        return self.since_torch <= torch_version < self.before_torch and self.since_macos <= macos < self.before_macos

    def is_hit_by(self, call: Any) -> bool:
        dtypes = [getattr(torch, _TYPES[name]) for name in self.types]
        return (not dtypes or getattr(call, self.argument).dtype in dtypes) and self.when(call)

    def refusal(self, rest: str = "") -> Exception:
        return self.error(self.message + rest)
