"""A notebook as one Python file, so that it is edited as a script is."""

from __future__ import annotations

import difflib
import json
import re
from dataclasses import replace

from torchferry.check.editing.source import Source
from torchferry.findings import cells
from torchferry.findings.records import Finding
from torchferry.launch.notebook import translation

_HEAD = "# %% torchferry's cell {}"


class Notebook(Source):
    """Its text is the code cells in turn, each under a comment, with magics translated line for line."""

    def decode(self) -> str:
        self.encoding, self.cells = "utf-8", cells.code_in(self.content, self.path)
        self._as_typed: list[str] = []
        self._heads: dict[int, int] = {}
        python: list[str] = []
        for number, code in self.cells.items():
            typed, translated = code.split("\n"), translation.as_python(code).split("\n")
            self._heads[number] = len(python) + 1
            self._as_typed += [_HEAD.format(number), *typed]
            python += [_HEAD.format(number), *(translated + [""] * len(typed))[: len(typed)]]
        return "\n".join(python) + "\n"

    @property
    def as_typed(self) -> str:
        return "\n".join(self.cells.values())

    def with_text(self, text: str) -> Source:
        """Return the notebook with changed cells. Raise ValueError if a magic's line would change."""
        old, new, lines = self.text.split("\n")[:-1], text.split("\n")[:-1], []
        for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
            if kind != "equal" and old[start:end] != self._as_typed[start:end]:
                raise ValueError("a line with a magic cannot be edited")
            lines += self._as_typed[start:end] if kind == "equal" else new[new_start:new_end]
        _, *parts = re.split(f"(?m)^{_HEAD.format('([0-9]+)')}\n", "\n".join(lines) + "\n")
        saved = self.content.decode("utf-8-sig")
        notebook = json.loads(saved)
        for number, code in zip(map(int, parts[::2]), parts[1::2], strict=True):
            if (code := code.removesuffix("\n")) != self.cells[number]:
                cell, code = notebook["cells"][number - 1], code.rstrip("\n")
                cell["source"] = code if isinstance(cell["source"], str) else re.findall(r"[^\n]*\n|[^\n]+", code)
        indent = re.match(r"\s*\{\r?\n([ \t]*)", saved)
        written = json.dumps(notebook, indent=indent and indent[1], ensure_ascii=saved.isascii())
        written = written.replace("\n", "\r\n" if "\r\n" in saved else "\n") + saved[len(saved.rstrip()) :]
        return Notebook(self.path, written.encode())

    def located(self, finding: Finding) -> Finding:
        if not finding.cell:
            return finding
        above = self._heads[finding.cell]
        return replace(
            finding, cell=0, line=above + finding.line, end_line=finding.end_line and above + finding.end_line
        )

    def show_as(self, file: str) -> None:
        cells.drafts[file] = self.cells
