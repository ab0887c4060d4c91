"""A job is a program with all its child processes: their shared settings, and the journal that they report to."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torchferry.findings.records import Finding

PRECISIONS = ("auto", "keep", "fp32", "bf16", "fp16")


def new_job(*settings: Any, **named: Any) -> Job:
    return Job(os.urandom(12).hex(), *settings, **named)


# The launcher builds one of these before the program starts, so this file imports nothing slow up front.
class Job(NamedTuple):
    name: str
    device: str = "auto"
    precision: str = "auto"
    gpus: int | None = None
    strict: bool = False
    quiet: bool = False
    own: Sequence[str] = ()
    report: str | None = None
    checking: bool = False
    steps: int | None = None
    announced: bool = False
    # Fixed when the job starts, since a script may change TMPDIR.
    scratch: str = os.path.abspath(os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp")

    def to_text(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_text(cls, text: str) -> Job:
        return cls(**json.loads(text))

    def claim(self, name: str) -> bool:
        """True for the first of the job's processes to ask."""
        try:
            open(self._file(name), "x").close()
        except OSError:
            return False
        return True

    def write(self, journal: str, entries: list[dict[str, Any]]) -> None:
        """Append to one process's journal. A later entry for a finding replaces an earlier one."""
        with open(self._file(f"{journal}.jsonl"), "a", encoding="utf-8") as file:
            file.write("".join(json.dumps(entry) + "\n" for entry in entries))

    def collect(self) -> tuple[list[Finding], dict[str, Any]]:
        """Every process's findings, and the facts that they noted. The journals are then removed."""
        import shutil
        from pathlib import Path

        from torchferry.findings import records as findings

        found: dict[Any, Finding] = {}
        facts: dict[str, Any] = {}
        for path in sorted(Path(self._folder).glob("*.jsonl")):
            # The last line of a killed process may be unfinished.
            for line in path.read_text(encoding="utf-8").split("\n")[:-1]:
                entry = json.loads(line)
                if "kind" in entry:
                    finding = findings.Finding(**entry)
                    found[path, finding.identity] = finding
                else:
                    facts.update(entry)
        shutil.rmtree(self._folder, ignore_errors=True)
        return findings.merged(found.values()), facts

    @property
    def _folder(self) -> str:
        return os.path.join(self.scratch, f"torchferry-{self.name}")

    def _file(self, name: str) -> str:
        # Made only once there is something to write, so that a killed job rarely leaves it behind.
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        return os.path.join(self._folder, name)
