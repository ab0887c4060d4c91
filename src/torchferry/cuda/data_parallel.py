"""DataParallel and its building blocks, with the whole batch on the one device."""

from __future__ import annotations

import sys
from typing import Any

import torch

from torchferry import tensors
from torchferry._patch.interceptor import wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda.target import Target
from torchferry.findings.rules import Rule

DATA_PARALLEL = Rule(
    "data-parallel",
    "substitute",
    "A data-parallel wrapper names GPUs, and each process runs its whole batch on the one device.",
    "Name GPUs only `if torch.cuda.is_available()`.",
)


class _PretendedIndices(list[Any]):
    """Saved as the empty list that a DataParallel has without GPUs."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, ()


def on_target(target: Target, inputs: Any) -> Any:
    """Given GPU indices, the data-parallel wrappers move their inputs to the device."""
    return tensors.map_tensors(inputs, lambda tensor: tensor.to(target.device))


def install(patches: Patches, target: Target) -> None:
    def init(wrapper: Any, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
        torch.nn.Module.__init__(wrapper)
        target.log.record(DATA_PARALLEL, "DataParallel", f"the whole batch runs on {target.device}")
        wrapper.device_ids = _PretendedIndices(range(target.count()) if device_ids is None else device_ids)
        wrapper.output_device, wrapper.dim, wrapper.src_device_obj = 0, dim, target.device
        wrapper.module = module.to(target.device)

    def forward(wrapper: Any, /, *inputs: Any, **kwargs: Any) -> Any:
        return data_parallel(wrapper.module, inputs, module_kwargs=kwargs)

    def data_parallel(
        module: Any,
        inputs: Any,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        module_kwargs: Any = None,
    ) -> Any:
        inputs = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
        args, kwargs = on_target(target, (inputs, module_kwargs or {}))
        return module(*args, **kwargs)

    # Subclasses with a forward of their own are built from these four.
    def scatter(inputs: Any, target_gpus: Any, dim: int = 0) -> list[Any]:
        return [on_target(target, inputs)]

    def replicate(network: Any, devices: Any, detach: bool = False) -> list[Any]:
        return [network] * len(devices)

    def parallel_apply(modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> list[Any]:
        calls = zip(modules, inputs, kwargs_tup or [{}] * len(inputs), strict=False)
        return [
            module(*(args if isinstance(args, list | tuple) else (args,)), **kwargs) for module, args, kwargs in calls
        ]

    def gather(outputs: Any, target_device: Any, dim: int = 0) -> Any:
        if isinstance(outputs[0], torch.Tensor):
            return torch.cat([torch.atleast_1d(output) for output in outputs], dim)
        if len(outputs) > 1:
            raise target.refuse("torch.nn.parallel.gather", "Gathering from several GPUs", "Use `--gpus 1`.")
        return outputs[0]

    wrap_method(patches, torch.nn.DataParallel, "__init__", lambda _: init)
    wrap_method(patches, torch.nn.DataParallel, "forward", lambda _: forward)
    homes = ("", ".data_parallel", ".scatter_gather", ".replicate", ".parallel_apply")
    for module in (sys.modules[f"torch.nn.parallel{home}"] for home in homes):
        for function in (data_parallel, scatter, replicate, parallel_apply, gather):
            wrap_function(patches, module, function.__name__, lambda _, function=function: function)  # type: ignore[misc]
