"""Giving a program's tensors the strides that they were traced with, which another device's kernels need not give.

A trace relies on them: it drops each `contiguous()` that does nothing, and keeps the `view` that follows.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from torchferry.export import mutations
from torchferry.export import program as programs

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_IS_PINNED = "torchferry_strides"  # in the part of a node's metadata that torch saves


def pin(program: ExportedProgram) -> None:
    """Lay out each new tensor whose strides matter as in the trace. That copies only where they differ.

    It is done before the tensor's first use, so writes through its views still reach all of its users.
    """
    written = mutations.written_inputs(program)
    inputs = {
        node for spec, node in programs.lifted_inputs(program) if spec.kind.name == "USER_INPUT" and node not in written
    }
    for node in programs.all_nodes(program):
        is_new = node in inputs or (node.op == "call_function" and not _may_alias(node))
        if is_new and not node.meta.get("custom", {}).get(_IS_PINNED) and _strides_matter(node):
            _pin(node)
    results: Any = list(program.graph.nodes)[-1].args[0]
    for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
        if isinstance(result, torch.fx.Node) and spec.arg.name != result.name:
            spec.arg = type(spec.arg)(result.name)


def _may_alias(node: torch.fx.Node) -> bool:
    """Return whether a node's result may be its operand, or a view of it, and so has strides that follow from that."""
    if (schema := getattr(node.target, "_schema", None)) is not None:
        return any(result.alias_info for result in schema.returns) or any(a.alias_info for a in schema.arguments)
    return any(
        operand.op == "call_function" and _is_aten(operand) and _may_alias(operand) for operand in node.all_input_nodes
    )


def _is_aten(node: torch.fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "aten"


def _users(node: torch.fx.Node) -> list[torch.fx.Node]:
    """Return the nodes that use a tensor. An input that is returned as it is stays the caller's own."""
    return [user for user in node.users if user.op != "output" or node.op != "placeholder"]


def _strides_matter(node: torch.fx.Node) -> bool:
    """Return whether a tensor is viewed, or goes out of sight: to the caller, a subgraph or a custom operator."""
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or not value.dim():
        return False
    users = _users(node)
    return any(
        not _is_aten(user) or _may_alias(user) or user.target is torch.ops.aten._unsafe_view.default for user in users
    )


def _pin(node: torch.fx.Node) -> None:
    aten, value = torch.ops.aten, node.meta["val"]
    order = sorted(range(value.dim()), key=lambda axis: -_typical(value.stride(axis)))
    steps: list[Any] = [(aten.contiguous.default, (), value)]
    if order != sorted(order):
        with value.fake_mode:
            turned = value.permute(order)
        back = [order.index(axis) for axis in range(len(order))]
        steps = [(aten.permute.default, (order,), turned), (aten.contiguous.default, (), turned)]
        steps.append((aten.permute.default, (back,), value))
    users, last = _users(node), node
    with node.graph.inserting_before(next(each for each in node.graph.nodes if each in node.users)):
        for operator, arguments, result in steps:
            last = node.graph.call_function(operator, (last, *arguments))
            last.meta = {**node.meta, "val": result}
    for user in users:
        user.replace_input_with(node, last)
    node.meta["custom"] = {**node.meta.get("custom", {}), _IS_PINNED: True}


def _typical(stride: Any) -> int:
    """Return a stride with each dynamic size taken as 2. Comparing the sizes themselves would add guards."""
    if isinstance(stride, int):
        return stride
    return int(stride.node.expr.subs(dict.fromkeys(stride.node.expr.free_symbols, 2)))
