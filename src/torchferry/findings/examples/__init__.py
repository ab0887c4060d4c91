"""Each rule's example and what to write instead, for `torchferry rule` and the manual. No program's start loads them.

A file here is one subject: its `title`, and a table for each rule. A text is Python that follows `PRELUDE`, or a shell
command after "$ ".
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# The files, in the manual's order.
SUBJECTS = (
    "cuda_calls", "packages", "older_code", "any_device", "mps_limits", "mps_values", "mps_gradients", "processes",
    "ranks", "gpu",
)  # fmt: skip
PROMPT = "$ "
PRELUDE = """\
import os, numpy as np, torch, torch.distributed as dist, torch.nn as nn, torch.nn.functional as F
from torch.utils.data import DataLoader
device = torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")
"""


class Example(NamedTuple):
    subject: str
    title: str  # the subject's
    example: str
    instead: str


def load() -> dict[str, Example]:
    """Return the examples by their rules' names, in the manual's order."""
    examples = {}
    for subject in SUBJECTS:
        tables = tomllib.loads(Path(__file__).with_name(f"{subject}.toml").read_text(encoding="utf-8"))
        title = tables.pop("title")
        examples.update({name: Example(subject, title, **texts) for name, texts in tables.items()})
    return examples
