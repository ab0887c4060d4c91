"""Rewriting a checkpoint, in another format or floating-point type."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torchferry import _torch, tensors
from torchferry._files.explaining import explaining, with_cure
from torchferry.checkpoint import files
from torchferry.checkpoint.disk import raw
from torchferry.checkpoint.pickling.allowlist import AllowedNames
from torchferry.checkpoint.pickling.rebuild import CPU, Builder
from torchferry.errors import CheckpointError
from torchferry.tensors import aliasing, nests

# What torch's optimizers call their state, for files that hold it without `param_groups` beside it.
_OPTIMIZER_STATE = frozenset(
    "exp_avg exp_avg_sq max_exp_avg_sq exp_inf square_avg acc_delta grad_avg momentum_buffer "  # noqa: SIM905
    "row_var col_var exp_avg_sq_row exp_avg_sq_col".split()
)
# Real weights have a few values that close to zero, and their loss does no harm.
_SHARE_OF_ZEROS_TO_REPORT = 0.01


def convert(
    source: str, destination: str, dtype: torch.dtype | None, allowed: AllowedNames, progress: raw.Progress
) -> list[str]:
    """Rewrite `source` as `destination`, retyped if there is a `dtype`. Return notes for the user on what was lost."""
    contents = files.read(source, Builder(CPU), allowed, progress=progress)
    with explaining("save", destination):
        if len(contents.files) > 1 and os.path.realpath(destination) in map(os.path.realpath, contents.files):
            raise with_cure(CheckpointError, "it is a part of the sharded model", "Name a new file")
    obj, notes = (contents.obj, []) if dtype is None else _retyped(contents.obj, dtype)
    dropped = sorted(contents.metadata.keys() - {"format"})
    if dropped and not files.selects_safetensors(destination):
        notes.append(f"only a .safetensors file can keep the metadata, so this one lacks {nests.name_some(dropped)}")
    marks = {name: value for name, value in contents.marks.items() if name == "checkpoints"}
    files.write(obj, destination, allowed, progress, marks, contents.metadata)
    return notes


def _retyped(obj: Any, dtype: torch.dtype) -> tuple[Any, list[str]]:
    everything = list(tensors.named_tensors(obj))
    named = [(path, t) for path, t in everything if t.is_floating_point() and t.dtype is not dtype]
    # Adam's step count is a float, and 16 bits would soon round it.
    named = [(path, t) for path, t in named if not (_last_name(path) == "step" and t.dim() == 0)]
    packed = {id(t) for _, t in named if "float4" in str(t.dtype)}
    # Squared gradients are too small for float16, and their slow averages too fine for bfloat16.
    moments = set(_optimizer_state(obj)) if torch.finfo(dtype).bits < 32 else set()
    moments -= {id(t) for _, t in everything if isinstance(t, torch.nn.Parameter)}
    changing = [(path, t) for path, t in named if id(t) not in moments and id(t) not in packed]
    twins = tensors.convert((t for _, t in changing), None, {t.dtype: dtype for _, t in changing})
    name = _torch.dtype_name(dtype)
    found = {
        f"optimizer state keeps its type, since {name} would spoil it:": [p for p, t in named if id(t) in moments],
        "torch cannot convert float4, so these keep it:": [p for p, t in named if id(t) in packed],
        f"some values overflowed {name} in": [p for p, t in changing if tensors.overflows(t, dtype)],
        f"many values underflowed {name} and became zero in": [p for p, t in changing if _underflows(t, twins[id(t)])],
    }
    notes = [f"{note} {nests.name_some(map(nests.path_text, paths), most=4)}" for note, paths in found.items() if paths]
    return tensors.substitute(obj, twins), notes


def _last_name(path: nests.Path) -> str:
    return str(path[-1]).rpartition(".")[2] if path else ""


def _optimizer_state(obj: Any) -> Iterator[int]:
    """Yield the ids of the tensors in optimizers, in their state dicts, or named as torch names optimizer state."""

    def is_optimizer(node: Any) -> bool:
        return isinstance(node, torch.optim.Optimizer) or (isinstance(node, Mapping) and "param_groups" in node)

    for path, leaf in nests.leaves(obj, lambda node: None if is_optimizer(node) else tensors.contents(node)):
        if is_optimizer(leaf) or _last_name(path) in _OPTIMIZER_STATE:
            yield from (id(tensor) for _, tensor in tensors.named_tensors(leaf))


def _underflows(tensor: torch.Tensor, twin: torch.Tensor) -> bool:
    if not aliasing.is_dense(tensor) or twin.element_size() > tensor.element_size():
        return False
    before, after = int(tensor.detach().count_nonzero()), int(twin.count_nonzero())
    return before - after > _SHARE_OF_ZEROS_TO_REPORT * before
