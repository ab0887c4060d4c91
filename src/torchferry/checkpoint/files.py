"""`torchferry.save` and `torchferry.load`: choosing the format, and saying clearly what went wrong."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import IO, Any

from torchferry import _gc, devices, tensors
from torchferry._files import atomic
from torchferry._files.explaining import explaining, name_of, with_cure
from torchferry.checkpoint import archive, pickler, raw, safetensors_format, torch_format
from torchferry.checkpoint.allowlist import Allowed, AllowedNames
from torchferry.checkpoint.rebuild import Builder
from torchferry.checkpoint.torch_format import Contents
from torchferry.errors import DamagedCheckpointError, UnsupportedCheckpointError
from torchferry.tensors import nests

File = str | os.PathLike[str] | IO[bytes]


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
        path: A path, or a file opened in binary mode. The format is detected from the content.
        device: Where to put the tensors, as for `torchferry.device`. A type that it lacks is replaced, with a
            warning. Quantized tensors stay on the CPU.
        allow: The classes and functions that the file may call, as objects or dotted names. Tensors and plain
            data need none, and no other code runs.

    Returns:
        The object that was saved.

    Raises:
        DamagedCheckpointError: The file is empty, cut short, altered, or not a checkpoint.
        UnsafeCheckpointError: It names a class or function that is not allowed. The error's `name` says which.
        UnsupportedCheckpointError: It needs a newer torch or torchferry, or another loader.
        CheckpointIOError: It cannot be read; a `CheckpointNotFoundError` if it is missing.
        DeviceError: The device is absent or does not work.
        TypeError: `path` or an item of `allow` is of the wrong kind.

    Examples:
        >>> import fractions, torch, torchferry as ferry
        >>> torch.save({"weight": torch.ones(2), "ratio": fractions.Fraction(1, 3)}, "state.pt")
        >>> ferry.load("state.pt", allow=[fractions.Fraction])
        {'weight': tensor([1., 1.]), 'ratio': Fraction(1, 3)}
    """
    return read(path, Builder(devices.resolve(device)), AllowedNames(allow)).obj


def write(obj: Any, path: File, allowed: AllowedNames, progress: raw.Progress | None = None) -> None:
    with explaining("save", path), _gc.paused():
        if name_of(path).lower().endswith(".safetensors"):
            flattened = safetensors_format.Flattened(obj)
            with sink_for(path, progress) as sink:
                safetensors_format.write(sink, flattened)
        else:
            pickled = pickler.pickle_object(obj, allowed)
            with sink_for(path, progress) as sink:
                torch_format.write(sink, pickled, {})


def read(
    path: File, builder: Builder, allowed: AllowedNames, verify: bool = True, progress: raw.Progress | None = None
) -> Contents:
    with explaining("load", path), source_for(path, progress) as source, _gc.paused():
        contents = _reader_for(source)(source, builder, allowed, verify)
        if any(origin.stored and origin.stored.is_damaged for origin in builder.origins.values()):
            named = builder.named_origins(contents.obj)
            keys = [nests.path_text(key) for key, origin in named if origin.stored and origin.stored.is_damaged]
            raise DamagedCheckpointError(
                f"the checksum of {nests.name_some(keys) or 'a tensor'} is wrong", keys=tuple(keys)
            )
    if builder.device and any(origin.dtype in builder.retype for origin in builder.origins.values()):
        named = builder.named_origins(contents.obj)
        tensors.warn_of_retyping([(key, origin.dtype, origin.overflowed) for key, origin in named], builder.device)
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


def _reader_for(source: raw.Source) -> Callable[[raw.Source, Builder, AllowedNames, bool], Contents]:
    """Detect the format from the first bytes. Recognise common mistakes too, such as a Git LFS pointer."""
    start = source.read_at(0, min(source.size, 512))
    if start.startswith(archive.MAGIC):
        return torch_format.read_zip
    if start.startswith(b"\x80") and torch_format.OLD_MAGIC in start[:32]:
        return torch_format.read_old
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return safetensors_format.read
    text = start.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not start:
        raise DamagedCheckpointError("it is empty")
    if text.startswith(b"version https://git-lfs"):
        raise with_cure(DamagedCheckpointError, "it is a Git LFS pointer, not the file itself", "Run `git lfs pull`")
    if text.startswith(b"<"):
        raise with_cure(
            DamagedCheckpointError, "it is an HTML page, as a failed download saves", "Use the file's direct link"
        )
    if start[257:262] == b"ustar" or start.startswith(b"\x1f\x8b"):
        raise with_cure(UnsupportedCheckpointError, "it is a tar or gzip archive", "Unpack it first")
    if start[:1] == b"\x80" and start[1:2] in b"\x02\x03\x04\x05" and source.size > 16:
        raise DamagedCheckpointError("it is a plain pickle or a damaged file, not a torch checkpoint")
    raise DamagedCheckpointError("it is not a torch or safetensors checkpoint, or its start is damaged")
