"""TorchScript runs in C++, past every wrapper, so the redirection is written into its graphs."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.sides import saved_sides
from torchferry.cuda.target import Target

# A graph cannot know its tensors' sides, so on the CPU `.cuda()` and `.cpu()` always copy.
_HELPERS = """
def place(device: Device) -> Device:
    return torch.device("{real}") if device.type in {absent} else device

def place_optional(device: Optional[Device]) -> Optional[Device]:
    return None if device is None else place(device)

def cuda(tensor: Tensor) -> Tensor:
    return tensor.to("{real}", copy={copies})

def cpu(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy={copies})

def is_cuda(tensor: Tensor) -> bool:
    return tensor.device.type == "{kind}"
"""


def install(patches: Patches, target: Target) -> None:
    if not _release.HAS_TORCHSCRIPT:
        return

    @functools.cache
    def helpers() -> Any:
        source = _HELPERS.format(
            real=target.device,
            kind=target.device.type,
            absent=list(target.absent_types),
            copies=target.device.type == "cpu",
        )
        return torch.jit.CompilationUnit(source)

    rewritten: set[Any] = set()  # instances of one module class share their graphs

    def make_compile(original: Function) -> Function:
        def compile_function(*args: Any, **kwargs: Any) -> Any:
            function = original(*args, **kwargs)
            _rewrite(function.graph, target, helpers)
            return function

        return compile_function

    def make_module(original: Function) -> Function:
        def create_module(source: Any, concrete_type: Any, *args: Any, **kwargs: Any) -> Any:
            module = original(source, concrete_type, *args, **kwargs)
            for name in () if concrete_type in rewritten else module._c._method_names():
                _rewrite(module._c._get_method(name).graph, target, helpers)
            rewritten.add(concrete_type)
            return module

        return create_module

    def make_load(original: Function) -> Function:
        def read(f: Any, map_location: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
            """Return the module, and the device that all of it was put on, or None."""
            start = f.tell() if hasattr(f, "tell") else None
            try:
                return original(f, place := target.redirect(map_location, "torch.jit.load"), *args, **kwargs), place
            except RuntimeError as error:
                # The tags are read in C++, so failing is the only way to learn of them.
                said = str(error).lower().replace("nvidia", "cuda")
                if map_location is not None or not any(kind in said for kind in target.absent_types):
                    raise
            if start is not None:
                f.seek(start)
            return original(f, place := target.redirect("cuda", "torch.jit.load"), *args, **kwargs), place

        def load(f: Any, map_location: Any = None, _extra_files: Any = None, *args: Any, **kwargs: Any) -> Any:
            with saved_sides.reading_extra_files(_extra_files) as (files, indices):
                loaded, place = read(f, map_location, files, *args, **kwargs)
            for name, tensor in _tensors_of(loaded._c) if target.pretend else ():
                side = target.gpu(indices[name]) if place is None and name in indices else sides.destination(place)
                if side and sides.is_gpu(side) and sides.real_type(side) == sides.real_type(sides.real_device(tensor)):
                    sides.mark(side, tensor)
            # Modules of one class share their graphs. Inlining brings in the functions that they call.
            parts = {part._c._type().qualified_name(): part._c for part in loaded.modules()}.values()
            for graph in (part._get_method(name).graph for part in parts for name in part._method_names()):
                if "prim::CallFunction" in str(graph):
                    _torch.C._jit_pass_inline(graph)
                _rewrite(graph, target, helpers)
            return loaded

        return load

    def make_save(position: int, original: Function) -> Function:
        def save(module: Any, *args: Any, **kwargs: Any) -> Any:
            given = args[position] if len(args) > position else kwargs.pop("_extra_files", {})
            files = {**given, **saved_sides.as_an_extra_file(_tensors_of(module))}
            return original(module, *args[:position], _extra_files=files, **kwargs)

        return save

    def forget_scripted_code() -> None:
        jit._recursive.concrete_type_store.type_store.clear()
        jit._state._jit_caching_layer.clear()

    jit = _torch.TORCH.jit
    wrap_function(patches, _torch.C, "_jit_script_compile", make_compile)
    wrap_function(patches, jit._recursive, "create_script_module_impl", make_module)
    wrap_function(patches, jit, "load", make_load)
    for name, position in {"save": 1, "save_to_buffer": 0}.items() if target.pretend else ():
        patches.wrap(_torch.C.ScriptModule, name, functools.partial(make_save, position))
    patches.on_undo(forget_scripted_code)


def _tensors_of(module: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the parameters and buffers of a module in C++, with their names."""
    for store in (_torch.C.ParameterDict, _torch.C.BufferDict):
        yield from ((prefix + name, value) for name, value in store(module).items() if value is not None)
    for name, part in _torch.C.ModuleDict(module).items():
        yield from _tensors_of(part, f"{prefix}{name}.")


def _nodes(block: Any) -> Iterator[Any]:
    for node in list(block.nodes()):
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _rewrite(graph: Any, target: Target, helpers: Any) -> None:
    def call_before(node: Any, helper: str, value: Any) -> Any:
        with graph.insert_point_guard(node):
            return graph.insertGraph(getattr(helpers(), helper).inlined_graph, [value])[0]

    for node in list(_nodes(graph)):
        kind, inputs = node.kind(), list(node.inputs())
        if kind == "aten::cuda" or (kind in ("prim::is_cuda", "aten::cpu") and target.pretend):
            if kind == "aten::cuda":
                target.redirect("cuda", "torch.jit.script")
            node.output().replaceAllUsesWith(call_before(node, kind.partition("::")[2], inputs[0]))
            node.destroy()
        elif kind.startswith("aten::") and any(output.type().kind() == "TensorType" for output in node.outputs()):
            for position, value in enumerate(inputs):
                helper = {"Device": "place", "Optional[Device]": "place_optional"}.get(str(value.type()))
                if helper and value.node().kind() != "prim::device":  # a tensor's own device is already real
                    node.replaceInput(position, call_before(node, helper, value))
