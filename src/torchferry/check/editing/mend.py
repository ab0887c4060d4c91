"""A mend is the changes to one file that should cure a finding. These are the tools for writing one."""

from __future__ import annotations

import ast
import enum
import itertools
import re
from string import Template

from torchferry.check.editing.names import Names
from torchferry.check.editing.project import Project
from torchferry.check.editing.source import Change, Node, Source

_BINDS_TIGHTLY = ast.Name | ast.Attribute | ast.Call | ast.Subscript


class Stage(enum.IntEnum):
    DEMAND = enum.auto()  # for CUDA, behind which nothing has run yet
    FLAG = enum.auto()  # that guards moves, which then all happen
    CHOICE = enum.auto()  # of the device, after which the script may pass by other findings' lines
    CALL = enum.auto()
    STRAY = enum.auto()  # a move that is missing
    IDLE = enum.auto()  # the script is given MPS only once the rest works there
    COPY = enum.auto()  # which moves are written to shows only once they are all edited


class Need(enum.Enum):
    """What must hold once all edits are made, or else the edits that need it are dropped."""

    SCALER = "autocast is left off without CUDA, since float16 needs a scaler and that could not be mended"
    DEVICE = "the scaler and autocast are left as they are, since the model stays on a Mac's CPU"
    WHOLE = "the script's own test for CUDA is left as it is, since what it guards still fails on a Mac"


class Mend(Names):
    """The changes to one file. New code is written with double quotes and `\\n`, and takes on the file's style."""

    def __init__(self, project: Project, source: Source, node: Node, stage: Stage = Stage.CALL) -> None:
        super().__init__(project, source, node)
        self.stage = stage
        self.changes: list[Change] = []
        self.new_files: list[Source] = []
        self.needs: set[Need] = set()
        self.must_reduce = ""  # a rule that must have fewer findings afterwards

    @property
    def identity(self) -> tuple[str, ...]:
        """A key for this mend, which stays the same while other statements are edited."""
        statement = self.source.statement_of(self.node)
        scope, text = getattr(self.source.scope_of(statement), "name", ""), self.source.text_of(self.node)
        head = self.source.lines[statement.lineno - 1].strip()
        return self.source.path, scope, head, text, *(change.text for change in self.changes)

    def unsafe(self) -> Mend:
        self.is_unsafe = True
        return self

    # Changes. `$name` in the code stands for `kept` text, which is the user's own and is not restyled.

    def put(self, start: int, end: int, code: str, **kept: str) -> Mend:
        code = styled(self.source, code, self._quote())
        self.changes.append(Change(start, end, Template(code).substitute(kept)))
        return self

    def replace(self, node: Node, code: str, **kept: str) -> Mend:
        return self.put(self.source.start(node), self.source.end(node), code, **kept)

    def wrap(self, node: ast.expr, before: str, after: str, **kept: str) -> Mend:
        """Put code around a node. The node's own text stays as it is, so that it may have changes of its own."""
        start, end = self.source.start(node), self.source.end(node)
        return self.put(start, start, before, **kept).put(end, end, after, **kept)

    def then(self, node: ast.expr, call: str, **kept: str) -> Mend:
        """Call a method of the node's value."""
        is_tight = isinstance(node, _BINDS_TIGHTLY)
        return self.wrap(node, "(" * (not is_tight), ")" * (not is_tight) + call, **kept)

    def loosely(self, node: ast.expr, code: str, **kept: str) -> Mend:
        """Replace a node with a conditional or a comparison."""
        return self.replace(node, f"({code})" if self._needs_brackets(node) else code, **kept)

    def only_if(self, node: ast.expr, test: str, otherwise: str, **kept: str) -> Mend:
        outer, inner = self._needs_brackets(node), isinstance(node, ast.IfExp | ast.Lambda | ast.NamedExpr)
        return self.wrap(node, "(" * (outer + inner), f"{')' * inner} if {test} else {otherwise}{')' * outer}", **kept)

    def guard(self, call: ast.Call, test: str) -> Mend:
        """Make a call whose result is not used depend on a test."""
        statement = self.source.statement_of(call)
        indent, rest = (
            self.source.indent_of(statement),
            self.source.text[self.source.end(statement) : self.source.end(statement) + 80],
        )
        if indent is None or rest.lstrip(" \t").startswith(";") or self.source.parent(call) is not statement:
            return self.only_if(call, test, "None")
        start = self.source.start(statement)
        return self.put(start, start, f"if {test}:\n$indent", indent=indent + self.source.indent_step)

    def add_argument(self, call: ast.Call, code: str, **kept: str) -> Mend:
        given: list[Node] = [*call.args, *call.keywords]
        end = self.source.end(call) - 1
        if given:
            last = max(map(self.source.end, given))
            # An argument's own brackets are not part of its node.
            closers = re.sub(r"#.*", lambda comment: " " * len(comment[0]), self.source.text[last:end])
            end = last + closers.rfind(")") + 1
        return self.put(end, end, ", " * bool(given) + code, **kept)

    def drop_keyword(self, call: ast.Call, name: str) -> bool:
        """Remove a keyword argument. Return False if it is absent or first, or a comment would go with it."""
        given: list[Node] = sorted([*call.args, *call.keywords], key=self.source.start)
        for before, keyword in itertools.pairwise(given):
            if getattr(keyword, "arg", None) == name:
                start = self.source.text.index(",", self.source.end(before))
                if "#" not in self.source.text[self.source.end(before) : self.source.end(keyword)]:
                    self.put(start, self.source.end(keyword), "")
                    return True
        return False

    def rename_method(self, call: ast.Call, code: str, **kept: str) -> Mend:
        """Replace the method's name and the bracket after it."""
        assert isinstance(call.func, ast.Attribute)
        end = self.source.end(call.func)
        return self.put(end - len(call.func.attr), self.source.text.index("(", end) + 1, code, **kept)

    def as_function(self, call: ast.Call, opening: str, keeps_arguments: bool = True) -> Mend:
        """Turn `x.method(...)` into a call that starts with `opening` and takes `x` next."""
        start, end = self.source.start(call), self.source.end(call.func)
        dot = self.source.text.rindex(".", start, end)
        self.put(start, start, opening)
        if keeps_arguments and (call.args or call.keywords):
            return self.put(dot, self.source.text.index("(", end) + 1, ", ")
        return self.put(dot, self.source.end(call), ")")

    def _needs_brackets(self, node: ast.expr) -> bool:
        match self.source.parent(node):
            case ast.Call(func=func):
                return func is node
            case ast.IfExp(orelse=orelse):
                return orelse is not node
            case ast.Assign() | ast.AnnAssign() | ast.Return() | ast.keyword() | ast.Expr() | ast.withitem():
                return False
            case ast.List() | ast.Dict() | ast.arguments() | ast.FormattedValue():
                return False
        return True

    def _quote(self) -> str:
        """Return the line's kind of quote, or else the file's. Before Python 3.12, an f-string cannot hold its own."""
        for each in list(self.source.around(self.node))[1:]:
            if isinstance(each, ast.JoinedStr):
                return "'" if self.source.text_of(each).endswith('"') else '"'
        used = set(self.source.lines[self.node.lineno - 1].partition("#")[0]) & {"'", '"'}
        return used.pop() if len(used) == 1 else self.source.quote


def styled(source: Source, code: str, quote: str) -> str:
    code = re.sub(r'"""|"', lambda found: found[0] if len(found[0]) == 3 else quote, code)
    code = re.sub(r"(?m)^(    )+", lambda found: source.indent_step * (len(found[0]) // 4), code)
    return code.replace("\n", source.newline)
