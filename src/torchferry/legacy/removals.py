"""The one rule for everything that is restored, and how each use of it is worded."""

from __future__ import annotations

import sys
from typing import NamedTuple

from torchferry._patch.conditions import Releases
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule

REMOVED = Rule(
    "removed",
    "legacy",
    "The code uses something that a newer release of torch, torchvision, numpy or Python removed. It is restored, "
    "with its old meaning.",
    "Use the modern spelling that the finding names.",
)

_MODULE_OF = {"Pillow": "PIL", "PyYAML": "yaml"}


class Removal(NamedTuple):
    what: str
    release: str  # that removed it, such as "numpy 1.24"
    modern: str

    @property
    def has_happened(self) -> bool:
        package, version = self.release.split()
        installed = sys.version if package == "Python" else sys.modules[_MODULE_OF.get(package, package)].__version__
        return Releases(version).hold(str(installed))

    def record(self, log: Log) -> None:
        action = f"restored what {self.release} removed; now written {self.modern}"
        problem = f"It fails on any device: {self.release} removed it."
        log.record(REMOVED, self.what, action, problem, f"Write {self.modern}.")
