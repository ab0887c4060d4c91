"""`torchferry.export.export`: trace the model with scratch copies of its constants, then restore the aliasing."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import torch

from torchferry import tensors
from torchferry.errors import ExportError, TorchferryWarning
from torchferry.export import holders, mutations
from torchferry.export import program as programs
from torchferry.findings import callsite
from torchferry.tensors import aliasing, nests

if TYPE_CHECKING:
    from torch.export import ExportedProgram

GradConstants = Literal["detach", "error", "promote"]

_HOW_TO_REGISTER = (
    "To train it, register it as a torch.nn.Parameter, in a ParameterList or ParameterDict if need be. "
    "Otherwise use register_buffer() or .detach()"
)


def export(
    mod: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    strict: bool = False,
    grad_constants: GradConstants = "detach",
    **options: Any,
) -> ExportedProgram:
    """`torch.export.export`, keeping tied tensors and views. Neither exporting nor running the program changes `mod`.

    Args:
        mod: The model.
        args: Example positional inputs.
        kwargs: Example keyword inputs.
        dynamic_shapes: As for `torch.export.export`.
        strict: Whether to trace with TorchDynamo, as for `torch.export.export`.
        grad_constants: What to do with a tensor that requires grad but is not a registered Parameter: "detach" it
            with a warning, raise an "error", or "promote" it to a Parameter of the program.
        **options: Passed to `torch.export.export`.

    Returns:
        An `ExportedProgram`. It has copies of the tensors that it writes to, and shares the others with `mod`.

    Raises:
        ExportError: `grad_constants` is "error", and there is such a tensor. The error's `names` list them.
        ValueError: `mod` is not a module, or `grad_constants` is none of the three.
        UnsupportedError: torch is older than 2.9.

    Examples:
        >>> import torch, torchferry as ferry
        >>> model = torch.nn.BatchNorm1d(2)
        >>> run = ferry.export.export(model, (torch.ones(4, 2),)).module()
        >>> _ = run(torch.ones(4, 2))
        >>> run.num_batches_tracked, model.num_batches_tracked
        (tensor(1), tensor(0))
    """
    programs.require_export()
    if grad_constants not in ("detach", "error", "promote"):
        raise ValueError(f"grad_constants must be 'detach', 'error' or 'promote', not {grad_constants!r}")
    if not isinstance(mod, torch.nn.Module):
        raise ValueError(f"mod must be a torch.nn.Module, not a {type(mod).__name__}. Wrap a function in a module.")
    names: dict[int, list[str]] = {}
    found: dict[int, torch.Tensor] = {}
    for path, leaf in nests.leaves(mod, holders.contents):
        if isinstance(leaf, torch.Tensor):
            names.setdefault(id(leaf), []).append(_as_written(path))
            found[id(leaf)] = leaf
    registered = {id(tensor): name for name, tensor in (*mod.named_buffers(), *mod.named_parameters())}
    constants = [tensor for key, tensor in found.items() if key not in registered]
    # Non-strict export runs in-place operators on the real constants.
    scratch = tensors.convert(constants, None, {}, copy=True, whole=True)
    # torch stands in for a Parameter or buffer only under its registered names.
    proper = {
        name for name, _ in (*mod.named_buffers(remove_duplicate=False), *mod.named_parameters(remove_duplicate=False))
    }
    exposed = [found[key] for key in registered if key in found and not proper.issuperset(names[key])]
    with holders.using(mod, scratch), _keeping_values(exposed):
        program = torch.export.export(mod, args, kwargs, dynamic_shapes=dynamic_shapes, strict=strict, **options)
    # torch lifts a Parameter that it finds in a container as its `.data`, so match those by their memory.
    # The user's own aliases of a Parameter cannot match, since they were replaced by scratch copies.
    parameters = {_view_key(parameter): parameter for parameter in mod.parameters()}
    lifted = [value for value in program.constants.values() if isinstance(value, torch.Tensor)]
    programs.replace_state(program, {id(value): parameters.get(_view_key(value), value) for value in lifted})
    programs.replace_state(program, {id(twin): found[key] for key, twin in scratch.items()})
    _merge_registered(program, mod, registered)
    _apply_grad_constants(program, {id(parameter) for parameter in mod.parameters()}, names, grad_constants)
    _copy_written(program)
    programs.recompile(program)
    program.validate()
    return programs.keep_aliasing_in_copies(program)


@contextlib.contextmanager
def _keeping_values(exposed: list[torch.Tensor]) -> Iterator[None]:
    before = [(tensor.data, tensor.detach().clone()) for tensor in exposed if aliasing.is_dense(tensor)]
    try:
        yield
    finally:
        for data, values in before:
            if not torch.equal(data, values):
                aliasing.write_through(data, values)


def _view_key(tensor: torch.Tensor) -> Any:
    if not aliasing.is_dense(tensor):
        return id(tensor)
    return aliasing.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _as_written(path: nests.Path) -> str:
    """Write a path as the model's author would: `blocks.0.gains[1]` or `table['key']`."""
    text = "".join(f".{step}" if isinstance(step, nests.Attribute) else f"[{step!r}]" for step in path)
    return text.removeprefix(".")


def _merge_registered(program: ExportedProgram, model: torch.nn.Module, registered: dict[int, str]) -> None:
    """Merge duplicate inputs: torch lifts a Parameter or buffer again if `forward` reaches it through a container."""
    from torch.export.graph_signature import InputKind

    state, inputs = programs.state(program), programs.lifted_inputs(program)
    proper = {
        id(state[spec.target]): node for spec, node in inputs if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER)
    }
    for spec, node in inputs:
        if spec.kind is not InputKind.CONSTANT_TENSOR or id(tensor := state[spec.target]) not in registered:
            continue
        del program.constants[spec.target]
        if id(tensor) in proper:
            for output in program.graph_signature.output_specs:
                if output.arg.name == node.name:
                    output.arg = type(output.arg)(proper[id(tensor)].name)
            node.replace_all_uses_with(proper[id(tensor)])
            program.graph.erase_node(node)
            program.graph_signature.input_specs.remove(spec)
        else:
            _register(program, spec, node, registered[id(tensor)], tensor)
            proper[id(tensor)] = node
    in_use = {spec.target for spec in program.graph_signature.input_specs}
    in_use.update(name for name, _ in model.named_buffers(remove_duplicate=False))
    for name in [name for name, value in program.constants.items() if id(value) in registered and name not in in_use]:
        del program.constants[name]


def _register(program: ExportedProgram, spec: Any, node: torch.fx.Node, name: str, tensor: torch.Tensor) -> None:
    """Turn a constant's input into a Parameter's or a buffer's, and move it ahead of the constants."""
    from torch.export.graph_signature import InputKind

    is_parameter = isinstance(tensor, torch.nn.Parameter)
    spec.kind, spec.target = InputKind.PARAMETER if is_parameter else InputKind.BUFFER, name
    spec.persistent = None if is_parameter else True
    program.state_dict[name] = tensor
    node.meta["val"] = node.meta["val"].detach().requires_grad_(tensor.requires_grad)
    others = [pair for pair in programs.lifted_inputs(program) if pair[1] is not node]
    position = sum(other.kind is InputKind.PARAMETER for other, _ in others)
    if position < len(others):
        others[position][1].prepend(node)
    specs = [other for other, _ in others]
    program.graph_signature.input_specs[:] = [*specs[:position], spec, *specs[position:]]


def _apply_grad_constants(
    program: ExportedProgram, parameters: set[int], names: dict[int, list[str]], policy: GradConstants
) -> None:
    state = programs.state(program)
    unregistered = {
        name: tensor for name, tensor in state.items() if tensor.requires_grad and id(tensor) not in parameters
    }
    written_as = {id(tensor): names.get(id(tensor), [name]) for name, tensor in unregistered.items()}
    groups = [
        [name for tensor in group for name in written_as[id(tensor)]]
        for group in aliasing.alias_groups(unregistered.values())
    ]
    if groups and policy == "error":
        listed = tuple(name for group in groups for name in group)
        problem = f"these require grad but are not registered Parameters: {', '.join(listed)}"
        raise ExportError(f"{problem}. {_HOW_TO_REGISTER}.", names=listed, cure=_HOW_TO_REGISTER)
    for group in groups if policy == "detach" else ():
        problem = "requires grad but is not a registered Parameter, so the program holds it detached"
        callsite.warn(f"{', '.join(group)} {problem}. {_HOW_TO_REGISTER}.", TorchferryWarning)
    if policy == "detach":
        programs.replace_state(program, {id(tensor): tensor.detach() for tensor in unregistered.values()})
        for spec, node in programs.lifted_inputs(program):
            if spec.target in unregistered:
                node.meta["val"] = node.meta["val"].detach()
        return
    promoted = {id(tensor): torch.nn.Parameter(tensor.detach()) for tensor in unregistered.values()}
    by_target = {spec.target: (spec, node) for spec, node in programs.lifted_inputs(program)}
    for target, tensor in unregistered.items():
        program.constants.pop(target, None)
        is_own_name = target in written_as[id(tensor)]
        name = target if is_own_name else re.sub(r"\W*\[\W*(.*?)\W*\]", r"_\1", written_as[id(tensor)][0])
        while not is_own_name and name in state:
            name += "_"
        state[name] = program.state_dict[name] = promoted[id(tensor)]
        if target in by_target:
            _register(program, *by_target[target], name, promoted[id(tensor)])


def _copy_written(program: ExportedProgram) -> None:
    state = programs.state(program)
    written = {id(state[name]) for name in mutations.written_targets(program) if name in state}
    groups = [group for group in aliasing.alias_groups(state.values()) if not written.isdisjoint(map(id, group))]
    programs.replace_state(program, programs.copies_of([tensor for group in groups for tensor in group]))
