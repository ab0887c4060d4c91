"""A notebook's cells, and the file names that their code runs under. Cells count from 1, Markdown ones too."""

from __future__ import annotations

import functools
import json
import re

from torchferry import _sizes
from torchferry.errors import TorchferryError

_LARGEST = 2**30
_NAME = re.compile(r"(?s)(.*\.(?i:ipynb)):cell (\d+)")


# `--fix` puts a draft's cells here, to be read in place of the file's.
drafts: dict[str, dict[int, str]] = {}


def is_a_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def file_name(notebook: str, cell: int) -> str:
    return f"{notebook}:cell {cell}"


def split(file: str) -> tuple[str, int | None]:
    named = _NAME.fullmatch(file)
    return (named[1], int(named[2])) if named else (file, None)


def code_of(notebook: str) -> dict[int, str]:
    return drafts.get(notebook) or _read(notebook)


@functools.cache
def _read(notebook: str) -> dict[int, str]:
    try:
        return code_in(_sizes.read_at_most(notebook, _LARGEST), notebook)
    except (OSError, ValueError) as error:
        raise _unreadable(notebook, error) from None


def _unreadable(notebook: str, error: Exception) -> TorchferryError:
    cause = f"{type(error).__name__}: {error}"
    return TorchferryError(f"cannot read {notebook} as a notebook ({cause}). Open it in Jupyter and save it.")


def code_in(saved: bytes, notebook: str) -> dict[int, str]:
    try:
        content = json.loads(saved)
        language = content.get("metadata", {}).get("kernelspec", {}).get("language", "python")
        cells = enumerate(content["cells"], 1)
        code = {number: "".join(cell["source"]) for number, cell in cells if cell["cell_type"] == "code"}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise _unreadable(notebook, error) from None
    if not str(language).lower().startswith("python"):
        raise TorchferryError(f"{notebook} is a notebook in {language}, and only Python ones can be run")
    return {number: re.sub(r"\r\n?", "\n", source) for number, source in code.items()}
