"""Fixes that make training work on MPS. They are plain Python, and do not know whether the Mac is real."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torchferry._patch.ledger import Patches
from torchferry.errors import TorchferryWarning
from torchferry.findings import callsite
from torchferry.findings.records import STRICT_KINDS, Finding, Log
from torchferry.fixes import registry

__all__ = ["apply", "undo"]

_handles: list[Applied] = []


class Applied:
    """The fixes that one call of `apply` put in place. Leaving its `with` block undoes them."""

    def __init__(self, patches: Patches, names: list[str]) -> None:
        self._patches = patches
        self.names = tuple(names)

    def undo(self) -> None:
        self._patches.undo()

    def __enter__(self) -> Applied:
        return self

    def __exit__(self, *error: Any) -> None:
        self.undo()


def apply(*names: str | Iterable[str], strict: bool = False) -> Applied:
    """Apply the named fixes, or all, as far as this torch needs them and they are not in place already.

    Each line that is downcast or falls back to the CPU gets one warning or, with `strict`, an error.
    `torchferry doctor` lists the names.
    """
    wanted = [name for item in names for name in ([item] if isinstance(item, str) else item)]
    known = {fix.name: fix for fix in registry.FIXES}
    if unknown := [name for name in wanted if name not in known]:
        raise ValueError(f"there is no fix named {unknown[0]!r}. The fixes are: {', '.join(known)}")

    def warn(finding: Finding) -> None:
        if finding.kind in STRICT_KINDS and not strict:
            callsite.warn(f"{finding.operator}: {finding.action}", TorchferryWarning)

    patches = Patches()
    chosen = [fix for fix in registry.applicable() if not names or fix.name in wanted]
    with patches.rollback_on_failure():
        handle = Applied(patches, registry.install(patches, Log(strict, on_first=warn), chosen))
    _handles.append(handle)
    patches.on_undo(lambda: _handles.remove(handle))
    return handle


def undo() -> None:
    """Undo every `apply`."""
    while _handles:
        _handles[-1].undo()
