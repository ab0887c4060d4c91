"""What a process adds under `torchferry check`: forward lines for the backward pass, a step limit, and proof of use."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.ledger import Patches
from torchferry._patch.session import Part
from torchferry.findings import sites
from torchferry.findings.log import Log
from torchferry.findings.sites import Site

NoteFact = Callable[..., None]
AtTheEnd = Callable[[Callable[[], None]], object]


def part(steps: int | None, note_fact: NoteFact, at_the_end: AtTheEnd) -> Part:
    def install(patches: Patches, log: Log) -> None:
        note_fact(torch=torch.__version__)
        if _torch.VERSION >= (2, 1):
            _blame_forward_lines(patches, log)
        _watch_device_use(patches, note_fact, at_the_end)
        if steps:
            _stop_after(patches, note_fact, steps)

    return Part("check", install)


def _blame_forward_lines(patches: Patches, log: Log) -> None:
    """Anomaly mode stores a stack on each autograd node. Storing only the site makes that affordable."""
    import torch.fx.traceback

    by_text: dict[str, Site] = {}

    def make(original: Any) -> Any:
        def format_stack() -> list[str]:
            if torch.fx.traceback.has_preserved_node_meta():
                return original()
            site = sites.of_frame(sys._getframe())
            text = f'  File "{site.file}", line {site.line}, columns {site.column}-{site.end_column} {site.library}\n'
            by_text[text] = site
            return [text]

        return format_stack

    def forward_site() -> Site | None:
        node = _torch.C._current_autograd_node()
        return by_text.get("".join(node.metadata.get("traceback_", ()))) if node is not None else None

    patches.wrap(torch.fx.traceback, "format_stack", make)
    patches.set(log, "forward_site", forward_site)
    torch.set_anomaly_enabled(True, False)
    patches.on_undo(lambda: torch.set_anomaly_enabled(False))


def _watch_device_use(patches: Patches, note_fact: NoteFact, at_the_end: AtTheEnd) -> None:
    """The driver's figure grows with any use of the device. Emptying the cache resets it, so read it first."""
    if _torch.VERSION < (2, 0):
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

    taken = 0

    def count(optimizer: Any, args: Any, kwargs: Any) -> None:
        nonlocal taken
        taken += 1
        if taken >= limit:
            note_fact(stopped_after=limit)
            raise SystemExit(0)

    patches.on_undo(register_optimizer_step_post_hook(count).remove)
