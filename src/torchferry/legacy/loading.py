"""`torch.load` with no `weights_only` once read any file. Where it now refuses one, our restricted loader reads it.

What that refuses too is loaded only if this run wrote it.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import shlex
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.errors import CheckpointError, UnsafeCheckpointError
from torchferry.findings.log import Log
from torchferry.findings.rules import CATALOGUE, Rule
from torchferry.legacy import own_files

RESTRICTED_LOAD = Rule(
    "restricted-load",
    "legacy",
    "`torch.load` refuses a file by its default since torch 2.6, so torchferry's loader reads it. That takes plain "
    "data such as a Namespace or a numpy value, and torch's own layers. It runs no code from the file except what "
    "`--allow` names.",
    "Store only tensors and plain Python values, or use `torch.serialization.add_safe_globals`.",
    "read by the restricted loader, since torch 2.6 made weights_only=True the default",
)
OWN_FILE = Rule(
    "own-file",
    "legacy",
    "`torch.load` refuses a file by its default since torch 2.6. This run wrote those very bytes, so they are loaded.",
    "Save a state dict, or pass `weights_only=False` for a file that you trust.",
    "loaded with weights_only=False, since this run wrote the file",
)


def install(
    patches: Patches,
    log: Log,
    allowed: Callable[[], Sequence[str]],
    journals: Callable[[], Sequence[own_files.Journal]],
) -> None:
    def make(original: Function) -> Function:
        def load(f: Any, map_location: Any = None, pickle_module: Any = None, **kwargs: Any) -> Any:
            start = f.tell() if hasattr(f, "tell") else None
            try:
                return original(f, map_location, pickle_module, **kwargs)
            except pickle.UnpicklingError as error:
                is_chosen = kwargs.get("weights_only") is not None or pickle_module is not None or _is_forced()
                if is_chosen or "weights_only" not in str(error):
                    raise
            if start is not None:
                f.seek(start)
            try:
                loaded = _read(log, f, map_location, allowed())
            except (pickle.UnpicklingError, CheckpointError) as refusal:
                if start is not None:
                    f.seek(start)
                if (own := own_files.copy_if_own(f, journals())) is None:
                    raise
                rebuilding = own_files.pickle_module(allowed(), refusal)
            else:
                log.record(RESTRICTED_LOAD, "torch.load")
                return loaded
            loaded = original(own, map_location, rebuilding, **{**kwargs, "weights_only": False, "mmap": False})
            log.record(OWN_FILE, "torch.load")
            return loaded

        return load

    if _release.LOADS_ONLY_WEIGHTS:
        own_files.install(patches, journals)
        for owner in (torch, torch.serialization):
            wrap_method(patches, owner, "load", make)


def _is_forced() -> bool:
    return os.environ.get("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")


def _read(log: Log, file: Any, map_location: Any, allowed: Sequence[str]) -> Any:
    from torchferry.checkpoint import files, inspection
    from torchferry.checkpoint.pickling import stock_layers
    from torchferry.checkpoint.pickling.allowlist import AllowedNames
    from torchferry.checkpoint.pickling.rebuild import Builder

    restore = torch.serialization._get_restore_location(map_location)

    places: dict[int, Builder] = {}  # by the tag's id, since equal tags may stand for different sides

    def builder_for(tag: str) -> Builder:
        if id(tag) not in places:
            places[id(tag)] = Builder(_device_of(restore(torch.UntypedStorage(1), tag)))
        return places[id(tag)]

    class ByTag(Builder):
        """Puts each tensor where `map_location` sends the device that it was saved on."""

        def tensor(self, stored: Any, dtype: torch.dtype, *args: Any, **kwargs: Any) -> torch.Tensor:
            self._place_like(builder_for(stored.tag))
            if dtype in self.retype:
                old, new = _torch.dtype_name(dtype), _torch.dtype_name(self.retype[dtype])
                log.record(CATALOGUE["float8" if "float8" in old else "float64"], "torch.load", f"{old} -> {new}")
            try:
                return super().tensor(stored, dtype, *args, **kwargs)
            finally:
                self._place_like(host)

        def _place_like(self, other: Builder) -> None:
            self.device, self.retype, self._stays_on_host = other.device, other.retype, other._stays_on_host

    host, start = Builder(torch.device("cpu")), file.tell() if hasattr(file, "tell") else None
    safe = [entry[0] if isinstance(entry, tuple) else entry for entry in torch.serialization.get_safe_globals()]
    trusted = AllowedNames([*allowed, *(entry for entry in safe if hasattr(entry, "__qualname__"))], with_layers=True)
    try:
        return files.read(file, ByTag(host.device), trusted).obj
    except UnsafeCheckpointError as error:
        if not error.name:
            raise pickle.UnpicklingError(f"Weights only load failed: {error}") from None
        needed = [*allowed, error.name]
    with contextlib.suppress(CheckpointError):
        if start is not None:
            file.seek(start)
        needed += [
            name
            for name in inspection.names_to_allow(file)
            if not (stock_layers.find(name) or trusted.covers(name.rpartition(".")[0]))
        ]
    flags = " ".join(f"--allow {shlex.quote(name)}" for name in dict.fromkeys(needed))
    # torch's own class, which a script may catch in order to try again.
    raise pickle.UnpicklingError(
        "Weights only load failed: the file names classes or functions, and loading those could run code. "
        f"If you trust it, give `torchferry run` these flags, or one with their package's name: {flags}"
    )


def _device_of(storage: Any) -> torch.device:
    """Return a storage's device as a tensor on it reports it, which also tells its side on the CPU."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).device
