"""Data parallelism. Unlike torch's, it never broadcasts buffers and need not be told of unused parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from torchferry.stand_ins.definition import refuse_arguments
from torchferry.tensors import nests


def _on_flat_copies(tensors: Iterable[torch.Tensor], change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Apply `change` to one flat copy for each type, in the same order on every rank, and write the results back."""
    by_type: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in tensors:
        by_type.setdefault(tensor.dtype, []).append(tensor.data)
    for alike in by_type.values():
        flat = change(torch.cat([tensor.reshape(-1) for tensor in alike]))
        for tensor, values in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
            tensor.copy_(values.view_as(tensor))


def flat_dist_call(
    tensors: Iterable[torch.Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    def change(flat: torch.Tensor) -> torch.Tensor:
        call(flat, *extra_args or ())
        return flat / dist.get_world_size() if call == dist.all_reduce else flat

    _on_flat_copies(tensors, change)


class Reducer:
    def __init__(self, module_or_grads_list: Any) -> None:
        self.module = module_or_grads_list if isinstance(module_or_grads_list, torch.nn.Module) else None
        if self.module is None:
            given = module_or_grads_list if torch.is_tensor(module_or_grads_list) else list(module_or_grads_list)
            self.grads = [leaf for _, leaf in nests.leaves(given) if torch.is_tensor(leaf)]
        else:
            flat_dist_call(self.module.parameters(), dist.broadcast, (0,))

    def reduce(self) -> None:
        gradients = self.grads if self.module is None else [parameter.grad for parameter in self.module.parameters()]
        flat_dist_call([gradient for gradient in gradients if gradient is not None], dist.all_reduce)


class DistributedDataParallel(torch.nn.Module):
    def __init__(
        self,
        module: torch.nn.Module,
        message_size: int = 10000000,
        delay_allreduce: bool = False,
        shared_param: Any = None,
        allreduce_trigger_params: Any = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Any = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: Any = None,
        prof: bool = False,
    ) -> None:
        super().__init__()
        if shared_param is not None:
            raise ValueError("shared_param is no longer supported as an option. Use delay_allreduce instead.")
        if delay_allreduce and (num_allreduce_streams > 1 or allreduce_trigger_params is not None):
            raise ValueError("num_allreduce_streams and allreduce_trigger_params need delay_allreduce=False.")
        refuse_arguments(
            "apex.parallel.DistributedDataParallel",
            retain_allreduce_buffers=retain_allreduce_buffers,
            allreduce_communicators=allreduce_communicators,
            gradient_average_split_factor=gradient_average_split_factor is not None,
            prof=prof,
        )
        self.module, self.world_size = module, float(dist.get_world_size())
        self.message_size, self.delay_allreduce = message_size, delay_allreduce
        self.allreduce_always_fp32, self.gradient_average = allreduce_always_fp32, gradient_average
        self.gradient_predivide_factor = gradient_predivide_factor
        self._disable_allreduce = self._is_queued = False
        self._watched: set[int] = set()
        self._changed: set[int] = set()  # the parameters whose gradients have grown since they were reduced
        flat_dist_call(module.parameters(), dist.broadcast, (0,))
        self._watch_gradients()

    def enable_allreduce(self) -> None:
        self._disable_allreduce = False

    def disable_allreduce(self) -> None:
        self._disable_allreduce = True

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._watch_gradients()  # of parameters that were unfrozen since
        self._is_queued = False  # an earlier backward pass may have failed half way
        return self.module(*inputs, **kwargs)

    def _watch_gradients(self) -> None:
        for parameter in self.module.parameters():
            if parameter.requires_grad and id(parameter) not in self._watched:
                self._watched.add(id(parameter))
                register = getattr(parameter, "register_post_accumulate_grad_hook", parameter.register_hook)
                register(functools.partial(self._note_gradient, id(parameter)))

    def _note_gradient(self, key: int, _: torch.Tensor) -> None:
        self._changed.add(key)
        if not (self._is_queued or self._disable_allreduce):
            self._is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._reduce)

    def _reduce(self) -> None:
        """Reduce the gradients that changed on any rank. Ranks may take different branches, so they agree first."""
        parameters = list(self.module.parameters())
        users = torch.tensor([id(p) in self._changed and p.grad is not None for p in parameters], device="cpu").int()
        self._changed.clear()
        self._is_queued = False
        dist.all_reduce(users)
        used: list[Any] = [parameter for parameter, count in zip(parameters, users.tolist(), strict=True) if count]
        for parameter in used:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        _on_flat_copies([parameter.grad for parameter in used], self._combine)

    def _combine(self, flat: torch.Tensor) -> torch.Tensor:
        flat = (flat.float() if self.allreduce_always_fp32 else flat) / self.gradient_predivide_factor
        dist.all_reduce(flat)
        return flat * (self.gradient_predivide_factor / self.world_size) if self.gradient_average else flat
