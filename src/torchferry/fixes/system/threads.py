"""Threads take turns on MPS, whose command buffer and caches of kernels are shared and not all guarded."""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch import call_hooks
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.tensors import nests

_BACKWARD_PASSES = ("backward", "grad")
_ALWAYS_ON_MPS = (*_BACKWARD_PASSES, "cuda", "step")
_BINDINGS = ("_mps_deviceSynchronize", "_mps_emptyCache", "_accelerator_synchronizeDevice", "_accelerator_emptyCache")
# A check draws out the first turns of other threads, so that calls which can meet do meet.
_LINGERING_TURNS, _SECONDS_TO_LINGER = 100, 0.01

TWO_THREADS = Rule(
    "two-threads",
    "hazard",
    "Under `run`, threads take turns on MPS.",
    "Let other threads prepare CPU tensors, and move them in the thread that trains. Or hold one lock around it all.",
    "made the threads take turns",
    "Two threads use MPS at once, which can abort or hang the process.",
)


@fix(
    TWO_THREADS,
    when=When("mps", torch=Releases("2.1")),
    issue=197805,
    verified="upstream",
    needs_run=True,
    reproducer="""
    from concurrent.futures import ThreadPoolExecutor
    def count(length):
        return torch.arange(length, device='mps').add(torch.linspace(1, 1, length, device='mps')).max().item()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(count, range(4096, 4216))) == list(range(4096, 4216))
    """,
)
def install(patches: Patches, log: Log) -> None:
    turns, once_there_are_threads = _Turns(log), Patches()

    def begin() -> None:
        if call_hooks.around is None:
            once_there_are_threads.set(call_hooks, "around", turns.take)
            once_there_are_threads.wrap(threading.Condition, "wait", turns.lent_during)
            once_there_are_threads.wrap(threading.Thread, "join", turns.lent_during)
            for owner, name in [(torch.UntypedStorage, "copy_"), *((_torch.C, name) for name in _BINDINGS)]:
                once_there_are_threads.wrap(owner, name, turns.taken_for)

    def make_start(original: Function) -> Function:
        @functools.wraps(original)
        def start(thread: threading.Thread) -> None:
            begin()
            original(thread)

        return start

    patches.on_undo(once_there_are_threads.undo)
    patches.wrap(threading.Thread, "start", make_start)
    if threading.active_count() > 1:
        begin()


class _Turns:
    """A lock for MPS. A backward pass holds it for autograd's thread too, and whoever waits for a thread lets it go."""

    def __init__(self, log: Log) -> None:
        self._log, self._turns_to_linger = log, _LINGERING_TURNS * log.is_checking
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock, self._waiting = threading.Lock(), set[int]()
        self._holder: tuple[int, bool] | None = None  # its thread, and whether it is in a backward pass

    def take(self, name: str, values: call_hooks.Arguments, call: Callable[[], Any]) -> Any:
        return self._in_turn(call, name in _BACKWARD_PASSES) if _may_use_mps(name, values) else call()

    def taken_for(self, function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            is_the_hosts = bool(args) and all(getattr(each, "device", None) == torch.device("cpu") for each in args[:2])
            run = functools.partial(function, *args, **kwargs)
            return run() if is_the_hosts else self._in_turn(run, False)

        return call

    def lent_during(self, wait: Function) -> Function:
        @functools.wraps(wait)
        def call(waited_for: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._is_ours():
                return wait(waited_for, *args, **kwargs)
            holder, self._holder = self._holder, None
            self._lock.release()
            try:
                return wait(waited_for, *args, **kwargs)
            finally:
                self._lock.acquire()
                self._holder = holder

        return call

    def _is_ours(self) -> bool:
        thread, is_backward = self._holder or (None, False)
        return thread == threading.get_ident() or (is_backward and _torch.C._current_graph_task_id() != -1)

    def _in_turn(self, call: Callable[[], Any], is_backward: bool) -> Any:
        if self._is_ours():
            return call()
        thread, had_to_wait = threading.get_ident(), self._lock.locked()
        self._waiting.add(thread)
        with self._lock:
            self._waiting.discard(thread)
            try:
                if thread != threading.main_thread().ident:
                    self._look_for_a_meeting(had_to_wait)
                self._holder = thread, is_backward
                return call()
            finally:
                self._holder = None

    def _look_for_a_meeting(self, had_to_wait: bool) -> None:
        if self._turns_to_linger:
            self._turns_to_linger -= 1
            time.sleep(_SECONDS_TO_LINGER)
        if had_to_wait or self._waiting:
            self._log.record(TWO_THREADS, "threading")


def _may_use_mps(name: str, values: call_hooks.Arguments) -> bool:
    if name in _ALWAYS_ON_MPS:
        return True
    for value in values:
        if isinstance(value, str | torch.device) and str(value).startswith(("mps", "cuda")):
            return True
        if name == "to" and type(value) is int:
            return True
    # `run` holds a GPU's float64 on the CPU, and results of other types go from there to MPS.
    return any(_torch.is_on_mps(t) or _torch.is_held_for_mps(t) for t in nests.operands(values))
