"""The files that may be edited, and their present drafts."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from torchferry.check.editing.source import Source

# Asking `is_available()` starts CUDA's driver, after which neither of these works as it did.
_NEEDS_AN_UNSTARTED_DRIVER = r"CUDA_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|multiprocessing|os\.fork|ProcessPool"


class Project:
    def __init__(self, sources: Iterable[Source], torch: str, command: Sequence[str]) -> None:
        self.sources = {source.path: source for source in sources}
        self.torch, self.command = torch, command
        self.must_not_start_cuda = self.mentions(_NEEDS_AN_UNSTARTED_DRIVER)

    def mentions(self, pattern: str) -> bool:
        return any(re.search(pattern, source.text) for source in self)

    def __iter__(self) -> Iterator[Source]:
        return iter(self.sources.values())

    def source_of(self, file: str) -> Source | None:
        return self.sources.get(os.path.realpath(file))

    def has_torch(self, *release: int) -> bool:
        return tuple(map(int, re.findall(r"\d+", self.torch)[:2])) >= release

    def with_drafts(self, drafts: Iterable[Source]) -> Project:
        return Project([*self, *drafts], self.torch, self.command)


def read(files: Iterable[str], folders: Sequence[str]) -> tuple[list[Source], dict[str, str]]:
    """Return the files that are the project's to edit, and why each of the rest is not."""
    sources, refused = [], {}
    for file in sorted(set(map(os.path.realpath, files))):
        path = Path(file)
        if path.suffix == ".ipynb":
            refused[file] = "--fix does not edit notebooks"
        elif {"site-packages", "dist-packages"} & {*path.parts} or not any(map(path.is_relative_to, folders)):
            refused[file] = "it lies outside the project"
        elif all(_is_in_a_nested_repository(path, folder) for folder in folders if path.is_relative_to(folder)):
            refused[file] = "it belongs to another repository"
        elif not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK) and path.stat().st_mode & 0o222):
            refused[file] = "it is read-only"
        else:
            try:
                sources.append(Source(file, path.read_bytes()))
            except (OSError, SyntaxError, ValueError, RecursionError) as error:
                refused[file] = str(error)
    return sources, refused


def _is_in_a_nested_repository(path: Path, folder: str) -> bool:
    return any(Path(folder, each, ".git").exists() for each in path.relative_to(folder).parents[:-1])
