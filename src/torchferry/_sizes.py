"""Sizes of memory, as users write them and as torch prints them."""

from __future__ import annotations

import os
import re


def parse_size(size: str | int, error: type[Exception] = ValueError) -> int:
    """Return the bytes in a size such as "16GB". Units are binary, as on the boxes of Macs and GPUs."""
    match = re.fullmatch(
        r"(\d+(?:\.\d+)?) *(B|([KMGT])(?:I?B)?)", f"{size}B" if isinstance(size, int) else size.strip().upper()
    )
    count = int(float(match[1]) * 1024 ** ("KMGT".index(match[3]) + 1 if match[3] else 0)) if match else 0
    if not 0 < count < 2**60:
        raise error(f"{size!r} is not a memory size; write it with a unit, as 16GB or 512MB")
    return count


def size_text(count: float) -> str:
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count > 1024**power:
            return f"{count / 1024**power:.2f} {unit}"
    return f"{count} bytes"


def read_at_most(path: str, limit: int = 2**26) -> bytes:
    """Return a file's content. Raise ValueError if it has more than `limit` bytes."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > limit or len(content := file.read(limit + 1)) > limit:
            raise ValueError(f"it is larger than {size_text(limit)}")
    return content
