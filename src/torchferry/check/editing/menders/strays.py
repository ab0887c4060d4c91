"""Mends for a tensor or a layer that was left on the CPU, and for a move whose copy the script relies on."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchferry.check.editing import origins
from torchferry.check.editing.calls import argument, has_unpacking, is_plain, method_of, receiver_of
from torchferry.check.editing.mend import Mend
from torchferry.check.editing.origins import Place
from torchferry.check.editing.project import Project
from torchferry.check.editing.source import Source
from torchferry.findings.records import Finding

_FACTORIES = "zeros ones empty full eye arange linspace logspace tensor rand randn randint randperm".split()  # noqa: SIM905


def forgotten_move(project: Project, source: Source, finding: Finding) -> Iterator[list[Mend]]:
    """Yield a move of each operand in turn, those that are known to be made on the CPU first. A trial picks the one."""
    for node in source.blamed(finding, ast.expr) + source.blamed(finding, ast.AugAssign):
        operands = list(_operands(source, node))
        made = {each: _made_on_the_cpu(project, Place(source, each)) for each in operands}
        for operand, factory in ((each, place) for each, place in made.items() if place):
            others = [each for each in operands if not made[each] and is_plain(each) and each is not _callee(node)]
            mend = Mend(project, source, operand)
            device = f"{source.text_of(others[0])}.device" if others else mend.device
            if factory.node is operand and isinstance(operand, ast.Call):
                yield [mend.add_argument(operand, "device=$device", device=device)]
            elif not _is_written(node, operand):
                yield [mend.then(operand, ".to($device)", device=device)]
            mend = Mend(project, *factory)
            yield [mend.add_argument(factory.node, f"device={mend.device}")]  # type: ignore[arg-type]
        for operand in (each for each in operands if not _is_written(node, each)):
            mend = Mend(project, source, operand)
            yield [mend.then(operand, f".to({mend.device})")]
        if callee := _callee(node):  # a layer is moved where it is made, before an optimizer takes its parameters
            for place in [
                each for each in origins.of(project, Place(source, callee)) if isinstance(each.node, ast.Call)
            ][:1]:
                mend = Mend(project, *place)
                yield [mend.then(place.node, f".to({mend.device})")]


def _callee(node: ast.AST) -> ast.expr | None:
    return node.func if isinstance(node, ast.Call) else None


def _operands(source: Source, node: ast.AST) -> Iterator[ast.expr]:
    parts: list[ast.expr] = []
    match node:
        case (
            ast.BinOp(left=left, right=right)
            | ast.AugAssign(target=left, value=right)
            | ast.Compare(left=left, comparators=[right])
        ):
            parts = [left, right]
        case ast.Subscript(value=value, slice=index):
            parts = [value, index]
        case ast.Call():
            parts = [receiver_of(node)] if method_of(node) and not source.dotted(node.func) else []
            parts += [*node.args, *(each.value for each in node.keywords if each.arg)]
    for part in (item for each in parts for item in (each.elts if isinstance(each, ast.List | ast.Tuple) else [each])):
        could_be_a_tensor = isinstance(part, ast.Name | ast.Attribute | ast.Call | ast.Subscript | ast.BinOp)
        if could_be_a_tensor and getattr(part, "id", "") != "self" and method_of(part) not in ("to", "cuda"):
            yield part


def _is_written(node: ast.AST, operand: ast.expr) -> bool:
    """Return whether a call writes to an operand, in which case a moved copy of it would lose the write."""
    is_its_target = isinstance(getattr(node, "ctx", None), ast.Store) and operand is getattr(node, "value", None)
    is_in_place = isinstance(node, ast.Call) and method_of(node).endswith("_") and operand is receiver_of(node)
    is_out = isinstance(node, ast.Call) and operand is argument(node, "out")
    return is_its_target or is_in_place or is_out or operand is getattr(node, "target", None)


def _is_a_factory(source: Source, node: ast.expr) -> bool:
    return (
        isinstance(node, ast.Call)
        and source.dotted(node.func).removeprefix("torch.") in _FACTORIES
        and source.dotted(node.func).startswith("torch.")
    )


def _made_on_the_cpu(project: Project, start: Place) -> Place | None:
    """Return the call of a factory, with no device, that is a value's only origin."""
    ends = [place for place in origins.of(project, start) if not isinstance(place.node, ast.Name | ast.Attribute)]
    match ends:
        case [Place(source, ast.Call() as call)] if _is_a_factory(source, call):
            return None if argument(call, "device") or has_unpacking(call) else ends[0]
    return None


def kept_copy(project: Project, source: Source, call: ast.Call, finding: Finding) -> Iterator[list[Mend]]:
    """Make a move copy on a CPU too. One of a value that is made on the spot shares its memory with nothing."""
    if method_of(call) == "to" and not has_unpacking(call):
        value = receiver_of(call)
        while method_of(value) and not source.dotted(getattr(value, "func", value)) and method_of(value) != "clone":
            value = receiver_of(value)  # type: ignore[arg-type]
        name = ast.unparse(value.func).rpartition(".")[2] if isinstance(value, ast.Call) else ""
        is_fresh = isinstance(value, ast.BinOp) or name.removesuffix("_like") in (*_FACTORIES, "clone", "cat", "stack")
        if not (is_fresh or name.endswith("Tensor")):
            yield [Mend(project, source, call).add_argument(call, "copy=True")]
