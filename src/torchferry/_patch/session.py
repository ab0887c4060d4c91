"""The one object that owns what is active in this process: scopes, their patches, and the log of findings."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from torchferry._patch import compiler
from torchferry._patch.conditions import When
from torchferry._patch.ledger import Patches
from torchferry.findings import callsite
from torchferry.findings.log import Log, Tally


class Part(NamedTuple):
    """Patches that are installed and undone together. Of several with one name, the newest scope's is used."""

    name: str
    install: Callable[[Patches, Log], object]
    settings: object = None  # it is installed again when these change
    when: When = When()


class Scope:
    def __init__(self, tally: Tally, own_packages: Sequence[str] = ()) -> None:
        self.tally, self.own_packages = tally, own_packages

    def parts(self) -> Iterable[Part]:
        raise NotImplementedError

    def after_fork(self) -> None:
        """Forget the findings from before the fork, which the parent reports."""
        self.tally.clear()


S = TypeVar("S", bound=Scope)


class Session:
    def __init__(self) -> None:
        self.log = Log()
        self._scopes: list[Scope] = []
        self._installed: dict[str, tuple[Part, Patches]] = {}
        self._lock = threading.RLock()
        self._watches_forks = False

    def scopes(self, kind: type[S]) -> list[S]:
        """Return the open scopes of one class, oldest first."""
        return [scope for scope in self._scopes if isinstance(scope, kind)]

    def is_installed(self, name: str) -> bool:
        return name in self._installed

    def open(self, scope: Scope) -> None:
        """Open a scope and install its parts. If one fails to install, everything is left as it was."""
        with self._lock:
            if not self._watches_forks and hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=self._after_fork)
                self._watches_forks = True
            if scope not in self._scopes:
                self._scopes.append(scope)
            try:
                self._update()
            except BaseException:
                self.close(scope)
                raise

    def close(self, scope: Scope) -> None:
        with self._lock:
            if scope in self._scopes:
                self._scopes.remove(scope)
                self._update()

    def _update(self) -> None:
        self.log.report_to([scope.tally for scope in self._scopes])
        callsite.adopt(package for scope in self._scopes for package in scope.own_packages)
        wanted = {part.name: part for scope in self._scopes for part in scope.parts()}
        if wanted:
            wanted = {_HIDING.name: _HIDING, **wanted}
        for name, (part, patches) in reversed(list(self._installed.items())):
            if name not in wanted or wanted[name].settings != part.settings:
                del self._installed[name]
                patches.undo()
        for name, part in wanted.items():
            if name not in self._installed:
                self._install(part)
        compiler.forget_compiled_code()

    def _install(self, part: Part) -> None:
        patches = Patches()
        with patches.rollback_on_failure():
            part.when.then(patches, lambda: part.install(patches, self.log))
        self._installed[part.name] = part, patches

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self.log.report_to(self.log.tallies)
        for scope in self._scopes:
            scope.after_fork()


_HIDING = Part("hide from torch.compile", lambda patches, log: compiler.hide_our_patches(patches))

SESSION = Session()
