"""Restoring saved state into live objects: find every mismatch first, then load all of it or none."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from torchferry import _torch, tensors
from torchferry.checkpoint.runs import module_loading, optimizer_state, quantized, randomness, ranks
from torchferry.checkpoint.runs.loaders.resumable import ResumableLoader
from torchferry.checkpoint.runs.module_loading import unwrapped
from torchferry.errors import CheckpointMismatchError, TorchferryWarning
from torchferry.findings import callsite
from torchferry.tensors import aliasing, nests

# Given a saved tensor, or the stand-in for a sharded one, and the live tensor whose layout it should have.
Place = Callable[[Any, torch.Tensor | None], Any]

# How an optimizer runs depends on the device, so these stay as the live one has them.
_DEVICE_OPTIONS = ("fused", "foreach", "capturable")


def state_of(obj: Any) -> Any:
    if optimizer_state.is_partitioned(obj):
        return optimizer_state.own_partition(obj)
    return obj.get_state() if isinstance(obj, torch.Generator) else obj.state_dict()


def describe(obj: Any, state: Any, live: dict[str, Any]) -> dict[str, Any]:
    """Return what a state dict lacks: the class, an optimizer's parameters, and parts of quantized layers."""
    about: dict[str, Any] = {"class": type(obj).__name__}
    if isinstance(obj, torch.nn.Module) and (left_out := quantized.left_out(obj, state)):
        about["quantized"] = left_out
    if isinstance(obj, torch.optim.Optimizer):
        about["shapes"] = [
            [None if aliasing.is_lazy(parameter) else list(parameter.shape) for parameter in group["params"]]
            for group in obj.param_groups
        ]
        about.update(names=optimizer_state.names_of(obj, live), partitioned=optimizer_state.is_partitioned(obj))
    return about


class Restoration:
    """A pending load of saved states into live objects. Building one checks them, and only `load` changes them."""

    def __init__(
        self,
        live: dict[str, Any],
        states: dict[str, Any],
        about: dict[str, Any],
        place: Place,
        may_drop: Collection[str],
    ) -> None:
        self._live, self._about, self._place, self._may_drop = live, about, place, may_drop
        self._problems: list[str] = []
        self._mismatched_keys: list[str] = []
        for name in live:
            if name not in states:
                self._mismatch(f"it has no {name!r}, only {', '.join(map(repr, states))}", name)
        self._undo: dict[str, Callable[[], object]] = {}
        self._adapting: set[str] = set()
        self._prepared = {
            name: self._prepare(name, obj, states[name], about[name]) for name, obj in live.items() if name in states
        }
        self._raise_mismatches()

    def load(self) -> None:
        """Load, and roll back on failure. Plain modules go last: they cannot fail, so they need no backup."""
        touched: list[str] = []

        def load_each(names: list[str]) -> None:
            for name in names:
                touched.append(name)
                self._load_one(name)

        try:
            ranks.together(lambda: load_each(list(self._undo)))
        except Exception:
            for name in reversed(touched):
                try:
                    self._undo[name]()
                except Exception as error:  # the others must still be put back
                    callsite.warn(f"{name!r} may have changed: it refused its own state ({error})", TorchferryWarning)
            raise
        ranks.together(lambda: load_each([name for name in self._prepared if name not in self._undo]))
        for name, obj in self._live.items():
            if left_out := self._about[name].get("quantized"):
                quantized.put_back(obj, left_out)

    def _load_one(self, name: str) -> None:
        obj, state, failure = self._live[name], self._prepared[name], None
        try:
            _load(name, obj, state)
        except Exception as error:
            if _torch.is_out_of_memory(error):
                raise
            failure = error
        if name in self._adapting:
            self._compare(name, obj.state_dict(), state)
            self._raise_mismatches()
        if failure is not None:
            problem = f"{name!r} rejected its state ({type(failure).__name__}: {failure})"
            raise CheckpointMismatchError(problem, keys=(name,)) from failure

    def _prepare(self, name: str, obj: Any, saved: Any, about: dict[str, Any]) -> Any:
        """Return the saved state in the form that `obj` can load. Mismatches are recorded, not raised."""
        if isinstance(obj, torch.nn.Module):
            return self._module(name, obj, saved, about)
        if isinstance(obj, torch.optim.Optimizer):
            return self._optimizer(name, obj, saved, about)
        if isinstance(obj, ResumableLoader):
            return self._loader(name, obj, saved, about)
        return self._other(name, obj, saved, about)

    def _loader(self, name: str, loader: ResumableLoader, saved: Any, about: dict[str, Any]) -> Any:
        if not (changes := loader.changes_since(saved)):
            loader.may_drop = name in self._may_drop
            return saved
        if name in self._may_drop:
            return {}
        cure = f"to start a new epoch, call restore(may_drop={[name]})"
        return self._mismatch(f"{name!r} cannot resume at its sample, since {' and '.join(changes)}; {cure}", name)

    def _module(self, name: str, module: torch.nn.Module, saved: Any, about: dict[str, Any]) -> Any:
        live = module.state_dict()
        if not isinstance(saved, dict):
            return self._mismatch(f"{name!r} was a {about['class']}, and is now a module", name)
        is_unambiguous = all(len(set(map(unwrapped, keys))) == len(keys) for keys in (live, saved))
        canonical = unwrapped if is_unambiguous else str
        live_keys = {canonical(key): key for key in live}
        live_prefixes = {canonical(prefix): prefix for prefix, _ in module.named_modules()}

        def as_live(key: str) -> str:
            prefix, _, last = canonical(key).rpartition(".")
            return live_keys.get(canonical(key)) or f"{live_prefixes.get(prefix, prefix)}.{last}".lstrip(".")

        state: Any = collections.OrderedDict(
            (as_live(key), self._place(value, live.get(as_live(key)))) for key, value in saved.items()
        )
        versions = {canonical(key): value for key, value in getattr(saved, "_metadata", {}).items()}
        state._metadata = {
            key: versions.get(canonical(key), value) for key, value in getattr(live, "_metadata", {}).items()
        }
        if module_loading.may_refuse(module):
            self._undo[name] = module_loading.backup(module)
        if module_loading.may_adapt(module) and _differences(live, state) != ([], [], {}):
            self._adapting.add(name)  # it is compared once it has had the chance
        else:
            self._compare(name, live, state)
        self._report(name, [], [], module_loading.resized_by(module, state))
        if left_out := about.get("quantized"):
            self._report(name, [], *_differences(quantized.left_out(module, live), left_out)[1:])
        if untied := module_loading.tied_only_in(module, {as_live(key): value for key, value in saved.items()}):
            problem = f"in {name!r}, {nests.name_some(untied)} are now tied, but were saved with different values"
            self._mismatch(problem, *(f"{name}.{key}" for key in untied))
        return state

    def _compare(self, name: str, live: dict[str, Any], saved: dict[str, Any]) -> None:
        self._report(name, *_differences(live, saved))
        if empty := [key for key in live if _is_meta(live[key]) and key in saved and not _is_meta(saved[key])]:
            problem = f"in {name!r}, {nests.name_some(empty)} cannot hold values on meta; call to_empty(device=...)"
            self._mismatch(problem, *(f"{name}.{key}" for key in empty))

    def _optimizer(self, name: str, optimizer: torch.optim.Optimizer, saved: Any, about: dict[str, Any]) -> Any:
        live, now = state_of(optimizer), describe(optimizer, None, self._live)
        self._undo[name] = functools.partial(_load, name, optimizer, live)
        shapes = now["shapes"]
        if "shapes" not in about or (
            about["class"] != type(optimizer).__name__
            and saved["param_groups"][0].keys() != live["param_groups"][0].keys()
        ):
            return self._mismatch(f"{name!r} was a {about['class']}, and is now a {type(optimizer).__name__}", name)
        counts = [[len(group) for group in groups] for groups in (about["shapes"], shapes)]
        if counts[0] != counts[1]:
            return self._mismatch(f"{name!r} had groups of {counts[0]} parameters, and now has {counts[1]}", name)
        names = about.get("names", now["names"])
        if moved := optimizer_state.misplaced(names, now["names"]):
            return self._mismatch(f"{name!r} had {nests.name_some(moved)} in another group or place", name)
        orders = list(map(optimizer_state.saved_positions, names, now["names"]))
        if about.get("partitioned") and not (now["partitioned"] and all(order == sorted(order) for order in orders)):
            return self._mismatch(f"{name!r} was divided among the ranks, and is not divided in that way now", name)
        reshaped = {
            f"param_groups[{number}][{index}]": (old, new)
            for number, order in enumerate(orders)
            for index, position in enumerate(order)
            if (old := about["shapes"][number][position]) != (new := shapes[number][index]) and None not in (old, new)
        }
        self._report(name, [], [], reshaped)
        parameters: dict[Any, torch.Tensor] = {}
        groups = []
        saved = optimizer_state.reordered(saved, orders)
        for old, new in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            parameters.update(zip(old["params"], new["params"], strict=True))
            kept = {option: new[option] for option in (*_DEVICE_OPTIONS, "param_names") if option in new}
            groups.append({**old, **kept})
        state = {
            key: nests.Rebuilder(lambda leaf, key=key: self._place(leaf, parameters.get(key)))(entry)  # type: ignore[misc]
            for key, entry in saved["state"].items()
        }
        return {**saved, "state": state, "param_groups": groups}

    def _other(self, name: str, obj: Any, saved: Any, about: dict[str, Any]) -> Any:
        live = state_of(obj)
        self._undo[name] = functools.partial(_load, name, obj, copy.deepcopy(tensors.detach(live)))
        if isinstance(obj, torch.Generator):
            return saved
        if isinstance(live, dict) and "_growth_tracker" in live and isinstance(saved, dict) and not saved:
            return live  # a gradient scaler that was disabled then has no state, and starts afresh
        # Do not compare the keys if either state is empty, as a disabled scaler's is.
        if about["class"] != type(obj).__name__ and all(isinstance(state, dict) and state for state in (live, saved)):
            missing = [str(key) for key in live if key not in saved]
            self._report(name, missing, [str(key) for key in saved if key not in live], {})
        now = dict(tensors.named_tensors(live))
        counterparts = {id(leaf): now.get(path) for path, leaf in nests.leaves(saved)}

        def place(leaf: Any) -> Any:
            like = counterparts.get(id(leaf))
            placed = self._place(leaf, like)
            return tensors.move(placed, like.device) if like is not None and placed is leaf else placed

        return nests.Rebuilder(place)(saved)

    def _report(self, name: str, missing: list[str], extra: list[str], reshaped: dict[str, Any]) -> None:
        """Record a mismatch for missing, extra and reshaped keys. `reshaped` has (saved, live) shapes."""
        shapes = [f"{key} (saved {tuple(old)}, now {tuple(new)})" for key, (old, new) in reshaped.items()]
        for problem, keys, shown in (
            ("the checkpoint lacks", missing, missing),
            ("only the checkpoint has", extra, extra),
            ("the shape differs for", list(reshaped), shapes),
        ):
            if keys:
                self._mismatch(f"in {name!r}, {problem} {nests.name_some(shown)}", *(f"{name}.{key}" for key in keys))

    def _raise_mismatches(self) -> None:
        if self._problems:
            message = "; ".join(self._problems) + ". Nothing was changed"
            raise CheckpointMismatchError(message, keys=tuple(self._mismatched_keys))

    def _mismatch(self, problem: str, *keys: str) -> None:
        self._problems.append(problem)
        self._mismatched_keys += keys


def _differences(live: dict[str, Any], saved: dict[str, Any]) -> tuple[list[str], list[str], dict[str, Any]]:
    """Return the keys that `saved` lacks, those that only it has, and the (saved, live) shapes that differ."""
    reshaped = {
        key: (saved[key].shape, value.shape)
        for key, value in live.items()
        if all(isinstance(side, torch.Tensor) and not aliasing.is_lazy(side) for side in (value, saved.get(key)))
        if saved[key].shape != value.shape
    }
    return [key for key in live if key not in saved], sorted(saved.keys() - live.keys()), reshaped


def _is_meta(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _load(name: str, obj: Any, state: Any) -> None:
    if isinstance(obj, torch.Generator):
        randomness.set_generator(obj, state, name)
    else:
        if optimizer_state.is_partitioned(obj):
            obj.optim.state.clear()  # its loader only adds to this
        obj.load_state_dict(state)
