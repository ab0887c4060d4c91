"""Moving a nest to a device, with its modules, optimizers and gradients."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

from torchferry import _torch
from torchferry.tensors import nests
from torchferry.tensors.conversion import (
    contents,
    convert,
    named_tensors,
    overflows,
    replace_attributes,
    restore_role,
    retype_for,
    warn_of_retyping,
)

T = TypeVar("T")


class _LinkToOriginal(torch.autograd.Function):
    """Gives a moved twin the autograd history that `original.to(device)` would have."""

    @staticmethod
    def forward(ctx: Any, original: torch.Tensor, twin: list[torch.Tensor]) -> torch.Tensor:
        ctx.home = original.device, original.dtype
        return twin[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        device, dtype = ctx.home
        return gradient.to(device).to(dtype), None


class _Move:
    """One call of `move`. Everything is copied before anything is changed, so a failure changes nothing."""

    def __init__(self, obj: Any, device: torch.device) -> None:
        self.owners: dict[int, Any] = {}
        named = [(path, leaf) for path, leaf in nests.leaves(obj, self._enter) if isinstance(leaf, torch.Tensor)]
        owned = {id(tensor): tensor for _, tensor in named_tensors(list(self.owners.values()))}
        self.owned_leaves = {key: tensor for key, tensor in owned.items() if _is_trainable_leaf(tensor)}
        gradients = [tensor.grad for tensor in self.owned_leaves.values() if tensor.grad is not None]
        staying = {id(step) for owner in self.owners.values() for step in _host_side_steps(owner)}
        named = [(path, tensor) for path, tensor in named if id(tensor) not in staying]
        retype = retype_for(device)
        warn_of_retyping(((path, t.dtype, overflows(t)) for path, t in named if t.dtype in retype), device)
        self.twins = convert([*(tensor for _, tensor in named), *gradients], device, retype)
        self.rebuild = nests.Rebuilder(self._replace)

    def _enter(self, node: Any) -> Iterable[tuple[Any, Any]] | None:
        if isinstance(node, torch.nn.Module | torch.optim.Optimizer):
            self.owners[id(node)] = node
        return contents(node)

    def _replace(self, leaf: Any) -> Any:
        twin = self.twins.get(id(leaf))
        if twin is None:
            return leaf
        if id(leaf) in self.owned_leaves:
            gradient = self.twins.get(id(leaf.grad), leaf.grad)
            if torch._has_compatible_shallow_copy_type(leaf, twin) and not _torch.is_dtensor(leaf):
                leaf.grad, leaf.data = None, twin  # in place, since an optimizer may hold it
            else:
                leaf = restore_role(leaf, twin)
            leaf.grad = gradient
            return leaf
        if leaf.requires_grad and not isinstance(leaf, torch.nn.Parameter):
            return _LinkToOriginal.apply(leaf, [twin])
        return restore_role(leaf, twin)

    def update_owners(self) -> None:
        for owner in self.owners.values():
            if isinstance(owner, torch.optim.Optimizer):
                for group in owner.param_groups:
                    group.update(self.rebuild(group))
                state = {self.rebuild(key): self.rebuild(value) for key, value in owner.state.items()}
                owner.state.clear()
                owner.state.update(state)
            else:
                replace_attributes(owner, self.rebuild)
        for owner in self.owners.values():
            if isinstance(owner, torch.nn.RNNBase):
                owner.flatten_parameters()


def _is_trainable_leaf(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _host_side_steps(owner: Any) -> Iterator[torch.Tensor]:
    """torch's optimizers count steps on the CPU unless they are fused or capturable."""
    for group in owner.param_groups if isinstance(owner, torch.optim.Optimizer) else ():
        if not (group.get("fused") or group.get("capturable")):
            for parameter in group["params"]:
                step = owner.state.get(parameter, {}).get("step")
                if isinstance(step, torch.Tensor) and step.device.type == "cpu":
                    yield step


def move(obj: T, device: torch.device) -> T:
    """Move a nest. Modules and optimizers change in place; containers are rebuilt."""
    job = _Move(obj, device)
    if not job.twins:
        return obj
    job.update_owners()
    return job.rebuild(obj)
