"""Patches for training libraries that look for a GPU themselves, and are told the truth that there is none.

The script saw CUDA and chose its options for it, so each library is led to the target as if that were its GPU. Wherever
a library stores that device it stores a GPU's side, which the script sees as CUDA. Read `hooks.py` first.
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
    for integration in (accelerate, accelerate_launch, bitsandbytes, deepspeed, device_maps, lightning, transformers):
        integration.install(patches, target)
