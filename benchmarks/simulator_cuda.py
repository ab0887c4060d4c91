"""What the simulated GPU costs against the CPU."""

from measuring import compare, finish, report, seconds

from torchferry import simulator

simulator.enable(device="cuda")

import torch  # noqa: E402

# Batch, length, width, heads and dropout, and how many rounds to time.
LAYERS = {
    "the simulated Mac's benchmark": (8, 64, 256, 4, 0.1, 30),
    "BERT's, 128 tokens": (4, 128, 768, 12, 0.1, 7),
    "GPT-2's, 1,024 tokens": (1, 1024, 768, 12, 0.1, 5),
    "GPT-2's, without dropout": (1, 1024, 768, 12, 0.0, 5),
    "a unit test's": (2, 8, 32, 2, 0.1, 100),
}


def step_timer(device, batch, length, width, heads, dropout):
    layer = torch.nn.TransformerEncoderLayer(width, heads, 4 * width, dropout, batch_first=True).to(device)
    optimizer, x = torch.optim.AdamW(layer.parameters()), torch.randn(batch, length, width, device=device)

    def step():
        optimizer.zero_grad()
        layer(x).square().mean().backward()
        optimizer.step()

    return lambda: seconds(step, 2)


for name, (*shape, rounds) in LAYERS.items():
    times = compare(rounds, cpu=step_timer("cpu", *shape), cuda=step_timer("cuda", *shape))
    report(f"transformer layer's step, simulated GPU / CPU, {name}", times["cuda"] / times["cpu"], 1.3)
finish()
