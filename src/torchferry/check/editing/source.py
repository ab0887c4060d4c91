"""One Python file, as text and as a tree, and where in the text each node lies."""

from __future__ import annotations

import ast
import bisect
import collections
import functools
import io
import itertools
import linecache
import re
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from torchferry.findings.records import Finding

N = TypeVar("N", bound=ast.AST)
Node = ast.expr | ast.stmt | ast.keyword | ast.alias
Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class Change(NamedTuple):
    start: int
    end: int
    text: str


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of bad escapes, which the program's own run has reported
        return ast.parse(text)


def changed(text: str, changes: Iterable[Change]) -> str:
    """Return text with the changes made. Insertions at one place keep their order."""
    pieces, done = [], 0
    for start, end, new in sorted(changes, key=lambda change: change[:2]):
        pieces += [text[done:start], new]
        done = max(done, end)
    return "".join(pieces) + text[done:]


class Source:
    def __init__(self, path: str, content: bytes) -> None:
        """Parse a file. Raise SyntaxError or ValueError if it cannot be edited without loss."""
        self.path, self.content = path, content
        self.text = self.decode()
        self.tree = parse(self.text)
        self.lines = io.StringIO(self.text, newline="").readlines()
        self._line_starts = [0, *itertools.accumulate(map(len, self.lines))]
        self._of_kind: dict[type, list[Any]] = {}

    def decode(self) -> str:
        self.encoding = tokenize.detect_encoding(io.BytesIO(self.content.replace(b"\r", b"\n")).readline)[0]
        if (text := self.content.decode(self.encoding)).encode(self.encoding) != self.content:
            raise ValueError(f"its bytes would not survive being read and written as {self.encoding}")
        return text

    @property
    def as_typed(self) -> str:
        return self.text

    def with_text(self, text: str) -> Source:
        return Source(self.path, text.encode(self.encoding))

    def located(self, finding: Finding) -> Finding:
        """Return a finding with its lines counted in this text."""
        return finding

    def show_as(self, file: str) -> None:
        """Make findings in a file read their lines, and their accepting comments, from this text."""
        linecache.cache[file] = (len(self.text), None, [line.rstrip("\r\n") + "\n" for line in self.lines], file)

    @functools.cached_property
    def _parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    @functools.cached_property
    def _by_line(self) -> dict[int, list[ast.expr | ast.stmt]]:
        found = collections.defaultdict(list)
        for node in self._parents:
            if isinstance(node, ast.expr | ast.stmt):
                for line in range(node.lineno, (node.end_lineno or 0) + 1):
                    found[line].append(node)
        return found

    @functools.cached_property
    def newline(self) -> str:
        return next(iter(re.findall(r"\r\n|\r|\n", self.text)), "\n")

    @functools.cached_property
    def indent_step(self) -> str:
        blocks = (node.body[0] for node in self.tree.body if isinstance(node, Scope | ast.If | ast.For | ast.With))
        return next(filter(None, map(self.indent_of, blocks)), "    ")

    @functools.cached_property
    def quote(self) -> str:
        plain = self.as_typed.replace('"""', "").replace("'''", "")
        return "'" if plain.count("'") > plain.count('"') else '"'

    @functools.cached_property
    def imports(self) -> dict[str, str]:
        """What each imported name stands for."""
        names = {}
        for node in self.all(ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                names[alias.asname or top] = alias.name if alias.asname else top
        for origin in self.all(ast.ImportFrom):
            for alias in origin.names:
                names[alias.asname or alias.name] = f"{'.' * origin.level}{origin.module}.{alias.name}"
        return names

    @functools.cached_property
    def words(self) -> frozenset[str]:
        """Every name that the file binds or reads."""
        kinds = {ast.Name: "id", ast.arg: "arg", ast.FunctionDef: "name", ast.ClassDef: "name"}
        return frozenset([*self.imports, *(getattr(n, kinds[type(n)]) for n in self._parents if type(n) in kinds)])

    def all(self, kind: type[N]) -> list[N]:
        if kind not in self._of_kind:
            self._of_kind[kind] = [node for node in self._parents if isinstance(node, kind)]
        return self._of_kind[kind]

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the node and those that hold it, innermost first."""
        yield node
        while node in self._parents:
            yield (node := self._parents[node])

    def scope_of(self, node: ast.AST) -> Scope:
        return next(each for each in self.around(self._parents[node]) if isinstance(each, Scope))

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(each for each in self.around(node) if isinstance(each, ast.stmt))

    def dotted(self, node: ast.AST) -> str:
        """Return the full name of something imported, or ""."""
        if isinstance(node, ast.Attribute):
            return f"{owner}.{node.attr}" if (owner := self.dotted(node.value)) else ""
        return self.imports.get(node.id, "") if isinstance(node, ast.Name) else ""

    def line_start(self, line: int) -> int:
        return self._line_starts[min(line - 1, len(self.lines))]

    def line_at(self, offset: int) -> int:
        return bisect.bisect_right(self._line_starts, offset)

    def start(self, node: Node) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Node) -> int:
        return self._offset(node.end_lineno or 0, node.end_col_offset or 0)

    def _offset(self, line: int, utf8_column: int) -> int:
        return self.line_start(line) + len(self.lines[line - 1].encode()[:utf8_column].decode(errors="ignore"))

    def text_of(self, node: Node) -> str:
        return self.text[self.start(node) : self.end(node)]

    def indent_of(self, statement: ast.stmt) -> str | None:
        """Return a statement's indentation, or None if it does not begin its line."""
        before = self.text[self.line_start(statement.lineno) : self.start(statement)]
        return None if before.strip() else before

    def blamed(self, finding: Finding, kind: type[N]) -> list[N]:
        """Return the nodes that a finding may mean. Without columns, as on Python 3.10, all that touch its line."""
        end = finding.end_column and finding.end_line and self.line_start(finding.end_line) + finding.end_column - 1
        return [
            node
            for node in self._by_line.get(finding.line, ())
            if isinstance(node, kind) and (not end or self.end(node) == end) and self.is_where_it_says(node)
        ]

    def calls_of_blamed_names(self, finding: Finding) -> list[ast.Call]:
        """Return the calls of the names that a finding may mean. Where a function is missing, its name fails."""
        names = self.blamed(finding, ast.Attribute)
        return [call for call in self.all(ast.Call) if call.func in names]

    def is_where_it_says(self, node: ast.expr | ast.stmt) -> bool:
        """Return whether a node's position is right. Before Python 3.12, one inside an f-string can be wrong."""
        if not any(isinstance(each, ast.JoinedStr) for each in list(self.around(node))[1:]):
            return True
        try:
            return ast.unparse(parse(f"({self.text_of(node)})")) == ast.unparse(node)
        except (SyntaxError, IndexError):
            return False
