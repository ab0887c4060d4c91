"""Every fix under this folder, found by importing its files."""

from __future__ import annotations

import functools
import importlib
import os
import pkgutil

from torchferry.fixes.definition import DECLARED, Fix


@functools.cache
def all_fixes() -> dict[str, Fix]:
    for module in pkgutil.walk_packages([os.path.dirname(__file__)], f"{__package__}."):
        importlib.import_module(module.name)
    return {fix.name: fix for fix in sorted(DECLARED, key=lambda fix: fix.name)}


def needed(device_type: str | None = None) -> list[Fix]:
    """Return the fixes whose conditions hold on a device, or on any. A library's release is judged on its import."""
    return [fix for fix in all_fixes().values() if fix.when.may_hold(device_type)]
