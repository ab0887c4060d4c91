"""Which parameter each entry of an optimizer's state belongs to. torch's state dict gives only its position."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from torchferry.checkpoint.runs.module_loading import unwrapped

Names = list[list[str | None]]  # by group; None where it is not known


def names_of(optimizer: torch.optim.Optimizer, live: Mapping[str, Any]) -> Names:
    """Name the optimizer's parameters as the modules in `live` do, or else by its own `param_names`."""
    known = {
        id(parameter): f"{name}.{unwrapped(key)}"
        for name, obj in sorted(live.items())
        if isinstance(obj, torch.nn.Module)
        for key, parameter in obj.named_parameters()
    }
    return [
        [known.get(id(parameter), own) for parameter, own in zip(group["params"], _own_names(group), strict=True)]
        for group in optimizer.param_groups
    ]


def _own_names(group: dict[str, Any]) -> list[Any]:
    names = list(map(unwrapped, group.get("param_names", ())))
    return names if len(names) == len(group["params"]) else [None] * len(group["params"])


def saved_positions(saved: list[str | None], live: list[str | None]) -> list[int]:
    """Return the position in the saved group of each parameter of a live one: by name, or else in order."""
    positions = {name: position for position, name in enumerate(saved)}
    is_by_name = None not in positions and len(positions) == len(live) and positions.keys() == set(live)
    return [positions[name] for name in live] if is_by_name else list(range(len(live)))


def misplaced(saved: Names, live: Names) -> list[str]:
    """Return the names of the parameters that both have, but that would get another parameter's state."""
    were = {name for group in saved for name in group}
    return [
        name
        for old, new in zip(saved, live, strict=True)
        for name, position in zip(new, saved_positions(old, new), strict=True)
        if name is not None and name in were and old[position] != name
    ]


def reordered(saved: dict[str, Any], orders: list[list[int]]) -> dict[str, Any]:
    """Return the state dict, with each entry under the number that its parameter has now."""
    numbers = {
        group["params"][position]: number
        for group, order in zip(saved["param_groups"], orders, strict=True)
        for number, position in zip(group["params"], order, strict=True)
    }
    return {**saved, "state": {numbers.get(key, key): entry for key, entry in saved["state"].items()}}


def is_partitioned(obj: Any) -> bool:
    """Return whether `obj` is a ZeroRedundancyOptimizer, whose ranks each hold some of the parameters' state."""
    module = sys.modules.get("torch.distributed.optim")
    return isinstance(obj, getattr(module, "ZeroRedundancyOptimizer", ()))


def own_partition(optimizer: Any) -> dict[str, Any]:
    """Return this rank's part of the state dict. The optimizer's own method wants it all sent to one rank first."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    held = optimizer.optim.state
    state = {index: held[parameter] for index, parameter in enumerate(parameters) if parameter in held}
    return {"state": state, "param_groups": torch.optim.Optimizer.state_dict(optimizer)["param_groups"]}


def joined(partitions: Iterable[dict[str, Any]]) -> dict[str, Any] | None:
    """Join the ranks' state dicts, or return None if they are of several optimizers, as in pipeline stages."""
    parts = list(partitions)
    state = {index: entry for part in parts for index, entry in part["state"].items()}
    return {**parts[0], "state": state} if len(state) == sum(len(part["state"]) for part in parts) else None
