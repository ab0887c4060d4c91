"""A model that is split over several files, as transformers and diffusers save large ones, and its folder."""

from __future__ import annotations

import glob
import json
import os
import re
from pathlib import PurePosixPath

from torchferry._files.explaining import with_cure
from torchferry.checkpoint.formats import other_formats
from torchferry.checkpoint.formats.other_formats import unsupported
from torchferry.checkpoint.formats.torch_format import Contents
from torchferry.checkpoint.pickling.allowlist import require
from torchferry.errors import DamagedCheckpointError, TorchferryWarning, UnsupportedCheckpointError
from torchferry.findings import callsite
from torchferry.tensors import nests

_INDEX = re.compile(r".*\.index(\.\w+)?\.json")
_SHARD = re.compile(r"-\d{5}-of-\d{5}")


def is_index(start: bytes, name: str) -> bool:
    """Return whether a file that starts with these bytes is an index of shards."""
    # The name is not enough: the file may be empty, a Git LFS pointer or an error page.
    if _INDEX.fullmatch(name):
        return b"{" in start[:16]
    return re.match(rb'(?s)\W{0,8}\{\s*".*weight_map"', start) is not None and start[4:8] != bytes(4)


def files_by_key(index: bytes, name: str) -> dict[str, str]:
    """Parse an index, and return the path of the shard that holds each key."""
    try:
        parsed = json.loads(index)
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpointError(f"it is an index of shards that is cut short or malformed ({error})") from None
    if not isinstance(parsed, dict) or "weight_map" not in parsed:
        raise unsupported("JSON with no weight_map, so not an index of shards", "Name the file that holds the weights")
    if not name:
        raise unsupported("an index of shards, whose folder is not known", "Pass its path")
    weight_map = parsed["weight_map"]
    require(isinstance(weight_map, dict) and all(isinstance(file, str) for file in weight_map.values()), "weight_map")
    for file in set(weight_map.values()):
        if os.path.isabs(file) or ".." in PurePosixPath(file.replace("\\", "/")).parts or "\0" in file:
            problem = f"it names a shard outside its own folder, {file!r}"
            raise with_cure(UnsupportedCheckpointError, problem, "Put the shards beside the index")
    return {key: os.path.join(os.path.dirname(name), file) for key, file in weight_map.items()}


def joined(index: str, files: dict[str, str], parts: dict[str, Contents]) -> Contents:
    """Join the shards into one dict, in the index's order. Keys that the index leaves out come last."""
    held = {file: part.obj if isinstance(part.obj, dict) else {} for file, part in parts.items()}
    if missing := tuple(key for key, file in files.items() if key not in held[file]):
        problem = f"its shards lack {nests.name_some(missing)}, so they and the index are from different saves"
        raise DamagedCheckpointError(problem, keys=missing)
    obj = {key: held[file][key] for key, file in files.items()}
    obj.update({key: value for shard in held.values() for key, value in shard.items() if key not in files})
    return Contents(
        obj,
        "sharded " + " and ".join(dict.fromkeys(part.format for part in parts.values())),
        {},
        all(part.has_checksums for part in parts.values()),
        [name for part in parts.values() for name in part.names],
        metadata={key: value for part in parts.values() for key, value in part.metadata.items()},
        files=[index, *parts],
    )


def model_in(folder: str) -> str:
    """Return the path of a folder's one index or file of weights. Warn of the other state that the folder holds."""
    everything = sorted(os.listdir(folder))
    if ".metadata" in everything or any(name.endswith(".distcp") for name in everything):
        raise unsupported("a distributed checkpoint", other_formats.DISTRIBUTED)
    if any(re.fullmatch(r"rank-0\.pt|step-\d{8,}(\.pt)?", name) for name in everything):
        raise unsupported("a folder that torchferry.Checkpoints wrote", "Open the run with Checkpoints(...).restore()")
    if {"data.pkl", "data"} <= set(everything):
        raise unsupported("an unpacked torch checkpoint", other_formats.REPACK)
    if "model_index.json" in everything:
        raise unsupported("a diffusers pipeline", "Name the folder of one of its models, such as `unet`")
    visible = [name for name in everything if not name.startswith(".")]  # macOS copies leave `._name` files
    whole = [name for name in visible if name.endswith(other_formats.CHECKPOINT_SUFFIXES) and not _SHARD.search(name)]
    indexes = list(filter(_INDEX.fullmatch, visible))
    models = (
        [name for name in (*indexes, *whole) if ".safetensors" in name]
        or indexes + [name for name in whole if name.endswith("_model.bin")]
        or [name for name in whole if len(whole) == 1 and not any(map(_SHARD.search, visible))]
    )
    if len(models) != 1:
        found = nests.name_some(models or visible) or "nothing"
        if not models and any(map(_SHARD.search, visible)):
            raise unsupported("a folder of shards without their index", "Copy the `.index.json` file there too")
        raise unsupported(f"a folder with {len(models) or 'no'} models: it holds {found}", "Name the file to load")
    below = [
        name for name in sorted(glob.glob("*/*", root_dir=folder)) if name.endswith(other_formats.CHECKPOINT_SUFFIXES)
    ]
    if others := [name for name in (*indexes, *whole, *below) if name != models[0]]:
        message = f"only {models[0]} was read from {folder}, which also holds {nests.name_some(others)}"
        callsite.warn(message, TorchferryWarning)
    return os.path.join(folder, models[0])
