"""Libraries that look for a GPU themselves, and are told the truth that there is none.

The script saw CUDA and chose its options for it, so each library is led to the target as if that were its GPU.
Wherever a library stores that device it stores `target.device` itself, because on the CPU only identity tells the
pretended GPU from the host.
"""

from __future__ import annotations

from torchferry._patch.ledger import Patches
from torchferry.cuda.integrations import (
    accelerate,
    accelerate_launch,
    bitsandbytes,
    deepspeed,
    device_maps,
    lightning,
    transformers,
)
from torchferry.cuda.target import Target


def install(patches: Patches, target: Target) -> None:
    if target.pretend:
        for integration in (
            accelerate,
            accelerate_launch,
            bitsandbytes,
            deepspeed,
            device_maps,
            lightning,
            transformers,
        ):
            integration.install(patches, target)
