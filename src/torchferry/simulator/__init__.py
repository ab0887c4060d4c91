"""A simulated Mac: a real `mps` device on Linux that computes on the CPU and fails where a Mac fails."""

from torchferry.simulator.startup import enable, is_enabled

__all__ = ["enable", "is_enabled"]
