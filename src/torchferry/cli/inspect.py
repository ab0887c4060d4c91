from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from torchferry.errors import DamagedCheckpointError
from torchferry.findings.reports import plain
from torchferry.launch.program import require_torch

_INTEGRITY = {
    "unchecked": "not checked; --verify reads every byte",
    "verified": "verified: every checksum holds",
    "unverifiable": "unverifiable: the file has no checksums",
}


def main(options: argparse.Namespace) -> int:
    require_torch()
    from torchferry.checkpoint import inspection

    try:
        report = inspection.describe(options.file, options.verify)
    except DamagedCheckpointError as error:
        if options.json:
            print(json.dumps({"file": options.file, "integrity": "damaged", "error": str(error)}, indent=2))
        print(f"torchferry: {plain(str(error))}", file=sys.stderr)
        return 1
    print(json.dumps(report, indent=2) if options.json else "\n".join(_as_lines(report)))
    return 0


def _size(count: float) -> str:
    for power, unit in ((3, "GB"), (2, "MB"), (1, "kB")):
        if count >= 1000**power:
            return f"{count / 1000**power:.1f} {unit}"
    return f"{count} B"


def _as_lines(report: dict[str, Any]) -> list[str]:
    writer = f", torchferry format {report['torchferry_format']}" if report["torchferry_format"] else ""
    table = [["key", "shape", "dtype", "size", "device", ""]]
    for row in report["tensors"]:
        notes = [
            row["same_as"] and f"same as {row['same_as']}",
            row["shares_storage_with"] and f"shares storage with {row['shares_storage_with']}",
            row["layout"] != "strided" and row["layout"],
            row["requires_grad"] and "requires grad",
        ]
        cells = [
            row["key"],
            str(row["shape"]),
            row["dtype"],
            _size(row["bytes"]),
            row["device"],
            ", ".join(filter(None, notes)),
        ]
        table.append([plain(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    facts = [f"Other keys: {', '.join(f'{key} ({kind})' for key, kind in report['other_keys'].items())}"] * bool(
        report["other_keys"]
    )
    facts += [f"Loading it runs code, so it needs allow={report['needs_allow']}"] * bool(report["needs_allow"])
    facts += [
        f"On a Mac: {problem}"
        for problem in report["mac_problems"] or ["nothing about its devices or types stops it loading"]
    ]
    facts.append(f"Integrity: {_INTEGRITY[report['integrity']]}")
    return [
        plain(
            f"{report['file']}: {report['format']}{writer}, {_size(report['bytes'])}, {len(report['tensors'])} tensors"
        ),
        *("  " + "  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table if report["tensors"]),
        *map(plain, facts),
    ]
