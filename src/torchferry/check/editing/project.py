"""The files that may be edited, and their present drafts."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torchferry.check.editing.notebooks import Notebook
from torchferry.check.editing.source import Source
from torchferry.errors import TorchferryError
from torchferry.findings import cells

T = TypeVar("T")

# Asking `is_available()` starts CUDA's driver, after which neither of these works as it did.
_NEEDS_AN_UNSTARTED_DRIVER = r"CUDA_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|multiprocessing|os\.fork|ProcessPool"
_UNREADABLE = (OSError, SyntaxError, ValueError, RecursionError, TorchferryError)


class Facts(NamedTuple):
    """What a run has shown of the program."""

    torch: str
    command: Sequence[str] = ()
    modules: Mapping[str, str | None] = {}  # each file's name, if it was imported
    ranks: str = ""  # how a distributed run's processes start: "spawned", or "launched" as by torchrun
    ranks_keep_the_cpu: bool = False  # on a Mac, since the edits that gave them MPS did not hold


class Project:
    def __init__(self, sources: Iterable[Source], facts: Facts) -> None:
        self.sources, self.facts = {source.path: source for source in sources}, facts
        self.mentions = functools.cache(lambda pattern: any(re.search(pattern, source.text) for source in self))
        self._known: dict[Callable[[Project], Any], Any] = {}

    @property
    def must_not_start_cuda(self) -> bool:
        return self.mentions(_NEEDS_AN_UNSTARTED_DRIVER)

    def once(self, work_out: Callable[[Project], T]) -> T:
        """Return what a function makes of the project, which is worked out only the first time."""
        if work_out not in self._known:
            self._known[work_out] = work_out(self)
        return self._known[work_out]

    def __iter__(self) -> Iterator[Source]:
        return iter(self.sources.values())

    def source_of(self, file: str) -> Source | None:
        return self.sources.get(file) or self.sources.get(os.path.realpath(file))

    def beside(self, source: Source, module: str) -> tuple[str, str]:
        """Return the path of a new module in a file's folder, and the package that it is then imported from."""
        folder, file = os.path.split(source.path)
        name = self.facts.modules.get(source.path) or ""
        return os.path.join(folder, f"{module}.py"), name if file == "__init__.py" else name.rpartition(".")[0]

    def has_torch(self, *release: int) -> bool:
        return tuple(map(int, re.findall(r"\d+", self.facts.torch)[:2])) >= release

    def differs_from(self, other: Project) -> list[Source]:
        """Return the files that are new, or not as they are in another project."""
        return [each for each in self if each.content != getattr(other.sources.get(each.path), "content", None)]

    def with_drafts(self, drafts: Iterable[Source]) -> Project:
        return Project([*self, *drafts], self.facts)


def read(files: Iterable[str], folders: Sequence[str]) -> tuple[list[Source], dict[str, str]]:
    """Return the files that are the project's to edit, and why each of the rest is not."""
    sources, refused = [], {}
    for file in sorted(set(map(os.path.realpath, files))):
        path = Path(file)
        if {"site-packages", "dist-packages"} & {*path.parts} or not any(map(path.is_relative_to, folders)):
            refused[file] = "it lies outside the project"
        elif all(_is_in_a_nested_repository(path, folder) for folder in folders if path.is_relative_to(folder)):
            refused[file] = "it belongs to another repository"
        elif not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK) and path.stat().st_mode & 0o222):
            refused[file] = "it is read-only"
        else:
            try:
                sources.append(_source_at(file))
            except _UNREADABLE as error:
                refused[file] = str(error)
    return sources, refused


def readable(files: Iterable[str]) -> Iterator[Source]:
    """Yield those of some files that parse, whether or not they may be edited."""
    for file in sorted(set(map(os.path.realpath, files))):
        with contextlib.suppress(*_UNREADABLE):
            yield _source_at(file)


def _source_at(file: str) -> Source:
    return (Notebook if cells.is_a_notebook(file) else Source)(file, Path(file).read_bytes())


def _is_in_a_nested_repository(path: Path, folder: str) -> bool:
    return any(Path(folder, each, ".git").exists() for each in path.relative_to(folder).parents[:-1])
