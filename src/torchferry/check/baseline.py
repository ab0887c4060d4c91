"""A file of known findings. Each is named by its statement and not its line, so it survives moves and reformatting."""

from __future__ import annotations

import ast
import functools
import json
import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torchferry import _sizes
from torchferry._files import atomic
from torchferry.errors import TorchferryError
from torchferry.findings.records import Finding
from torchferry.launch.reporting.crashes import CRASH

VERSION = 1


class Entry(NamedTuple):
    file: str
    rule: str
    operator: str
    code: str
    device: str


def entry_of(finding: Finding, root: str, device: str) -> Entry:
    _, is_installed, inside = finding.file.rpartition(f"-packages{os.sep}")
    file = inside if is_installed else os.path.relpath(finding.file, root)
    return Entry(file.replace(os.sep, "/"), finding.rule, finding.operator, _statement_of(finding), device)


def split(known: Counter[Entry], device: str) -> tuple[Counter[Entry], Counter[Entry]]:
    """Return this device's entries, and the others. One file serves the checks for both."""
    own = Counter({entry: count for entry, count in known.items() if entry.device == device})
    return own, known - own


def sift(found: Sequence[Finding], known: Counter[Entry], root: str, device: str) -> tuple[list[Finding], int]:
    """Return the new findings, and how many known ones did not occur. Of too many alike, the last are the new ones."""
    allowed: dict[Entry, list[tuple[int | None, int]]] = {}
    new = []
    for finding in found:
        lines = allowed.setdefault(entry := entry_of(finding, root, device), [])
        if (finding.cell, finding.line) not in lines and len(lines) < known[entry]:
            lines.append((finding.cell, finding.line))
        if (finding.cell, finding.line) not in lines:
            new.append(finding)
    return new, known.total() - sum(map(len, allowed.values()))


def entries_of(found: Sequence[Finding], root: str, device: str) -> Counter[Entry]:
    """Count the findings' entries. A crash is left out, since it hides whatever comes after it."""
    places = {(entry_of(f, root, device), f.cell, f.line) for f in found if f.rule != CRASH.name}
    return Counter(entry for entry, _, _ in places)


def read(path: str) -> Counter[Entry]:
    try:
        content = json.loads(_sizes.read_at_most(path))
        if content["version"] != VERSION:
            raise TorchferryError(f"the baseline {path} has version {content['version']!r}. Upgrade torchferry.")
        rows = [{"device": "mps", **row} for row in content["known"]]
        return Counter({Entry(*map(row.__getitem__, Entry._fields)): int(row["count"]) for row in rows})
    except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else f"it is not one ({type(error).__name__}: {error})"
        cure = "Write it with --update-baseline." if isinstance(error, OSError) else "Mend it, or delete it."
        raise TorchferryError(f"cannot read the baseline {path}: {cause}. {cure}") from None


def write(path: str, known: Counter[Entry]) -> None:
    rows = [{**entry._asdict(), "count": count} for entry, count in sorted(known.items())]
    with atomic.replacing(path) as file:
        file.write(json.dumps({"version": VERSION, "known": rows}, indent=2).encode() + b"\n")


def _statement_of(finding: Finding) -> str:
    """Return the normalised text of the finding's statement, or only the head of a compound one."""
    statement = _statements_in(tuple(finding.lines)).get(finding.line)
    text = ast.unparse(statement).partition("\n")[0] if statement else finding.source
    # How `unparse` spaces, quotes and brackets differs between releases of Python.
    return " ".join(text.translate(str.maketrans('()"', "  '")).split())


@functools.lru_cache(maxsize=64)
def _statements_in(lines: tuple[str, ...]) -> dict[int, ast.stmt]:
    """Map each line to the innermost statement that holds it."""
    try:
        tree = ast.parse("".join(line.rstrip("\n") + "\n" for line in lines))
    except (SyntaxError, ValueError):
        return {}
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
    return {line: node for node in statements for line in range(node.lineno, (node.end_lineno or 0) + 1)}
