"""What we add to a safetensors file's metadata: nesting, aliasing and checksums. docs/checkpoints.md describes it."""

from __future__ import annotations

import collections
import json
from typing import Any

from torchferry.checkpoint.disk.checksums import crc32

FORMAT_VERSION = 1

CONTAINERS = {"dict": dict, "OrderedDict": collections.OrderedDict, "list": list, "tuple": tuple}
LARGEST_HEADER = 100_000_000  # the safetensors library's own limit
LAYOUT, CHECKSUM = "torchferry", "checksum_by_ferry"


def max_storage_bytes(data_bytes: int) -> int:
    """Return the size limit for shared storages. Their gaps are not stored, so a small file could claim any size."""
    return 64 * data_bytes + 4096


def header_checksum(layout: str, header: dict[str, Any]) -> str:
    described = {key: [entry["dtype"], entry["shape"]] for key, entry in header.items() if key != "__metadata__"}
    return f"{crc32(json.dumps([layout, described], sort_keys=True).encode()):08x}"
