"""Moving a nest to a device, with its modules, optimizers and gradients."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

from torchferry import _torch
from torchferry.tensors import aliasing, helpers, nests, objects, own_moves
from torchferry.tensors.conversion import (
    contents,
    convert,
    map_tensors,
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
        self.device, self.retype = device, retype_for(device)
        self.owners: dict[int, Any] = {}
        self.movers: dict[int, Any] = {}
        self.helpers: dict[int, Any] = {}
        leaves = list(nests.leaves(obj, self._enter))
        if any(not isinstance(leaf, torch.Tensor) and helpers.is_helper(leaf) for _, leaf in leaves):
            self.helpers = helpers.find(obj)
            leaves = list(nests.leaves(obj, self._enter))
        named = [(path, leaf) for path, leaf in leaves if isinstance(leaf, torch.Tensor)]
        owned = {id(tensor): tensor for _, tensor in named_tensors(list(self.owners.values()))}
        self.modules = [owner for owner in self.owners.values() if isinstance(owner, torch.nn.Module)]
        self.optimizers = [owner for owner in self.owners.values() if isinstance(owner, torch.optim.Optimizer)]
        staying = {id(step) for optimizer in self.optimizers for step in _host_side_steps(optimizer)}
        self.appliers = own_moves.outermost(self.modules, "_apply")
        for module in self.appliers:
            passed = own_moves.passed_by_apply(module)
            staying |= own_moves.left_behind(module, passed)
            named += [((type(module).__name__,), tensor) for key, tensor in passed.items() if key not in owned]
        self.owned_leaves = {key: t for key, t in owned.items() if _is_trainable_leaf(t) and key not in staying}
        named = [(path, tensor) for path, tensor in named if id(tensor) not in staying]
        # Kept alive, since their twins are found by their ids.
        self._originals = [tensor for _, tensor in named]
        self._originals += [tensor.grad for tensor in self.owned_leaves.values() if tensor.grad is not None]
        if self.movers:  # they move their own tensors, but we retype those and keep their aliases
            leaves = list(nests.leaves(obj, self._contents))
            named = [
                (path, leaf) for path, leaf in leaves if isinstance(leaf, torch.Tensor) and id(leaf) not in staying
            ]
            self._originals += _shared([tensor for _, tensor in named])
        warn_of_retyping(((path, t.dtype, overflows(t)) for path, t in named if t.dtype in self.retype), device)
        self.self_moved = {id(t): own_moves.call_to(t, device) for t in self._originals if own_moves.overrides(t, "to")}
        self.twins = convert((t for t in self._originals if id(t) not in self.self_moved), device, self.retype)
        self.twins.update(self.self_moved)
        self.rebuild = nests.Rebuilder(
            self._replace,
            lambda node: None if id(node) in self.movers else objects.children(node),
            self._held_containers(),
        )

    def _held_containers(self) -> set[int]:
        """Return the ids of the containers in modules and other objects, which hooks may share with them."""
        found = set()

        def enter(node: Any) -> Iterable[tuple[Any, Any]] | None:
            found.add(id(node))
            return None if id(node) in self.movers or isinstance(node, torch.optim.Optimizer) else self._contents(node)

        collections.deque(nests.leaves([*self.modules, *self.helpers.values()] if self.twins else [], enter), maxlen=0)
        return found

    def _enter(self, node: Any) -> Iterable[tuple[Any, Any]] | None:
        if isinstance(node, torch.nn.Module | torch.optim.Optimizer):
            self.owners[id(node)] = node
        elif own_moves.moves_itself(node):
            self.movers[id(node)] = node
            return None
        return self._contents(node)

    def _contents(self, node: Any) -> Iterable[tuple[Any, Any]] | None:
        if id(node) in self.helpers:
            return objects.attributes(node)
        return objects.children(node) if isinstance(node, dict | list) else contents(node)

    def _let_it_move(self, mover: Any) -> Any:
        """Call an object's own `to`. A container gets types that the device has first, and its aliases back after."""
        if nests.children(mover) is None:
            return own_moves.call_to(mover, self.device)
        before = dict(named_tensors(mover))
        retyped = map_tensors(mover, lambda t: t.to(self.retype[t.dtype]) if t.dtype in self.retype else t)
        # Its method may work in place, and the caller's container must stay as it is.
        moved = own_moves.call_to(copy.copy(retyped), self.device)
        aliases = {}
        for path, tensor in named_tensors(moved):
            if id(before.get(path)) in self.twins and _are_equal(tensor, self.twins[id(before[path])]):
                aliases[id(tensor)] = self.rebuild(before[path])
        return map_tensors(moved, lambda tensor: aliases.get(id(tensor), tensor)) if aliases else moved

    def _replace(self, leaf: Any) -> Any:
        if id(leaf) in self.movers:
            return self._let_it_move(leaf)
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
        if id(leaf) in self.self_moved:
            return twin
        if leaf.requires_grad and not isinstance(leaf, torch.nn.Parameter):
            return _LinkToOriginal.apply(leaf, [twin])
        return restore_role(leaf, twin)

    def update_modules(self) -> None:
        deciding = own_moves.outermost(self.modules, "to")
        theirs = {id(child) for module in deciding for child in module.modules()}
        for module in self.modules if self.twins or self.movers else ():
            if id(module) not in theirs:
                replace_attributes(module, self.rebuild)
        for module in deciding:
            # Its own `to` chooses the submodules, and each gets its twins just before torch would move it.
            with own_moves.before_each_apply(module, lambda child: replace_attributes(child, self.rebuild)):
                own_moves.call_to(module, self.device)
        for module in deciding:
            for _, tensor in named_tensors(module):
                self.twins.pop(id(tensor), None)  # it has moved by now, or is meant to stay
        for module in self.appliers:
            if id(module) not in theirs:
                with own_moves.running(module):
                    module._apply(self._moved)
        for module in self.modules if self.twins else ():
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()

    def update_helpers(self) -> None:
        for helper in self.helpers.values():
            items = objects.attributes(helper) or []
            values = [value for _, value in items]
            # A cache makes its next tensors on the device that it noted for the first.
            left = [value for value in values if isinstance(value, torch.device) and self._leaves(value, values)]
            for name, value in items:
                new = self.device if isinstance(value, torch.device) and value in left else self.rebuild(value)
                if new is not value:
                    object.__setattr__(helper, str(name), new)

    def _leaves(self, device: torch.device, nest: Any) -> bool:
        """Return whether a tensor in the nest moves away from the device."""
        return any(id(tensor) in self.twins and tensor.device == device for _, tensor in named_tensors(nest))

    def update_optimizers(self) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group.update(self.rebuild(group))
            state = {self.rebuild(key): value for key, value in optimizer.state.items()}
            optimizer.state.clear()
            for key, value in state.items():
                has_stayed = isinstance(key, torch.Tensor) and key.device != self.device
                optimizer.state[key] = value if has_stayed else self.rebuild(value)

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        """Move and retype a tensor for a module's own `_apply`, which may also pass ones that it has just made."""
        known = self.rebuild(tensor)
        return known.to(self.retype.get(known.dtype, known.dtype)).to(self.device)


def _shared(found: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors that appear twice, or share their storage with another."""
    counts = collections.Counter(aliasing.storage_id(tensor) for tensor in found if aliasing.is_dense(tensor))
    return [tensor for tensor in found if aliasing.is_dense(tensor) and counts[aliasing.storage_id(tensor)] > 1]


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.device, first.dtype, first.shape) != (second.device, second.dtype, second.shape):
        return False
    return first.is_meta or bool(((first == second) | (first != first)).all())  # NaN is unequal to itself


def _is_trainable_leaf(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _host_side_steps(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    """Yield the step counts that must stay on the CPU, as torch's do unless the optimizer is fused or capturable."""
    for group in optimizer.param_groups:
        if not (group.get("fused") or group.get("capturable")):
            for parameter in group["params"]:
                step = optimizer.state.get(parameter, {}).get("step")
                if isinstance(step, torch.Tensor) and step.device.type == "cpu":
                    yield step


def move(obj: T, device: torch.device) -> T:
    """Move a nest. Modules, optimizers and other objects change in place; containers are rebuilt."""
    job = _Move(obj, device)
    has_changes = bool(job.twins or job.movers)
    if has_changes:
        job.update_helpers()
    job.update_modules()
    job.update_optimizers()
    return job.rebuild(obj) if has_changes else obj
