"""Every fix in this folder, found by importing its files. The session, `doctor`, the manual and the tests read this."""

from __future__ import annotations

import functools
import importlib
import os
import pkgutil

from torchferry.fixes.definition import DECLARED, Fix


@functools.cache
def all_fixes() -> dict[str, Fix]:
    for module in pkgutil.iter_modules([os.path.dirname(__file__)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return {fix.name: fix for fix in sorted(DECLARED, key=lambda fix: fix.name)}


def needed(device_type: str | None = None) -> list[Fix]:
    """Those whose conditions hold on a device, or on any. A library's release is judged when it is imported."""
    return [fix for fix in all_fixes().values() if fix.when.may_hold(device_type)]
