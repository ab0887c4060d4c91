"""Reading an `except` clause: does it carry on without what failed, give up, or pass the error on?"""

from __future__ import annotations

import ast
import enum
import re
from collections.abc import Iterator, Sequence
from typing import Any


class Fate(enum.Enum):
    HANDLED = enum.auto()  # the program has a way round, or was only asking
    GIVEN_UP = enum.auto()  # it is swallowed, and the work is not done
    UNCAUGHT = enum.auto()


_ENDS = re.compile(r"(\w+\.)*(exit|quit|_exit|abort|fail|fatal)$|(\w+\.)*\w*parser\.error$")
_LOGS = re.compile(r"(?i)print|log(?!it|_soft|sum)|warn|echo|traceback|\.(write|info|debug|error|exception|critical)$")
_REPORTS_A_FAILURE = re.compile(r"traceback|\.(error|exception|critical)\(|exc_info")
_ANNOUNCES_A_FALLBACK = re.compile(r"(?i)fall(s|ing)?[ -]?back|instead|(using|on|to) (the )?(cpu|float32)")
_TIDIES = re.compile(
    r"(?i)append|add$|put$|close|clean|finish|destroy|shutdown|empty_cache|collect|flush|sleep|save|dump|notify|alert"
    r"|send|report|capture|set_exception|zero_grad|\.set$|^(str|repr|type|format|dict)$|exc_info"
)
_TRAINS = re.compile(r"\b(backward|step|fit|main|\w*train\w*)\(")
_STANDS_IN = re.compile(r"(?i)cpu|float32|\.float\(|fallback|skip|xfail")


def path_through(body: Sequence[ast.stmt], error_name: str | None, names: dict[str, Any]) -> Iterator[ast.stmt]:
    """Yield the simple statements that a handler would run, with both branches of a test that cannot be answered."""
    about_the_error = {error_name}

    def value_of(node: ast.expr) -> Any:
        calls = [call for call in ast.walk(node) if isinstance(call, ast.Call)]
        if not all(_names_in(call) & about_the_error for call in calls):  # any other call may have effects
            raise LookupError
        return eval(ast.unparse(node), names)

    def follow(statements: Sequence[ast.stmt], is_certain: bool) -> Iterator[ast.stmt]:
        for statement in statements:
            if isinstance(statement, ast.If):
                try:
                    branch, is_known = statement.body if value_of(statement.test) else statement.orelse, is_certain
                except Exception:
                    branch, is_known = [*statement.body, *statement.orelse], False
                taken = list(follow(branch, is_known))
            elif isinstance(statement, ast.With | ast.For | ast.While | ast.Try):
                taken, is_known = list(follow(statement.body, False)), False
            else:
                taken, is_known = [statement], is_certain
                match statement:
                    case ast.Assign(targets=[ast.Name(id=name)]) if re.match(
                        rf"(str|repr)\({error_name}\)[\w.()]*$", ast.unparse(statement.value)
                    ):
                        names[name] = value_of(statement.value)
                        about_the_error.add(name)
            yield from taken
            if is_known and taken and isinstance(taken[-1], ast.Raise | ast.Return | ast.Continue | ast.Break):
                return

    return follow(body, True)


def ends_the_program(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=function)):
            return bool(_ENDS.match(ast.unparse(function)))
        case ast.Assert(test=ast.Constant(value=value)):
            return not value
    return False


def judge(block: ast.Try, path: list[ast.stmt], caught: set[type], below: Sequence[str], bound: set[str]) -> Fate:
    """Return the fate of an error whose handler raises nothing.

    Args:
        block: The `try` statement.
        path: The handler's statements.
        caught: The classes that the handler names.
        below: The source of each of the script's own functions between the block and the error.
        bound: The names that have a value already.
    """
    tried = "\n".join(map(ast.unparse, block.body))
    trains = bool(_TRAINS.search("\n".join([tried, *below])))
    if _only_asks_cuda(block) or any(_does_the_work(statement, block, trains) for statement in path):
        return Fate.HANDLED
    catches_all = bool(caught & {Exception, BaseException})
    if trains and (catches_all or RuntimeError in caught):  # which is nearly all that torch raises
        return Fate.GIVEN_UP
    said = "\n".join(ast.unparse(statement) for statement in path if _logs(statement))
    if not catches_all or _ANNOUNCES_A_FALLBACK.search(said):
        return Fate.HANDLED
    if _REPORTS_A_FAILURE.search(said) or (said and any(map(_notes_a_missing_result, path))):
        return Fate.GIVEN_UP
    if any(map(_gives_an_answer, path)) or _only_asks(block, bound, is_silent=not said):
        return Fate.HANDLED
    return Fate.GIVEN_UP if said or below else Fate.HANDLED


def _does_the_work(statement: ast.stmt, block: ast.Try, trains: bool) -> bool:
    is_a_step = isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign | ast.Return)
    if not is_a_step or _logs(statement) or _notes_a_missing_result(statement):
        return False
    calls = {name for name in _called_in(statement) if not (_TIDIES.search(name) or _LOGS.search(name))}
    if trains:  # only another attempt, or another way, replaces training
        is_another_way = _STANDS_IN.search(ast.unparse(statement)) and (calls or not isinstance(statement, ast.Expr))
        return bool(is_another_way or calls & {name for tried in block.body for name in _called_in(tried)})
    return bool(calls) or (isinstance(statement, ast.Return | ast.Assign) and _is_a_value(statement, block))


def _only_asks_cuda(block: ast.Try) -> bool:
    """Return whether a `try` block only calls `torch.cuda`, so that nothing but a question goes undone."""
    calls = {name for statement in block.body for name in _called_in(statement) if not _LOGS.search(name)}
    return bool(calls) and all(re.fullmatch(r"(\w+\.)?cuda\.[a-z_]+", name) for name in calls)


def _notes_a_missing_result(statement: ast.stmt) -> bool:
    """Return whether a statement notes a missing result, as `scores[name] = None` or `score = float("nan")` does."""
    return bool(re.fullmatch(r".*\] = None|.* = (float\('-?(nan|inf)'\)|\w+\.(nan|inf))", ast.unparse(statement)))


def _is_a_value(statement: ast.Return | ast.Assign, block: ast.Try) -> bool:
    """Return whether a statement gives a value, as `y = x` or `dtype = torch.float32` does, and not the error."""
    value, errors = statement.value, {handler.name for handler in block.handlers}
    return isinstance(value, ast.Name | ast.Attribute | ast.BinOp | ast.Subscript) and not _names_in(value) & errors


def _gives_an_answer(statement: ast.stmt) -> bool:
    """Return whether a statement answers, as `return False`, `widest = None` or `from plain import attention` does."""
    match statement:
        case ast.Return(value=ast.Constant(value=value)):
            return value is not None
        case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value) | ast.Return(value=ast.expr() as value):
            return not _names_in(value)
        case ast.Import() | ast.ImportFrom():
            return not re.search(r"\b(traceback|logging|warnings|sys)\b", ast.unparse(statement))
    return isinstance(statement, ast.FunctionDef | ast.ClassDef)


def _only_asks(block: ast.Try, bound: set[str], is_silent: bool) -> bool:
    """Return whether a `try` block only notes its success, or improves on values that will do as they are."""
    last = block.body[-1]
    if is_silent and (block.orelse or isinstance(last, ast.Return | ast.Break)):
        return True
    if isinstance(last, ast.Assign) and isinstance(last.value, ast.Constant):
        return True
    targets = [target for statement in block.body for target in getattr(statement, "targets", [None])]
    return all(isinstance(target, ast.Name) and target.id in bound for target in targets)


def _logs(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=function)):
            return bool(_LOGS.search(ast.unparse(function)))
    return False


def _called_in(node: ast.AST) -> set[str]:
    return {ast.unparse(call.func) for call in ast.walk(node) if isinstance(call, ast.Call)}


def _names_in(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
