"""What the running program would do with an error, told from its stack and source before the error is raised."""

from __future__ import annotations

import ast
import contextlib
import functools
import opcode
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from torchferry.findings import callsite, handlers
from torchferry.findings.handlers import Fate

# Asked last. A test runner says here whether the running test is meant to fail with an error.
expectations: list[Callable[[BaseException], bool]] = []

_Block = ast.Try | ast.With
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_CATCH_ALLS = {Exception, BaseException}
_SPECIFIC = re.compile(r"(Attribute|Import|ModuleNotFound)Error")
_EXPECTS = re.compile(r"(?i)(raises\w*|suppress)$")
_EXPECTED = ("_exceptions", "expected", "expected_exception", "expected_exceptions")  # contextlib, unittest, pytest
# How far above the error a library's catch-all is still meant for it, and is no runner's last resort.
_LIBRARY_REACH = 3
_MOST_PROBING_STEPS = 4


def fate_of(error: BaseException, frame: FrameType | None, reach: int | None = None) -> Fate:
    """Return what the program would do with an error raised in a frame. `reach` limits how many frames are asked."""
    below: list[FrameType] = []
    for frame in _stack_from(frame):  # noqa: B020
        if reach is not None and len(below) >= reach:
            return Fate.UNCAUGHT
        for block in _blocks_around(frame.f_code, frame.f_lineno):
            names = {**frame.f_globals, **frame.f_locals}
            outcome = _through(block, error, names, frame, below)
            if isinstance(outcome, Fate):
                return outcome
            error = outcome
        if frame.f_globals.get("__name__") == "unittest.case" and _expects_failure(frame):
            return Fate.HANDLED
        if callsite.author_of(frame.f_code.co_filename) is not callsite.PLUMBING:
            below.append(frame)
    return Fate.HANDLED if any(expects(error) for expects in expectations) else Fate.UNCAUGHT


def is_caught_nearby(error: BaseException, frame: FrameType | None) -> bool:
    return fate_of(error, frame, reach=3) is not Fate.UNCAUGHT


def is_probing(error: BaseException, frame: FrameType | None) -> bool:
    """Return whether the frame's line is there to try something, and would handle the error.

    `run` mends the rest, even if a handler would catch it: a catch-all around a data set's loading code is meant for
    bad files, and would take every file for one.
    """
    if frame is None or fate_of(error, frame, reach=1) is not Fate.HANDLED:
        return False
    block = next(iter(_blocks_around(frame.f_code, frame.f_lineno)), None)
    if not (callsite.is_own(frame) and isinstance(block, ast.Try)):
        return True
    if any(_SPECIFIC.search(ast.unparse(handler.type)) for handler in block.handlers if handler.type):
        return True
    return sum(isinstance(node, ast.stmt) for part in block.body for node in ast.walk(part)) <= _MOST_PROBING_STEPS


# `hasattr`, `getattr` and `find_spec` are calls, so they are none of these.
_USES = {
    "LOAD_ATTR": AttributeError,
    "LOAD_METHOD": AttributeError,
    "IMPORT_FROM": ImportError,
    "IMPORT_NAME": ModuleNotFoundError,
}


def is_needed_by(frame: FrameType | None, besides: tuple[str, ...] = ()) -> bool:
    """Return whether the code that looks a name up uses it, and does not only ask whether it exists."""
    while frame is not None and frame.f_code.co_filename.startswith(("<frozen importlib", callsite.PACKAGE_FOLDER)):
        frame = frame.f_back
    instruction = opcode.opname[frame.f_code.co_code[frame.f_lasti]] if frame else ""
    return instruction in _USES and instruction not in besides and not is_probing(_USES[instruction](), frame)


def _stack_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frames that an error would pass. Autograd's own thread hands its errors to the main one."""
    starts = [frame]
    if type(threading.current_thread()).__name__ == "_DummyThread":
        starts.append(sys._current_frames().get(threading.main_thread().ident or 0))
    for frame in starts:
        while frame is not None:
            if not frame.f_code.co_filename.startswith((callsite.PACKAGE_FOLDER, "<frozen ")):
                yield frame
            frame = frame.f_back


def _expects_failure(frame: FrameType) -> bool:
    return bool(getattr(frame.f_locals.get("outcome"), "expecting_failure", False))


def _through(
    block: _Block, error: BaseException, names: dict[str, Any], frame: FrameType, below: list[FrameType]
) -> Fate | BaseException:
    """Return the error's fate in one block, or else the error that leaves it."""
    if isinstance(block, ast.Try):
        return _through_try(block, error, names, frame, below)
    for manager in (item.context_expr for item in reversed(block.items)):
        named = _value_of(manager.func if isinstance(manager, ast.Call) else manager, names)
        if isinstance(manager, ast.Call) and _EXPECTS.search(ast.unparse(manager.func)):
            arguments = [*manager.args, *(keyword.value for keyword in manager.keywords)]
            caught = _classes([_value_of(argument, names) for argument in arguments])
        else:
            fields = {} if isinstance(manager, ast.Call) else getattr(named, "__dict__", {})
            caught = _classes([fields.get(field) for field in _EXPECTED])
        if isinstance(error, tuple(caught)):
            if named is not contextlib.suppress and not isinstance(named, contextlib.suppress):
                return Fate.HANDLED
            return _judge(ast.Try(block.body, [], [], []), [], caught, names, frame, below) or error
        for around_the_yield in _blocks_of_generator(named) if isinstance(manager, ast.Call) else ():
            its_own = ast.Try(block.body, around_the_yield.handlers, [], [])
            outcome = _through_try(its_own, error, dict(named.__wrapped__.__globals__), frame, below)
            if isinstance(outcome, Fate):
                return outcome
    return error


def _through_try(
    block: ast.Try, error: BaseException, names: dict[str, Any], frame: FrameType, below: list[FrameType]
) -> Fate | BaseException:
    for handler in block.handlers:
        caught = _classes(_value_of(handler.type, names) if handler.type else BaseException)
        if not isinstance(error, tuple(caught)):
            continue
        if not _counts(caught, frame, below):
            return error
        path = list(handlers.path_through(handler.body, handler.name, {**names, handler.name or "": error}))
        if any(map(handlers.ends_the_program, path)):
            return Fate.GIVEN_UP
        for raised in (statement.exc for statement in path if isinstance(statement, ast.Raise)):
            kind = raised and _value_of(raised.func if isinstance(raised, ast.Call) else raised, names)
            if getattr(kind, "__name__", "") == "SkipTest":
                return Fate.HANDLED
            return next((other.__new__(other) for other in _classes(kind)), error)
        return _judge(block, path, caught, names, frame, below) or error
    return error


def _counts(caught: set[type[BaseException]], frame: FrameType, below: list[FrameType]) -> bool:
    """Return whether a handler is meant for the error. Runners, pools and loaders catch all, only to report it."""
    if callsite.is_own(frame) or not caught & _CATCH_ALLS:
        return True
    packages = {str(each.f_globals.get("__name__")).partition(".")[0] for each in (frame, *below)}
    is_a_library = callsite.author_of(frame.f_code.co_filename) is not callsite.PLUMBING
    return is_a_library and len(packages) == 1 and len(below) < _LIBRARY_REACH


def _judge(
    block: ast.Try,
    path: list[ast.stmt],
    caught: set[type[BaseException]],
    names: dict[str, Any],
    frame: FrameType,
    below: list[FrameType],
) -> Fate | None:
    if not callsite.is_own(frame):
        return Fate.HANDLED if _counts(caught, frame, below) else None
    sources = [_source_of(each.f_code) for each in below if callsite.is_own(each)]
    return handlers.judge(block, path, set(caught), sources, set(names))


def _value_of(node: ast.expr, names: dict[str, Any]) -> Any:
    """Return the value of a dotted name or a tuple of them. None for anything else, which could have effects."""
    match node:
        case ast.Name(id=name):
            return names.get(name, vars(sys.modules["builtins"]).get(name))
        case ast.Attribute(value=owner, attr=attribute):
            found = _value_of(owner, names)
            places = (found, *getattr(found, "__mro__", ()), *type(found).__mro__)
            return next((vars(at)[attribute] for at in places if attribute in getattr(at, "__dict__", ())), None)
        case ast.Tuple(elts=items):
            return [_value_of(item, names) for item in items]
        case ast.Starred(value=items):
            return _value_of(items, names)
    return None


def _classes(value: Any) -> set[type[BaseException]]:
    if isinstance(value, list | tuple):
        return {kind for item in value for kind in _classes(item)}
    return {value} if isinstance(value, type) and issubclass(value, BaseException) else set()


def _blocks_of_generator(function: Any) -> list[ast.Try]:
    """Return the `try` blocks around the `yield` of one of the script's own `@contextmanager` functions."""
    code = getattr(getattr(function, "__dict__", {}).get("__wrapped__"), "__code__", None)
    scope = _scope_of(code) if code and callsite.is_own_file(code.co_filename) else None
    line = next((node.lineno for node in ast.walk(scope) if isinstance(node, ast.Yield)), 0) if scope else 0
    return [block for block in _blocks_around(code, line) if isinstance(block, ast.Try)] if code and line else []


def _blocks_around(code: CodeType, line: int | None) -> list[_Block]:
    return _blocks_in(code.co_filename, code.co_name, code.co_firstlineno, line or 0)


@functools.cache
def _blocks_in(file: str, name: str, first_line: int, line: int) -> list[_Block]:
    """Return a scope's `try` and `with` blocks around a line, innermost first."""

    def holds(body: list[ast.stmt]) -> bool:
        return body[0].lineno <= line <= (body[-1].end_lineno or 0)

    def search(node: ast.AST) -> Iterator[_Block]:
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr | _Function | ast.ClassDef):
                yield from search(child)
        if isinstance(node, _Block) and holds(node.body):
            yield node

    scope = _scopes(file).get((name, 0 if name == "<module>" else first_line))
    return list(search(scope)) if scope else []


def _scope_of(code: CodeType) -> ast.AST | None:
    return _scopes(code.co_filename).get((code.co_name, code.co_firstlineno))


def _source_of(code: CodeType) -> str:
    return _unparsed(scope) if (scope := _scope_of(code)) else ""


_unparsed = functools.cache(ast.unparse)


@functools.cache
def _scopes(file: str) -> dict[tuple[str, int], ast.AST]:
    """Return a file's module, functions and classes, by their code objects' names and first lines."""
    tree = callsite.syntax_tree(file)
    named = (node for node in ast.walk(tree) if isinstance(node, _Function | ast.ClassDef))
    return {("<module>", 0): tree, **{(n.name, min(d.lineno for d in (n, *n.decorator_list))): n for n in named}}
