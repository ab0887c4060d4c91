"""The system that the tests really run on. Under the simulated Mac, `sys.platform` tells them that it is macOS."""

import sysconfig
from pathlib import Path

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
IS_LINUX = sysconfig.get_platform().startswith("linux")
LOOPBACK = "lo" if IS_LINUX else "lo0"
