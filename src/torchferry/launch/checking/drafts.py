"""`--fix` tries its edits before any file changes: the program reads a draft wherever it would read the file."""

from __future__ import annotations

import builtins
import importlib.util
import io
import os
import sys
import tokenize
from collections.abc import Sequence
from typing import Any

from torchferry._patch.ledger import Patches

_drafts: dict[str, str] = {}


def of(path: str) -> str | None:
    """Return the path of a file's draft, or of the draft of the file that it is an installed copy of."""
    real = os.path.realpath(path) if _drafts else path
    _, is_installed, inside = real.rpartition(f"-packages{os.sep}")
    if not is_installed:
        return _drafts.get(real)
    sources = (source for source in _drafts if source.endswith(os.sep + inside))
    return next((_drafts[source] for source in sources if not os.path.exists(source) or _are_alike(source, real)), None)


def _are_alike(first: str, second: str) -> bool:
    """Return whether two files have the same bytes. It avoids `open`, which would give the drafts."""
    if not os.path.isfile(second):
        return False
    with io.FileIO(first) as one, io.FileIO(second) as other:
        return one.read() == other.read()


def install(patches: Patches, drafts: Sequence[Sequence[str]]) -> None:
    if not drafts:
        return
    _drafts.update((path, draft) for path, draft in drafts)
    names = {os.path.basename(path) for path in _drafts}

    def make(original: Any) -> Any:
        def open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            is_read = mode in ("r", "rb", "rt") and isinstance(file, str | os.PathLike)
            if is_read and (os.path.basename(file) in names or os.path.islink(file)):
                file = of(os.fsdecode(file)) or file
            return original(file, mode, *args, **kwargs)

        return staticmethod(open)  # a class may keep it, as pathlib does, and a builtin never becomes a method

    for owner, name in ((builtins, "open"), (io, "open"), (tokenize, "_builtin_open")):
        patches.wrap(owner, name, make)
    sys.meta_path.append(_NewFiles)


class _NewFiles:
    """Finds a module that is only a draft so far."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> Any:
        files = (os.path.join(folder, name.rpartition(".")[2] + ".py") for folder in path or sys.path)
        return next((importlib.util.spec_from_file_location(name, file) for file in files if of(file)), None)
