"""The functions of `apex.amp` that a training loop calls."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from torchferry import _torch
from torchferry.stand_ins.apex import amp_casts
from torchferry.stand_ins.apex.amp_optimizer import Stash
from torchferry.stand_ins.apex.amp_state import STATE, LossScaler, Properties
from torchferry.stand_ins.apex.larc import LARC

_LEVELS = {
    "O0": Properties("O0", torch.float32, master_weights=False),
    "O1": Properties("O1", patch_torch_functions=True, loss_scale="dynamic"),
    "O2": Properties("O2", torch.float16, keep_batchnorm_fp32=True, master_weights=True, loss_scale="dynamic"),
    "O3": Properties("O3", torch.float16, keep_batchnorm_fp32=False, master_weights=False),
}
_OPTIMIZERS = (torch.optim.Optimizer, LARC)


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: Any = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    STATE.opt_properties, STATE.verbosity = Properties(enabled=False), verbosity
    if enabled:
        properties = _properties(
            opt_level,
            cast_model_type=cast_model_type,
            patch_torch_functions=patch_torch_functions,
            keep_batchnorm_fp32=keep_batchnorm_fp32,
            master_weights=master_weights,
            loss_scale=loss_scale,
        )
        all_optimizers = _listed([] if optimizers is None else optimizers, _OPTIMIZERS, "optimizer")
        all_models = _listed(models, torch.nn.Module, "model")
        for model in all_models:  # before any is cast, since they may share layers
            _check_model(model)
        for model in all_models:
            _prepare_model(model, properties, cast_model_outputs)
        for optimizer in all_optimizers:
            if properties.cast_model_type and not properties.master_weights and optimizer.state:
                optimizer.load_state_dict(optimizer.state_dict())  # which gives the state the weights' new type
            Stash(optimizer, bool(properties.master_weights))
        STATE.opt_properties, STATE.is_casting = properties, properties.patch_torch_functions
        STATE.loss_scalers = [
            LossScaler(properties.loss_scale, min_loss_scale, max_loss_scale) for _ in range(num_losses)
        ]
        if not (_torch.is_distributed() and torch.distributed.get_rank()):
            STATE.say(f"Selected optimization level {opt_level}")
    return models if optimizers is None else (models, optimizers)


def _properties(opt_level: str, **overrides: Any) -> Properties:
    if opt_level not in _LEVELS:
        raise RuntimeError(f"Unexpected optimization level {opt_level}. Options are 'O0' to 'O3', with the letter O.")
    given = {name: value for name, value in overrides.items() if value is not None}
    if opt_level == "O1":
        senseless: list[str] = [name for name in ("keep_batchnorm_fp32", "master_weights") if name in given]
        senseless += ["cast_model_type"] * (given.get("cast_model_type", False) not in (False, torch.float32))
    else:
        senseless = ["patch_torch_functions"] * bool(given.get("patch_torch_functions"))
    if senseless:
        raise RuntimeError(f"{senseless[0]}={given[senseless[0]]} does not go with opt_level={opt_level!r}.")
    # Both often come straight from the command line.
    if "keep_batchnorm_fp32" in given:
        if str(given["keep_batchnorm_fp32"]) not in ("True", "False"):
            raise ValueError("keep_batchnorm_fp32 must be a boolean, the string 'True' or 'False', or None")
        given["keep_batchnorm_fp32"] = str(given["keep_batchnorm_fp32"]) == "True"
    if given.get("loss_scale", "dynamic") != "dynamic":
        given["loss_scale"] = float(given["loss_scale"])
    return _LEVELS[opt_level]._replace(**given)


def _listed(given: Any, kinds: Any, noun: str) -> list[Any]:
    if isinstance(given, kinds):
        return [given]
    if not isinstance(given, list):
        raise TypeError(f"{noun}s must be either a single {noun} or a list of {noun}s.")
    return given


def _check_model(model: torch.nn.Module) -> None:
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        raise RuntimeError(f"Incoming model is an instance of {type(model).__name__}. Wrap it after amp.initialize.")
    for name, parameter in model.named_parameters():
        if parameter.dtype is torch.float16 and not STATE.allow_incoming_model_not_fp32:
            raise RuntimeError(f"Found param {name} in float16. Do not call .half() on a model for amp.initialize.")


def _prepare_model(model: Any, properties: Properties, output_type: torch.dtype | None) -> None:
    if dtype := properties.cast_model_type:
        output_type = output_type or torch.float32
        if properties.keep_batchnorm_fp32:
            amp_casts.convert_network(model, dtype)
        else:
            model.to(dtype)
        for module in model.modules() if dtype is torch.float16 else ():
            module._register_state_dict_hook(amp_casts.save_in_float32)
    model.forward = amp_casts.CastingForward(model.forward, dtype, output_type, properties.patch_torch_functions)


@contextlib.contextmanager
def scale_loss(
    loss: torch.Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,  # apex reserves it, and does not use it either
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[torch.Tensor]:
    if not hasattr(STATE, "opt_properties"):
        raise RuntimeError("Invoked `with amp.scale_loss`, but amp.initialize has not been called.")
    if not STATE.opt_properties.enabled:
        yield loss
        return
    scaler = STATE.loss_scalers[loss_id]
    if not (STATE.opt_properties.master_weights or scaler.dynamic or scaler.loss_scale() != 1):
        yield loss.float()
        return
    listed: Any = [optimizers] if isinstance(optimizers, _OPTIMIZERS) else optimizers
    stashes: list[Stash] = [optimizer._amp_stash for optimizer in listed]
    for stash in stashes:
        stash.before_backward()
    yield loss.float() * scaler.loss_scale()
    if delay_unscale:
        return
    overflowed = sum(stash.after_backward(scaler) for stash in stashes) > 0
    if delay_overflow_check:
        return
    scaler.advance(overflowed)
    for stash in stashes if overflowed else ():
        stash.reason_to_skip = (
            f"Gradient overflow.  Skipping step, loss scaler {loss_id} reducing loss scale to {scaler.loss_scale()}"
        )


def master_params(optimizer: Any) -> Iterator[torch.Tensor]:
    for group in optimizer.param_groups:
        yield from group["params"]


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    destination = OrderedDict() if destination is None else destination
    for number, scaler in enumerate(STATE.loss_scalers):
        destination[f"loss_scaler{number}"] = {"loss_scale": scaler.loss_scale(), "unskipped": scaler._unskipped}
    return destination


def load_state_dict(state_dict: dict[str, Any]) -> None:
    if unexpected := [key for key in state_dict if "loss_scaler" not in key]:
        raise RuntimeError(f"Error(s) in loading state_dict. Unexpected key(s) in state_dict: {unexpected}")
    if len(state_dict) != len(STATE.loss_scalers):
        print(f"Warning: state_dict has {len(state_dict)} loss scalers, and {len(STATE.loss_scalers)} are used")
    for scaler, saved in zip(STATE.loss_scalers, state_dict.values(), strict=False):
        scaler._loss_scale, scaler._unskipped = saved["loss_scale"], saved["unskipped"]
