"""Choosing a device, and asking what it can do.
Each kind of device has a `Backend` in a file of its own: read `base.py` first.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchferry import _machine
from torchferry.devices.base import Backend, Capabilities
from torchferry.devices.cpu import CPU
from torchferry.devices.cuda import CUDA
from torchferry.devices.mps import MPS
from torchferry.devices.ranks import own_index
from torchferry.devices.xpu import XPU
from torchferry.errors import DeviceError, TorchferryWarning

DeviceLike = str | int | torch.device

# In order of preference.
BACKENDS: dict[str, Backend] = {backend.type: backend for backend in (CUDA(), MPS(), XPU(), CPU())}


class _Pretended:
    """What `run` fills in while it shows the script CUDA."""

    gpu: Callable[[], torch.device] | None = None  # returns the device that plays the current GPU
    generators: Callable[[], dict[str, torch.Generator]] | None = None  # by each GPU's name; "cuda" is the current one
    has_fused_attention = False  # whether torch's attention keeps no scores, whatever its dropout and widths
    holds_float64 = False  # whether a tensor that goes to MPS can keep that type
    # Calls a function that reads tensors on the host, so that a CUDA graph records it as one operator.
    as_one_operator: Callable[..., Any] = staticmethod(lambda function, *args: function(*args))


pretended = _Pretended()


def device(request: DeviceLike = "auto") -> torch.device:
    """Choose a device, and check that it works by allocating on it.

    Args:
        request: A device, or its name or index. "auto" takes `TORCHFERRY_DEVICE` if that is set, and otherwise
            the first of CUDA, MPS, XPU and CPU that works. Among several GPUs it takes the one that the program has
            made current, or else this rank's.

    Returns:
        The device. It compares equal to the `.device` of tensors on it.

    Raises:
        DeviceError: The device is absent or does not work. The error's `available` lists those that do.

    Examples:
        >>> import torch, torchferry as ferry
        >>> ferry.device("cpu")
        device(type='cpu')
        >>> best = ferry.device()
        >>> torch.ones(1, device=best).device == best
        True
    """
    origin = ""
    if request == "auto" and pretended.gpu:
        return pretended.gpu()
    if request == "auto":
        request = _machine.requested_device()
        origin = " (from TORCHFERRY_DEVICE)"
        if request == "auto":
            best = next(_working_devices())
            if (index := own_index(BACKENDS[best.type])) is None:
                return best
            request, origin = torch.device(best.type, index), " (this rank's)"
        elif request in BACKENDS and (index := own_index(BACKENDS[str(request)])) is not None:
            request = f"{request}:{index}"
    try:
        return _allocate_on(request)
    except Exception as error:  # torch raises assertion, import, type and runtime errors here
        choices = available_names()
        raise DeviceError(
            f"device {str(request)!r}{origin} is not available. This machine has: {', '.join(choices)}. "
            "Name one of them, or 'auto'.",
            requested=str(request),
            available=choices,
        ) from error


def resolve(request: DeviceLike | None) -> torch.device:
    """Return the device that a request names, as `device` does, but cheaply enough for every training step."""
    if request is None or request == "auto":
        return device()
    try:
        return torch.empty(0, device=request).device
    except Exception:
        return device(request)


def available() -> list[torch.device]:
    """Return every device that works, best first."""
    return list(_working_devices())


def available_names() -> tuple[str, ...]:
    return tuple(map(str, available()))


def capabilities(device: DeviceLike = "auto") -> Capabilities:
    """Report what a device can do.

    Args:
        device: As for `torchferry.device`.

    Returns:
        A frozen dataclass. `float64` and `float8` say whether the device can hold those types, `native_float16`
        and `native_bfloat16` whether it computes in them without emulation, and `pinned_memory` whether it uses
        pinned host memory. `distributed_backend` is the name of its torch.distributed backend, or None.

    Raises:
        DeviceError: The device is absent, or is not a CUDA, MPS, XPU or CPU device.

    Examples:
        >>> import torchferry as ferry
        >>> cpu = ferry.capabilities("cpu")
        >>> cpu.float64, cpu.pinned_memory
        (True, False)
    """
    real = resolve(device)
    return backend_of(real).capabilities(real)


def backend_of(device: torch.device) -> Backend:
    if device.type not in BACKENDS:
        raise DeviceError(
            f"torchferry knows nothing about {device.type!r} devices. It knows: {', '.join(BACKENDS)}.",
            requested=str(device),
            available=available_names(),
        )
    return BACKENDS[device.type]


def describe(device: torch.device) -> str:
    return f"{device} ({backend_of(device).name(device)})"


def _working_devices() -> Iterator[torch.device]:
    for backend in BACKENDS.values():
        for index in range(backend.count()):
            try:
                yield _allocate_on(torch.device(backend.type, index))
            except Exception as error:
                if backend.type == "mps":
                    warnings.warn(f"MPS is passed over, since it cannot allocate: {error}", TorchferryWarning, 3)


def _allocate_on(request: DeviceLike) -> torch.device:
    """Allocate on a device to check it. Hosted Macs have reported an MPS device on which the first allocation fails."""
    return torch.ones(1, dtype=torch.float32, device=request).device
