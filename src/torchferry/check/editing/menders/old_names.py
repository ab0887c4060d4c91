"""Mends that give the modern spelling of what was removed, and that do without Linux's own functions."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from torchferry.check.editing.calls import argument, method_of
from torchferry.check.editing.mend import Mend
from torchferry.check.editing.project import Project
from torchferry.check.editing.source import Source
from torchferry.findings.records import Finding
from torchferry.legacy.names import MODULES, NAMES

_MODULES = ["collections.abc", "PIL.Image", "numpy", "torchvision", "torch", "itertools", "builtins", "warnings"]
_MODULES += ["math", "time", "queue"]


def _modern(dotted: str) -> str | None:
    """Return an expression that means what a removed name did, if there is a plain one."""
    module, _, name = dotted.rpartition(".")
    known = {**NAMES, **MODULES}.get(module, {}).get(name)
    return None if known is None or known.modern else re.sub(r"\bnp\.", "numpy.", known.value)


def _spelled(mend: Mend, value: str) -> str:
    """Return a dotted value, written with this file's name for its module."""
    sign, name = value[: value.startswith("-")], value.removeprefix("-")
    module = next((each for each in _MODULES if f"{name}.".startswith(f"{each}.")), None)
    for alias, imported in mend.source.imports.items():
        if "." in imported and name.startswith(f"{imported}."):
            return sign + alias + name.removeprefix(imported)
    return sign + mend.module(module) + name.removeprefix(module) if module else value


def removed(project: Project, source: Source, finding: Finding) -> Iterator[list[Mend]]:
    for statement in source.blamed(finding, ast.ImportFrom):
        yield from _import(project, source, statement)
    if modern := _modern(finding.operator):
        nodes = [each for each in source.all(ast.Attribute) if source.dotted(each) == finding.operator]
        is_shadowed = any(each.arg == modern for each in source.all(ast.arg)) or any(
            each.id == modern and isinstance(each.ctx, ast.Store) for each in source.all(ast.Name)
        )
        modern = f"builtins.{modern}" if is_shadowed else modern
        # A name means the same wherever it stands, and a second use may have been given without a finding.
        reads = [each for each in nodes if isinstance(each.ctx, ast.Load) and source.is_where_it_says(each)]
        if mends := [Mend(project, source, each) for each in reads]:
            yield [mend.replace(mend.node, _bracketed(source, mend.node, _spelled(mend, modern))) for mend in mends]
    for call in source.blamed(finding, ast.Call) or source.calls_of_blamed_names(finding):
        if modernised := _call(Mend(project, source, call), call, finding.operator):
            yield [modernised]


def _bracketed(source: Source, node: ast.AST, code: str) -> str:
    return f"({code})" if code.startswith("-") and isinstance(source.parent(node), ast.BinOp | ast.Attribute) else code


def _import(project: Project, source: Source, statement: ast.ImportFrom) -> Iterator[list[Mend]]:
    indent, kept, lines = source.indent_of(statement), [], []
    mend = Mend(project, source, statement)
    for alias in statement.names:
        name, value = alias.asname or alias.name, _modern(f"{statement.module}.{alias.name}")
        module, _, attribute = (value or "").rpartition(".")
        if value is None:
            kept.append(source.text_of(alias))
        elif value in _MODULES:
            lines.append(f"import {value}" + f" as {name}" * (name != value))
        elif re.fullmatch(r"[\w.]+", module):
            lines.append(f"from {module} import {attribute}" + f" as {name}" * (name != attribute))
        elif name != value:
            lines.append(f"{name} = {_spelled(mend, value)}")
    if kept and statement.module in MODULES:
        return
    has_comments = "#" in source.text_of(statement)
    if lines and indent is not None and not has_comments:
        first = [f"from {statement.module} import {', '.join(kept)}"] * bool(kept)
        code = "\n${indent}".join([*first, *sorted(lines, key=lambda each: "=" in each)])
        yield [mend.replace(statement, code, indent=indent)]


def _call(mend: Mend, call: ast.Call, what: str) -> Mend | None:
    source = mend.source
    if what.endswith("next()") and method_of(call) == "next" and not call.args:
        return mend.as_function(call, "next(")
    if what.startswith("yaml.load") and source.dotted(call.func) == "yaml.load":
        return mend.add_argument(call, f"Loader={mend.module('yaml')}.FullLoader")
    if what.startswith("linspace") and source.dotted(call.func) in ("torch.linspace", "torch.logspace"):
        return mend.add_argument(call, "steps=100") if len(call.args) == 2 and not argument(call, "steps") else None
    if what.startswith("stft") and source.dotted(call.func) == "torch.stft":
        return mend.add_argument(call, "return_complex=True").wrap(call, f"{mend.torch}.view_as_real(", ")")
    if what.startswith("Sampler") and method_of(call) == "__init__" and len(call.args) == 1:
        return mend.replace(call.args[0], "") if source.text_of(call).startswith("super(") else None
    if what.startswith("view of") and method_of(call) == "view":
        return mend.rename_method(call, "reshape(")
    if what.endswith("verbose") and mend.drop_keyword(call, "verbose"):
        return mend
    if what.startswith("prefetch_factor") and (value := argument(call, "prefetch_factor")):
        workers = argument(call, "num_workers")
        if isinstance(workers, ast.Name | ast.Attribute):
            return mend.only_if(value, "$workers", "None", workers=source.text_of(workers))
    return None


def linux_function(project: Project, source: Source, call: ast.Call, finding: Finding) -> Iterator[list[Mend]]:
    if source.dotted(call.func) == finding.operator and isinstance(call.func, ast.Attribute):
        mend, os = Mend(project, source, call), source.text_of(call.func.value)
        test = f'hasattr({os}, "{call.func.attr}")'
        if call.func.attr == "sched_getaffinity":
            yield [mend.only_if(call, test, f"set(range({os}.cpu_count()))")]
        elif call.func.attr == "fdatasync":
            yield [mend.replace(call.func, f'getattr({os}, "fdatasync", {os}.fsync)')]
        elif isinstance(source.parent(call), ast.Expr):
            yield [mend.guard(call, test)]


def forked_workers(project: Project, source: Source, finding: Finding) -> Iterator[list[Mend]]:
    """Load in the main process where workers are spawned. Moving a whole script under a guard is its author's job."""
    mends = []
    for each in project:
        for call in each.all(ast.Call):
            count = argument(call, "num_workers") if each.dotted(call.func).endswith(".DataLoader") else None
            if count and getattr(count, "value", None) != 0 and not isinstance(count, ast.IfExp):
                mend = Mend(project, each, call)
                mends.append(mend.only_if(count, f'{mend.module("sys")}.platform == "linux"', "0"))
    yield from [mends] * bool(mends)
