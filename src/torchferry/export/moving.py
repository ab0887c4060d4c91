"""Retargeting an exported program, and `torchferry.to`, which finds such programs among the tensors that it moves."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from torchferry import _torch, devices, tensors
from torchferry.errors import TorchferryWarning
from torchferry.export import program as programs
from torchferry.export import strides
from torchferry.findings import callsite
from torchferry.tensors import nests

if TYPE_CHECKING:
    from torch.export import ExportedProgram

T = TypeVar("T")

# Marks a node that the model kept on the CPU on purpose, to tell it apart once the whole program is on the CPU.
# It is stored in the part of a node's metadata that torch saves.
_STAYS_ON_CPU = "torchferry_stays_on_cpu"


def stays_on_cpu(node: torch.fx.Node) -> bool:
    return bool(node.meta.get("custom", {}).get(_STAYS_ON_CPU))


def keep_on_cpu(node: torch.fx.Node) -> None:
    node.meta["custom"] = {**node.meta.get("custom", {}), _STAYS_ON_CPU: True}


def home_of(program: ExportedProgram) -> torch.device:
    """Return the accelerator that the program uses, or else the CPU."""
    found = (device for node in programs.all_nodes(program) for device in _devices_of(node))
    return next((device for device in found if device.type != "cpu"), torch.device("cpu"))


def move_program(program: ExportedProgram, device: torch.device) -> ExportedProgram:
    """Return a copy of the program on a device. It shares the tensors that did not have to move."""
    programs.require_export()
    state, retype = programs.state(program), tensors.retype_for(device)
    is_from_accelerator = home_of(program).type != "cpu"

    def stays(node: torch.fx.Node) -> bool:
        kinds = {found.type for found in _devices_of(node)}
        return stays_on_cpu(node) or (is_from_accelerator and kinds == {"cpu"})

    inputs = programs.lifted_inputs(program)
    examples = torch.utils._pytree.tree_leaves(program.example_inputs)
    user_nodes = [node for spec, node in inputs if spec.kind.name == "USER_INPUT"]
    staying = {id(state[spec.target]) for spec, node in inputs if spec.target in state and stays(node)}
    staying.update(id(example) for example, node in zip(examples, user_nodes, strict=False) if stays(node))
    named = {**{f"example input {n}": x for n, x in enumerate(examples) if isinstance(x, torch.Tensor)}, **state}
    moving = {name: tensor for name, tensor in named.items() if id(tensor) not in staying}
    tensors.warn_of_retyping(
        (((name,), t.dtype, t.dtype in retype and tensors.overflows(t)) for name, t in moving.items()), device
    )
    twins = programs.with_roles(moving.values(), tensors.convert(moving.values(), device, retype, whole=True))
    moved = programs.duplicate(program, {**{id(tensor): tensor for tensor in named.values()}, **twins})

    if device.type != home_of(program).type:
        strides.pin(moved)
    retyped = []
    fakes: dict[int, torch.Tensor] = {}
    for node in programs.all_nodes(moved):
        if stays(node):
            keep_on_cpu(node)
        elif _retarget(node, device, retype, fakes):
            retyped.append(node.name)
    for node in programs.all_nodes(moved):
        _update_assertion(node)
    if retyped:
        lacking = " or ".join(sorted({_torch.dtype_name(dtype) for dtype in retype if "float8" not in str(dtype)}))
        message = f"{device.type} has no {lacking}, so these operations now compute in a type that it has"
        callsite.warn(f"{message}: {nests.name_some(retyped)}", TorchferryWarning)
    programs.recompile(moved)
    moved.validate()
    return moved


def _is_autocast(node: torch.fx.Node) -> bool:
    return getattr(node.target, "__name__", "") == "wrap_with_autocast"


def _is_assertion(node: torch.fx.Node) -> bool:
    return str(node.target).startswith("aten._assert_tensor_metadata")


def _devices_of(node: torch.fx.Node) -> list[torch.device]:
    """Return the devices of a node's results, or the device of an autocast region."""
    if _is_autocast(node):
        return [torch.device(str(node.args[0]))]
    values = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    return [value.device for value in values if isinstance(value, torch.Tensor)]


def _retarget(
    node: torch.fx.Node, device: torch.device, retype: tensors.Retype, fakes: dict[int, torch.Tensor]
) -> bool:
    """Rewrite a node's devices and types. Returns whether a type among its arguments was replaced."""
    replaced = []

    def argument(value: Any) -> Any:
        if isinstance(value, torch.dtype) and value in retype:
            replaced.append(value)
            return retype[value]
        return device if isinstance(value, torch.device) else value

    def fake(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or (value.device == device and value.dtype not in retype):
            return value
        if id(value) not in fakes:
            with value.fake_mode, torch.no_grad():  # type: ignore[attr-defined]
                dtype = retype.get(value.dtype, value.dtype)
                fakes[id(value)] = torch.empty_strided(value.shape, value.stride(), dtype=dtype, device=device)
                fakes[id(value)].requires_grad_(value.requires_grad)
        return fakes[id(value)]

    if _is_assertion(node):
        return False
    if _is_autocast(node):
        _retarget_autocast(node, device)
    else:
        node.args = tuple(map(argument, node.args))
        # torch's own pass writes devices as strings.
        node.kwargs = {
            name: device if name == "device" and value else argument(value) for name, value in node.kwargs.items()
        }
    if "val" in node.meta:
        node.meta["val"] = torch.utils._pytree.tree_map(fake, node.meta["val"])
    return bool(replaced)


def _retarget_autocast(node: torch.fx.Node, device: torch.device) -> None:
    if device.type in devices.BACKENDS:
        old_type, dtype, *rest = node.args
        node.args = (device.type, dtype or torch.get_autocast_dtype(str(old_type)), *rest)


def _update_assertion(node: torch.fx.Node) -> None:
    """Make the assertion that torch puts before each conversion expect its input's new device and type."""
    value = node.all_input_nodes[0].meta.get("val") if _is_assertion(node) else None
    if value is not None:
        expected = {name: getattr(value, name) for name in ("device", "dtype") if node.kwargs.get(name)}
        node.kwargs = {**node.kwargs, **expected}


def to(obj: T, device: devices.DeviceLike) -> T:
    """Move a tensor, module, optimizer, exported program, or any nest of them, to a device.

    A tensor that appears twice is still one tensor afterwards, and views still share one storage. A type that the
    device lacks, such as float64 on MPS, is replaced, with a warning.

    Args:
        obj: What to move. An object's own `to`, and a module's own `_apply`, are called. Any other object has the
            tensors in its attributes moved.
        device: As for `torchferry.device`.

    Returns:
        The same structure on the device. Modules, optimizers and other objects are changed in place. Tensors,
        containers and exported programs are not: the result has new ones wherever something moved.

    Raises:
        DeviceError: The device is absent or does not work.
        UnsupportedError: `obj` holds an exported program, and torch is older than 2.9.

    Examples:
        >>> import torch, torchferry as ferry
        >>> table = torch.zeros(2, 3)
        >>> moved = ferry.to({"table": table, "again": table}, "meta")
        >>> moved["table"] is moved["again"], moved["table"].device.type
        (True, 'meta')
    """
    target = devices.resolve(device)
    program_type = getattr(sys.modules.get("torch.export"), "ExportedProgram", ())
    if any(isinstance(leaf, program_type) for _, leaf in nests.leaves(obj)):
        obj = nests.Rebuilder(lambda leaf: move_program(leaf, target) if isinstance(leaf, program_type) else leaf)(obj)
    return tensors.move(obj, target)
