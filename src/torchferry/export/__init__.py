"""`torch.export`, with aliasing kept through export, saving, loading and moves between devices."""

from torchferry.export.storing import load, save
from torchferry.export.tracing import export

__all__ = ["export", "load", "save"]
