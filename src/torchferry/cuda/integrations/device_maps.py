"""The device maps of Accelerate, transformers and diffusers: they are planned for GPU indices, then redirected.

A GPU's place becomes a `torch.device`, never a string, because these libraries read "cpu" as offloading.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.integrations import hooks
from torchferry.cuda.target import Target


def install(patches: Patches, target: Target) -> None:
    def edit(path: str, change: Callable[[Target, hooks.Arguments], None]) -> None:
        hooks.edit_arguments(patches, path, functools.partial(change, target))

    hooks.wrap(patches, "accelerate.utils.modeling:get_max_memory", functools.partial(_make_memory, target))
    for planner in ("accelerate.utils.modeling", "transformers.integrations.accelerate"):
        hooks.wrap(patches, f"{planner}:infer_auto_device_map", functools.partial(_make_plan, target))
    edit("accelerate.big_modeling:dispatch_model", _dispatch)
    edit("accelerate.utils.modeling:load_checkpoint_in_model", _load_checkpoint)
    edit("transformers.modeling_utils:PreTrainedModel.from_pretrained", _load_model)
    edit("diffusers.models.modeling_utils:ModelMixin.from_pretrained", _load_model)
    edit("diffusers.pipelines.pipeline_utils:DiffusionPipeline.from_pretrained", _load_pipeline)
    if target.device.type == "cpu":
        prepare = functools.partial(_make_prepare, target)
        hooks.wrap(patches, "accelerate.accelerator:Accelerator.prepare_model", prepare)


def _map_places(places: Any, convert: Callable[[Any], Any]) -> Any:
    return {name: convert(place) for name, place in places.items()} if isinstance(places, dict) else convert(places)


def _redirected(target: Target, places: Any) -> Any:
    return _map_places(places, lambda place: target.redirect(place, "device_map"))


def _make_memory(target: Target, original: Function) -> Function:
    def get_max_memory(max_memory: Any = None) -> Any:
        found = original(max_memory)
        if max_memory is None and target.device.type in found:
            return {0: found[target.device.type]}  # the host shares this memory, so it gets no entry of its own
        return found

    return get_max_memory


def _make_plan(target: Target, original: Function) -> Function:
    def plan(*args: Any, **kwargs: Any) -> Any:
        places = original(*args, **kwargs)
        # The script keeps the indices, which are redirected when it hands the map back.
        return places if target.caller_sees_cuda() else _redirected(target, places)

    return plan


def _dispatch(target: Target, arguments: hooks.Arguments) -> None:
    for name in ("device_map", "main_device"):
        if name in arguments:
            arguments[name] = _redirected(target, arguments[name])


def _load_checkpoint(target: Target, arguments: hooks.Arguments) -> None:
    """Redirect the device map to strings, since it reaches safetensors, which takes nothing else."""
    places = _redirected(target, arguments.get("device_map"))
    arguments["device_map"] = _map_places(places, lambda place: str(place) if sides.is_gpu(place) else place)


def _load_model(target: Target, arguments: hooks.Arguments) -> None:
    options = arguments.get("kwargs", {})
    if options.get("device_map") is not None:
        options["device_map"] = _redirected(target, options["device_map"])
    elif _is_quantised_by_bitsandbytes(options):
        options["device_map"] = {"": target.redirect(0, "device_map")}  # the default, where there is a GPU


def _is_quantised_by_bitsandbytes(options: hooks.Arguments) -> bool:
    configuration = options.get("quantization_config")
    return any(options.get(flag) or getattr(configuration, flag, False) for flag in ("load_in_4bit", "load_in_8bit"))


def _load_pipeline(target: Target, arguments: hooks.Arguments) -> None:
    """Replace a GPU in `device_map` by the real device's type, since a pipeline takes only a string."""
    options = arguments.get("kwargs", {})
    if sides.is_gpu(_redirected(target, options.get("device_map"))):
        options["device_map"] = target.device.type


def _make_prepare(target: Target, original: Function) -> Function:
    """Show indices in the model's device map meanwhile. Accelerate checks a quantised model's, and the CPU has none."""

    def prepare_model(accelerator: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        places = getattr(model, "hf_device_map", None) or {}
        on_gpus = {name: place for name, place in places.items() if sides.is_gpu(place)}
        places.update({name: sides.index_of(place) for name, place in on_gpus.items()})
        try:
            return original(accelerator, model, *args, **kwargs)
        finally:
            places.update(on_gpus)

    return prepare_model
