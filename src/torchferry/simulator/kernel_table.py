"""Which operators a device has kernels for, read from the table that ships in the installed torch."""

from __future__ import annotations

import functools
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torchferry.errors import SimulatorError

# The file is regular enough for patterns, which take a tenth of the time of a YAML parser and need no dependency.
_NAME = re.compile(r"\s*([\w.]+)\(")
_DELEGATE = re.compile(r"^  structured_delegate: ([\w.]+)", re.MULTILINE)
_DISPATCH_KEYS = re.compile(r"^    ([\w, ]+): ", re.MULTILINE)


def table_path() -> Path:
    spec = importlib.util.find_spec("torchgen")
    folder = Path(spec.origin if spec and spec.origin else "torchgen").parent
    path = folder / "packaged/ATen/native/native_functions.yaml"
    if not path.exists():
        raise SimulatorError("this torch lacks torchgen's native_functions.yaml; install torch from an official wheel")
    return path


class Entry(NamedTuple):
    keys: frozenset[str]  # the dispatch keys that it has a kernel for
    checks_devices: bool  # CUDA's generated wrapper compares its tensors' devices
    is_structured: bool


@functools.cache
def entries() -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    delegates: dict[str, str] = {}
    for text in table_path().read_text(encoding="utf-8").split("\n- func:")[1:]:
        name = _NAME.match(text)[1]  # type: ignore[index]
        keys = ",".join(_DISPATCH_KEYS.findall(text)).replace(" ", "").split(",")
        keys += ["CPU", "CUDA"] * ("\n  ufunc_inner_loop:" in text)
        if delegate := _DELEGATE.search(text):
            delegates[name] = delegate[1]
        is_structured = bool(delegate) or "\n  structured: True" in text
        found[name] = Entry(frozenset(keys), "\n  device_check: NoCheck" not in text, is_structured)
    for name, delegate_name in delegates.items():
        inherited = found[delegate_name].keys & {"CPU", "CUDA", "MPS"}
        found[name] = found[name]._replace(keys=found[name].keys | inherited)
    return found


def kernels_for(backend: str) -> Iterator[tuple[str, str]]:
    """Yield each operator with each of its keys for a backend, such as MPS and SparseMPS."""
    return ((name, key) for name, entry in entries().items() for key in sorted(entry.keys) if key.endswith(backend))
