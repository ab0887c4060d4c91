"""Mends to the places where a script chooses its device."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from torchferry.check.editing import origins
from torchferry.check.editing.calls import is_plain
from torchferry.check.editing.mend import Mend, Need, Stage
from torchferry.check.editing.origins import Place
from torchferry.check.editing.project import Project
from torchferry.check.editing.source import Source
from torchferry.findings.records import Finding
from torchferry.launch.checking import choices

_GPU_ON_THE_COMMAND_LINE = re.compile(r"(.*=)?cuda(:\d+)?")


def _names_cuda(source: Source, node: ast.expr) -> bool:
    match node:
        case ast.Constant(value=str(text)):
            return bool(re.fullmatch(r"cuda(:\d+)?", text))
        case ast.Call(args=[ast.Constant(value="cuda"), _]) | ast.Call(args=[ast.Constant(value="cuda")], keywords=[_]):
            return source.dotted(node.func) == "torch.device"
    return bool(re.match(r"f?['\"]cuda:", ast.unparse(node)))


def named_devices(project: Project, source: Source, given: list[ast.expr]) -> Iterator[list[Mend]]:
    """Edit the places where the device is written. If it comes from outside, fall back where it is first used."""
    places = [place for node in given for place in origins.matching(project, Place(source, node), _names_cuda)]
    inner = {Place(each, node.args[0]) for each, node in places if isinstance(node, ast.Call)}
    written = [_written(project, place, is_here=place.node in given) for place in places if place not in inner]
    fallbacks = list(filter(None, (_fallback(project, Place(source, node)) for node in given[:1])))
    is_from_outside = any(map(_GPU_ON_THE_COMMAND_LINE.fullmatch, project.facts.command))
    yield from filter(None, (fallbacks, written) if is_from_outside else (written, fallbacks))


def _written(project: Project, place: Place, is_here: bool) -> Mend:
    source, node = place
    mend = Mend(project, source, node, Stage.CALL if is_here else Stage.CHOICE)
    holder = source.parent(node)
    if isinstance(holder, ast.Call) and source.dotted(holder.func) == "torch.device":
        holder = source.parent(holder)
    is_a_constant = isinstance(holder, ast.Assign | ast.AnnAssign) and source.parent(holder) is source.tree
    if getattr(node, "value", None) == "cuda":
        return mend.loosely(node, mend.choice) if is_a_constant else mend.replace(node, mend.device_type)
    if source.dotted(getattr(node, "func", node)) == "torch.device":
        return mend.only_if(node, f'{mend.device_type} == "cuda"', f"{mend.torch}.device({mend.device_type})")
    if is_a_constant:
        return mend.only_if(node, mend.asks_for_cuda, mend.other_device)
    return mend.only_if(node, f'{mend.device_type} == "cuda"', mend.device_type)


def _fallback(project: Project, start: Place) -> Mend | None:
    """Return a mend that falls back from CUDA in a device variable, after it is set and before it is used."""
    variables = [place for place in origins.of(project, start) if is_plain(place.node)]
    for source, node in reversed(variables):
        name, scope = ast.unparse(node), source.scope_of(node)
        if not re.fullmatch(r"\w[\w.\[\]']*device\w*('\])?|device\w*", name, re.IGNORECASE) or source.dotted(node):
            continue
        root = _root_of(name)
        if not (_mentions(scope, {name, root}, ast.Store) or root in _parameter_names(scope)):
            scope = source.tree
        statement = _first_use(scope.body, name)
        if statement and (indent := source.indent_of(statement)) is not None:
            mend, line = Mend(project, source, statement, Stage.CHOICE), statement.lineno
            while line > 3 and source.lines[line - 2].lstrip().startswith("#"):
                line -= 1  # a comment stays with its statement
            lacks_cuda = f"not {mend.asks_for_cuda}".removesuffix(" > 0")
            code = f'${{indent}}if "cuda" in str($name) and {lacks_cuda}:\n$inner$name = {mend.other_device}\n'
            here, inner = source.line_start(line), indent + source.indent_step
            return mend.put(here, here, code, indent=indent, inner=inner, name=source.text_of(node))
    return None


def _root_of(variable: str) -> str:
    return re.split(r"[.\[]", variable)[0]


def _parameter_names(scope: ast.AST) -> list[str]:
    return [each.arg for each in ast.walk(scope.args) if isinstance(each, ast.arg)] if hasattr(scope, "args") else []


def _mentions(node: ast.AST, names: set[str], context: type[ast.expr_context]) -> bool:
    """Return whether a node reads or sets one of the names, outside the functions and classes that it defines."""
    for child in ast.iter_child_nodes(node):
        is_it = isinstance(getattr(child, "ctx", None), context) and ast.unparse(child) in names
        if is_it or (not isinstance(child, ast.FunctionDef | ast.ClassDef) and _mentions(child, names, context)):
            return True
    return False


def _first_use(body: list[ast.stmt], name: str) -> ast.stmt | None:
    """Return the first statement that reads a variable after the last that may set it, or else the next one."""
    runs = [each for each in body if not isinstance(each, ast.FunctionDef | ast.ClassDef)]
    names = {name, _root_of(name)}
    sets = [n for n, each in enumerate(runs) if _mentions(each, names, ast.Store) or "exec(" in ast.unparse(each)]
    later = runs[sets[-1] + 1 :] if sets else runs
    if sets and not later and isinstance(runs[-1], ast.If | ast.With):  # as under `if __name__ == "__main__"`
        return _first_use(runs[-1].body, name)
    return next((each for each in later if _mentions(each, {name}, ast.Load)), later[0] if sets and later else None)


def idle_gpu(project: Project, source: Source, finding: Finding) -> Iterator[list[Mend]]:
    for choice in choices.find(source.tree):
        if choice.node.lineno <= finding.line <= (choice.node.test.end_lineno or 0):
            mend = Mend(project, source, choice.cpu, Stage.IDLE)
            wishes = "".join(f"{each} and " for each in _wishes(choice.would_take_gpu))
            code = mend.other_device.replace(" if ", " if ${wishes}", 1)
            yield [mend.loosely(choice.cpu, code, wishes=wishes)]


def demand_for_cuda(project: Project, source: Source, finding: Finding) -> Iterator[list[Mend]]:
    """Mend a script that refuses to start without CUDA, so that it accepts MPS too."""
    for statement in source.blamed(replace(finding, end_column=None), ast.stmt):
        match statement, source.parent(statement):
            case ast.Assert(test=ast.Call() as asked), _:
                opening, closing = "", ""
            case ast.Raise(), ast.If(
                test=ast.UnaryOp(op=ast.Not(), operand=ast.Call() as asked)
                | ast.BoolOp(op=ast.And(), values=[*_, ast.UnaryOp(op=ast.Not(), operand=ast.Call() as asked)])
            ):
                opening, closing = "(", ")"
            case _:
                continue
        if source.dotted(asked.func) == "torch.cuda.is_available":
            mend = Mend(project, source, asked, Stage.DEMAND)
            mend.needs.add(Need.WHOLE)
            yield [mend.wrap(asked, opening, f" or {mend.torch}.backends.mps.is_available(){closing}")]


def _wishes(test: ast.expr, wanted: bool = True) -> list[str]:
    """Return, as code, what else must hold for the script to take a GPU."""
    match test:
        case ast.Constant():
            return []
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return _wishes(operand, not wanted)
        case ast.BoolOp(op=op, values=values) if isinstance(op, ast.And) == wanted:
            return [wish for value in values for wish in _wishes(value, wanted)]
    text = ast.unparse(test)
    return ["not " * (not wanted) + (f"({text})" if isinstance(test, ast.BoolOp | ast.IfExp) else text)]
