"""Accelerate sets itself up as on GPUs: ranks join one group, and mixed precision is a CUDA region."""

from __future__ import annotations

import functools
import os
import sys
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.amp.scaler import TorchScaler
from torchferry.cuda import sides
from torchferry.cuda.integrations import hooks
from torchferry.cuda.target import Target

_MIXED_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_BEING_MADE = "_torchferry_is_being_made"
_GROUP_OPTIONS = ("init_method", "timeout")


def install(patches: Patches, target: Target) -> None:
    hooks.wrap(patches, "accelerate.state:PartialState.__init__", functools.partial(_make_state, target))
    region = functools.partial(_make_region, target)
    hooks.wrap(patches, "accelerate.utils.modeling:get_mixed_precision_context_manager", region)
    # The region chooses a type that the device has.
    hooks.replace(patches, "accelerate.utils.imports:is_bf16_available", lambda ignore_tpu=False: True)
    hooks.wrap(patches, "accelerate.accelerator:Accelerator.__init__", _make_scaling)
    hooks.wrap(patches, "accelerate.accelerator:Accelerator.device", _make_device)
    _show_the_fsdp_plugin_a_gpu(patches)
    hooks.wrap(patches, "accelerate.accelerator:Accelerator._prepare_fsdp", _make_rebuilding)


def _make_state(target: Target, original: Function) -> Function:
    def init(state: Any, cpu: bool = False, **options: Any) -> None:
        if cpu or state._shared_state or os.environ.get("ACCELERATE_TORCH_DEVICE") == "cpu":
            return original(state, cpu, **options)
        local_rank = int(os.environ.get("LOCAL_RANK", -1))
        backend = options.pop("backend", None)
        if local_rank != -1 and not dist.is_initialized():
            group_options = {name: options[name] for name in _GROUP_OPTIONS if name in options}
            dist.init_process_group(backend or "nccl", **group_options)
        original(state, cpu, **options)
        state.device = target.redirect("cuda" if local_rank == -1 else f"cuda:{local_rank}", "Accelerate")
        if local_rank != -1:
            sides.current.index = local_rank
            _count_ranks(state, local_rank)
        return None

    return init


def _count_ranks(state: Any, local_rank: int) -> None:
    """Mark the job as multi-GPU. With no GPU, Accelerate sees a job in each rank, or a CPU job that forbids FSDP."""
    kinds = type(state.distributed_type)
    if state.distributed_type != kinds.DEEPSPEED:
        state.distributed_type = kinds.MULTI_GPU
    state.backend = str(dist.get_backend())
    state.num_processes, state.process_index = dist.get_world_size(), dist.get_rank()
    state.local_process_index = local_rank


def _make_region(target: Target, original: Function) -> Function:
    def region(native_amp: bool = False, *args: Any, **kwargs: Any) -> Any:
        state = sys.modules["accelerate.state"].AcceleratorState()
        if not native_amp or not sides.is_gpu(state.device) or state.mixed_precision not in _MIXED_TYPES:
            return original(native_amp, *args, **kwargs)
        # Early releases pass `cache_enabled`, and later ones an AutocastKwargs.
        given: Any = next(iter((*args, *kwargs.values())), None)
        options = given.to_kwargs() if hasattr(given, "to_kwargs") else {"cache_enabled": given}
        return torch.autocast("cuda", _MIXED_TYPES[state.mixed_precision], **options)

    return region


def _make_device(original: Function) -> Function:
    """Show an Accelerator the CPU while it sets up mixed precision, since early releases refuse "fp16" on MPS."""

    def device(accelerator: Any) -> Any:
        is_choosing_precision = vars(accelerator).keys() >= {_BEING_MADE, "native_amp"}
        real = original(accelerator)
        return torch.device("cpu") if is_choosing_precision and sides.is_gpu(real) else real

    return device


def _make_scaling(original: Function) -> Function:
    """Give an Accelerator the autocast region and scaler for "fp16", which it ignores on a CPU."""

    def init(accelerator: Any, *args: Any, **kwargs: Any) -> None:
        vars(accelerator)[_BEING_MADE] = True
        original(accelerator, *args, **kwargs)
        del vars(accelerator)[_BEING_MADE]
        kind = accelerator.distributed_type
        is_ignored = accelerator.mixed_precision == "fp16" and not accelerator.native_amp
        if is_ignored and sides.is_gpu(accelerator.device) and kind not in ("DEEPSPEED", "MEGATRON_LM"):
            accelerator.native_amp, accelerator.scaler = True, _scaler_for(accelerator)

    return init


def _scaler_for(accelerator: Any) -> Any:
    options = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler else {}
    if accelerator.distributed_type == "FSDP" and not getattr(accelerator, "is_fsdp2", False):
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

        return ShardedGradScaler(**options)
    return TorchScaler(**options)  # for CUDA by default, and so redirected


def _make_rebuilding(original: Function) -> Function:
    """Drop the default that AdamW does not accept, since early releases rebuild each optimizer from its defaults."""

    def prepare_fsdp(accelerator: Any, *prepared: Any) -> Any:
        for optimizer in (getattr(item, "optimizer", None) for item in prepared):
            if isinstance(optimizer, torch.optim.AdamW):
                optimizer.defaults.pop("decoupled_weight_decay", None)  # its groups keep it, and it is always true
        return original(accelerator, *prepared)

    return prepare_fsdp


class _TorchWithOneGpu:
    cuda = SimpleNamespace(is_available=lambda: True, current_device=lambda: sides.current.index)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _show_the_fsdp_plugin_a_gpu(patches: Patches) -> None:
    """Tell the FSDP plugin of a GPU, which `sync_module_states` insists on. Each release asks in its own way."""
    plugins = "accelerate.utils.dataclasses"
    hooks.set_global(patches, plugins, "get_torch_accelerator_backend", lambda *args, **kwargs: ("cuda", torch.cuda))
    hooks.set_global(patches, plugins, "is_cuda_available", lambda: True)
    hooks.set_global(patches, plugins, "torch", _TorchWithOneGpu())
