"""Predicting and undoing `load_state_dict`. A module with its own loader may accept other shapes, or fail half way."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable
from typing import Any

import torch

from torchferry import tensors
from torchferry.tensors import aliasing

_WRAPPER_NAMES = ("module", "_orig_mod")


def unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)


def tied_only_in(model: torch.nn.Module, saved: dict[str, Any]) -> list[str]:
    """Return the keys of parameters that the model ties but that differ in `saved`. Loading would keep the last."""
    keys = collections.defaultdict(list)
    for key, tensor in model.state_dict(keep_vars=True).items():
        value = saved.get(key)
        if isinstance(tensor, torch.nn.Parameter) and isinstance(value, torch.Tensor) and aliasing.is_dense(value):
            keys[id(tensor)].append(key)
    untied = (group for group in keys.values() if not all(_are_equal(saved[group[0]], saved[key]) for key in group))
    return [key for group in untied for key in group]


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.data_ptr() == second.data_ptr() or torch.equal(first, second)


def resized_by(model: torch.nn.Module, saved: dict[str, Any]) -> dict[str, Any]:
    """Return the (saved, built) shapes of lazy and quantized layers' weights that differ: torch would accept any."""
    misfits = {}
    for prefix, layer in model.named_modules():
        if not (built := _built_shape(layer)):
            continue
        for name in ("weight", "_packed_params._packed_params", "_packed_params._packed_weight"):
            value = saved.get(key := f"{prefix}.{name}".lstrip("."))
            weight = value[0] if isinstance(value, tuple) else value
            if isinstance(weight, torch.Tensor) and not aliasing.is_lazy(weight):
                shape = tuple(size or old for size, old in zip(built, (*weight.shape, *built), strict=False))
                if shape != weight.shape:
                    misfits[key] = weight.shape, shape
    return misfits


def _built_shape(layer: Any) -> tuple[int, ...]:
    """Return the shape of a lazy or quantized layer's weight, with 0 for a size not known yet; () for other layers."""
    if type(layer).__module__.startswith("torch.") and callable(getattr(type(layer), "weight", None)):
        return tuple(layer.weight().shape)  # quantized layers unpack it on demand
    if isinstance(layer, torch.nn.LazyLinear):
        return layer.out_features, layer.in_features
    if isinstance(layer, torch.nn.modules.conv._LazyConvXdMixin):
        first, second = (layer.out_channels, layer.in_channels)[:: -1 if layer.transposed else 1]
        return first, second // layer.groups, *layer.kernel_size
    return ()


def may_adapt(model: torch.nn.Module) -> bool:
    """Return whether the model may resize or create tensors to fit a state, as a quantization observer does."""
    return _is_custom(type(model).load_state_dict) or any(
        _is_custom(type(module)._load_from_state_dict)
        or any(map(_is_custom, module._load_state_dict_pre_hooks.values()))
        for module in model.modules()
    )


def may_refuse(model: torch.nn.Module) -> bool:
    """Return whether loading can fail even though every key and shape matches."""
    return may_adapt(model) or any(
        _is_custom(type(module).set_extra_state)
        or any(map(_is_custom, getattr(module, "_load_state_dict_post_hooks", {}).values()))
        for module in model.modules()
    )


def _is_custom(function: Any) -> bool:
    """Return whether a loader or hook is not one of torch's layers' and wrappers' own, which only copy."""
    function = getattr(function, "hook", function)
    home = getattr(getattr(function, "func", function), "__module__", None) or ""
    return not home.startswith(("torch.nn.", "torch.distributed.", "torch._dynamo."))


def backup(model: torch.nn.Module) -> Callable[[], object]:
    """Copy the model's state to the host. Returns the function that puts it back."""
    stores: list[Any] = [store for module in model.modules() for store in (module._parameters, module._buffers)]
    members = [dict(store) for store in stores]
    # Loading may also replace a tensor, resize it, or make a lazy one real.
    layouts = [(t, type(t), t.data) for store in stores for t in store.values() if t is not None and not _is_wrapper(t)]
    shapes = [data.shape for _, _, data in layouts]
    state = model.state_dict()
    for key, value in list(state.items()):
        state[key] = _host_copy(value) if isinstance(value, torch.Tensor) else copy.deepcopy(tensors.detach(value))

    def put_back() -> object:
        for store, before in zip(stores, members, strict=True):
            store.clear()
            store.update(before)
        for (tensor, kind, data), shape in zip(layouts, shapes, strict=True):
            if type(tensor) is not kind or (not aliasing.is_lazy(tensor) and tensor.shape != shape):
                tensor.data, tensor.__class__ = data, kind
        return model.load_state_dict(state)

    return put_back


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return aliasing.wraps_other_tensors(type(tensor))


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    if aliasing.is_lazy(tensor):
        return tensor
    if tensor.is_quantized:
        return copy.deepcopy(tensor)  # `clone` refuses the scheme that quantized embeddings use
    return tensor.detach().to("cpu", copy=True) if aliasing.is_dense(tensor) else tensor.detach().clone()
