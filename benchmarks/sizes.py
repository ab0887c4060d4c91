"""Steps at real sizes under `run`: time against a port's and against the arithmetic, memory against a GPU's."""

import json
import statistics
from pathlib import Path

import torch
import workloads
from measuring import finish, python, report, seconds
from torch.utils.flop_counter import FlopCounterMode

SCRIPT, RUN = Path(workloads.__file__), ("-m", "torchferry", "run", "--device=cpu")


def measure(*command):
    return json.loads(python(*command).stdout.splitlines()[-1])


def arithmetic_of(name):
    """Return the operations of a step's products and convolutions, with attention counted as if it had no mask."""
    build, draw, batch, _ = workloads.WORKLOADS[name]
    with FlopCounterMode(display=False) as counter:
        build()(draw(2))
    return 3 * counter.get_total_flops() * batch / 2  # torch's count of a backward pass ignores a convolution's groups


square = torch.randn(2048, 2048)
rate = 2 * 2048**3 / min(seconds(lambda: square @ square) for _ in range(10))
print(f"torch's float32 `mm` reaches {rate / 1e9:.0f} GFLOP/s")
times = []
for name in workloads.WORKLOADS:
    port, ours = measure(SCRIPT, name, "cpu"), measure(*RUN, SCRIPT, name, "cuda")
    gpu = measure("-m", "torchferry", "simulate", "--device=cuda", SCRIPT, name, "cuda")
    times.append(ours["step_s"] / port["step_s"])
    report(f"{name}, time / the port's {port['step_s']:.1f} s", times[-1], 1.0)
    report(f"{name}, arithmetic at that rate / the port's time", arithmetic_of(name) / rate / port["step_s"])
    report(f"{name}, memory / the GPU's {gpu['device_mb']} MB", ours["added_mb"] / gpu["device_mb"], 1.25)
report("mean time / the port's", statistics.geometric_mean(times), 0.8)

capped, free = (measure(*RUN, *cap, SCRIPT, "small-gpt", "cuda", "128") for cap in (["--memory=2000MB"], []))
assert capped["losses"] == free["losses"]
report(f"a batch of {free['added_mb']} MB within 2,000 MB, memory / the budget", capped["added_mb"] / 2000, 1.0)
report("the same, time / a free run's", capped["step_s"] / free["step_s"], 1.3)
finish()
