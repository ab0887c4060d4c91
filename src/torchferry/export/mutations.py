"""Which of a program's inputs it writes to, directly or through a view."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from torchferry.export import program as programs

if TYPE_CHECKING:
    from torch.export import ExportedProgram

Roots = frozenset[str]

# These update their running statistics, though their schemas do not say so.
_HIDDEN_WRITES = ("running_mean", "running_var")
# These return their input when they are not training, though their schemas do not say so.
_HIDDEN_VIEWS = ("dropout", "type_as", "atleast_", "broadcast_tensors", "meshgrid", "einsum", "resolve_")


def written_targets(program: ExportedProgram) -> set[str]:
    outputs = program.graph_signature.output_specs
    written = {spec.target for spec in outputs if "MUTATION" in spec.kind.name and spec.target}
    inputs = [frozenset([spec.target or ""]) for spec, _ in programs.lifted_inputs(program)]
    _trace_writes(program.graph_module, inputs, written)
    return written


def written_inputs(program: ExportedProgram) -> set[torch.fx.Node]:
    """Return the placeholders that the graph itself writes to."""
    placeholders = [node for _, node in programs.lifted_inputs(program)]
    written: set[str] = set()
    _trace_writes(program.graph_module, [frozenset([node.name]) for node in placeholders], written)
    return {node for node in placeholders if node.name in written}


def _trace_writes(module: torch.fx.GraphModule, inputs: list[Roots], written: set[str]) -> Roots:
    """Add the inputs that a graph modifies to `written`. Returns the inputs that its results may be views of."""
    roots: dict[torch.fx.Node, Roots] = {}
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    roots.update(zip(reversed(placeholders), reversed(inputs), strict=False))

    def roots_of(value: Any) -> Roots:
        found: set[str] = set()
        torch.fx.node.map_arg(value, lambda node: found.update(roots.get(node, ())))
        return frozenset(found)

    for node in module.graph.nodes:
        if node.op == "output":
            return roots_of(node.args)
        if node.op != "call_function":
            continue
        schema = getattr(node.target, "_schema", None)
        if schema is None:  # getitem, or an operator such as a no_grad region that runs a graph of its own
            operands = node.all_input_nodes
            bodies = [getattr(module, str(operand.target)) for operand in operands if operand.op == "get_attr"]
            given = [
                roots_of(arg) for arg in torch.utils._pytree.tree_leaves(node.args) if isinstance(arg, torch.fx.Node)
            ]
            results = [_trace_writes(body, given, written) for body in bodies if isinstance(body, torch.fx.GraphModule)]
            roots[node] = frozenset().union(*(results or given))
            continue
        names = [argument.name for argument in schema.arguments]
        arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
        is_training = arguments.get("training", arguments.get("use_input_stats", False))
        may_return_input = any(part in schema.name for part in _HIDDEN_VIEWS)
        aliased: set[str] = set()
        for argument in schema.arguments:
            reached = roots_of(arguments.get(argument.name))
            if argument.alias_info or may_return_input:
                aliased |= reached
            is_write = argument.alias_info and argument.alias_info.is_write
            if is_write or (is_training and argument.name in _HIDDEN_WRITES):
                written |= reached
        roots[node] = frozenset(aliased)
    return frozenset()
