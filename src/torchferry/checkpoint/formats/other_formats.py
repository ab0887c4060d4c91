"""Saying what a file is when it is no checkpoint that we read, and what opens it."""

from __future__ import annotations

import os
import re
import tarfile

from torchferry._files.explaining import with_cure
from torchferry.errors import CheckpointError, DamagedCheckpointError, UnsupportedCheckpointError
from torchferry.tensors import nests

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".pkl", ".pth.tar", ".distcp")

_UNPACK = "Unpack it first"
DISTRIBUTED = (
    "Load the folder with torch.distributed.checkpoint.load, or join it with "
    "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER OUT.pt`"
)
REPACK = "Name the file that it was unpacked from, or zip the folder again"
_PICKLE = re.compile(rb"\x80[\x02-\x05]|\([dl]p[01]\n|[]}]q[\x00\x01]|c(copy_reg|collections)\n")
_BY_MAGIC = {
    b"\x1f\x8b": ("a gzip archive", _UNPACK),
    b"BZh": ("a bzip2 archive", _UNPACK),
    b"\xfd7zXZ\x00": ("an xz archive", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("a Zstandard archive", _UNPACK),
    b"\x04\x22\x4d\x18": ("an LZ4 archive", _UNPACK),
    b"7z\xbc\xaf\x27\x1c": ("a 7-Zip archive", _UNPACK),
    b"Rar!\x1a\x07": ("a RAR archive", _UNPACK),
    b"PK\x05\x06": ("a zip archive with nothing in it", "Name a checkpoint"),
    b"\x93NUMPY": ("a numpy array", "Open it with numpy.load"),
    b"\x89HDF\r\n": ("an HDF5 file", "Open it with h5py or Keras"),
    b"L119547037146038801333356L": ("a torch checkpoint in an old pickle protocol", "Open it with torch.load"),
    b"GGUF": ("a GGUF model", "Open it with llama.cpp or the gguf package"),
}
# Formats that have no magic number.
_BY_SUFFIX = {
    ".onnx": ("an ONNX model", "Open it with onnx.load"),
    ".msgpack": ("a MessagePack file", "Open Flax's weights with flax.serialization"),
    ".pb": ("a protocol buffer", "Open it with TensorFlow"),
    ".tflite": ("a LiteRT model", "Open it with LiteRT"),
    ".pte": ("an ExecuTorch program", "Open it with ExecuTorch"),
    ".mlmodel": ("a Core ML model", "Open it with coremltools"),
    ".joblib": ("a joblib file", "If you trust it, open it with joblib.load"),
}


def unsupported(what: str, cure: str) -> UnsupportedCheckpointError:
    return with_cure(UnsupportedCheckpointError, f"it is {what}", cure)


def refuse_part_of_distributed(name: str) -> None:
    """Raise if `name` is one file of a torch.distributed checkpoint."""
    # A `.distcp` file is a run of torch's zips, so it could pass for the last of them.
    if name.endswith(".distcp") or os.path.basename(name) == ".metadata":
        raise unsupported("one file of a distributed checkpoint", DISTRIBUTED)


def _is_tar(start: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(start, "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


def error_for(start: bytes, name: str) -> CheckpointError:
    """Return the error for a file that starts with these bytes and is in no format that we read."""
    text = start.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not start:
        return DamagedCheckpointError("it is empty")
    if text.startswith(b"version https://git-lfs"):
        return with_cure(DamagedCheckpointError, "it is a Git LFS pointer, not the file itself", "Run `git lfs pull`")
    if _is_tar(start):
        return unsupported("a tar archive", _UNPACK)
    if text.startswith(b"<"):
        problem = "it is an HTML page, as a failed download saves"
        return with_cure(DamagedCheckpointError, problem, "Use the file's direct link")
    for magic, description in _BY_MAGIC.items():
        if start.startswith(magic):
            return unsupported(*description)
    suffix = os.path.splitext(name)[1].lower()
    if suffix in _BY_SUFFIX:
        return unsupported(*_BY_SUFFIX[suffix])
    if os.path.basename(name) == "data.pkl" and os.path.isdir(name.removesuffix(".pkl")):
        return unsupported("one file of an unpacked torch checkpoint", REPACK)
    if _PICKLE.match(start) and (len(start) > 16 or start.endswith(b".")):
        return unsupported("a plain pickle, not a torch checkpoint", "If you trust it, open it with pickle.load")
    # Under a checkpoint's name, text is what a server sent in its place.
    is_text = all(byte >= 32 or byte in b"\t\r\n" for byte in start)
    if is_text and suffix and not name.lower().endswith(CHECKPOINT_SUFFIXES):
        return unsupported("a text file, not a checkpoint", "Name the file that holds the weights, or its folder")
    return DamagedCheckpointError("it is not a torch or safetensors checkpoint, or its start is damaged")


def error_for_zip(names: list[str]) -> CheckpointError:
    """Return the error for an undamaged zip that is not one torch checkpoint."""
    last_parts = {name.rpartition("/")[2] for name in names}
    if {"constants.pkl", "data.pkl"} <= last_parts:
        return unsupported("a TorchScript program", "Open it with torch.jit.load")
    if last_parts & {"archive_format", "serialized_exported_program.json"}:
        return unsupported("an exported program", "Open it with torchferry.export.load")
    if "extern_modules" in last_parts:
        return unsupported("a torch.package archive", "Open it with torch.package.PackageImporter")
    if "model.weights.h5" in last_parts:
        return unsupported("a Keras model", "Open it with keras.saving.load_model")
    if names and all(name.endswith(".npy") for name in names):
        return unsupported("an archive of numpy arrays", "Open it with numpy.load")
    shown = [name for name in names if name.endswith(CHECKPOINT_SUFFIXES)] or names
    return unsupported(f"a zip archive, not one checkpoint: it holds {nests.name_some(shown, most=4)}", _UNPACK)
