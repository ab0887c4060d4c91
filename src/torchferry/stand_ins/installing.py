"""The stand-ins as a part of a session."""

from __future__ import annotations

import functools
import importlib.util
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry._patch.session import Part
from torchferry.errors import TorchferryError
from torchferry.findings import callsite, sites
from torchferry.findings.log import Log
from torchferry.stand_ins import PACKAGES, definition, libraries, offered, options, published
from torchferry.stand_ins.definition import CUDA_PACKAGE, Package
from torchferry.stand_ins.extensions import loading
from torchferry.stand_ins.fla import installed as installed_fla
from torchferry.stand_ins.importing import finder
from torchferry.stand_ins.importing.supplying import Tree
from torchferry.stand_ins.kernels import flex_attention, scaled_mm
from torchferry.stand_ins.liger import hooks as liger_hooks
from torchferry.stand_ins.mamba import hooks as mamba_hooks
from torchferry.stand_ins.triton import imports, launches

_suppliers: list[_Supplier] = []


def part(device: torch.device, requests: Sequence[str], pretend: bool) -> Part:
    """Return the session's part that installs every stand-in. `requests` are the values of `--stand-in`."""

    def install(patches: Patches, log: Log) -> None:
        files = options.files_of(requests)
        _suppliers.append(supplier := _Supplier(log, files))
        patches.on_undo(lambda: _suppliers.remove(supplier))
        patches.on_undo(finder.withheld.clear)
        finder.Finder(files, supplier.supply, supplier.announce_if_partly_supplied).install(patches)
        for package in {*PACKAGES, *offered(), *files}:
            patches.when_imported(package, functools.partial(supplier.cover_if_real, patches))
        libraries.install(patches, log, supplier.tree, files)
        liger_hooks.install(patches, log)
        mamba_hooks.install(patches, log, supplier.tree_to_import, supplier.names_to_replace_in)
        loading.install(patches, log, supplier.tree, files)
        installed_fla.install(patches, log, definition.built_in("fla"))
        for kernels in (flex_attention, scaled_mm, launches):
            kernels.install(patches, log)
        if not pretend:  # `check` reports what a Mac would reject
            imports.install(patches, log)

    return Part("stand-ins", install, settings=(device, tuple(requests), pretend))


def supply(dotted: str, error: BaseException) -> ModuleType:
    """Return the stand-in for an import that began before torch's, or raise its error if none is wanted after all."""
    if not _suppliers:
        raise error
    return _suppliers[-1].supply(dotted, error)


class _Supplier:
    def __init__(self, log: Log, files: dict[str, str]) -> None:
        self._log, self._files = log, files
        self._trees: dict[str, Tree] = {}
        self._imported_trees: dict[str, Tree] = {}
        self._recorded: set[tuple[str, str, int]] = set()
        self._given_to_the_script: set[str] = set()

    def supply(self, dotted: str, error: BaseException) -> ModuleType:
        site = sites.of_frame(importer := finder.importer_of(sys._getframe()))
        # `import a.b` asks for `a` twice, and one import of a library may ask in each of its files.
        if "." not in dotted and (dotted, site.file, site.line) not in self._recorded:
            self._recorded.add((dotted, site.file, site.line))
            self._log.record(CUDA_PACKAGE, f"import {dotted}", problem=f"{type(error).__name__}: {error}", site=site)
            if callsite.is_own(importer) and dotted not in self._given_to_the_script:
                self._given_to_the_script.add(dotted)
                self.announce_if_partly_supplied(dotted)
        return self.tree_to_import(dotted.partition(".")[0]).module(dotted)

    def tree_to_import(self, name: str) -> Tree:
        """Return a package's modules, without the built-in names if the project builds a changed copy of it."""
        if name not in self._imported_trees:
            self._imported_trees[name] = self.tree(name)
            if self._files.get(name) != "" and (changed := published.changed_in_the_project(name, _own_files())):
                package = Package({}, published.way_round(changed, name, name))
                if users := self.tree(name).package.modules.get("*"):
                    package = package._replace(modules={"*": users})
                self._imported_trees[name] = Tree(package, self._log)
        return self._imported_trees[name]

    def names_to_replace_in(self, real: ModuleType) -> dict[str, Any]:
        """Return the stand-ins for a real module's functions. A module that the project has changed keeps its own."""
        name, file = real.__name__.partition(".")[0], vars(real).get("__file__")
        if file and callsite.is_own_file(file) and name not in self._files:
            has_changed_kernels = name == "causal_conv1d" and published.changed_in_the_project(name, [file])
            if has_changed_kernels or published.first_changed([name], [Path(file)]):
                return {}
        return self.tree(name).names_in(real.__name__)

    def announce_if_partly_supplied(self, package: str) -> None:
        if package in self._given_to_the_script and package in finder.withheld:
            action = (
                f"this line finds no {package}, but another gets its stand-in; `--stand-in {package}` supplies both"
            )
            self._log.record(definition.PARTLY_SUPPLIED, f"import {package}", action, site=finder.withheld[package])

    def cover_if_real(self, patches: Patches, real: ModuleType) -> None:
        """Put the stand-in's names over an installed package's, which may import and yet have no kernel here."""
        file = vars(real).get("__file__")
        if file and sys.modules.get(real.__name__) is real and not callsite.is_own_file(file):
            package = self.tree(real.__name__).package
            for dotted, names in package.modules.items() if package.if_installed != "keep" else ():
                cover = functools.partial(self._cover, patches, package, names)
                module = dotted.replace("*", real.__name__)
                patches.when_imported(module, functools.partial(_once_loaded, patches, cover))

    def _cover(self, patches: Patches, package: Package, names: Mapping[str, Any], real: ModuleType) -> None:
        for name, stand_in in names.items():
            if package.if_installed == "replace" and callable(stand_in):
                patches.set(real, name, stand_in)
            elif callable(stand_in) and not isinstance(stand_in, type):
                wrap_function(patches, real, name, functools.partial(self._make_for_the_script, stand_in))
        if package.if_installed == "replace":
            self._log.record(definition.STAND_IN, real.__name__.partition(".")[0])

    def _make_for_the_script(self, stand_in: Function, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not callsite.is_own(callsite.caller()):
                return original(*args, **kwargs)
            self._log.record(definition.STAND_IN, f"{original.__module__}.{original.__name__}")
            return stand_in(*args, **kwargs)

        return call

    def tree(self, name: str) -> Tree:
        if name not in self._trees:
            package = definition.built_in(name) if name in PACKAGES else Package({}, "")
            self._trees[name] = Tree(package, self._log)  # first, since a user's file may import from it
            try:
                if name in offered():
                    package = _with_names_of(_of_entry_point(name), package)
                    self._trees[name] = Tree(package, self._log)
                if file := self._files.get(name):
                    self._trees[name] = Tree(_with_names_of(_loaded(name, file), package), self._log)
            except BaseException:
                del self._trees[name]
                raise
        return self._trees[name]


def _own_files() -> list[str]:
    return [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()) if callsite.is_own(frame)]


def _of_entry_point(name: str) -> ModuleType:
    try:
        return importlib.import_module(offered()[name])
    except ImportError as error:
        entry = f"{name} = {offered()[name]}"
        raise TorchferryError(
            f"the entry point `{entry}` in the group torchferry.stand_ins cannot be imported: {error}. "
            "Mend or uninstall the package that declares it."
        ) from error


def _loaded(name: str, file: str) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(f"torchferry_stand_in_for_{name}", file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _with_names_of(module: ModuleType, package: Package) -> Package:
    """Return the package with the names of a user's module in every module, ahead of any of ours."""
    keys = [key for key, value in vars(module).items() if key[:2] != "__" and not isinstance(value, ModuleType)]
    names = {key: getattr(module, key) for key in (*keys, "__version__") if hasattr(module, key)}
    modules = {dotted: {**ours, **names} for dotted, ours in package.modules.items()}
    return Package({**modules, "*": names}, f"Define it in {module.__file__}.")


def _once_loaded(patches: Patches, cover: Function, module: ModuleType) -> None:
    """Cover a module once its real package has loaded, since until then that must find its own classes."""
    package = module.__name__.partition(".")[0]
    loading = [
        name
        for name, other in list(sys.modules.items())
        if name.partition(".")[0] == package and other is not module
        if getattr(vars(other).get("__spec__"), "_initializing", False)
    ]
    if loading:
        patches.when_imported(loading[0], lambda _: cover(module))
    else:
        cover(module)
