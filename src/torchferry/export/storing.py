"""Saving and loading programs in torch's own archive, with one extra file that records their aliasing."""

from __future__ import annotations

import contextlib
import io
import json
import operator
import os
import zipfile
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any
from unittest import mock

import torch

from torchferry import _torch, devices, tensors
from torchferry._files import atomic
from torchferry._files.explaining import explaining, with_cure
from torchferry.errors import DamagedCheckpointError, DeviceError, UnsupportedCheckpointError
from torchferry.export import moving
from torchferry.export import program as programs
from torchferry.tensors import aliasing

if TYPE_CHECKING:
    from torch.export import ExportedProgram

File = str | os.PathLike[str] | IO[bytes]

FORMAT_VERSION = 1
_NOTES = "torchferry.json"
_CPU = torch.device("cpu")


def save(ep: ExportedProgram, f: File, *, extra_files: dict[str, Any] | None = None, **options: Any) -> None:
    """`torch.export.save`, keeping tied tensors and views. The file holds a CPU program, so it opens on any machine.

    Args:
        ep: The exported program, on any device.
        f: A path, which is replaced atomically, or a file opened in binary mode.
        extra_files: Text to store with the program, by name.
        **options: Passed to `torch.export.save`.

    Raises:
        TypeError: `ep` is not an `ExportedProgram`.
        CheckpointIOError: The file cannot be written; a `CheckpointNotFoundError` if its folder is missing.
        UnsupportedError: torch is older than 2.9.

    Examples:
        >>> import torch, torchferry as ferry
        >>> program = ferry.export.export(torch.nn.ReLU(), (torch.ones(2),))
        >>> ferry.export.save(program, "relu.pt2", extra_files={"note": "first try"})
        >>> _ = ferry.export.load("relu.pt2", extra_files=(extras := {}))
        >>> extras
        {'note': 'first try'}
    """
    programs.require_export()
    if not isinstance(ep, torch.export.ExportedProgram):
        raise TypeError(
            f"ep must be an ExportedProgram, not a {type(ep).__name__}. Use torchferry.export.export first."
        )
    program = moving.move_program(ep, _CPU)
    _give_regions_a_result(program)
    notes = {
        "version": FORMAT_VERSION,
        "device": str(moving.home_of(ep)),
        "inputs_on_cpu": [
            n for n, (_, node) in enumerate(programs.lifted_inputs(program)) if moving.stays_on_cpu(node)
        ],
        "groups": _describe_aliasing(program),
    }
    _copy_unsavable_views(program)
    with (
        explaining("save", f),
        atomic.replacing(f) if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f) as file,
    ):
        output = _ErrorDeferringFile(file)
        torch.export.save(program, output, extra_files={**(extra_files or {}), _NOTES: json.dumps(notes)}, **options)  # type: ignore[arg-type]
        if output.failure:
            raise output.failure


def load(
    f: File, device: devices.DeviceLike | None = None, *, extra_files: dict[str, Any] | None = None, **options: Any
) -> ExportedProgram:
    """`torch.export.load`, onto any device. As with torch's, load only files that you trust.

    Args:
        f: A path, or a file opened in binary mode. Its checksums are verified.
        device: Where to put the program. By default, the device that it was saved from if that is present, and
            otherwise the CPU.
        extra_files: A dict to fill with the extra files that were saved with the program.
        **options: Passed to `torch.export.load`.

    Returns:
        The `ExportedProgram`, with the tied tensors and views that `torchferry.export.save` recorded.

    Raises:
        DamagedCheckpointError: The file is empty, cut short, altered, or not a zip archive.
        UnsupportedCheckpointError: It is not an exported program, or this torch or torchferry cannot read it.
        CheckpointIOError: It cannot be read; a `CheckpointNotFoundError` if it is missing.
        DeviceError: `device` is absent or does not work.
        UnsupportedError: torch is older than 2.9.

    Examples:
        >>> import torch, torchferry as ferry
        >>> program = ferry.export.export(torch.nn.ReLU(), (torch.ones(2),))
        >>> ferry.export.save(program, "relu.pt2")
        >>> ferry.export.load("relu.pt2", device="cpu").module()(torch.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """
    programs.require_export()
    target = None if device is None else devices.resolve(device)
    found = {_NOTES: ""}
    with (
        explaining("load", f),
        open(f, "rb") if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f) as file,
    ):
        start = file.tell()
        _verify(file)
        file.seek(start)
        with _absent_devices_as_cpu() as absent:
            try:
                program = torch.export.load(file, extra_files=found, **options)
            except Exception as error:
                if _torch.is_out_of_memory(error):
                    raise
                raise with_cure(
                    UnsupportedCheckpointError,
                    f"torch {torch.__version__} cannot read the program in it ({type(error).__name__}: {error})",
                    "Use the torch that wrote it, and import any library whose operators or classes it uses",
                ) from error
        notes = json.loads(found.pop(_NOTES) or "{}")
        if notes.get("version", 0) > FORMAT_VERSION:
            raise with_cure(
                UnsupportedCheckpointError, f"it has format version {notes['version']}", "Upgrade torchferry"
            )
    if extra_files is not None:
        extra_files.update(found)
    for node in programs.all_nodes(program):
        if node.args and isinstance(node.args[0], str) and node.args[0] in absent:  # an autocast region
            node.args = ("cpu", *node.args[1:])
    inputs = programs.lifted_inputs(program)
    for position in notes.get("inputs_on_cpu", ()):
        moving.keep_on_cpu(inputs[position][1])
    _restore_aliasing(program, notes.get("groups", []))
    return moving.move_program(program, target or _if_present(notes.get("device") or moving.home_of(program)) or _CPU)


def _if_present(device: devices.DeviceLike) -> torch.device | None:
    try:
        return devices.resolve(device)
    except DeviceError:
        return None


class _ErrorDeferringFile(io.RawIOBase):
    """Wraps a file, and keeps a failed write's error in `failure`: torch's writer can abort if a write raises."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.failure: BaseException | None = None

    def writable(self) -> bool:
        return True

    seekable = writable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        # torch rewinds a file when it is done, ready for loading.
        return self._file.seek(offset, whence) if self.failure is None and self._file.seekable() else 0

    def write(self, data: Any) -> int:
        try:
            if self.failure is None:
                self._file.write(data)
        except BaseException as error:
            self.failure = error
        return len(data)


def _verify(file: IO[bytes]) -> None:
    """Verify the zip's checksums, which torch writes but never checks."""
    start = file.read(9)
    file.seek(-len(start), os.SEEK_CUR)
    if start[:2] == b"\x80\x02" or start[4:] == b"\0\0\0\0{":  # torch's format before 1.6, or safetensors
        raise _not_a_program()
    try:
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
            has_checksums = any(info.CRC for info in archive.infolist())
            damaged = archive.testzip() if has_checksums else None
    except MemoryError:
        raise
    except Exception as error:  # each part of a zip has errors of its own
        raise DamagedCheckpointError(f"it is empty, cut short, or not an exported program ({error})") from None
    if damaged:
        raise DamagedCheckpointError(f"the checksum of its {damaged} is wrong")
    if not any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in names):
        raise _not_a_program()


def _not_a_program() -> UnsupportedCheckpointError:
    return with_cure(
        UnsupportedCheckpointError, "it is not an exported program", "Open a checkpoint with torchferry.load"
    )


@contextlib.contextmanager
def _absent_devices_as_cpu() -> Iterator[set[str]]:
    """Make torch's loader use the CPU in place of absent devices. Yields the device types that were replaced."""
    from torch._export.serde import serialize
    from torch.export.pt2_archive import _package

    absent: set[str] = set()
    present = {device.type for device in devices.available()} | {"meta"}

    def here(device: Any) -> Any:
        kind = torch.device(device).type
        if kind not in present:
            absent.add(kind)
        return device if kind in present else type(device)("cpu")

    read_device, restore = serialize.deserialize_device, torch.serialization.default_restore_location
    with contextlib.ExitStack() as patched:
        for module in (serialize, _package):
            if hasattr(module, "deserialize_device"):
                patched.enter_context(mock.patch.object(module, "deserialize_device", lambda d: here(read_device(d))))
        patched.enter_context(
            mock.patch.object(
                torch.serialization, "default_restore_location", lambda data, tag: restore(data, here(tag))
            )
        )
        yield absent


def _give_regions_a_result(program: ExportedProgram) -> None:
    """Add a result to each no_grad or autocast region that only writes to a buffer. torch cannot load one without."""
    for module in reversed(list(programs.graph_modules(program))):
        for node in list(module.graph.nodes):
            if not getattr(node.target, "__name__", "").startswith("wrap_with_"):
                continue
            body = next(getattr(module, str(n.target)) for n in node.all_input_nodes if n.op == "get_attr")
            output = body.graph.output_node()
            if not output.args[0]:
                result = next(n for n in reversed(body.graph.nodes) if isinstance(n.meta.get("val"), torch.Tensor))
                output.args, node.meta["val"] = ((result,),), (result.meta["val"],)
                with module.graph.inserting_after(node):
                    item = module.graph.call_function(operator.getitem, (node, 0))
                    item.meta = {**node.meta, "val": result.meta["val"]}
    programs.recompile(program)


def _describe_aliasing(program: ExportedProgram) -> list[dict[str, Any]]:
    state = programs.state(program)
    names: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names.setdefault(id(tensor), []).append(name)
    groups = []
    for group in aliasing.alias_groups(state.values()):
        if len(group) > 1:
            size = _torch.untyped_storage(group[0]).nbytes()
            views = [[names[id(v)], v.storage_offset(), v.stride(), v.is_conj(), v.is_neg()] for v in group]
            groups.append({"bytes": size, "views": views})
        elif len(names[id(group[0])]) > 1:
            groups.append({"same": names[id(group[0])]})
    return groups


def _copy_unsavable_views(program: ExportedProgram) -> None:
    """Copy conj and neg views, and views under a second type. torch would save them with wrong values."""
    copies = {}
    originals = list(programs.state(program).values())
    for group in aliasing.alias_groups(originals):
        for view in group:
            if aliasing.is_dense(view) and (view.is_conj() or view.is_neg() or view.dtype is not group[0].dtype):
                copies[id(view)] = view.detach().resolve_conj().resolve_neg().clone()
    programs.replace_state(program, programs.with_roles(originals, copies))


def _restore_aliasing(program: ExportedProgram, groups: list[dict[str, Any]]) -> None:
    state = programs.state(program)
    # Detach buffers: torch may load one with an autograd history, depending on what shares its storage.
    replacements = {id(t): t.detach() for t in state.values() if not isinstance(t, torch.nn.Parameter)}
    for group in groups:
        if same := [state[name] for name in group.get("same", ())]:
            replacements.update(dict.fromkeys(map(id, same), replacements.get(id(same[0]), same[0])))
        data = torch.zeros(group.get("bytes", 0), dtype=torch.uint8, device=_CPU)
        for names, offset, stride, conj, neg in group.get("views", ()):
            loaded = replacements.get(id(state[names[0]]), state[names[0]])
            view = aliasing.view_in(data, loaded.dtype, loaded.shape, aliasing.Placement(offset, stride), conj, neg)
            aliasing.write_through(view, loaded.detach())
            replacements.update(dict.fromkeys((id(state[name]) for name in names), tensors.restore_role(loaded, view)))
    programs.replace_state(program, replacements)
