"""Keeping torchferry's frames out of the tracebacks and warnings that a user reads."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from torchferry._patch.ledger import Patches
from torchferry.findings import callsite

# Told of each exception that is about to end the process, after it was printed.
on_uncaught: list[Callable[[BaseException], object]] = []


def install(patches: Patches) -> None:
    def make_excepthook(original: Any) -> Any:
        def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
            original(kind, error, strip(error))
            for listener in on_uncaught:
                listener(error)

        return excepthook

    def make_thread_hook(original: Any) -> Any:
        def excepthook(args: Any) -> None:
            traceback = strip(args.exc_value) if args.exc_value else args.exc_traceback
            original(threading.ExceptHookArgs([args.exc_type, args.exc_value, traceback, args.thread]))

        return excepthook

    def make_show(original: Any) -> Any:
        def show(message: Any) -> None:
            # torch blames a warning on the Python frame that called it, which is now a wrapper's.
            if _is_ours(message.filename):
                frame = sys._getframe(1)
                while frame.f_back and (_is_ours(frame.f_code.co_filename) or _calls_a_mode(frame)):
                    frame = frame.f_back
                message.filename, message.lineno = frame.f_code.co_filename, frame.f_lineno
            original(message)

        return show

    def make_summary(original: Any) -> Any:
        def init(summary: Any, kind: Any, error: Any, traceback: TracebackType | None, **kwargs: Any) -> None:
            original(summary, kind, error, _without_our_frames(traceback), **kwargs)

        return init

    patches.wrap(sys, "excepthook", make_excepthook)
    patches.wrap(threading, "excepthook", make_thread_hook)
    patches.wrap(warnings, "_showwarnmsg", make_show)
    patches.when_imported("traceback", lambda module: patches.wrap(module.TracebackException, "__init__", make_summary))


def strip(error: BaseException) -> TracebackType | None:
    """Take our frames out of an exception and those chained to it. Returns its new traceback."""
    seen, pending = set(), [error]
    while pending:
        link = pending.pop()
        if id(link) not in seen:
            seen.add(id(link))
            link.__traceback__ = _without_our_frames(link.__traceback__)
            pending += filter(None, [link.__cause__, link.__context__])
    return error.__traceback__


def _is_ours(filename: str) -> bool:
    return filename.startswith(callsite.PACKAGE_FOLDER)


def _calls_a_mode(frame: FrameType) -> bool:
    return frame.f_code.co_name == "handle_torch_function"


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while traceback is not None:
        if not _is_ours(traceback.tb_frame.f_code.co_filename):
            kept.append(traceback)
        elif kept and _calls_a_mode(kept[-1].tb_frame):
            # Our mode calls the function again, so its first call is dropped, unless that was ours and is gone.
            caller = kept.pop().tb_frame.f_back
            if kept and kept[-1].tb_frame is caller:
                kept.pop()
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
