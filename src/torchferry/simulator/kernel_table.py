"""Which operators a Mac has kernels for, read from the table that ships in the installed torch."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path

from torchferry.errors import SimulatorError

# The file is regular enough for patterns, which take a tenth of the time of a YAML parser and need no dependency.
_NAME = re.compile(r"\s*([\w.]+)\(")
_DELEGATE = re.compile(r"^  structured_delegate: ([\w.]+)", re.MULTILINE)
_DISPATCH_KEYS = re.compile(r"^    ([\w, ]+): ", re.MULTILINE)


def table_path() -> Path:
    spec = importlib.util.find_spec("torchgen")
    path = (
        Path(spec.origin if spec and spec.origin else "torchgen").parent / "packaged/ATen/native/native_functions.yaml"
    )
    if not path.exists():
        raise SimulatorError("this torch lacks torchgen's native_functions.yaml; install torch from an official wheel")
    return path


def mps_kernels() -> Iterator[tuple[str, str]]:
    """Each operator with each of the keys MPS, SparseMPS and SparseCsrMPS that it has a kernel for."""
    keys: dict[str, set[str]] = {}
    delegates: dict[str, str] = {}
    for entry in table_path().read_text(encoding="utf-8").split("\n- func:")[1:]:
        name = _NAME.match(entry)[1]  # type: ignore[index]
        listed = ",".join(_DISPATCH_KEYS.findall(entry)).replace(" ", "").split(",")
        keys[name] = {key for key in listed if key.endswith("MPS")}
        if delegate := _DELEGATE.search(entry):
            delegates[name] = delegate[1]
    for name, delegate_name in delegates.items():
        keys[name] |= keys[delegate_name] & {"MPS"}
    return ((name, key) for name, found in keys.items() for key in sorted(found))
