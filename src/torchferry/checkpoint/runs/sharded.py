"""Sharded tensors, which torch.distributed.checkpoint stores."""

from __future__ import annotations

import dataclasses
import io
import warnings
from pathlib import Path
from typing import Any

import torch

from torchferry import _release, _torch, tensors
from torchferry._files.explaining import explaining
from torchferry.checkpoint import files
from torchferry.checkpoint.pickling.allowlist import AllowedNames
from torchferry.checkpoint.pickling.rebuild import Builder
from torchferry.checkpoint.pickling.unpickler import Unpickler
from torchferry.checkpoint.runs.fingerprints import Fingerprints, digest
from torchferry.checkpoint.runs.ranks import gathered, rank_and_size, together
from torchferry.errors import CheckpointError, DamagedCheckpointError, UnsupportedError
from torchferry.tensors import nests

_MARK = "torchferry.sharded"


class Shard:
    """Stands for a tensor that lies in the shard files."""

    def __init__(self, key: str, shape: list[int], dtype: torch.dtype) -> None:
        self.key, self.shape, self.dtype = key, torch.Size(shape), dtype


def take_out(states: Any) -> tuple[Any, dict[str, Any]]:
    """Replace each DTensor with a plain note. Returns the new states, and the DTensors by their notes' keys."""
    found = {id(tensor): (path, tensor) for path, tensor in tensors.named_tensors(states) if _torch.is_dtensor(tensor)}
    shards = _with_mesh_in_key({repr(path): tensor.detach() for path, tensor in found.values()})
    notes = {
        identity: {_MARK: key, "shape": list(tensor.shape), "dtype": tensor.dtype}
        for identity, (key, tensor) in zip(found, shards.items(), strict=True)
    }
    return tensors.map_tensors(states, lambda tensor: notes.get(id(tensor), tensor)) if notes else states, shards


def _with_mesh_in_key(shards: dict[str, Any]) -> dict[str, Any]:
    """Add a digest of its values to the key of each DTensor that is on only some ranks. Replicas still share a key."""
    # torch takes equal keys for one tensor, which they are not if each pipeline stage has a mesh of its own.
    fingerprint, size = Fingerprints(), rank_and_size()[1]
    partial = {key: tensor for key, tensor in shards.items() if tensor.device_mesh.size() < size}
    parts = gathered({key: fingerprint(tensor.to_local()) for key, tensor in partial.items()})

    def values_of(key: str) -> str:
        return digest(*(parts[rank].get(key) for rank in partial[key].device_mesh.mesh.flatten().tolist()))

    return {f"{key}@{values_of(key)}" if key in partial else key: tensor for key, tensor in shards.items()}


def mark_shards(states: Any) -> Any:
    """Turn the notes that `take_out` left into `Shard`s."""
    return nests.replace_marked(states, _MARK, lambda note: Shard(note[_MARK], note["shape"], note["dtype"]))


def _library() -> Any:
    if not _release.HAS_SHARDED_CHECKPOINTS:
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
        if not any(gathered(bool(self._wanted))):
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
