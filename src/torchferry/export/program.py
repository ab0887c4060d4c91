"""Reading and copying an ExportedProgram."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from torchferry import _release, tensors
from torchferry.errors import UnsupportedError

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def require_export() -> None:
    if not _release.CAN_EXPORT:
        raise UnsupportedError(
            f"torchferry.export needs torch 2.9 or newer, and this is {torch.__version__}. Upgrade torch."
        )


def state(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """Return the parameters, buffers and constants by name. No name is in both of the program's tables."""
    both = {**program.state_dict, **program.constants}
    return {name: value for name, value in both.items() if isinstance(value, torch.Tensor)}


def replace_state(program: ExportedProgram, replacements: dict[int, torch.Tensor]) -> None:
    table: Any
    for table in (program.state_dict, program.constants):
        table.update({name: replacements[id(value)] for name, value in table.items() if id(value) in replacements})


def with_roles(originals: Any, twins: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    distinct = {id(tensor): tensor for tensor in originals if id(tensor) in twins}
    return {key: tensors.restore_role(tensor, twins[key]) for key, tensor in distinct.items()}


def copies_of(originals: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Copy tensors with their classes and their whole, shared storages. Return the copies by the originals' ids."""
    return with_roles(originals, tensors.convert(originals, None, {}, copy=True, whole=True))


def lifted_inputs(program: ExportedProgram) -> list[tuple[Any, torch.fx.Node]]:
    """Return each input's specification with its placeholder."""
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    return list(zip(program.graph_signature.input_specs, placeholders, strict=True))


def graph_modules(program: ExportedProgram) -> Iterator[torch.fx.GraphModule]:
    return (module for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule))


def all_nodes(program: ExportedProgram) -> Iterator[torch.fx.Node]:
    return (node for module in graph_modules(program) for node in list(module.graph.nodes))


def recompile(program: ExportedProgram) -> None:
    for module in graph_modules(program):
        module.recompile()


def duplicate(program: ExportedProgram, memo: dict[int, Any]) -> ExportedProgram:
    """Return a deep copy in which the objects whose ids are in `memo` are replaced as it says."""
    twin = object.__new__(type(program))
    fields = {name: value for name, value in vars(program).items() if name != "__deepcopy__"}
    vars(twin).update(copy.deepcopy(fields, memo))
    for original, copied in zip(all_nodes(program), all_nodes(twin), strict=True):
        copied.name = original.name  # copying renames a node called `input`, and the signature would not find it
    recompile(twin)
    return keep_aliasing_in_copies(twin)


def keep_aliasing_in_copies(program: ExportedProgram) -> ExportedProgram:
    """Make `copy.deepcopy` keep shared storage. A Parameter's own `__deepcopy__` separates it from its views."""

    def deep_copy(memo: dict[int, Any]) -> ExportedProgram:
        memo.update(copies_of([tensor for tensor in state(program).values() if id(tensor) not in memo]))
        return duplicate(program, memo)

    vars(program)["__deepcopy__"] = deep_copy
    return program
