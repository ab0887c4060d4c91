"""`torch.cuda.FloatTensor` and its kin. A CPU build has them in full, but refuses any whose `is_cuda` flag is set."""

from __future__ import annotations

import ctypes
import gc
from typing import Any

import torch

from torchferry.errors import SimulatorError


def install() -> None:
    """Clear each type's flag, which only that refusal and the `is_cuda` attribute read, and keep the attribute true."""
    kinds: list[Any] = [kind for kind in torch._tensor_classes if kind.is_cuda]
    for kind in kinds:
        _clear_flag(kind)
    (attributes,) = gc.get_referents(vars(type(kinds[0])))
    attributes["is_cuda"] = property(lambda kind: kind in kinds)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(type(kinds[0])))


def _clear_flag(kind: Any) -> None:
    """Set a tensor type's `is_cuda` flag to false in its C structure."""
    # `PyTensorType` (torch/csrc/tensor/python_tensor.cpp) has `is_cuda`, `is_xpu`, and then the text of `tp_name`.
    name = ctypes.c_void_p.from_address(id(kind) + 3 * ctypes.sizeof(ctypes.c_void_p)).value or 0
    if 0 < name - id(kind) < 1024:
        ctypes.c_bool.from_address(name - 2).value = False
    if kind.is_cuda:
        raise SimulatorError(f"the simulated GPU does not know torch {torch.__version__}. Upgrade torchferry.")
