"""A replayed CUDA graph's time against the same training step run eagerly, on the CPU and on the simulated Mac."""

import sys

from measuring import compare, finish, python, report, seconds

TARGET = 1.2


def models():
    from torch import nn

    def perceptron(width, activation):
        return nn.Sequential(nn.Linear(width, width), activation, nn.Linear(width, width), nn.Linear(width, 10))

    blocks = [layer for _ in range(3) for layer in (nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU())]
    encoders = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)]
    return {  # the model, its input's shape, and the steps in one sample
        "tiny perceptron": (perceptron(16, nn.Tanh()), (8, 16), 100),
        "tiny perceptron with dropout": (perceptron(16, nn.Dropout()), (8, 16), 100),
        "wide perceptron": (perceptron(1024, nn.ReLU()), (32, 1024), 10),
        "convolutional": (nn.Sequential(*blocks, nn.Flatten(), nn.Linear(16 * 26 * 26, 10)), (16, 16, 32, 32), 2),
        "transformer": (nn.Sequential(*encoders, nn.Flatten(), nn.Linear(64 * 128, 10)), (8, 64, 128), 2),
    }


def ratio(model, shape, repeats, kind):
    """`kind` is an optimizer's name, or "callables" for `make_graphed_callables` with SGD outside the graphs."""
    import copy

    import torch

    model = copy.deepcopy(model).cuda()
    x, y = torch.randn(shape, device="cuda"), torch.randint(10, shape[:1], device="cuda")

    def stepper(model):
        if kind == "Adam":
            optimizer = torch.optim.Adam(model.parameters(), lr=1e-6, capturable=True)
        else:
            optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

        def step():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

        step()
        return step

    eager, twin = stepper(model), copy.deepcopy(model)
    if kind == "callables":
        graphed = stepper(torch.cuda.make_graphed_callables(twin, (x,)))
    else:
        step, graph = stepper(twin), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        graphed = graph.replay
    times = compare(15, eager=lambda: seconds(eager, repeats), graphed=lambda: seconds(graphed, repeats))
    return times["graphed"] / times["eager"]


if sys.argv[1:] == ["--measure"]:
    for name, setting in models().items():
        for kind in ("SGD", "Adam", "callables"):
            print(f"{name}, {kind}={ratio(*setting, kind)}")
else:
    for device, flags in {"CPU": ["--device", "cpu"], "simulated Mac": ["--simulate"]}.items():
        lines = python("-m", "torchferry", "run", "--quiet", *flags, __file__, "--measure").stdout.splitlines()
        ratios = {name: float(value) for name, value in (line.split("=") for line in lines)}
        for name, value in ratios.items():
            report(f"{device}, {name}", value, TARGET)
        print(f"{device}: best {min(ratios.values()):.2f}x, worst {max(ratios.values()):.2f}x")
    finish()
