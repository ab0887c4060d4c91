"""What `check` watches: errors that the program catches, backward operators' forward lines, steps and device use."""

from __future__ import annotations

import atexit
import builtins
import collections
import itertools
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch.ledger import Patches
from torchferry._patch.session import Part
from torchferry.errors import TorchferryError
from torchferry.findings import callsite, catching, sites
from torchferry.findings.handlers import Fate
from torchferry.findings.log import Log, running_test
from torchferry.findings.rules import Rule
from torchferry.findings.sites import Site
from torchferry.launch.checking import mixing

NoteFact = Callable[..., None]
AtTheEnd = Callable[[Callable[[], None]], object]
_STARTS_BACKWARD = ("torch.autograd", "torch.autograd.graph")


def part(device_type: str, steps: int | None, note_fact: NoteFact, at_the_end: AtTheEnd) -> Part:
    def install(patches: Patches, log: Log) -> None:
        note_fact(torch=torch.__version__)
        patches.set(log, "watcher", watcher := _Watcher(log))
        if _release.NAMES_THE_RUNNING_AUTOGRAD_NODE:
            patches.wrap(import_module("torch.fx.traceback"), "format_stack", watcher.make_format_stack)
            _keep_anomaly_mode(patches)
        mixing.install(patches, log)
        if device_type == "cuda":
            at_the_end(lambda: _note_gpu_use(note_fact))
        else:
            _watch_mps_use(patches, note_fact, at_the_end)
        if steps:
            _stop_after(patches, note_fact, steps)

    return Part("check", install)


class _Watcher:
    """Tells the log which errors the program would catch, and which forward line a backward operator belongs to."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._sites: dict[str, Site] = {}  # by the text that an autograd node stores

    def is_left_to_the_program(self, rule: Rule, problem: str) -> bool:
        if rule.kind == "refused":  # its caller raises
            return catching.fate_of(TorchferryError(problem), sys._getframe()) is Fate.HANDLED
        name, _, message = problem.partition(": ")
        kind = getattr(builtins, name, None) if name.endswith("Error") and rule.kind != "crash" else None
        # A script that applies the fix itself has it on a Mac too.
        is_checks_repair = sum(tally.takes(rule) for tally in self._log.tallies) == 1
        if kind and is_checks_repair and catching.fate_of(error := kind(message), sys._getframe()) is Fate.HANDLED:
            raise error
        return False

    def forward_site(self) -> Site | None:
        node = _torch.C._current_autograd_node() if self._sites else None
        if node is None or _backward_runs_own_code():
            return None
        return self._sites.get("".join(node.metadata.get("traceback_", ())))

    def make_format_stack(self, original: Any) -> Any:
        """Make anomaly mode store only the script's call on each autograd node. A whole stack costs too much."""

        def format_stack() -> list[str]:
            if torch.fx.traceback.has_preserved_node_meta():
                return original()
            site = sites.of_frame(sys._getframe())
            text = f'  File "{site.file}", line {site.line}, columns {site.column}-{site.end_column} {site.library}\n'
            text += f"    called at {site.caller}\n" * bool(site.caller)
            self._sites[text] = site
            return [text]

        return format_stack


def _backward_runs_own_code() -> bool:
    """Return whether backward is in the script's code: a hook, a custom function or a checkpoint's recomputation."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = itertools.takewhile(lambda frame: frame.f_globals.get("__name__") not in _STARTS_BACKWARD, frames)
    return any(map(callsite.is_own, inside))


def _keep_anomaly_mode(patches: Patches) -> None:
    """Keep anomaly mode on. The script sees its own setting, which decides only whether NaNs are looked for."""
    switch, wanted, own = torch.set_anomaly_enabled, [False, True], Patches()

    def set_anomaly_enabled(enabled: bool, check_nan: bool = True) -> None:
        wanted[:] = enabled, check_nan
        switch(True, enabled and check_nan)

    own.set(torch, "set_anomaly_enabled", set_anomaly_enabled)
    own.set(torch, "is_anomaly_enabled", lambda: wanted[0])
    own.set(torch, "is_anomaly_check_nan_enabled", lambda: wanted[1])
    own.on_undo(lambda: switch(False))
    set_anomaly_enabled(False)
    patches.on_undo(own.undo)
    atexit.register(own.undo)  # before the simulator waits for autograd's thread


def _note_gpu_use(note_fact: NoteFact) -> None:
    indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    if any(torch.cuda.memory_stats(index).get("allocated_bytes.all.allocated") for index in indices):
        note_fact(used_device=True)


def _watch_mps_use(patches: Patches, note_fact: NoteFact, at_the_end: AtTheEnd) -> None:
    """Note whether MPS was used, by the driver's memory figure. Emptying the cache resets that, so it is read first."""
    if not _release.MPS_HAS_ITS_MODULE:
        note_fact(used_device=True)  # there is no way to tell
        return
    torch.mps.empty_cache()
    untouched = torch.mps.driver_allocated_memory()

    def look() -> None:
        if not torch.mps._is_in_bad_fork() and torch.mps.driver_allocated_memory() > untouched:
            note_fact(used_device=True)

    def make(original: Any) -> Any:
        def empty_cache() -> None:
            look()
            original()

        return empty_cache

    for name in ("_mps_emptyCache", "_accelerator_emptyCache"):
        patches.wrap(_torch.C, name, make)
    at_the_end(look)


def _stop_after(patches: Patches, note_fact: NoteFact, limit: int) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    taken: collections.Counter[str] = collections.Counter()

    def count(optimizer: Any, args: Any, kwargs: Any) -> None:
        test = running_test() if "pytest" in sys.modules else ""
        taken[test] += 1
        if taken[test] >= limit:
            note_fact(stopped_after=limit)
            if test:
                sys.modules["pytest"].skip(f"torchferry check stops each test after {limit} optimizer steps")
            raise SystemExit(0)

    patches.on_undo(register_optimizer_step_post_hook(count).remove)
