"""What the simulated Mac costs against the CPU, and what the fixes cost on top."""

import os
import tempfile
from functools import partial
from pathlib import Path

from measuring import compare, finish, python, report, seconds

with tempfile.TemporaryDirectory() as folder:
    (script := Path(folder, "script.py")).write_text("import torch")
    fresh = {**os.environ, "TORCHFERRY_CACHE": folder}

    def time_simulated_start():
        return seconds(lambda: python("-m", "torchferry", "simulate", script, env=fresh))

    report("first start, with the build", time_simulated_start(), 60, " s")
    times = compare(7, plain=lambda: seconds(lambda: python(script)), ours=time_simulated_start)
    report("warm start added to `import torch`", times["ours"] - times["plain"], 0.5, " s")

from torchferry import simulator

simulator.enable()

import torch  # noqa: E402

from torchferry import activate, fixes  # noqa: E402


def step_timer(device):
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True).to(device)
    optimizer, x = torch.optim.AdamW(layer.parameters()), torch.randn(8, 64, 256, device=device)

    def step():
        optimizer.zero_grad()
        layer(x).square().mean().backward()
        optimizer.step()

    return lambda: seconds(step, 5)


def add_timer(device):
    x = torch.ones(8, device=device)
    return lambda: seconds(lambda: x + x, 20_000)


def with_fixes():
    with fixes.apply():
        return on_mps()


on_mps = step_timer("mps")
times = compare(30, cpu=step_timer("cpu"), mps=on_mps, fixed=with_fixes)
report("transformer layer's step, simulated / CPU", times["mps"] / times["cpu"], 1.3)
report("transformer layer's step, with fixes / without", times["fixed"] / times["mps"], 1.05)
times = compare(15, cpu=add_timer("cpu"), mps=add_timer("mps"))
report("time added to an add", (times["mps"] - times["cpu"]) * 1e6, 3, " us")

on_device, device = torch.ones(8, device="mps"), torch.device("mps")
IDLE_MOVES = {
    "to(device)": lambda: on_device.to(device),
    "to('mps')": lambda: on_device.to("mps"),
    "to(dtype)": lambda: on_device.to(torch.float32),
    "to(device, dtype, non_blocking=True)": lambda: on_device.to(device, torch.float32, non_blocking=True),
}


def time_activated(move):
    with activate("mps", quiet=True):
        return seconds(move, 20_000)


for name, move in IDLE_MOVES.items():
    times = compare(15, plain=partial(seconds, move, 20_000), ours=partial(time_activated, move))
    report(f"time added to a {name} that moves nothing", (times["ours"] - times["plain"]) * 1e6, 2, " us")
# Plain torch refuses this one, so its peer is the spelling that it accepts.
times = compare(
    15,
    plain=partial(seconds, IDLE_MOVES["to('mps')"], 20_000),
    ours=lambda: time_activated(lambda: on_device.to("cuda")),
)
report(
    "time added to a to('cuda') that moves nothing, with its finding", (times["ours"] - times["plain"]) * 1e6, 2, " us"
)
finish()
