"""Mixed precision that behaves the same on every device.

Start with `region.py` (`autocast`) and `scaler.py` (`GradScaler`).
"""

from torchferry.amp.region import autocast
from torchferry.amp.scaler import GradScaler
from torchferry.amp.thinc import ThincGradScaler

__all__ = ["GradScaler", "ThincGradScaler", "autocast"]
