"""What `torchferry run` costs, against the same code ported to the CPU."""

import tempfile
from pathlib import Path

import torch
from measuring import compare, finish, python, report, seconds

import torchferry as ferry

torch.set_num_threads(1)
x, y = torch.randn(32, 16), torch.randn(32, 1)


def time_step(device):
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x.to(device)), y.to(device)).backward()
        optimizer.step()

    step()
    return seconds(step, 300)


def time_add():
    return seconds(lambda: torch.add(x, x), 20_000)


def redirected(sample):
    with ferry.activate("cpu", quiet=True):
        return sample()


times = compare(40, ported=lambda: time_step("cpu"), ours=lambda: redirected(lambda: time_step("cuda")))
report("tiny training step, redirected / ported", times["ours"] / times["ported"], 1.05)
times = compare(40, ported=time_add, ours=lambda: redirected(time_add))
report("torch.add, which takes no device, redirected / plain", times["ours"] / times["ported"], 1.02)

with tempfile.TemporaryDirectory() as folder:
    (script := Path(folder, "script.py")).write_text("import torch")
    times = compare(
        15,
        plain=lambda: seconds(lambda: python(script)),
        ours=lambda: seconds(lambda: python("-m", "torchferry", "run", script)),
    )
report("start-up added to `import torch`", times["ours"] - times["plain"], 0.15, " s")
finish()
