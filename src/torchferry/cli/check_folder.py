"""`torchferry check FOLDER`: a first answer from the source alone."""

from __future__ import annotations

import argparse

from torchferry.check import text, unconfirmed
from torchferry.cli import output
from torchferry.errors import TorchferryError
from torchferry.findings import reports
from torchferry.findings.records import short_path
from torchferry.stand_ins import PACKAGES


def main(options: argparse.Namespace) -> int:
    needs_a_run = options.fix or options.diff or options.update_baseline or options.require_device
    if needs_a_run or options.device != "mps" or options.format not in ("text", "json"):
        raise TorchferryError(
            "a folder is only read, for a Mac, and reported as text or JSON. For the rest, name the script to run."
        )
    found, unread = unconfirmed.in_folder(options.program[0])
    lines = unconfirmed.each_once(line for line in found if not (line.package and line.use.guard))
    packages = {name: name in PACKAGES for name in sorted({line.package for line in found} - {""})}
    words = f"{len(lines)} unconfirmed CUDA {'line' if len(lines) == 1 else 'lines'}, since nothing was run."
    words += " `torchferry check SCRIPT` finds what really breaks."
    words += f" Not read as Python: {', '.join(map(short_path, unread))}." * bool(unread)
    summary = f"torchferry check: {reports.plain(words)}"
    if options.format == "json":
        rows = [{"name": name, "supplied_by_run": is_supplied} for name, is_supplied in packages.items()]
        report = reports.as_json([], not_run=[line.fields() for line in lines], packages=rows, summary=words)
    else:
        verdicts = {True: "`run` supplies it", False: "`run` does not supply it"}
        needs = "\n".join(f"  {name}: {verdicts[is_supplied]}" for name, is_supplied in packages.items())
        parts = {"Lines that name CUDA (unconfirmed):": text.as_list(lines), "CUDA-only packages:": needs}
        report = "\n\n".join([*(f"{title}\n{body}" for title, body in parts.items() if body), summary])
    output.deliver(report, summary, options.output)
    return 0
