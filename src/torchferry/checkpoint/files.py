"""`torchferry.save` and `torchferry.load`: choosing the format, and saying clearly what went wrong."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from torchferry import _gc, _torch, devices, tensors
from torchferry._files import atomic
from torchferry._files.explaining import explaining, name_of, with_cure
from torchferry.checkpoint.disk import raw
from torchferry.checkpoint.formats import (
    archive,
    other_formats,
    safetensors_reader,
    safetensors_writer,
    shard_index,
    torch_format,
)
from torchferry.checkpoint.formats.torch_format import Contents
from torchferry.checkpoint.pickling import pickler
from torchferry.checkpoint.pickling.allowlist import Allowed, AllowedNames
from torchferry.checkpoint.pickling.rebuild import CPU, Builder
from torchferry.errors import CheckpointIOError, DamagedCheckpointError, TorchferryWarning, UnsupportedCheckpointError
from torchferry.findings import callsite
from torchferry.tensors import nests

File = str | os.PathLike[str] | IO[bytes]

_START_BYTES = 4096


def save(obj: Any, path: File, *, allow: Allowed = ()) -> None:
    """Save from any device to a file that opens on any machine. Tied tensors and views are kept.

    Args:
        obj: Tensors and plain data, in any nest of containers.
        path: A path, or a file opened in binary mode. A path is replaced atomically, so a failure leaves the old
            file whole. The format is torch's own, or safetensors if the name ends in `.safetensors`.
        allow: Other classes and functions that may be stored in torch's format, as objects or dotted names.
            `load` needs the same list.

    Raises:
        UnsavableError: `obj` holds something that could not be loaded again. The error's `keys` say where.
        CheckpointIOError: The file cannot be written; a `CheckpointNotFoundError` if its folder is missing.
        TypeError: `path` or an item of `allow` is of the wrong kind.

    Examples:
        >>> import torch, torchferry as ferry
        >>> ferry.save({"weight": torch.ones(2), "step": 7}, "state.pt")
        >>> ferry.load("state.pt")
        {'weight': tensor([1., 1.]), 'step': 7}
    """
    write(obj, path, AllowedNames(allow))


def load(path: File, device: devices.DeviceLike = "cpu", *, allow: Allowed = ()) -> Any:
    """Load what torchferry, torch or safetensors wrote on any device, and verify the checksums that it has.

    Args:
        path: A path, or a file opened in binary mode. The format is detected from the content. For a sharded model,
            the path of its index or of its folder.
        device: Where to put the tensors, as for `torchferry.device`. A type that it lacks is replaced, with a
            warning. Quantized tensors stay on the CPU.
        allow: The classes and functions that the file may call, as objects or dotted names. Tensors and plain
            data need none, and no other code runs.

    Returns:
        The object that was saved.

    Raises:
        DamagedCheckpointError: The file is empty, cut short, altered, or not a checkpoint.
        UnsafeCheckpointError: It names a class or function that is not allowed. The error's `name` says which.
        UnsupportedCheckpointError: It is whole, but needs a newer torch or torchferry, another loader, or an allowed
            class that cannot be imported or fails.
        CheckpointIOError: It cannot be read, or does not fit in memory; a `CheckpointNotFoundError` if it is missing.
        DeviceError: The device is absent or does not work.
        TypeError: `path` or an item of `allow` is of the wrong kind.

    Examples:
        >>> import fractions, torch, torchferry as ferry
        >>> torch.save({"weight": torch.ones(2), "ratio": fractions.Fraction(1, 3)}, "state.pt")
        >>> ferry.load("state.pt", allow=[fractions.Fraction])
        {'weight': tensor([1., 1.]), 'ratio': Fraction(1, 3)}
    """
    contents = read(path, Builder(devices.resolve(device)), AllowedNames(allow))
    own = contents.obj if "checkpoints" in contents.marks and isinstance(contents.obj, dict) else {}
    if own.get("shards") or own.get("lenders"):
        problem = f"{name_of(path)} is one rank's part of a checkpoint, with notes in place of tensors in other files"
        callsite.warn(f"{problem}. Use Checkpoints(...).restore() for all of it.", TorchferryWarning)
    return contents.obj


def write(
    obj: Any,
    path: File,
    allowed: AllowedNames,
    progress: raw.Progress | None = None,
    marks: Mapping[str, Any] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Save `obj` in the format that `path` selects. `marks` go in a zip's comment, `metadata` in safetensors."""
    with explaining("save", path), _gc.paused():
        if selects_safetensors(path):
            flattened = safetensors_writer.Flattened(obj)
            with sink_for(path, progress) as sink:
                safetensors_writer.write(sink, flattened, metadata or {})
        else:
            pickled = pickler.pickle_object(obj, allowed)
            with sink_for(path, progress) as sink:
                torch_format.write(sink, pickled, dict(marks or {}))


def selects_safetensors(path: File) -> bool:
    return name_of(path).lower().endswith(".safetensors")


def read(
    path: File, builder: Builder, allowed: AllowedNames, verify: bool = True, progress: raw.Progress | None = None
) -> Contents:
    """Read a file, an index of shards, or a model's folder."""
    if _is_path(path, "read") and os.path.isdir(name_of(path)):
        with explaining("load", path):
            path = shard_index.model_in(name_of(path))
    with explaining("load", path), source_for(path, progress) as source:
        if shard_index.is_index(source.read_at(0, min(source.size, _START_BYTES)), name_of(path)):
            shards = shard_index.files_by_key(source.read_at(0, source.size), name_of(path))
        else:
            shards, contents = None, _read_one(source, name_of(path), builder, allowed, verify)
    if shards is not None:
        parts = {}
        for shard in dict.fromkeys(shards.values()):
            with explaining("load", shard), source_for(shard, progress) as source:
                parts[shard] = _read_one(source, shard, builder, allowed, verify)
        with explaining("load", path):
            contents = shard_index.joined(name_of(path), shards, parts)
    if builder.device and any(origin.dtype in builder.retype for origin in builder.origins.values()):
        named = builder.named_origins(contents.obj)
        tensors.warn_of_retyping([(key, origin.dtype, origin.overflowed) for key, origin in named], builder.device)
    return contents._replace(files=contents.files or [name_of(path)])


def _read_one(source: raw.Source, name: str, builder: Builder, allowed: AllowedNames, verify: bool) -> Contents:
    reader = _reader_for(source, name)
    try:
        with _gc.paused(), builder.reading_in_threads() if source.is_thread_safe else contextlib.nullcontext():
            contents = reader(source, builder, allowed, verify)
    except UnsupportedCheckpointError:
        if builder.damaged:  # an allowed class was given damaged values
            raise DamagedCheckpointError("the checksum of a tensor is wrong") from None
        raise
    except (MemoryError, RuntimeError) as error:
        if builder.device == CPU and _torch.is_out_of_memory(error):  # a device's own error is left as it is
            cure = "Free some memory, or use a machine that has more"
            raise with_cure(CheckpointIOError, "it does not fit in memory", cure, errno=errno.ENOMEM) from error
        raise
    if builder.damaged:
        named = builder.named_origins(contents.obj)
        keys = tuple(nests.path_text(key) for key, origin in named if origin.stored in builder.damaged)
        raise DamagedCheckpointError(f"the checksum of {nests.name_some(keys) or 'a tensor'} is wrong", keys=keys)
    return contents


@contextlib.contextmanager
def sink_for(path: Any, progress: raw.Progress | None = None) -> Iterator[raw.Sink]:
    if _is_path(path, "write"):
        with atomic.replacing(os.fsdecode(path)) as file:
            yield raw.Sink(file, True, progress)
    else:
        yield raw.Sink(path, False, progress)
        getattr(path, "flush", bool)()


@contextlib.contextmanager
def source_for(path: Any, progress: raw.Progress | None = None) -> Iterator[raw.Source]:
    if _is_path(path, "read"):
        with open(path, "rb", buffering=0) as file:
            yield raw.Source(file, True, progress)
    else:
        yield raw.Source(path, False, progress)


def _is_path(path: Any, method: str) -> bool:
    if isinstance(path, str | bytes | os.PathLike):
        return True
    if not hasattr(path, method) or hasattr(path, "encoding"):
        raise TypeError(f"expected a path, or a file opened in binary mode, not a {type(path).__name__}")
    return False


def _reader_for(source: raw.Source, name: str) -> Callable[[raw.Source, Builder, AllowedNames, bool], Contents]:
    other_formats.refuse_part_of_distributed(name)
    start = source.read_at(0, min(source.size, 512))
    if start.startswith(archive.MAGIC):
        return torch_format.read_zip
    if start.startswith(b"\x80") and torch_format.OLD_MAGIC in start[:32]:
        return torch_format.read_old
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return safetensors_reader.read
    raise other_formats.error_for(start, name)
