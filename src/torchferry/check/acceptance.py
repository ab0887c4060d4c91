"""Which findings the project has accepted, by name, by place or with a comment, and what matched nothing."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
import tokenize
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchferry.findings.records import Finding
from torchferry.launch.reporting.crashes import CRASH

_COMMENT = re.compile(r"#\s*torchferry:\s*accept\b")


class Acceptance(NamedTuple):
    text: str
    folder: str  # where a relative path starts

    def covers(self, finding: Finding) -> bool:
        if self.text in (finding.rule, finding.kind, finding.operator, finding.operator.partition("::")[2]):
            return True
        path = os.path.normpath(os.path.join(self.folder, self.text))
        source = finding.file + f":cell {finding.cell}" * bool(finding.cell)
        if path in (finding.file, source, *(f"{source}:{line}" for line in _lines_of(finding))):
            return True
        if finding.file.startswith(path.rstrip(os.sep) + os.sep):
            return True
        return bool(re.search(r"[*?[]", self.text)) and self._matches_as_a_glob(finding.file)

    def _matches_as_a_glob(self, file: str) -> bool:
        """Return whether a file matches. `*` crosses folders, `**/` may be none, and a bare name matches anywhere."""
        text = os.path.normpath(self.text)
        path = file if os.path.isabs(text) else os.path.relpath(file, self.folder)
        patterns = {text, text.replace(f"**{os.sep}", ""), os.path.join(text, "*")}
        return any(fnmatch.fnmatch(name, pattern) for name in (path, os.path.basename(path)) for pattern in patterns)


def sift(found: Sequence[Finding], acceptances: Sequence[Acceptance], script: str) -> tuple[list[Finding], list[str]]:
    """Return the findings that count, and the acceptances that matched nothing.

    Comments are looked for in the script, and in the files that have findings.
    """
    open_to_it = [finding for finding in found if finding.rule != CRASH.name]  # a crash hides what comes after it
    matches = {each.text: list(filter(each.covers, open_to_it)) for each in acceptances}
    sources = {(finding.file, finding.cell): finding for finding in open_to_it}
    if script.endswith(".py"):
        sources.setdefault((script, None), Finding("", "", False, "", "", "", "", script, 0))
    for source, sample in sources.items():
        here = [finding for finding in open_to_it if (finding.file, finding.cell) == source]
        for line, statement in _comments_in(sample.lines):
            covered = [finding for finding in here if line in _lines_of(finding)]
            name = f"the comment at {sample.place.rpartition(':')[0]}:{line}"
            matches[name] = covered or [finding for finding in here if finding.line in statement]
    accepted = {id(finding) for covered in matches.values() for finding in covered}
    return [f for f in found if id(f) not in accepted], [name for name, covered in matches.items() if not covered]


def _lines_of(finding: Finding) -> range:
    return range(finding.line, (finding.end_line or finding.line) + 1)


def _comments_in(lines: list[str]) -> Iterator[tuple[int, range]]:
    """Yield each accepting comment's line, with the lines of the statement that it is in."""
    if not any(map(_COMMENT.search, lines)):
        return
    start, waiting = 0, []
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(iter(line.rstrip("\n") + "\n" for line in lines).__next__):
            if token.type == tokenize.COMMENT and _COMMENT.search(token.string):
                waiting.append(token.start[0])
            elif token.type == tokenize.NEWLINE or (token.type == tokenize.NL and not start):
                yield from ((line, range(start or line, token.start[0] + 1)) for line in waiting)
                start, waiting = 0, []
            elif token.string.strip() and token.type != tokenize.COMMENT:
                start = start or token.start[0]
