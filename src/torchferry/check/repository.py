"""Mapping the findings of an installed project, which runs from site-packages, to the files in its repository."""

from __future__ import annotations

import filecmp
import os
import re
from dataclasses import replace
from pathlib import Path

from torchferry.findings.records import Finding
from torchferry.launch.child.own_project import NOT_PROJECTS

_SOURCE_FOLDERS = ("", "src", "python", "lib")
_INSTALLED = re.compile(r"(?s).*[/\\](?:site|dist)-packages[/\\](.*)")


def packages_in(root: str) -> list[str]:
    found = (file.parent.name for folder in _SOURCE_FOLDERS for file in Path(root, folder).glob("*/__init__.py"))
    return sorted(set(found) - NOT_PROJECTS)


def with_its_paths(finding: Finding, root: str) -> Finding:
    places = (caller.rpartition(":") for caller in finding.callers)
    callers = [f"{path_of(file, root)}:{line}" for file, _, line in places]
    return replace(finding, file=path_of(finding.file, root), callers=callers)


def path_of(file: str, root: str) -> str:
    """Return the repository's copy of an installed file, or else the file. A changed copy has other line numbers."""
    if (installed := _INSTALLED.fullmatch(file)) and os.path.isfile(file):
        for folder in _SOURCE_FOLDERS:
            source = os.path.join(root, folder, installed[1])
            if os.path.isfile(source) and filecmp.cmp(file, source, shallow=False):
                return source
    return file
