"""What `torchferry run` costs, against the same code ported to the CPU."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from measuring import compare, finish, python, report, seconds
from torch import nn

import torchferry as ferry

THREADS = torch.get_num_threads()
torch.set_num_threads(1)
x, y = torch.randn(32, 16), torch.randn(32, 1)


def time_step(device, kind=torch.optim.AdamW):
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1)).to(device)
    optimizer = kind(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x.to(device)), y.to(device)).backward()
        optimizer.step()

    step()
    return seconds(step, 300)


def time_call(device, function):
    on_device = x.to(device)
    return seconds(lambda: function(on_device), 5000)


def redirected(sample, **options):
    with ferry.activate("cpu", quiet=True, **options):
        return sample()


def against_a_port(rounds, sample):
    times = compare(rounds, ported=partial(sample, "cpu"), ours=partial(redirected, partial(sample, "cuda")))
    return times["ours"], times["ported"]


for kind, target in ((torch.optim.AdamW, 1.15), (torch.optim.SGD, None)):
    ours, ported = against_a_port(30, partial(time_step, kind=kind))
    report(f"tiny training step with {kind.__name__}, redirected / ported", ours / ported, target)
for name, function in {"an add": lambda t: t + t, "a dropout": nn.functional.dropout}.items():
    ours, ported = against_a_port(20, partial(time_call, function=function))
    report(f"time added to {name}", 1e6 * (ours - ported), unit=" µs")


def step_timer(make_model, shape, dtype, device="cuda"):
    model, batch = make_model().to(device, dtype), torch.randn(shape).to(device, dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        model(batch).float().square().mean().backward()
        optimizer.step()

    step()
    return seconds(step, 2)


def transformer_layer(width):
    return nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)


def convolution_block(channels):
    def layers():
        return nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels), nn.ReLU()

    return nn.Sequential(*layers(), *layers())


BLOCKS = {
    "transformer layer of width 768, 4 x 256 tokens": (partial(transformer_layer, 768), (4, 256, 768)),
    "transformer layer of width 256, 8 x 64 tokens": (partial(transformer_layer, 256), (8, 64, 256)),
    "transformer layer of width 768, 1 x 32 tokens": (partial(transformer_layer, 768), (1, 32, 768)),
    "convolution block of 64 channels, 32 x 32 x 32": (partial(convolution_block, 64), (32, 64, 32, 32)),
    "convolution block of 256 channels, 8 x 14 x 14": (partial(convolution_block, 256), (8, 256, 14, 14)),
}
TYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16")}
torch.set_num_threads(THREADS)
print(ferry.capabilities("cpu"))
for name, block in BLOCKS.items():
    ours, ported = against_a_port(40, partial(step_timer, *block, torch.float32))
    report(f"{name}, redirected / ported", ours / ported, 1.05)
    times = compare(7, **{kind: partial(redirected, partial(step_timer, *block, TYPES[kind])) for kind in TYPES})
    for kind in ("float16", "bfloat16"):
        report(f"{name}, {kind} / float32", times[kind] / times["float32"], 2)

with tempfile.TemporaryDirectory() as folder:
    (script := Path(folder, "script.py")).write_text("import torch")
    times = compare(
        15,
        plain=lambda: seconds(lambda: python(script)),
        ours=lambda: seconds(lambda: python("-m", "torchferry", "run", script)),
    )
report("start-up added to `import torch`", times["ours"] - times["plain"], 0.15, " s")
finish()
