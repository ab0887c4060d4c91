"""Which calls may have tensors on several devices, and what CUDA says of the others. Paths are under aten/src/ATen."""

from __future__ import annotations

from typing import Any

import torch

from torchferry.simulator import kernel_table
from torchferry.simulator.consulting import TWO_DEVICES, by_name, check_generator, schema_of, tensors_among

Named = list[tuple[str, torch.Tensor]]

_INDEXING = ("index.", "_index_put_impl")
# Arguments that the kernel copies to its device, or reads on the host.
_FROM_ANYWHERE = {
    "copy_": ("self", "src"),
    "bernoulli_.Tensor": ("p",),
    "_nested_from_padded": ("cpu_nested_shape_example",),
    **dict.fromkeys(("fill_.Tensor", "masked_fill_.Tensor", "index_fill_.int_Tensor"), ("value",)),
    **{f"_fused_{name}_.tensor_lr": ("lr",) for name in ("adam", "adamw", "sgd", "adagrad")},
}


def takes_cpu_scalars(operator: str) -> bool:
    """Return whether a kernel takes a CPU tensor with no dimensions as a number, as only elementwise ones do."""
    entry = kernel_table.entries().get(operator)
    return entry is not None and not entry.checks_devices and not operator.startswith("masked_fill_")


def check(operator: str, arguments: list[Any]) -> None:
    name, named = operator.removeprefix("aten::"), by_name(operator, arguments)
    check_generator(named, "cuda")
    if name.startswith(_INDEXING):
        named = _without_indices(named)
    tensors = [(key, tensor) for key, tensor in tensors_among(named) if key not in _FROM_ANYWHERE.get(name, ())]
    if len({tensor.device for _, tensor in tensors}) > 1 and (message := _complaint(operator, tensors)):
        raise RuntimeError(message)


def _without_indices(named: dict[str, Any]) -> dict[str, Any]:
    """Check the indices' devices, and drop them and a lone value: native/TensorAdvancedIndexingUtils.h moves those."""
    home = named["self"].device
    if any(index is not None and not index.is_cpu and index.device != home for index in named["indices"]):
        raise RuntimeError(f"indices should be either on cpu or on the same device as the indexed tensor ({home})")
    moved = ("indices", "values") if "values" in named and named["values"].dim() == 0 else ("indices",)
    return {key: value for key, value in named.items() if key not in moved}


def _complaint(operator: str, tensors: Named) -> str | None:
    """Return CUDA's message for a call with tensors on several devices, or None if it is allowed."""
    name = operator.removeprefix("aten::")
    if "::" in name:
        stray = next((key for key, tensor in tensors if not tensor.is_cuda), None)
        return f"{stray} must be a CUDA tensor" if stray else _of_an_iterator(operator, tensors)
    if "convolution" in name:
        return _of_a_convolution(tensors)
    if name.startswith("masked_fill_"):  # native/cuda/Indexing.cu
        (_, filled), (_, mask) = tensors
        return (
            "expected self and mask to be on the same device, "
            f"but got mask on {mask.device} and self on {filled.device}"
        )
    entry = kernel_table.entries().get(name)
    if entry and entry.checks_devices and (message := _of_a_wrapper(operator, tensors, entry.is_structured)):
        return message
    return _of_an_iterator(operator, tensors)


def _of_a_wrapper(operator: str, tensors: Named, is_structured: bool) -> str | None:
    """Return any complaint of torchgen's wrapper, which checks the outputs and then the positional arguments."""
    outputs = [argument.name for argument in schema_of(operator) if argument.is_out]
    positional = [argument.name for argument in schema_of(operator) if not argument.kwarg_only]
    checked = [(key, tensor) for wanted in (*outputs, *positional) for key, tensor in tensors if key == wanted]
    base, _, overload = operator.removeprefix("aten::").partition(".")
    base += "_out" * bool(outputs)
    method = f"{base}_{overload}".removesuffix("_" * (not overload)) if is_structured else f"{overload}_{base}"
    return _different_from_the_first(checked, method)


def _different_from_the_first(tensors: Named, method: str) -> str | None:
    """Return the complaint of core/op_registration/adaption.cpp if a tensor is not on the first one's device."""
    for key, tensor in tensors:
        if tensor.device != tensors[0][1].device:
            return (
                f"Expected all tensors to be on the same device, but got {key} is on {tensor.device}, different from "
                f"other tensors on {tensors[0][1].device} (when checking argument in method wrapper_CUDA_{method})"
            )
    return None


def _of_an_iterator(operator: str, tensors: Named) -> str | None:
    """Return any complaint of TensorIterator.cpp, which allows the CPU scalars that it only reads."""
    written = {argument.name for argument in schema_of(operator) if argument.is_write}
    common = next(tensor.device for _, tensor in tensors if not tensor.is_cpu)
    for key, tensor in tensors:
        if tensor.device != common and not (tensor.is_cpu and tensor.dim() == 0 and key not in written):
            return TWO_DEVICES.format(common, tensor.device)
    return None


def _of_a_convolution(tensors: Named) -> str | None:
    """Return any complaint of a convolution. native/Convolution.cpp compares types, which are alike on two GPUs."""
    first = tensors[0][1]
    for key, tensor in tensors:
        if tensor.is_cuda != first.is_cuda:
            on_the_cpu = " or input should be a MKLDNN tensor and weight is a dense tensor" * first.is_cpu
            return f"Input type ({first.type()}) and {key} type ({tensor.type()}) should be the same{on_the_cpu}"
    return _different_from_the_first(tensors, "_cudnn_convolution")
