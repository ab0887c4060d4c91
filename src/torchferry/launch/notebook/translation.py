"""Translating a cell's magics into Python. Every line keeps its number."""

from __future__ import annotations

import ast
import importlib.util
import re
import sys
import textwrap

from torchferry.errors import TorchferryError
from torchferry.findings import cells

_MAGIC = re.compile(r"\s*([\w.,\[\]() ]+=\s*)?[!%].*|\s*(\?\??[\w.*]+|[\w.*]+\?\??)\s*")
_WITHOUT_ITS_MARK = re.compile(r"(\s*)((?:pip|conda|cd|ls|mkdir|cat|env|run|load_ext|matplotlib) +[^\s=(].*)")
# These run Python, which must stay at its own line. It is run once, and not timed.
_TIMER = re.compile(r"(\s*)([\w.,\[\]() ]+=\s*)?(%%?(?:time|timeit|prun)\b(?: +-(?:[nrpsl] *\w+|[oqtc]\b))* *)(.*)")


def of_notebook(notebook: str) -> dict[int, str]:
    """Return each code cell as Python, by its number."""
    return {number: as_python(source) for number, source in cells.code_of(notebook).items()}


def require_ipython() -> None:
    if not importlib.util.find_spec("IPython"):
        raise TorchferryError(
            f"this notebook uses magics, which need IPython. Install it with: {sys.executable} -m pip install ipython"
        )


def as_python(cell: str) -> str:
    lines = textwrap.dedent(cell).split("\n")
    first = next((number for number, line in enumerate(lines) if line.strip()), 0)
    if lines[first].startswith("%%"):
        line, body = lines[first], "\n".join(lines[first + 1 :])
        if timed := _TIMER.fullmatch(line):
            return "\n" * first + timed[4] + "\n" + as_python(body)
        if line.split()[0] == "%%capture":
            return "\n" * first + f"get_ipython().capture({line!r})\n" + as_python(body)
        return "\n" * first + _by_ipython(f"{line}\n{body}")
    # Python says where the next magic is, so one inside a string or a bracket is left alone.
    while (at := _first_bad_line(lines)) is not None:
        end = next((end for end in range(at, len(lines)) if not lines[end].endswith("\\")), len(lines) - 1)
        whole = " ".join(line.removesuffix("\\") for line in lines[at : end + 1])
        if (python := _line_as_python(whole)) is None:
            break
        lines[at : end + 1] = [python, *[""] * (end - at)]
    return "\n".join(lines)


def _first_bad_line(lines: list[str]) -> int | None:
    try:
        ast.parse("\n".join(lines))
    except SyntaxError as error:
        # An unclosed quote in a later command is reported first.
        return min(error.lineno or 1, len(lines)) - 1
    return None


def _line_as_python(line: str) -> str | None:
    if timed := _TIMER.fullmatch(line):
        indent, target, timer, code = timed[1], timed[2] or "", timed[3], timed[4] or "pass"
        is_simple = not target and not re.match(r"(for|while|with|if)\b", code)
        return indent + (target or "pass;".ljust(len(timer)) * is_simple) + code  # which keeps its columns
    if bare := _WITHOUT_ITS_MARK.fullmatch(line):
        line = f"{bare[1]}%{bare[2]}"
    return line.removesuffix(line.lstrip()) + _by_ipython(line) if _MAGIC.fullmatch(line) else None


def _by_ipython(magic: str) -> str:
    require_ipython()
    from IPython.core.inputtransformer2 import TransformerManager

    return TransformerManager().transform_cell(magic.lstrip()).rstrip("\n")
