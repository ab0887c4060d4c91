"""Seeding, saving and restoring the GPUs' generators through torch's functions for the host's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.sides.generators import Generators
from torchferry.cuda.target import Target
from torchferry.tensors import nests


def install(patches: Patches, target: Target, generators: Generators) -> None:
    _save_with_the_hosts_state(patches, target, generators)
    patches.when_imported("torch.utils.checkpoint", functools.partial(_patch_checkpoint, patches, target, generators))
    patches.when_imported("torch.distributed.tensor", functools.partial(_patch_dtensor, patches, generators))


def _save_with_the_hosts_state(patches: Patches, target: Target, generators: Generators) -> None:
    """Make the host's random state carry the GPUs', as an attribute that files keep.

    Code that is told of no GPU, such as activation checkpointing and Trainer, saves only the host's.
    """

    def make_get(original: Function) -> Function:
        def get_rng_state() -> torch.Tensor:
            state = original()
            if not target.caller_sees_cuda():
                state.gpu_generators = generators.states()
            return state

        return get_rng_state

    def make_set(original: Function) -> Function:
        def set_rng_state(new_state: torch.Tensor) -> None:
            original(new_state)
            if "gpu_generators" in vars(new_state):
                generators.restore(vars(new_state)["gpu_generators"])

        return set_rng_state

    @contextlib.contextmanager
    def forking(indices: list[int] | None) -> Iterator[None]:
        forked = generators.real[: 1 if indices == [] else None]  # the host's, and MPS's for a script that sees it
        states, gpus = [generator.get_state() for generator in forked], generators.states()
        try:
            yield
        finally:
            for generator, state in zip(forked, states, strict=True):
                generator.set_state(state)
            generators.restore(gpus, indices)

    def make_fork(original: Function) -> Function:
        def fork_rng(devices: Any = None, enabled: bool = True, *args: Any, **kwargs: Any) -> Any:
            if not (enabled and target.caller_sees_cuda()):
                return original(devices, enabled, *args, **kwargs)
            return forking(None if devices is None else [sides.index_of(device) for device in devices])

        return fork_rng

    for owner in (torch, torch.random):
        wrap_method(patches, owner, "get_rng_state", make_get)
        wrap_method(patches, owner, "set_rng_state", make_set)
    wrap_method(patches, torch.random, "fork_rng", make_fork)


def _patch_checkpoint(patches: Patches, target: Target, generators: Generators, module: Any) -> None:
    """Save and restore the GPUs' states where GradCache and reversible networks do, to replay dropout."""

    def make_get(original: Function) -> Function:
        def get_device_states(*args: Any) -> Any:
            if not (target.caller_sees_cuda() and generators.is_cuda_shown()):
                return original(*args)
            places = [sides.of(leaf) for _, leaf in nests.leaves(args) if isinstance(leaf, torch.Tensor)]
            indices = [sides.index_of(place) for place in places if sides.is_gpu(place)]
            return indices, [generators[index].get_state() for index in indices]

        return get_device_states

    def make_set(original: Function) -> Function:
        def set_device_states(devices: Any, states: Any, **options: Any) -> None:
            if not (target.caller_sees_cuda() and generators.is_cuda_shown()):
                return original(devices, states, **options)
            for device, state in zip(devices, states, strict=False):
                generators[device].set_state(state)
            return None

        return set_device_states

    wrap_method(patches, module, "get_device_states", make_get)
    wrap_method(patches, module, "set_device_states", make_set)


def _patch_dtensor(patches: Patches, generators: Generators, package: Any) -> None:
    """Make a DTensor's replicas draw the same numbers, and its shards different ones, as on CUDA."""
    if not hasattr(package, "_random"):  # before torch 2.5 this package is another
        return
    are_ranks_in_step = False

    def shard_of(tensor: Any) -> int | None:
        nonlocal are_ranks_in_step
        if not _torch.is_dtensor(tensor) or not sides.is_gpu(side := sides.of(tensor)):
            return None
        mesh, shard = tensor.device_mesh, 0
        if not are_ranks_in_step and mesh.size() == torch.distributed.get_world_size():
            are_ranks_in_step = True  # unless the script seeds the mesh, CUDA starts from the first rank's state
            torch.distributed.broadcast(state := generators[side].get_state(), 0)
            generators[side].set_state(state)
        for axis, position in enumerate(mesh.get_coordinate() or ()):
            if not (tensor.placements[axis].is_replicate() or tensor.placements[axis].is_partial()):
                shard = shard * mesh.size(axis) + position
        return shard

    def manual_seed(seed: int, device_mesh: Any) -> None:
        nonlocal are_ranks_in_step
        are_ranks_in_step = True
        torch.manual_seed(seed)

    def make_factory(original: Function) -> Function:
        def create(init_op: Any, *args: Any, **kwargs: Any) -> Any:
            if init_op not in (torch.rand, torch.randn):
                return original(init_op, *args, **kwargs)
            tensor = original(torch.empty, *args, **kwargs)
            with torch.no_grad():
                return tensor.uniform_() if init_op == torch.rand else tensor.normal_()

        return create

    generators.shard_of = shard_of
    wrap_method(patches, package._random, "manual_seed", lambda _: manual_seed)
    wrap_method(patches, package._api, "_dtensor_init_helper", make_factory)
    # The answer stays no, without the warning that shards may repeat each other.
    wrap_method(patches, package._dispatch, "is_rng_supported_mesh", lambda _: lambda mesh: False)
