"""A cell's magics as Python. Every line keeps its number."""

from __future__ import annotations

import ast
import re
import textwrap

from torchferry.errors import TorchferryError
from torchferry.findings import cells
from torchferry.launch.notebook import magics

_ESCAPED = re.compile(r"(\s*)([\w.,\[\]() ]+=\s*)?(!!?|%)(.*)")
_HELP = re.compile(r"(\s*)(\?\??[\w.*]+|[\w.*]+\?\??)\s*")
_WITHOUT_ITS_MARK = re.compile(r"(\s*)((?:pip|conda|cd|ls|mkdir|cat|env|run|load_ext|matplotlib) +[^\s=(].*)")
# These run Python, which must stay at its own line. It is run once, and not timed.
_TIMERS = re.compile(r"(?:time|timeit|prun)\b(?: +-(?:[nrpsl] *\w+|[oqtc]\b))* *")


def of_notebook(notebook: str) -> dict[int, str]:
    translated = {}
    for number, source in cells.code_of(notebook).items():
        try:
            translated[number] = as_python(source)
        except LookupError as unknown:
            raise TorchferryError(
                f"{cells.file_name(notebook, number)} uses the magic {unknown.args[0]}, which torchferry cannot run. "
                "Remove it, or run the notebook in Jupyter with `%load_ext torchferry`."
            ) from None
    return translated


def as_python(cell: str) -> str:
    lines = textwrap.dedent(cell).split("\n")
    first = next((number for number, line in enumerate(lines) if line.strip()), 0)
    if named := re.match(r"%%(\w+) *(.*)", lines[first]):
        name, rest, body = named[1], named[2], "\n".join(lines[first + 1 :])
        if name in ("time", "timeit", "prun"):
            return "\n" * first + _TIMERS.sub("", f"{name} {rest}", count=1) + "\n" + as_python(body)
        magics.require(f"%%{name}")
        if name == "capture":
            return "\n" * first + f"get_ipython().capture({rest!r})\n" + as_python(body)
        return "\n" * first + f"get_ipython().run_cell_magic({name!r}, {rest!r}, {body!r})"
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
    if asked := _HELP.fullmatch(line):
        return f"{asked[1]}pass"
    if bare := _WITHOUT_ITS_MARK.fullmatch(line):
        line = f"{bare[1]}%{bare[2]}"
    if not (escaped := _ESCAPED.fullmatch(line)):
        return None
    indent, target, mark, rest = escaped[1], escaped[2] or "", escaped[3], escaped[4]
    if mark != "%":
        return f"{indent}{target}get_ipython().{'getoutput' if target else 'system'}({rest!r})"
    if timer := _TIMERS.match(rest):
        code = rest[timer.end() :] or "pass"
        is_simple = not target and not re.match(r"(for|while|with|if)\b", code)
        return indent + (target or "pass;".ljust(timer.end() + 1) * is_simple) + code  # which keeps its columns
    name, _, argument = rest.partition(" ")
    magics.require(f"%{name}")
    return f"{indent}{target}get_ipython().run_line_magic({name!r}, {argument!r})"
