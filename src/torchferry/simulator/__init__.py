"""A simulated Mac or GPU: a real `mps` or `cuda` device on Linux that computes on the CPU, and fails as they fail.

Read `startup.py` first. It builds and loads the core in `native/`, to which `mac/` or `gpu/` gives its operators.
"""

from torchferry.simulator.startup import enable, is_enabled

__all__ = ["enable", "is_enabled"]
