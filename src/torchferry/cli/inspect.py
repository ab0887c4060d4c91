"""`torchferry inspect`: show what a checkpoint holds."""

from __future__ import annotations

import argparse
import json
import shutil
import sys
from typing import Any

from torchferry.cli import columns, output
from torchferry.errors import CheckpointError, DamagedCheckpointError
from torchferry.findings.reports import plain, visible
from torchferry.launch.parent.program import require_torch

_INTEGRITY = {
    "unchecked": "not checked; --verify reads every byte",
    "verified": "verified: every checksum holds",
    "unverifiable": "unverifiable: the file has no checksums",
}


def main(options: argparse.Namespace) -> int:
    require_torch()
    from torchferry.checkpoint import inspection

    try:
        with output.warnings_as_notes():
            report = inspection.describe(options.file, options.verify)
    except CheckpointError as error:
        is_damaged = isinstance(error, DamagedCheckpointError)
        if options.json and is_damaged:
            verdict = {"file": options.file, "integrity": "damaged", "error": str(error)}
            output.show(json.dumps(verdict, indent=2), sys.stdout)
        output.show(f"torchferry: {visible(str(error))}", sys.stderr)
        return 1 if is_damaged else 2
    # A pipe has no width, so what a program reads is never shortened, unless COLUMNS asks for it.
    width = shutil.get_terminal_size(fallback=(0, 0)).columns or sys.maxsize
    output.show(json.dumps(report, indent=2) if options.json else "\n".join(_as_lines(report, width)), sys.stdout)
    return 0


def _size(count: float) -> str:
    for power, unit in ((3, "GB"), (2, "MB"), (1, "kB")):
        if count >= 1000**power:
            return f"{count / 1000**power:.1f} {unit}"
    return f"{count} B"


def _as_lines(report: dict[str, Any], width: int) -> list[str]:
    writer = f", torchferry format {report['torchferry_format']}" if report["torchferry_format"] else ""
    table = [["key", "shape", "dtype", "size", "device", ""]]
    for row in report["tensors"]:
        notes = [
            row["same_as"] and f"same as {row['same_as']}",
            row["shares_storage_with"] and f"shares storage with {row['shares_storage_with']}",
            row["layout"] != "strided" and row["layout"],
            row["requires_grad"] and "requires grad",
        ]
        note = ", ".join(filter(None, notes))
        cells = [row["key"], str(row["shape"]), row["dtype"], _size(row["bytes"]), row["device"], note]
        table.append([plain(cell) for cell in cells])
    facts = []
    if report["other_keys"]:
        facts.append(f"Other keys: {', '.join(f'{key} ({kind})' for key, kind in report['other_keys'].items())}")
    if report["metadata"].keys() - {"format"}:
        facts.append(f"Metadata: {', '.join(report['metadata'])}")
    if report["needs_allow"]:
        facts.append(f"Loading it runs code, so it needs allow={report['needs_allow']}")
    if problems := report["torch_load_problems"]:
        facts.append(f"Warning: torch.load refuses it by default (weights_only=True): {'; '.join(problems)}")
    for problem in report["mac_problems"] or ["nothing about its devices or types stops it loading"]:
        facts.append(f"On a Mac: {problem}")
    facts.append(f"Integrity: {_INTEGRITY[report['integrity']]}")
    title = f"{report['file']}: {report['format']}{writer}, {_size(report['bytes'])}, {len(report['tensors'])} tensors"
    return [
        *columns.wrapped(plain(title), width),
        *(columns.fitted(table, width) if report["tensors"] else ()),
        *(line for fact in facts for line in columns.wrapped(plain(fact), width)),
    ]
