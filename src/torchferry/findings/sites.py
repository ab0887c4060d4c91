"""Which call in the script a finding is blamed on."""

from __future__ import annotations

import itertools
import linecache
import os
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple

from torchferry.findings import callsite

# A frame's code, its line, and the offset of its present instruction.
_Position = tuple[CodeType, int, int]
_Span = tuple[int | None, int | None, int | None]


class Site(NamedTuple):
    file: str
    line: int
    library: str = ""  # file:line, where the call went through a library
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None
    caller: str = ""  # file:line of the script's own call that led here


def of_frame(frame: FrameType | None) -> Site:
    positions = _positions_from(frame)
    if threading.current_thread() is not threading.main_thread():
        # Autograd's worker thread has no frames of the script's. The main thread is waiting at the line to blame.
        main = sys._current_frames().get(threading.main_thread().ident or 0)
        positions = itertools.chain(positions, _positions_from(main))
    return _blame(positions)


def of_error(error: BaseException, outside: FrameType | None = None) -> Site:
    """Return the call to blame for an error. `outside` continues the stack of one that is still on its way out."""
    if isinstance(error, SyntaxError) and error.filename:
        return Site(error.filename, error.lineno or 0)
    positions = []
    entry: TracebackType | None = error.__traceback__
    while entry is not None:
        positions.append((entry.tb_frame.f_code, entry.tb_lineno, entry.tb_lasti))
        entry = entry.tb_next
    return _blame(itertools.chain(reversed(positions), _positions_from(outside)))


def _positions_from(frame: FrameType | None) -> Iterator[_Position]:
    while frame is not None:
        yield frame.f_code, frame.f_lineno, frame.f_lasti
        frame = frame.f_back


def _blame(positions: Iterator[_Position]) -> Site:
    """Return the script's own call in a stack, given innermost first, and the library line that it led to."""
    innermost: dict[str, _Position] = {}
    for position in positions:
        file = position[0].co_filename
        author = callsite.author_of(file)
        if author is not callsite.OWN:
            innermost.setdefault(author, position)
            continue
        innermost[author] = position
        if file != "<string>":  # generated code, such as a dataclass's __init__, has no line to show
            break
    own, library = innermost.get(callsite.OWN), innermost.get(callsite.LIBRARY) or innermost.get(callsite.TORCH)
    blamed = own or library
    if blamed is None:
        return Site("<unknown>", 0)
    through = f"{_path(library[0])}:{library[1]}" if own and library else ""
    return Site(_path(blamed[0]), blamed[1], through, *span(blamed[0], blamed[2]), _caller_of(blamed, positions))


def _caller_of(callee: _Position, outer: Iterator[_Position]) -> str:
    for code, line, _ in outer if callee[0].co_name != "<module>" else ():
        is_a_runner = code.co_name == "<module>" and callsite.is_in_a_library(code.co_filename)
        if callsite.is_own_file(code.co_filename) and not (code.co_filename.startswith("<") or is_a_runner):
            if not (callee[0].co_name.startswith("<") and code.co_filename == callee[0].co_filename):
                return f"{_path(code)}:{line}"
            callee = code, line, 0  # a comprehension is part of the function around it
    return ""


def _path(code: CodeType) -> str:
    return code.co_filename if code.co_filename.startswith("<") else os.path.abspath(code.co_filename)


_positions: dict[int, tuple[list[tuple[Any, ...]], CodeType]] = {}  # holding the code keeps its id unique
_spans: dict[tuple[int, int], _Span] = {}


def span(code: CodeType, offset: int) -> _Span:
    """Return the first column, last line and end column of an instruction's expression. Python 3.10 gives Nones."""
    if (id(code), offset) not in _spans:
        if id(code) not in _positions:
            _positions[id(code)] = list(getattr(code, "co_positions", tuple)()), code
        known, index = _positions[id(code)][0], max(offset, 0) // 2
        line, end_line, start, end = known[index] if index < len(known) else (None,) * 4
        found: _Span = None, None, None
        if line and end_line and start is not None and end is not None:
            found = column(code.co_filename, line, start), end_line, column(code.co_filename, end_line, end)
        _spans[id(code), offset] = found
    return _spans[id(code), offset]


def column(filename: str, line: int, byte_offset: int) -> int:
    """Convert Python's offset, in UTF-8 bytes from 0, to an editor's column, in characters from 1."""
    before = linecache.getline(filename, line).encode()[:byte_offset]
    return 1 + byte_offset - (len(before) - len(before.decode(errors="ignore")))
