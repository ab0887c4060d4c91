"""Uses of CUDA that a Mac does not refuse on the spot: asking for it, counting its GPUs, and starting ranks."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from torchferry._patch.interceptor import Function, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings import callsite, enclosure, sites
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.launch.checking import facts
from torchferry.launch.checking.idle_gpu import SPAWNED_VARIABLE

NO_GPUS = Rule(
    "no-gpus",
    "unsupported",
    "The script divides by `torch.cuda.device_count()`, or starts that many processes. Only `check` repairs it.",
    "Write `max(torch.cuda.device_count(), 1)`.",
    "took the count as 1",
    "ZeroDivisionError: the count of CUDA devices is 0",
)
_OPERATOR = "torch.cuda.device_count"


def install(patches: Patches, log: Log, note_fact: Callable[..., None]) -> None:
    note = facts.noting(note_fact)
    is_launched = "RANK" in os.environ

    class NoGpus(int):
        """Zero, which knows the call that gave it."""

        site: sites.Site

        def __reduce_ex__(self, protocol: Any) -> Any:
            return int, (0,)

    def as_a_divisor(operation: Callable[[Any, int], Any]) -> Callable[[NoGpus, Any], Any]:
        def divide(count: NoGpus, dividend: Any) -> Any:
            if enclosure.is_expected(ZeroDivisionError, sys._getframe()):
                return operation(dividend, 0)
            log.record(NO_GPUS, _OPERATOR, site=count.site)
            return operation(dividend, 1)

        return divide

    for name in ("mod", "floordiv", "truediv"):
        setattr(NoGpus, f"__r{name}__", as_a_divisor(getattr(int, f"__{name}__")))

    def make_question(original: Function) -> Function:
        def ask() -> Any:
            answer, frame = original(), callsite.caller()
            if answer or not callsite.is_own(frame):
                return answer
            note(facts.ASKED, site := sites.of_frame(frame))
            if answer is not False:
                (answer := NoGpus()).site = site
            return answer

        return ask

    def make_group(original: Function) -> Function:
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            note_fact(ranks="launched" if is_launched else "spawned")
            return original(*args, **kwargs)

        return init_process_group

    def make_spawn(original: Function) -> Function:
        def spawn(fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **options: Any) -> Any:
            if isinstance(nprocs, NoGpus):
                log.record(NO_GPUS, _OPERATOR, problem="No process is started, since the count is 0.", site=nprocs.site)
            os.environ[SPAWNED_VARIABLE] = "1"
            return original(fn, args, nprocs, *rest, **options)

        return spawn

    for name in ("is_available", "device_count"):
        wrap_function(patches, torch.cuda, name, make_question)
    wrap_method(patches, torch.distributed, "init_process_group", make_group)
    for name in ("spawn", "start_processes"):
        wrap_method(patches, torch.multiprocessing, name, make_spawn)
