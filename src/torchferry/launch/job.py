"""A job is a program with all its child processes: their shared settings, and the journal that they report to."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torchferry import findings
from torchferry.findings import Finding

PRECISIONS = ("auto", "keep", "fp32", "bf16", "fp16")


def _new_folder_name() -> str:
    return os.path.join(tempfile.gettempdir(), f"torchferry-{os.urandom(12).hex()}")


@dataclass
class Job:
    device: str = "auto"
    precision: str = "auto"
    gpus: int | None = None
    strict: bool = False
    quiet: bool = False
    own: list[str] = field(default_factory=list)
    report: str | None = None
    checking: bool = False
    steps: int | None = None
    announced: bool = False
    # Made only once a process has something to write, so that a killed job rarely leaves it behind.
    folder: str = field(default_factory=_new_folder_name)

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> Job:
        return cls(**json.loads(text))

    def claim(self, name: str) -> bool:
        """True for the first of the job's processes to ask."""
        try:
            self._file(name).touch(exist_ok=False)
        except OSError:
            return False
        return True

    def write(self, journal: str, entries: list[dict[str, Any]]) -> None:
        """Append to one process's journal. A later entry for a finding replaces an earlier one."""
        with self._file(f"{journal}.jsonl").open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps(entry) + "\n" for entry in entries))

    def collect(self) -> tuple[list[Finding], dict[str, Any]]:
        """Every process's findings, and the facts that they noted. The journals are then removed."""
        found: dict[Any, Finding] = {}
        facts: dict[str, Any] = {}
        for path in sorted(Path(self.folder).glob("*.jsonl")):
            # The last line of a killed process may be unfinished.
            for line in path.read_text(encoding="utf-8").split("\n")[:-1]:
                entry = json.loads(line)
                if "kind" in entry:
                    finding = Finding(**entry)
                    found[path, finding.identity] = finding
                else:
                    facts.update(entry)
        shutil.rmtree(self.folder, ignore_errors=True)
        return findings.merged(found.values()), facts

    def _file(self, name: str) -> Path:
        os.makedirs(self.folder, mode=0o700, exist_ok=True)
        return Path(self.folder, name)
