"""`torchferry doctor`: show versions, devices, capabilities and fixes."""

from __future__ import annotations

import argparse
import json
import platform
from dataclasses import asdict
from typing import Any

from torchferry import __version__, simulator
from torchferry.errors import DeviceError
from torchferry.launch.parent.program import require_torch


def main(options: argparse.Namespace) -> int:
    require_torch()
    if options.verify is not None:
        from torchferry.cli import verify

        return verify.main(options.verify, options.json)
    report = _examine()
    print(json.dumps(report, indent=2) if options.json else _as_text(report))
    return 0


def _examine() -> dict[str, Any]:
    import torch

    from torchferry import devices
    from torchferry.fixes import registry
    from torchferry.fixes.definition import Fix

    found = devices.available()
    try:
        default = str(devices.device())
    except DeviceError as error:
        default = f"none: {error}"

    def about(fix: Fix) -> dict[str, Any]:
        suits = fix.when.may_hold()
        has_device = any(fix.when.may_hold(device.type) for device in found)
        absent = " or ".join(fix.when.devices).upper()
        why = f"for {fix.when.describe_releases()}" + (
            f", on {absent}, which is not here" if suits and not has_device else ""
        )
        fields = {name: getattr(fix, name) for name in ("summary", "upstream", "verified")}
        return {"name": fix.name, "applies": has_device, "why": why, "device": ", ".join(fix.when.devices), **fields}

    return {
        "torchferry": __version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "default_device": default,
        "devices": [
            {
                "device": str(device),
                "name": devices.backend_of(device).name(device),
                "simulated": device.type != "cpu" and simulator.is_enabled(),
                "capabilities": asdict(devices.capabilities(device)),
            }
            for device in found
        ],
        "fixes": [about(fix) for fix in registry.all_fixes().values()],
    }


def _as_text(report: dict[str, Any]) -> str:
    lines = [f"{name:<11}{report[name]}" for name in ("torchferry", "torch", "python", "platform")]
    lines += ["", f"Devices (default: {report['default_device']})"]
    for device in report["devices"]:
        lines.append(f"  {device['device']}: {device['name']}")
        for name, value in device["capabilities"].items():
            shown = value if isinstance(value, str) else "yes" if value else "no"
            lines.append(f"    {name.replace('_', ' '):<21}{shown}")
    lines += ["", "Fixes"]
    width = max(len(fix["name"]) for fix in report["fixes"]) + 2
    for fix in report["fixes"]:
        lines.append(f"  {fix['name']:<{width}}{'applies' if fix['applies'] else 'not needed':<12}{fix['why']}")
    return "\n".join(lines)
