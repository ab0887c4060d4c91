"""What the stand-ins for nvidia-smi and pynvml both say of a GPU. The first must be quick, so this needs no torch."""

from __future__ import annotations

import json
import os

from torchferry._patch.children import JOB_VARIABLE

CAPABILITY = (8, 0)  # as `torch.cuda.get_device_capability` says
DRIVER_VERSION = "0.0"  # scripts parse it, so it is a number


def count() -> int:
    """Return what `torch.cuda.device_count` would, from the newest job that is passed on to children."""
    jobs = os.environ.get(JOB_VARIABLE, "").splitlines()
    gpus = json.loads(jobs[-1])["gpus"] if jobs else None
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1) if gpus is None else gpus


def marked(device_name: str) -> str:
    """Return the name marked as a stand-in's, and without commas, since scripts split rows at them."""
    return f"{device_name.replace(',', '')} (torchferry stand-in)"


def uuid(index: int) -> str:
    return f"GPU-00000000-0000-0000-0000-{index:012x}"


def bus_id(index: int) -> str:
    return f"00000000:{index + 1:02X}:00.0"
