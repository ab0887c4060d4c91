"""Redirecting CUDA to the device that is really here.

Only the entry points that take a device are wrapped, so every other operator runs at full speed and in every thread.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from torchferry._patch.ledger import Patches
from torchferry._patch.session import Part
from torchferry.cuda import (
    compiler,
    distributed,
    extensions,
    hidden_mps,
    host_sources,
    integrations,
    legacy_types,
    loading,
    namespace,
    pinning,
    placement,
    precision,
    ranks,
    tensor_queries,
    tooling,
    torchscript,
    transfers,
)
from torchferry.cuda.half_kernels import HalfKernels
from torchferry.cuda.target import Options, Target
from torchferry.findings.log import Log

__all__ = ["redirect"]

_MODULES = (
    placement,
    tensor_queries,
    transfers,
    pinning,
    host_sources,
    legacy_types,
    loading,
    namespace,
    distributed,
    ranks,
    tooling,
    torchscript,
    extensions,
    hidden_mps,
    integrations,
    compiler,
)


def redirect(device: torch.device, options: Callable[[], Options], pretend: bool) -> Part:
    """The redirect to one device, for a session. `options` gives the settings that are in force at the time."""

    def install(patches: Patches, log: Log) -> None:
        target = Target(device, log, options, pretend)
        precision.install(patches, target, HalfKernels(patches, target))
        for module in _MODULES if target.redirects else ():
            module.install(patches, target)

    redirects = options().gpus != 0 and device.type != "cuda"
    return Part(
        "redirect", install, settings=(device, pretend, options().tensor_device, redirects or options().precision)
    )
