"""Freeing a program from the strides that it was traced with, which another device's kernels need not give.

Tracing drops each `contiguous()` that does nothing, and decomposing turns such a `reshape` into a `view`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from torchferry.export import program as programs

if TYPE_CHECKING:
    from torch.export import ExportedProgram

# They read their input's memory, so they fail, or give other values, when its layout changes.
_READ_MEMORY = ("aten.as_strided.default", "aten.view.dtype", "aten.view_as_complex.default")


def loosen(program: ExportedProgram) -> None:
    """Make each view a reshape, and give whatever else can see strides a tensor that is contiguous if it was then."""
    aten = torch.ops.aten
    # A reshape is the same view wherever a view is possible, so writes still go through it.
    reshapes: dict[Any, Any] = {
        aten.view.default: aten.reshape.default,
        aten._unsafe_view.default: aten.reshape.default,
        aten.view_as.default: aten.reshape_as.default,
    }
    for node in programs.all_nodes(program):
        if node.target in reshapes:
            node.target = reshapes[node.target]
        elif node.op == "output" and node.graph is program.graph:
            _loosen_results(program, node)
        elif str(node.target) in _READ_MEMORY or _is_custom(node.target):
            for operand in filter(_was_contiguous, node.all_input_nodes):
                node.replace_input_with(operand, _contiguous_before(node, operand))


def _loosen_results(program: ExportedProgram, output: torch.fx.Node) -> None:
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    made: dict[torch.fx.Node, torch.fx.Node] = {}
    for position, spec in enumerate(program.graph_signature.output_specs):
        if spec.kind.name == "USER_OUTPUT" and _was_contiguous(result := results[position]):
            results[position] = made[result] = made.get(result) or _contiguous_before(output, result)
            spec.arg = type(spec.arg)(made[result].name)
    output.args = (tuple(results),)


def _is_custom(target: Any) -> bool:
    """Return whether an operator is a library's, which may need contiguous operands, and writes to none of them."""
    return isinstance(target, torch._ops.OpOverload) and target.namespace != "aten" and not target._schema.is_mutable


def _was_contiguous(node: Any) -> bool:
    """Return whether a node computes a tensor that was contiguous in the trace, and that nothing keeps so."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if (
        not isinstance(node, torch.fx.Node)
        or node.op != "call_function"
        or node.target is torch.ops.aten.contiguous.default
    ):
        return False
    value, expected = node.meta.get("val"), 1
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or not value.dim():
        return False
    # `is_contiguous` would add guards on dynamic sizes.
    for size, stride in reversed(list(zip(value.shape, value.stride(), strict=True))):
        if not (statically_known_true(size == 1) or statically_known_true(stride == expected)):
            return False
        expected = expected * size
    return True


def _contiguous_before(user: torch.fx.Node, operand: torch.fx.Node) -> torch.fx.Node:
    with user.graph.inserting_before(user):
        node = user.graph.call_function(torch.ops.aten.contiguous.default, (operand,))
    node.meta = dict(operand.meta)
    return node
