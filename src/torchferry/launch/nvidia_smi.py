"""Stands in for nvidia-smi, with which shell scripts count GPUs. The first argument is how many there are."""

from __future__ import annotations

import os
import sys

_NAME = "torchferry stand-in"


def answer(count: int, arguments: list[str]) -> list[str]:
    text = " ".join(arguments).replace("--query-gpu ", "--query-gpu=")
    if "--query-compute-apps" in text:  # a script may wait until this lists no process
        return [] if "noheader" in text else ["pid"]
    fields = text.partition("--query-gpu=")[2].partition(" --")[0].replace(",", " ").split()
    if not fields:
        return [f"GPU {index}: {_NAME} (UUID: GPU-{index})" for index in range(count)]
    unit, mebibytes = (
        "" if "nounits" in text else " MiB",
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20,
    )
    known = {"name": _NAME, "gpu_name": _NAME, "count": count, "compute_cap": "8.0", "memory.used": f"0{unit}"}
    known |= dict.fromkeys(("memory.total", "memory.free"), f"{mebibytes}{unit}")
    rows = [[{**known, "index": index}.get(field, "[N/A]") for field in fields] for index in range(count)]
    return [", ".join(map(str, row)) for row in ([] if "noheader" in text else [fields]) + rows]


if __name__ == "__main__":
    sys.stdout.writelines(f"{line}\n" for line in answer(int(sys.argv[1]), sys.argv[2:]))
