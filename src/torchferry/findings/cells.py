"""A notebook's cells, and the file names that their code runs under. Cells count from 1, Markdown ones too."""

from __future__ import annotations

import functools
import json
import re

from torchferry.errors import TorchferryError

_NAME = re.compile(r"(?s)(.*\.ipynb):cell (\d+)")


def file_name(notebook: str, cell: int) -> str:
    return f"{notebook}:cell {cell}"


def split(file: str) -> tuple[str, int | None]:
    named = _NAME.fullmatch(file)
    return (named[1], int(named[2])) if named else (file, None)


@functools.cache
def code_of(notebook: str) -> dict[int, str]:
    try:
        with open(notebook, "rb") as file:
            content = json.load(file)
        language = content.get("metadata", {}).get("kernelspec", {}).get("language", "python")
        cells = enumerate(content["cells"], 1)
        code = {number: "".join(cell["source"]) for number, cell in cells if cell["cell_type"] == "code"}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise TorchferryError(
            f"cannot read {notebook} as a notebook ({type(error).__name__}: {error}). Open it in Jupyter and save it."
        ) from None
    if not language.lower().startswith("python"):
        raise TorchferryError(f"{notebook} is a notebook in {language}, and only Python ones can be run")
    return {number: re.sub(r"\r\n?", "\n", source) for number, source in code.items()}
