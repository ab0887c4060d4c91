"""DataParallel and its building blocks: each GPU gets a replica and its part of the batch, and they run in turn."""

from __future__ import annotations

import sys
from typing import Any

import torch

from torchferry._patch.interceptor import Function, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.target import Target
from torchferry.findings.rules import Rule
from torchferry.tensors import nests

DATA_PARALLEL = Rule(
    "data-parallel",
    "substitute",
    "A data-parallel wrapper names GPUs, and the one device that is here computes each one's part.",
    "Name GPUs only `if torch.cuda.is_available()`.",
)


class _Indices(list[int]):
    """DataParallel's list of GPUs. It is saved empty, so that plain torch can run the file without one."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, ()

    def __deepcopy__(self, memo: Any) -> _Indices:
        return _Indices(self)


def install(patches: Patches, target: Target) -> None:
    def place(device: Any) -> torch.device:
        index = sides.index_of(device)
        return sides.HOST if index < 0 or sides.named_by(device) is sides.HOST else target.gpu(index)

    def configure(wrapper: Any, device_ids: Any, output_device: Any) -> None:
        wrapper.device_ids = _Indices(map(sides.index_of, range(target.count()) if device_ids is None else device_ids))
        wrapper.output_device = wrapper.device_ids[0] if output_device is None else sides.index_of(output_device)
        wrapper.src_device_obj = target.redirect(wrapper.device_ids[0], "DataParallel")

    def init(wrapper: Any, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
        torch.nn.Module.__init__(wrapper)
        wrapper.module, wrapper.dim = module, dim
        configure(wrapper, device_ids, output_device)
        target.log.record(DATA_PARALLEL, "DataParallel", f"{target.device} plays the GPUs {list(wrapper.device_ids)}")
        if len(wrapper.device_ids) == 1:
            module.to(wrapper.src_device_obj)

    def make_forward(original: Function) -> Function:
        def forward(wrapper: Any, /, *inputs: Any, **kwargs: Any) -> Any:
            if not wrapper.device_ids and hasattr(wrapper, "src_device_obj"):  # it was loaded from a file
                configure(wrapper, None, None)
            return original(wrapper, *inputs, **kwargs)

        return forward

    def data_parallel(
        module: Any,
        inputs: Any,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        module_kwargs: Any = None,
    ) -> Any:
        inputs = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
        return torch.nn.DataParallel(module, device_ids, output_device, dim)(*inputs, **module_kwargs or {})

    def scatter(gpus: Any, chunk_sizes: Any, dim: int, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        parts = tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(gpus), dim)
        return tuple(part.to(place(gpu)) for part, gpu in zip(parts, gpus, strict=False))

    def gather(device: Any, dim: int, *parts: torch.Tensor) -> torch.Tensor:
        return torch.cat([torch.atleast_1d(part).to(place(device)) for part in parts], dim)

    def broadcast(tensors: Any, devices: Any, detach: bool = False) -> list[list[torch.Tensor]]:
        """Copy tensors to each GPU. The first shares the module's memory, so it alone updates running statistics."""
        sources = [tensor.detach() if detach else tensor.view_as(tensor) for tensor in tensors]
        return [[source.to(place(device)) for source in sources] for device in devices] if sources else []

    def broadcast_in_one_list(devices: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(copy for copies in broadcast(tensors, devices) for copy in copies)

    def parallel_apply(modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> list[Any]:
        outputs = []
        for number, (module, args) in enumerate(zip(modules, inputs, strict=True)):
            device = devices[number] if devices else None
            first = next((leaf for _, leaf in nests.leaves(args) if isinstance(leaf, torch.Tensor)), None)
            with sides.making_current(sides.index_of(first.device if device is None and first is not None else device)):
                args = args if isinstance(args, list | tuple) else (args,)
                outputs.append(module(*args, **(kwargs_tup[number] if kwargs_tup else {})))
        return outputs

    def module_named(name: str) -> Any:
        return sys.modules[f"torch.nn.parallel{name}"]

    wrap_method(patches, torch.nn.DataParallel, "__init__", lambda _: init)
    wrap_method(patches, torch.nn.DataParallel, "forward", make_forward)
    applies: dict[str, Function] = {"Scatter": scatter, "Gather": gather, "Broadcast": broadcast_in_one_list}
    for name, apply in applies.items():
        patches.set(getattr(module_named("._functions"), name), "apply", staticmethod(apply))
    patches.set(module_named(".replicate"), "_broadcast_coalesced_reshape", broadcast)
    patches.set(module_named(".replicate"), "_get_device_index", lambda device, optional: sides.index_of(device))
    for home in ("", ".data_parallel", ".parallel_apply"):
        for function in (data_parallel, parallel_apply):
            wrap_function(patches, module_named(home), function.__name__, lambda _, ours=function: ours)  # type: ignore[misc]
