"""Small things that scripts import along with the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class MultiTensorApply:
    available = False  # scripts take this to mean that the kernels of `amp_C` can be imported

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(self, op: Callable[..., Any], noop_flag_buffer: Any, tensor_lists: Any, *args: Any) -> Any:
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)


def to_python_float(t: Any) -> Any:
    return t.item() if hasattr(t, "item") else t[0]
