"""`torchferry.autocast`: a mixed-precision region in a type that the device can run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from torchferry import _release, _torch, devices
from torchferry.amp import policy
from torchferry.errors import TorchferryWarning
from torchferry.findings import callsite

F = TypeVar("F", bound=Callable[..., Any])


def _decide(device: devices.DeviceLike | None, precision: str | torch.dtype) -> tuple[str, torch.dtype, bool]:
    """Return the device type, the dtype, and whether this torch has autocast there at all."""
    wanted = policy.PRECISIONS.get(precision) if isinstance(precision, str) else precision
    if precision != "auto" and wanted not in policy.PRECISIONS.values():
        raise ValueError(f"precision must be 'auto', 'fp32', 'bf16', 'fp16' or one of those dtypes, not {precision!r}")
    real = devices.resolve(device)
    choice = policy.Choice(policy.fastest(real)) if wanted is None else policy.choose(real, wanted, insist=True)
    if choice.reason:
        callsite.warn(f"{choice.reason}; running in {_torch.dtype_name(choice.dtype)} instead", TorchferryWarning)
    return real.type, choice.dtype, bool(devices.backend_of(real).autocast_types(real))


# Make torch.compile call `_decide` instead of tracing it. torch.compiler.assume_constant_result sets the same
# attribute, but is slow to import.
_decide._dynamo_marked_constant = True  # type: ignore[attr-defined]


def autocast(device: devices.DeviceLike | None = None, precision: str | torch.dtype = "auto") -> Region:
    """Make a mixed-precision region, for use as a context manager or a decorator. float16 needs a `GradScaler`.

    Args:
        device: Where the work runs, as for `torchferry.device`. None means "auto".
        precision: "auto" takes native bfloat16, then native float16, then float32. "fp32", "bf16" and "fp16", or
            the same as dtypes, are honoured wherever torch can run them. Otherwise a warning names the type used.

    Returns:
        The region. Its `dtype` is the type that was chosen.

    Raises:
        ValueError: `precision` is none of these.
        DeviceError: The device is absent, or is not a CUDA, MPS, XPU or CPU device.

    Examples:
        >>> import torch, torchferry as ferry
        >>> with ferry.autocast("cpu", precision="bf16") as region:
        ...     (torch.ones(2, 2) @ torch.ones(2, 2)).dtype, region.dtype
        (torch.bfloat16, torch.bfloat16)
    """
    region = Region(*_decide(device, precision))
    # torch.compile can enter only torch's own autocast, not a Region.
    return region._new_region() if _release.HAS_IS_COMPILING and torch.compiler.is_dynamo_compiling() else region


class Region:
    """An autocast region that, unlike torch's, can be entered again while open. `dtype` is the type chosen."""

    def __init__(self, device_type: str, dtype: torch.dtype, has_autocast: bool) -> None:
        self._device_type, self.dtype, self._has_autocast = device_type, dtype, has_autocast
        self._open_regions: list[Any] = []

    def __enter__(self) -> Region:
        region = self._new_region()
        region.__enter__()
        self._open_regions.append(region)
        return self

    def __exit__(self, *error: Any) -> None:
        self._open_regions.pop().__exit__(*error)

    def __call__(self, function: F) -> F:
        @functools.wraps(function)
        def in_region(*args: Any, **kwargs: Any) -> Any:
            with self._new_region():
                return function(*args, **kwargs)

        return cast(F, in_region)

    def _new_region(self) -> Any:
        if not self._has_autocast:
            return contextlib.nullcontext()
        if self.dtype is torch.float32:
            return torch.autocast(self._device_type, enabled=False)
        return torch.autocast(self._device_type, dtype=self.dtype)
