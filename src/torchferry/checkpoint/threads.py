"""Reading in several threads. Most of the time goes on page faults and checksums, which cores share well."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

COUNT = min(os.cpu_count() or 1, 4)


def run_all(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Every job's result. No thread outlives the call, since the jobs write to memory that the caller may free."""
    results: list[Any] = [None] * len(jobs)
    waiting = list(enumerate(jobs))[::-1]
    failures: list[BaseException] = []

    def work() -> None:
        while not failures:
            try:
                number, job = waiting.pop()
            except IndexError:
                return
            try:
                results[number] = job()
            except BaseException as error:
                failures.append(error)

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # the system has no more threads, so this one does the rest
            for _ in range(min(COUNT, len(jobs)) - 1):
                (helper := threading.Thread(target=work)).start()
                helpers.append(helper)
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if failures:
        raise failures[0]
    return results
