"""Where a workaround is needed, as data: on which devices, and with which releases of torch, numpy or a library."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import NamedTuple

from torchferry._patch.ledger import Patches
from torchferry._versions import parse_version


class Releases(NamedTuple):
    since: str | None = None
    before: str | None = None  # None while upstream has not mended the fault

    def hold(self, version: str) -> bool:
        numbers = parse_version(version)
        is_mended = self.before and numbers >= parse_version(self.before)
        return parse_version(self.since or "0") <= numbers and not is_mended

    def __str__(self) -> str:
        if self.before is None:
            return f"{self.since} and newer" if self.since else "of any release"
        return f"{self.since} to before {self.before}" if self.since else f"before {self.before}"


class When:
    """Devices and releases, as in `When("mps", torch=Releases("2.1", before="2.15"))`. Naming no device means all."""

    def __init__(self, *devices: str, **packages: Releases) -> None:
        self.devices, self.packages = devices, packages

    def may_hold(self, device_type: str | None = None) -> bool:
        """Whether it holds as far as can be told without importing anything. None stands for any device."""
        is_on_device = device_type is None or not self.devices or device_type in self.devices
        return is_on_device and all(
            releases.hold(version) for name, releases in self.packages.items() if (version := _version_of(name))
        )

    def then(self, patches: Patches, install: Callable[[], object]) -> None:
        """Install once all of the packages are imported, if their releases are right. None is imported for this."""

        def wait_for(names: list[str]) -> None:
            if not names:
                if self.may_hold():
                    install()
            elif _version_of(names[0]):
                wait_for(names[1:])
            else:
                patches.when_imported(names[0], lambda _: wait_for(names[1:]))

        wait_for(list(self.packages))

    def __str__(self) -> str:
        devices = " or ".join(self.devices) or "any device"
        return f"{devices}, with {self.describe_releases()}" if self.packages else devices

    def describe_releases(self) -> str:
        return ", ".join(f"{name} {releases}" for name, releases in self.packages.items())


def _version_of(package: str) -> str:
    return str(getattr(sys.modules.get(package), "__version__", ""))
