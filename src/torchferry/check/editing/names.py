"""The names that new code may use at one place in a file, and what the file's top then needs."""

from __future__ import annotations

import ast
import functools
import itertools
import re

from torchferry.check.editing.project import Project
from torchferry.check.editing.source import Node, Source

DEVICE_NAME = re.compile(r"(RUN_)?DEVICE(_\d+)?")
_HAS_CUDA = r"\w+\.cuda\.(?:is_available\(\)|device_count\(\) > 0)"
_OR_MPS = r"'mps' if \w+\.backends\.mps\.is_available\(\)(?: and 'RANK' not in \w+\.environ)? else "
_A_CHOICE = re.compile(rf"(\w+\.device\()?'cuda(:0)?' if {_HAS_CUDA} else (?:{_OR_MPS})?'cpu'\)?")


def is_the_choice(node: ast.expr) -> bool:
    """Return whether an expression chooses the best device's type, as an edit writes it."""
    found = isinstance(node, ast.IfExp) and _A_CHOICE.fullmatch(ast.unparse(node))
    return bool(found and not found[2])


class Names:
    def __init__(self, project: Project, source: Source, node: Node) -> None:
        self.project, self.source, self.node = project, source, node
        self.imports: list[str] = []
        self.definitions: list[str] = []  # of the device and of helpers, which go under the imports
        self.is_unsafe = False
        self._may_be_scripted = _may_be_scripted(project, source, node)

    def module(self, dotted: str) -> str:
        """Return the file's name for a module, which is imported if the file lacks it."""
        for statement in self.source.all(ast.Import):
            for alias in statement.names if self.source.parent(statement) is self.source.tree else ():
                is_it = alias.name == dotted or (not alias.asname and alias.name.startswith(f"{dotted}."))
                if is_it and (statement.end_lineno or 0) < self.node.lineno:
                    return alias.asname or dotted
        self.imports.append(f"import {dotted}")
        return dotted

    @property
    def torch(self) -> str:
        return self.module("torch")

    @property
    def has_cuda(self) -> str:
        return f'{self.device_type} == "cuda"' if self.project.must_not_start_cuda else self.asks_for_cuda

    @property
    def asks_for_cuda(self) -> str:
        self.is_unsafe |= self._may_be_scripted
        return f"{self.torch}.cuda.{'device_count() > 0' if self.project.must_not_start_cuda else 'is_available()'}"

    @property
    def other_device(self) -> str:
        """The device where there is no CUDA."""
        ranks = self.project.facts.ranks if self.project.facts.ranks_keep_the_cpu else ""
        if ranks == "spawned":
            return '"cpu"'
        is_alone = f' and "RANK" not in {self.module("os")}.environ' if ranks else ""
        return f'"mps" if {self.torch}.backends.mps.is_available(){is_alone} else "cpu"'

    @property
    def choice(self) -> str:
        return f'"cuda" if {self.asks_for_cuda} else {self.other_device}'

    @property
    def device(self) -> str:
        return self._chosen()[0]

    @property
    def device_type(self) -> str:
        return self._chosen()[1]

    def is_mps(self, device: ast.expr) -> str | None:
        """Return code that tests whether a device is MPS, or None if it is MPS wherever the code runs."""
        text, mps = self.source.text_of(device), f"{self.source.quote}mps{self.source.quote}"
        if str(getattr(device, "value", "")).startswith("mps"):
            return None
        if (chosen := self._existing_choice()) and text == chosen[0]:
            return f"{self.device_type} == {mps}"
        return f"str({text}).startswith({mps})"

    def _chosen(self) -> tuple[str, str]:
        """Return the variable that holds the chosen device, and code for its type. It is defined if need be."""
        self.is_unsafe |= self._may_be_scripted
        if chosen := self._existing_choice():
            return chosen
        return (name := self.own_definition()), name

    def own_definition(self) -> str:
        """Return the name of the device that an edit defines at the file's top."""
        for statement, name, _ in _choices_in(self.source):
            if DEVICE_NAME.fullmatch(name) and is_the_choice(statement.value) and statement.lineno < self.node.lineno:
                return name
        name = self._free("DEVICE", "RUN_DEVICE")
        self.definitions.append(f"{name} = {self.choice}\n")
        return name

    def _existing_choice(self) -> tuple[str, str] | None:
        for statement, name, found in _choices_in(self.source):
            names_the_first = found[2] and self.project.mentions(r"set_device|cuda\.device\(")
            if statement.lineno < self.node.lineno and not names_the_first:
                as_device = name if found[1] else f"{self.torch}.device({name})"
                return name, f"{as_device}.type" if found[1] or found[2] else name
        return None

    def helper(self, name: str, code: str) -> str:
        """Return the name of a helper function, which a file gets once. `code` is its text after the name."""
        self.is_unsafe |= self._may_be_scripted
        code = code.replace("torch.", f"{self.torch}.")
        for function in self.source.all(ast.FunctionDef):
            is_ours = function.name.startswith(name) and f'"""{ast.get_docstring(function)}"""' in code
            if is_ours and function.lineno < self.node.lineno:
                return function.name
        self.definitions.append(f"def {(name := self._free(name))}{code}")
        return name

    def _free(self, *names: str) -> str:
        numbered = (f"{names[0]}_{number}" for number in itertools.count(2))
        return next(name for name in itertools.chain(names, numbered) if not self._is_taken(name))

    def _is_taken(self, name: str) -> bool:
        """Return whether a name is in use: here or, given `import *`, in any file for other than the same choice."""
        if name in self.source.words or not any("*" in each.imports for each in self.project):
            return name in self.source.words
        bound = (node for each in self.project for node in each.tree.body if _binds(node, name))
        return any(ast.unparse(getattr(node, "value", node)) != self.choice.replace('"', "'") for node in bound)


@functools.lru_cache(maxsize=64)
def _choices_in(source: Source) -> list[tuple[ast.Assign, str, re.Match[str]]]:
    """Return the variables at a file's top that hold a choice of device, and never anything else."""
    found = []
    for statement in source.tree.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                if (choice := _A_CHOICE.fullmatch(ast.unparse(value))) and _bindings(source, name) == 1:
                    found.append((statement, name, choice))
    return found


def _binds(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return statement.name == name
    return any(isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store) for n in ast.walk(statement))


def _may_be_scripted(project: Project, source: Source, node: Node) -> bool:
    """Return whether TorchScript may compile a node. It cannot read a global, or ask which devices there are."""
    function = source.scope_of(node)
    if not isinstance(function, ast.FunctionDef) or function.name == "__init__":
        return False
    if any("jit.script" in ast.unparse(each) for each in function.decorator_list):
        return True
    siblings = owner.body if isinstance(owner := source.parent(function), ast.ClassDef) else []
    is_a_layers = any(getattr(each, "name", "") == "forward" for each in siblings)
    return is_a_layers and project.mentions(r"jit\.script\(|to_torchscript\(")


def _bindings(source: Source, name: str) -> int:
    stores = sum(node.id == name and not isinstance(node.ctx, ast.Load) for node in source.all(ast.Name))
    return stores + sum(node.arg == name for node in source.all(ast.arg)) + (name in source.imports)
