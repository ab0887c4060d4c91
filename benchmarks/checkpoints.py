"""Saving and loading beside torch, safetensors and a raw write. Every save ends with fsync; loads read the cache."""

import os
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from measuring import compare, finish, python, report, seconds

import torchferry as ferry

PEAK_MEMORY = """
import re, sys, torch, torchferry
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
# Column slices, each of which has to be packed on its way to the file.
state = {n: torch.ones(2500, 5000)[:, :2000] for n in range(10)}
torchferry.save([torch.ones(4, 4000)[:, 0]], sys.argv[1])
before = peak()
torchferry.save(state, sys.argv[1])
print((peak() - before) / state[0].untyped_storage().nbytes())
"""


def write_raw(state, path):
    with open(path, "wb") as file:
        for tensor in state.values():
            file.write(tensor.numpy().data)


def save_timer(write, state, path):
    def save():
        write(state, path)
        with open(path, "rb") as file:
            os.fsync(file.fileno())

    def sample():
        path.unlink(missing_ok=True)
        os.sync()
        return seconds(save)

    return sample


def measure(folder, tensors, elements, rounds):
    state = {f"layer.{n}.weight": torch.randn(elements) for n in range(tensors)}
    writers = {"ours": ferry.save, "torch": torch.save, "safetensors": safetensors.torch.save_file, "raw": write_raw}
    saves = compare(rounds, **{name: save_timer(write, state, folder / name) for name, write in writers.items()})
    loads = compare(
        rounds,
        ours=lambda: seconds(lambda: ferry.load(folder / "ours")),
        torch=lambda: seconds(lambda: torch.load(folder / "torch")),
    )
    return saves, loads


with tempfile.TemporaryDirectory(dir=".") as name:  # not in /tmp, which may be memory
    folder = Path(name)
    for label, tensors, elements, targets in (
        ("500 MB", 10, 12_500_000, (0.8, 1.15, 1.0)),
        ("10,000 tiny tensors", 10_000, 16, (0.8, None, 0.5)),
    ):
        saves, loads = measure(folder, tensors, elements, 11)
        report(f"{label}, save / torch.save", saves["ours"] / saves["torch"], targets[0])
        report(f"{label}, save / raw write", saves["ours"] / saves["raw"], targets[1])
        report(f"{label}, save / safetensors", saves["ours"] / saves["safetensors"])
        report(f"{label}, verified load / torch.load", loads["ours"] / loads["torch"], targets[2])
        small_saves, small_loads = measure(folder, tensors // 10, elements, 7)
        report(f"{label}, save / a tenth of it", saves["ours"] / small_saves["ours"], 15)
        report(f"{label}, load / a tenth of it", loads["ours"] / small_loads["ours"], 15)
    report("extra memory of a save / largest storage", float(python("-c", PEAK_MEMORY, folder / "peak").stdout), 1.0)
finish()
