"""Checkpoints that save from any device, load on any device, and are never lost.

Start with `files.py` (`save` and `load`), which uses `formats/`, `pickling/` and `disk/`. `runs/` is `Checkpoints`.
"""

from torchferry.checkpoint.files import load, save
from torchferry.checkpoint.runs.manager import Checkpoints

__all__ = ["Checkpoints", "load", "save"]
