"""`torch.export`, with aliasing kept through export, saving, loading and moves between devices.

Start with `tracing.py` (`export`). `storing.py` has `save` and `load`, and `moving.py` has `torchferry.to`.
"""

from torchferry.export.storing import load, save
from torchferry.export.tracing import export

__all__ = ["export", "load", "save"]
