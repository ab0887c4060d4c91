"""The system that the tests really run on. Under the simulated Mac, `sys.platform` tells them that it is macOS."""

import sysconfig

IS_LINUX = sysconfig.get_platform().startswith("linux")
LOOPBACK = "lo" if IS_LINUX else "lo0"
