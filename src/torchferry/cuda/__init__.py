"""Redirecting CUDA to the device that is really here.

Only the entry points that take a device are wrapped, so every other operator runs at full speed and in every thread.
"""

from __future__ import annotations

from torchferry._patch import interceptor
from torchferry._patch.ledger import Patches
from torchferry.cuda import (
    compiler,
    distributed,
    extensions,
    legacy_types,
    libraries,
    loading,
    namespace,
    placement,
    precision,
    tooling,
    torchscript,
)
from torchferry.cuda.target import Target

__all__ = ["Target", "install"]


def install(patches: Patches, target: Target) -> None:
    patches.on_undo(target.retire)
    interceptor.hide_from_compiler(patches, "cuda")
    precision.install(patches, target)
    if target.redirects:
        parts = (placement, legacy_types, loading, namespace, distributed, tooling, torchscript, extensions, libraries)
        for part in (*parts, compiler):
            part.install(patches, target)
