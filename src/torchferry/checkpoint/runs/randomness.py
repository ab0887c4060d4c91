"""The state of every generator that a training run draws from."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from torchferry import devices
from torchferry.errors import TorchferryWarning
from torchferry.findings import callsite


def _device_generators(in_use_only: bool) -> dict[str, torch.Generator]:
    """Return every device's default generator by name, such as "cuda" for the current GPU and "cuda:1" for another."""
    # The current device's name has no index, so that a run may resume on another.
    generators = {}
    for backend in devices.BACKENDS.values():
        # Asking for CUDA's generator would start CUDA in a run that never used it.
        if backend.count() and (not in_use_only or getattr(backend.module, "is_initialized", lambda: True)()):
            current = backend.module.current_device() if backend.type in ("cuda", "xpu") else 0
            for index in range(backend.count()):
                if (generator := backend.generator(device := torch.device(backend.type, index))) is not None:
                    generators[backend.type if index == current else str(device)] = generator
    return generators | (devices.pretended.generators or dict)()


def capture() -> dict[str, Any]:
    """Return the generators' states, as tensors and plain containers so that `weights_only=True` can load them."""
    state: Any = np.random.get_state(legacy=False)
    inner = {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in state["state"].items()}
    return {
        "python": random.getstate(),
        "numpy": {**state, "state": inner},
        "torch": {kind: generator.get_state() for kind, generator in _device_generators(in_use_only=True).items()},
    }


def restore(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    for kind, generator in _device_generators(in_use_only=state["torch"].keys() <= {"cpu", "mps"}).items():
        if kind in state["torch"]:
            set_generator(generator, state["torch"][kind], kind)


def set_generator(generator: torch.Generator, state: torch.Tensor, name: str) -> None:
    if state.numel() == generator.get_state().numel():
        generator.set_state(state.cpu())
    else:
        message = f"the saved state of the generator {name!r} is another device's, so its random stream starts afresh"
        callsite.warn(message, TorchferryWarning)
