"""Registering the simulated device's operators. Every operator that is left out fails as it does on a Mac."""

from __future__ import annotations

import atexit
import functools
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.ledger import Patches
from torchferry.simulator import compiler, kernel_table, kernels, limits, memory, modules, refusals, vision, widening
from torchferry.simulator.core import Core, Mode
from torchferry.simulator.mac import Mac

# Their CPU kernels touch no element, only sizes, strides and storages.
_GENERIC = {
    "MPS": """as_strided view unfold _reshape_alias view_as_real view_as_complex resize_ is_set_to permute
        set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor""",
    "SparseMPS": """empty.memory_format empty_like copy_ copy_sparse_to_sparse_ clone zero_ resize_as_sparse_
        _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors sparse_resize_ sparse_resize_and_clear_
        _indices _values indices values _nnz sparse_dim dense_dim _dimI _dimV is_coalesced _coalesced_""",
    "SparseCsrMPS": """empty.memory_format empty_like copy_ clone zero_ resize_ resize_as_sparse_ values _nnz
        crow_indices col_indices ccol_indices row_indices sparse_dim dense_dim""",
}

# A Mac runs these through code that is compiled out of a Linux build, or that calls a Metal kernel directly.
_COMPILED_OUT = """copy_ convolution _convolution convolution_backward"""

# These look up a kernel by the device, in a table that has no place for MPS in a Linux build, and so assert.
_BY_DISPATCH_STUB = """ldexp.Tensor ldexp_ ldexp.out kaiser_window kaiser_window.periodic kaiser_window.beta"""

# Kernels that only that compiled-out code calls, and that have no CPU counterpart.
_UNREACHABLE = """_copy_from _copy_from_and_resize _fused_rms_norm"""

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "linear", "convolution", "convolution_backward")

_libraries: list[Any] = []  # kept alive, since freeing one removes its registrations


def install(core: Core, mac: Mac, falls_back: bool) -> None:
    applicable = limits.applicable(_torch.VERSION, mac.macos)
    allocator = memory.Allocator(core, mac)
    judge = refusals.Refusals(allocator, applicable, falls_back)
    core.state.most_dimensions = refusals.MOST_DIMENSIONS
    core.state.missing_types = core.type_mask(refusals.missing_types(core.type_names))
    core.state.pinned_is_device_memory = _torch.VERSION < (2, 14)  # pytorch/pytorch#181374

    consulted = torch.library.Library("torchferry_simulator", "IMPL")
    consulted.impl("consult", judge.consult, "CPU")
    aten = torch.library.Library("aten", "IMPL")
    _libraries.extend([consulted, aten])

    def watched(operator: str) -> int:
        found = applicable.get(operator)
        return core.type_mask(name for limit in found for name in limit.types or core.type_names) if found else 0

    mask = functools.cache(core.type_mask)

    def register(operator: str, key: str = "MPS", mode: Mode = Mode.ON_HOST) -> None:
        core.register(operator, key, mode, watched(operator), mask(widening.types_of(operator)))

    registered = {name.removeprefix("aten::") for name in _torch.operators_with("MPS")}
    taken = {*registered, *kernels.install(aten, core, judge), *_UNREACHABLE.split(), *refusals.ALWAYS_ON_CPU}
    generic = {key: set(names.split()) for key, names in _GENERIC.items()}
    unlisted = (*_COMPILED_OUT.split(), *_BY_DISPATCH_STUB.split())
    table = dict.fromkeys([*kernel_table.mps_kernels(), *((name, "MPS") for name in unlisted)])
    for operator, key in table:
        if key != "MPS" or operator not in taken:
            mode = Mode.WIDENED if key == "MPS" and operator in _PRODUCTS else Mode.ON_HOST
            register(operator, key, Mode.GENERIC if operator in generic[key] else mode)
    for operator in refusals.ALWAYS_ON_CPU:
        core.register(operator, "MPS", Mode.ON_HOST, core.type_mask(core.type_names))
    for operator in limits.COMPOSITES.intersection(applicable):
        for key in ("MPS", "AutogradMPS"):
            core.register(operator, key, Mode.COMPOSITE, watched(operator))
    patches = Patches()
    vision.install(patches, register)
    compiler.install(patches)
    modules.install(patches, core, mac, allocator)
    atexit.register(_let_autograd_finish, core)


def _let_autograd_finish(core: Core) -> None:
    """Its thread frees Python objects after `backward()` has returned, and aborts if Python is ending by then."""
    if core.state.high_water:
        with torch.autograd.set_detect_anomaly(False):  # which would give the last task Python objects too
            core.wait_for_autograd()
