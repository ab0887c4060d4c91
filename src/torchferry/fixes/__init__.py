"""Fixes for faults of a device or a release. They are plain Python, and do not know whether the Mac is real.

Read `definition.py` first. Each file in the subfolders declares rules and their fixes, which `registry.py` finds.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torchferry._patch.session import SESSION, Part, Scope
from torchferry.errors import TorchferryWarning
from torchferry.findings import callsite
from torchferry.findings.log import Tally
from torchferry.findings.records import Finding
from torchferry.findings.rules import CATALOGUE
from torchferry.fixes import registry
from torchferry.fixes.definition import Fix

__all__ = ["apply", "undo"]


class _FixesScope(Scope):
    def __init__(self, fixes: list[Fix], strict: bool) -> None:
        super().__init__(Tally(strict, {rule for fix in fixes for rule in fix.rules}, self._warn))
        self._fixes = fixes

    def parts(self) -> Iterable[Part]:
        return (fix.part for fix in self._fixes)

    def _warn(self, finding: Finding) -> None:
        rule = CATALOGUE[finding.rule]
        listeners = [tally for tally in SESSION.log.tallies if tally.takes(rule)]
        # If an older scope takes the rule too, it reports it. If a strict one does, an error follows.
        if rule.is_refused_when_strict and listeners[0] is self.tally and not any(t.strict for t in listeners):
            callsite.warn(f"{finding.operator}: {finding.action}", TorchferryWarning)


class Applied:
    """What `apply` returns. Leaving its `with` block calls `undo`.

    Attributes:
        names: The fixes that this call put in place, without those that were in place already.
    """

    def __init__(self, scope: Scope, names: list[str]) -> None:
        self._scope = scope
        self.names = tuple(names)

    def undo(self) -> None:
        """Remove this call's fixes, except those that another call, `activate` or `torchferry run` still needs."""
        SESSION.close(self._scope)

    def __enter__(self) -> Applied:
        return self

    def __exit__(self, *error: Any) -> None:
        self.undo()


def apply(*names: str | Iterable[str], strict: bool = False) -> Applied:
    """Apply the named fixes, or all of them, as far as the installed torch needs them.

    Each line that is downcast or falls back to the CPU gets one `TorchferryWarning`.

    >>> import torch, torchferry
    >>> with apply("float64", strict=False):
    ...     torch.ones(2).to(torchferry.device()).sum().item()
    2.0

    Args:
        names: Names of fixes, or lists of them. `torchferry doctor` lists them all.
        strict: Raise `StrictError` at such a line instead of warning.

    Returns:
        A handle with `names` and `undo()`, which is also a context manager.

    Raises:
        ValueError: No fix has one of the names.
    """
    wanted = [name for item in names for name in ([item] if isinstance(item, str) else item)]
    known = registry.all_fixes()
    if unknown := [name for name in wanted if name not in known]:
        raise ValueError(f"there is no fix named {unknown[0]!r}. The fixes are: {', '.join(known)}")
    chosen = [fix for fix in registry.needed() if not names or fix.name in wanted]
    new = [fix.name for fix in chosen if not SESSION.is_installed(fix.name)]
    SESSION.open(scope := _FixesScope(chosen, strict))
    return Applied(scope, new)


def undo() -> None:
    """Undo every call of `apply`. Fixes that `activate` or `torchferry run` needs stay in place.

    >>> applied = apply("float64")
    >>> undo()
    """
    for scope in reversed(SESSION.scopes(_FixesScope)):
        SESSION.close(scope)
