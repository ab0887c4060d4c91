"""Sharded tensors, which torch.distributed.checkpoint stores, and agreement between ranks."""

from __future__ import annotations

import dataclasses
import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchferry import _torch, errors, tensors
from torchferry._files.explaining import explaining
from torchferry.checkpoint import files
from torchferry.checkpoint.allowlist import AllowedNames
from torchferry.checkpoint.rebuild import Builder
from torchferry.checkpoint.unpickler import Unpickler
from torchferry.errors import CheckpointError, DamagedCheckpointError, TorchferryError, UnsupportedError
from torchferry.tensors import nests

T = TypeVar("T")

_MARK = "torchferry.sharded"


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if _torch.is_distributed() else (0, 1)


def gathered(value: T) -> list[T]:
    """Every rank's value."""
    values = [value] * rank_and_size()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def together(step: Callable[[], T]) -> T:
    """Run a step on every rank. If it fails on one it fails on all, so that none is left waiting."""
    try:
        result = step()
    except Exception as error:
        kind = getattr(errors, type(error).__name__, CheckpointError)
        attributes = vars(error) if isinstance(error, TorchferryError) else {}
        gathered((kind, str(error), {name: value for name, value in attributes.items() if hasattr(kind, name)}))
        raise
    for rank, failure in enumerate(gathered(None)):
        if failure is not None:
            kind, message, facts = failure
            raise kind(f"on rank {rank}: {message}", **facts)
    return result


class Shard:
    """Stands for a tensor that lies in the shard files."""

    def __init__(self, key: str, shape: list[int], dtype: torch.dtype) -> None:
        self.key, self.shape, self.dtype = key, torch.Size(shape), dtype


def take_out(states: Any) -> tuple[Any, dict[str, Any]]:
    """Replace each DTensor with a plain note. Returns the new states, and the DTensors by their notes' keys."""
    shards: dict[str, Any] = {}
    paths = {id(tensor): path for path, tensor in tensors.named_tensors(states)}

    def note(tensor: torch.Tensor) -> Any:
        if not _torch.is_dtensor(tensor):
            return tensor
        key = f"{len(shards)}:{nests.path_text(paths[id(tensor)])}"
        shards[key] = tensor.detach()
        return {_MARK: key, "shape": list(tensor.shape), "dtype": tensor.dtype}

    return tensors.map_tensors(states, note), shards


def mark_shards(node: Any) -> Any:
    """Turn the notes that `take_out` left into `Shard`s, in place."""
    if isinstance(node, dict) and _MARK in node:
        return Shard(node[_MARK], node["shape"], node["dtype"])
    if isinstance(node, dict | list):
        for step, value in list(nests.children(node) or ()):
            node[step] = mark_shards(value)
    return tuple(map(mark_shards, node)) if type(node) is tuple else node


def _library() -> Any:
    if _torch.VERSION < (2, 5):
        raise UnsupportedError(f"sharded checkpoints need torch 2.5 or newer, and this is {torch.__version__}")
    import torch.distributed.checkpoint as library

    return library


def write(folder: Path, shards: dict[str, Any]) -> dict[str, int]:
    """Write the shards. Returns the checksum of every file, by name."""
    library = _library()
    try:
        library.save(shards, checkpoint_id=folder)
    except library.CheckpointException as error:  # raised on every rank; not a subclass of Exception
        raise CheckpointError(f"cannot save {folder}: {error}", path=str(folder)) from error
    names = together(lambda: _my_share(sorted(path.name for path in folder.iterdir())))
    mine = together(lambda: {name: _checksum(folder / name) for name in names})
    return {name: checksum for part in gathered(mine) for name, checksum in part.items()}


def verify(folder: Path, checksums: dict[str, int]) -> None:
    for name in _my_share(sorted(checksums)):
        path = folder / Path(name).name
        if not path.exists() or _checksum(path) != checksums[name]:
            raise DamagedCheckpointError(
                f"cannot load {path}: it is missing, or its checksum is wrong.", path=str(path)
            )


def _my_share(names: list[str]) -> list[str]:
    rank, size = rank_and_size()
    return names[rank::size]


def _checksum(path: Path) -> int:
    with explaining("load", path), files.source_for(path) as source:
        return source.checksum(0, source.size)


class Placer:
    """Gives each saved tensor the live tensor's sharding, whatever it was saved with."""

    def __init__(self) -> None:
        self._wanted: dict[str, torch.Tensor] = {}

    def __call__(self, saved: Any, like: torch.Tensor | None) -> Any:
        is_sharded = _torch.is_dtensor(like) and getattr(saved, "shape", None) == getattr(like, "shape", None)
        live: Any = like
        if isinstance(saved, Shard):
            if saved.key not in self._wanted:
                self._wanted[saved.key] = (
                    torch.empty_like(live.detach(), dtype=saved.dtype)
                    if is_sharded
                    else torch.empty(saved.shape, dtype=saved.dtype, device="cpu")
                )
            return self._wanted[saved.key]
        if is_sharded:  # it was saved whole, so each rank keeps its own part without communicating
            module = _torch.TORCH.distributed.tensor
            everywhere = [module.Replicate()] * live.device_mesh.ndim
            whole = module.DTensor.from_local(
                saved.detach().to(live.device), live.device_mesh, everywhere, run_check=False
            )
            return whole.redistribute(placements=live.placements)
        return saved

    def fill(self, folder: Path) -> None:
        """Read this rank's parts of the tensors that were placed."""
        if not self._wanted:
            return
        library = _library()

        class Reader(library.FileSystemReader):  # type: ignore[misc, name-defined]
            def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
                # torch would read this file with plain pickle, which can run code.
                modules = (library.metadata, library.filesystem)
                classes = [
                    item for module in modules for item in vars(module).values() if dataclasses.is_dataclass(item)
                ]
                allowed = AllowedNames([*classes, library.metadata._MEM_FORMAT_ENCODING])  # type: ignore[list-item]
                data = io.BytesIO((folder / ".metadata").read_bytes())
                return Unpickler(data, Builder(None), _no_storage, allowed).read_object()

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            try:
                library.load(self._wanted, storage_reader=Reader(folder))
            except library.CheckpointException as error:
                raise CheckpointError(f"cannot load {folder}: {error}", path=str(folder)) from error


def _no_storage(*args: Any) -> Any:
    raise DamagedCheckpointError("its metadata holds a tensor")
