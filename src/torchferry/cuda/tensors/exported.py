"""Exported programs, whose graphs name only the real device. Their weights keep their sides in a file."""

from __future__ import annotations

from typing import Any

import torch

from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.sides import following, saved_sides
from torchferry.cuda.sides.following import Arguments, Follower
from torchferry.cuda.target import Target
from torchferry.tensors import nests


def install(patches: Patches, target: Target, follower: Follower) -> None:
    def make_load(original: Function) -> Function:
        def load(*args: Any, extra_files: Any = None, **kwargs: Any) -> Any:
            with saved_sides.reading_extra_files(extra_files) as (files, indices):
                program = original(*args, extra_files=files, **kwargs)
            for name, tensor in _tensors_of(program).items():
                if name in indices and sides.real_type(sides.real_device(tensor)) == target.kind:
                    sides.mark(target.gpu(indices[name]), tensor)
            return program

        return load

    def patch_files(module: Any) -> None:
        wrap_function(patches, module, "save", _make_save)
        wrap_function(patches, module, "load", make_load)

    def patch_calls(module: Any) -> None:
        if kind := getattr(module, "_StatefulGraphModule", None):
            patches.set(kind, "_call_impl", follower.as_one_operator(kind._call_impl, _side_of))

    patches.when_imported("torch.export", patch_files)
    if target.kind == "cpu":  # on MPS, the real device tells a GPU from the host
        patches.when_imported("torch.export._unlift", patch_calls)


def _make_save(original: Function) -> Function:
    def save(ep: Any, *args: Any, extra_files: Any = None, **kwargs: Any) -> Any:
        files = {**(extra_files or {}), **saved_sides.as_an_extra_file(_tensors_of(ep).items())}
        return original(ep, *args, extra_files=files, **kwargs)

    return save


def _tensors_of(program: Any) -> dict[str, Any]:
    return {**getattr(program, "state_dict", {}), **getattr(program, "constants", {})}


def _side_of(args: Arguments, kwargs: dict[str, Any]) -> torch.device:
    """Return the side of a module's inputs, however they are nested, or else of its parameters."""
    inputs = [leaf for _, leaf in nests.leaves([*args[1:], kwargs]) if isinstance(leaf, torch.Tensor)]
    return following.side_of_call([*inputs, *args[0].parameters()], {})
