"""Saving and loading beside torch and a raw write. Every save ends with fsync; loads read the cache."""

import ctypes
import os
import random
import sys
import tempfile
from pathlib import Path

import torch
from measuring import compare, finish, python, report, seconds

import torchferry as ferry
from torchferry.tensors import named_tensors

# A load's time depends on whether its memory is fresh from the system, as in a new process, or reused. Left to itself,
# glibc gives each peer either by chance. So it is told to keep what is freed, and both cases are measured.
LIBC, M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = ctypes.CDLL(None), -1, -3
LIBC.mallopt(M_TRIM_THRESHOLD, -1)
LIBC.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # its highest: larger tensors always get fresh memory


def gpt2():
    """GPT-2 after one step of AdamW: 1.5 GB."""
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.arange(8)[None]).logits.square().mean().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def layers(count, elements):
    return {f"layer.{n}.weight": torch.randn(elements) for n in range(count)}


def history():
    """A training log of 400,000 numbers."""
    draw = random.Random(0).random
    return {"log": [{"step": n, "loss": draw(), "lr": draw(), "norm": draw()} for n in range(100_000)]}


MODEL_SHAPED = {"save / raw write": 1.15, "verified load / torch.load": 0.8, "the same into reused memory": 0.8}
SHAPES = {
    "GPT-2 with AdamW": (gpt2, MODEL_SHAPED),
    "320 tensors of 1.5 MB": (lambda: layers(320, 390_625), MODEL_SHAPED),
    "10 tensors of 50 MB": (lambda: layers(10, 12_500_000), MODEL_SHAPED),
    "10,000 tiny tensors": (lambda: layers(10_000, 16), {"save / torch.save": 0.8, "verified load / torch.load": 0.5}),
    "400,000 values in records": (history, {"save / torch.save": 1.5}),
    "400,000 values in one list": (lambda: {"losses": torch.rand(400_000).tolist()}, {"save / torch.save": 1.5}),
}

# Linux's count of a fresh process's resident memory, at its highest during one call.
PEAK_MEMORY = """
import re, sys, torch, torchferry
def status(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
def added_by(call):
    open("/proc/self/clear_refs", "w").write("5")
    before, result = status("VmRSS"), call()
    print(status("VmHWM") - before)
    return result
library, path = sys.modules[sys.argv[1]], sys.argv[2]
library.save(torch.ones(1), path + ".copy")
library.load(path + ".copy")
state = added_by(lambda: library.load(path))
added_by(lambda: library.save(state, path + ".copy"))
"""


def write_raw(state, path):
    with open(path, "wb") as file:
        for tensor in {tensor.data_ptr(): tensor for _, tensor in named_tensors(state)}.values():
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


def load_timer(load, path, is_fresh):
    held = []  # so that freeing the result is not timed

    def sample():
        if is_fresh:
            LIBC.malloc_trim(0)
        taken = seconds(lambda: held.append(load(path)))
        held.clear()
        return taken

    return sample


def measure(folder, state, rounds, **more_writers):
    writers = {"torchferry": ferry.save, "torch": torch.save, **more_writers}
    saves = compare(rounds, **{name: save_timer(write, state, folder / name) for name, write in writers.items()})
    return saves, measure_loads(folder, rounds, is_fresh=True)


def measure_loads(folder, rounds, is_fresh):
    loaders = {"torchferry": ferry.load, "torch": torch.load}
    return compare(rounds, **{name: load_timer(load, folder / name, is_fresh) for name, load in loaders.items()})


def report_shape(folder, label, state, targets):
    is_large = "save / raw write" in targets
    saves, loads = measure(folder, state, 11, **({"raw": write_raw} if is_large else {}))
    ratios = {"save / torch.save": saves["torchferry"] / saves["torch"]}
    if is_large:
        ratios["save / raw write"] = saves["torchferry"] / saves["raw"]
    ratios["verified load / torch.load"] = loads["torchferry"] / loads["torch"]
    if is_large:
        loads = measure_loads(folder, 11, is_fresh=False)
        ratios["the same into reused memory"] = loads["torchferry"] / loads["torch"]
    for what, ratio in ratios.items():
        report(f"{label}, {what}", ratio, targets.get(what))
    for library in ("torchferry", "torch"):
        peaks = map(int, python("-c", PEAK_MEMORY, library, folder / library).stdout.split())
        for verb, peak in zip(("load", "save"), peaks, strict=True):
            report(f"{label}, peak memory added by {library}.{verb}", peak / 1e6, unit=" MB")


with tempfile.TemporaryDirectory(dir=".") as name:  # not in /tmp, which may be memory
    for label, (make, targets) in SHAPES.items():
        if all(word in label for word in sys.argv[1:]):
            report_shape(Path(name), label, make(), targets)
    if not sys.argv[1:]:
        many, few = (measure(Path(name), layers(count, 16), 7) for count in (10_000, 1000))
        for verb, large, small in zip(("save", "load"), many, few, strict=True):
            report(f"10,000 tiny tensors, {verb} / a tenth of them", large["torchferry"] / small["torchferry"], 15)
finish()
