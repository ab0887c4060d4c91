"""`torchferry convert`: rewrite a checkpoint as one that opens on any machine."""

from __future__ import annotations

import argparse
import glob
import os
import sys

from torchferry.cli import output
from torchferry.errors import CheckpointError
from torchferry.findings.reports import plain, visible
from torchferry.launch.parent.program import require_torch

_LARGE_BYTES = 50_000_000
_SHORT_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class _Progress:
    """Prints a large file's progress. It is read once and written once, so the total is about twice its size."""

    def __init__(self, source: str) -> None:
        folder = source if os.path.isdir(source) else os.path.dirname(source)
        is_sharded = os.path.isdir(source) or source.endswith(".json")
        parts = glob.glob(os.path.join(glob.escape(folder), "*.safetensors")) if is_sharded else [source]
        self._total = 2 * sum(map(os.path.getsize, filter(os.path.isfile, parts)))
        self._done = self._shown = 0
        self._is_live = sys.stderr.isatty()

    def advance(self, count: int) -> None:
        self._done += count
        percent = min(100 * self._done // max(self._total, 1), 99)
        if percent >= self._shown + (1 if self._is_live else 10):
            self._show(percent)

    def finish(self) -> None:
        self._show(100)

    def _show(self, percent: int) -> None:
        self._shown = percent
        if self._total >= 2 * _LARGE_BYTES:
            end = "\r" if self._is_live and percent < 100 else "\n"
            print(f"converting: {percent}%", end=end, file=sys.stderr, flush=True)


def main(options: argparse.Namespace) -> int:
    require_torch()
    import torch

    from torchferry.checkpoint import converting
    from torchferry.checkpoint.pickling.allowlist import AllowedNames

    class AllowedByFlag(AllowedNames):
        def option_for(self, name: str) -> str:
            return f"--allow {name!r}"

    dtype = options.dtype and getattr(torch, _SHORT_NAMES.get(options.dtype, options.dtype))
    progress = _Progress(options.source)
    sys.path.append(os.getcwd())  # an allowed class is usually the user's own
    try:
        with output.warnings_as_notes():
            allowed = AllowedByFlag(options.allow)
            notes = converting.convert(options.source, options.destination, dtype, allowed, progress.advance)
    except CheckpointError as error:
        error.args = (visible(str(error)),)  # it can quote names from an untrusted file
        raise
    progress.finish()
    for note in notes:
        output.show(plain(f"torchferry: {note}"), sys.stderr)
    output.show(plain(f"wrote {options.destination}"), sys.stdout)
    return 0
