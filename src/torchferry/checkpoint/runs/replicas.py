"""What the ranks have in common, which is stored once, and what each has of its own."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchferry import _torch, tensors
from torchferry.checkpoint.runs import ranks
from torchferry.checkpoint.runs.fingerprints import Fingerprints, digest
from torchferry.checkpoint.runs.module_loading import unwrapped
from torchferry.tensors import aliasing, nests

_MARK = "torchferry.replica"
# A smaller tensor is stored by every rank: borrowing it would cost reading another rank's file.
_SMALLEST_BORROWED_BYTES = 1024


def divide(live: dict[str, Any], states: dict[str, Any]) -> dict[str, Any]:
    """Return this rank's `state`, `lends`, `lenders` and `differs`, as docs/reference/checkpoints.md describes them."""
    fingerprint = Fingerprints()

    def measure() -> tuple[dict[str, list[torch.Tensor]], dict[str, tuple[str, str]]]:
        learned = {name: fingerprint(_learned(live[name], state)) for name, state in states.items()}
        summary = {name: (digest(fingerprint(state)), learned[name]) for name, state in states.items()}
        return _groups(states, fingerprint), summary

    groups, summary = ranks.together(measure)
    everyone = ranks.gathered((list(groups), summary))
    holders = collections.defaultdict(list)
    for rank, (keys, _) in enumerate(everyone):
        for key in keys:
            holders[key].append(rank)
    me = ranks.rank_and_size()[0]
    notes = {
        id(tensor): {_MARK: key, "rank": holders[key][0], "index": index}
        for key, group in groups.items()
        if holders[key][0] != me
        for index, tensor in enumerate(group)
    }
    return {
        "state": ranks.together(lambda: tensors.map_tensors(states, lambda tensor: notes.get(id(tensor), tensor))),
        "lends": {key: group for key, group in groups.items() if holders[key][0] == me and len(holders[key]) > 1},
        "lenders": sorted({note["rank"] for note in notes.values()}),
        "differs": _differences([summary for _, summary in everyone]),
    }


def borrow(states: Any, lent_by: Callable[[int], dict[str, list[torch.Tensor]]]) -> Any:
    """Replace the notes that `divide` left with the tensors that they stand for."""
    return nests.replace_marked(states, _MARK, lambda note: lent_by(note["rank"])[note[_MARK]][note["index"]])


def differing(live: dict[str, Any], kind: type) -> list[str]:
    """Return the names of the live objects of `kind` (modules or generators) that now differ between ranks."""

    def values_of(obj: Any) -> Any:
        if isinstance(obj, torch.Generator):
            return obj.get_state()
        return [parameter for parameter in obj.parameters() if not (_torch.is_dtensor(parameter) or parameter.is_meta)]

    mine = {name: Fingerprints()(values_of(obj)) for name, obj in live.items() if isinstance(obj, kind)}
    everyone = ranks.gathered(mine)
    return [name for name in mine if any(theirs.get(name, mine[name]) != mine[name] for theirs in everyone)]


def _groups(states: Any, fingerprint: Fingerprints) -> dict[str, list[torch.Tensor]]:
    """Group tensors by storage, under a digest of their names, places and values. A group is borrowed whole."""
    named = [(path, leaf) for path, leaf in nests.leaves(states) if isinstance(leaf, torch.Tensor)]
    names = collections.defaultdict(list)
    for path, tensor in named:
        names[id(tensor)].append(path)
    groups = {}
    for group in aliasing.alias_groups(tensor for _, tensor in named if aliasing.is_dense(tensor)):
        is_plain = not any(vars(view) for view in group)  # attributes are not in the digest
        if is_plain and sum(view.numel() * view.element_size() for view in group) >= _SMALLEST_BORROWED_BYTES:
            facts = [(names[id(v)], v.storage_offset(), v.stride(), v.requires_grad, fingerprint(v)) for v in group]
            groups[digest(*facts)] = group
    return groups


def _learned(obj: Any, state: Any) -> Any:
    """Return the part of a state whose loss would lose training, unlike a position in the data or a count."""
    if isinstance(obj, torch.nn.Module) and isinstance(state, dict):
        estimates = _estimates(obj)
        return {key: value for key, value in state.items() if unwrapped(key) not in estimates}
    if isinstance(obj, torch.optim.Optimizer):
        return state
    return [leaf for _, leaf in nests.leaves(state) if _is_floating(leaf)]


def _estimates(model: torch.nn.Module) -> set[str]:
    """Name the buffers for which rank 0's values serve every rank: running statistics, and what DDP broadcasts."""
    names: set[str] = set()
    for prefix, module in model.named_modules():
        is_broadcast = isinstance(module, torch.nn.parallel.DistributedDataParallel) and module.broadcast_buffers
        if is_broadcast or isinstance(module, torch.nn.modules.batchnorm._NormBase):
            ignored = getattr(module, "parameters_to_ignore", ())
            own = (name for name, _ in module.named_buffers() if name.removeprefix("module.") not in ignored)
            names.update(unwrapped(f"{prefix}.{name}".lstrip(".")) for name in own)
    return names


def _is_floating(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor):
        return leaf.is_floating_point() or leaf.is_complex()
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fc"


def _differences(summaries: list[dict[str, tuple[str, str]]]) -> dict[str, bool]:
    """Map each object that differs between ranks to whether the difference is in what it has learned."""
    found = {}
    for name in dict.fromkeys(name for summary in summaries for name in summary):
        wholes, learned = zip(*(summary.get(name, ("", "")) for summary in summaries), strict=True)
        if len(set(wholes)) > 1:
            found[name] = len(set(learned)) > 1
    return found
