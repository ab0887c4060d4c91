"""What a process adds under `torchferry check`: forward lines for the backward pass, a step limit, and proof of use."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import torch

from torchferry import _torch
from torchferry._patch.ledger import Patches
from torchferry.findings import records as findings
from torchferry.findings.records import Log, Site

if TYPE_CHECKING:
    from torchferry.launch.process import Member


def install(patches: Patches, member: Member) -> None:
    member.note_fact(torch=torch.__version__)
    if _torch.VERSION >= (2, 1):
        _blame_forward_lines(patches, member.log)
    _watch_device_use(patches, member)
    if member.job.steps:
        _stop_after(patches, member, member.job.steps)


def _blame_forward_lines(patches: Patches, log: Log) -> None:
    """Anomaly mode stores a stack on each autograd node. Storing only the site makes that affordable."""
    import torch.fx.traceback

    sites: dict[str, Site] = {}

    def make(original: Any) -> Any:
        def format_stack() -> list[str]:
            if torch.fx.traceback.has_preserved_node_meta():
                return original()
            site = findings.site_of(sys._getframe())
            text = f'  File "{site.file}", line {site.line} {site.library}\n'
            sites[text] = site
            return [text]

        return format_stack

    def forward_site() -> Site | None:
        node = _torch.C._current_autograd_node()
        return sites.get("".join(node.metadata.get("traceback_", ()))) if node is not None else None

    patches.wrap(torch.fx.traceback, "format_stack", make)
    log.forward_site = forward_site
    torch.set_anomaly_enabled(True, False)
    patches.on_undo(lambda: torch.set_anomaly_enabled(False))


def _watch_device_use(patches: Patches, member: Member) -> None:
    """The driver keeps what was allocated until the cache is emptied, so look before that and at the end."""
    if _torch.VERSION < (2, 0):
        member.note_fact(used_device=True)  # there is no way to tell
        return
    torch.mps.empty_cache()
    untouched = torch.mps.driver_allocated_memory()

    def look() -> None:
        if not torch.mps._is_in_bad_fork() and torch.mps.driver_allocated_memory() > untouched:
            member.note_fact(used_device=True)

    def make(original: Any) -> Any:
        def empty_cache() -> None:
            look()
            original()

        return empty_cache

    for name in ("_mps_emptyCache", "_accelerator_emptyCache"):
        patches.wrap(_torch.C, name, make)
    member.on_finish(look)


def _stop_after(patches: Patches, member: Member, limit: int) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    taken = 0

    def count(optimizer: Any, args: Any, kwargs: Any) -> None:
        nonlocal taken
        taken += 1
        if taken >= limit:
            member.note_fact(stopped_after=limit)
            raise SystemExit(0)

    patches.on_undo(register_optimizer_step_post_hook(count).remove)
