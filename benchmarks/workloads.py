"""workloads.py NAME DEVICE [BATCH]: three steps of a model at the size that people train it. Prints a line of JSON.

With `cuda` this is an ordinary CUDA script. With `cpu` it is the port that a person would make, in float32.
"""

import json
import sys
import time

import psutil
import torch
import torch.nn.functional as F
from torch import nn


class Masked(nn.Module):
    """BERT's shape: torch's own encoder layers, with dropout and padded sentences."""

    def __init__(self, words=30522, width=768):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 12, 4 * width, 0.1, "gelu", batch_first=True)
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, 2)
        self.encoder = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)

    def forward(self, tokens):
        return self.head(self.encoder(self.embed(tokens), src_key_padding_mask=tokens % 5 == 0).mean(1))


class Inverted(nn.Module):
    """MobileNetV2's block, whose depthwise convolution is little arithmetic and much memory."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        wide, self.adds = 6 * inputs, stride == 1 and inputs == outputs
        self.body = nn.Sequential(
            *(nn.Conv2d(inputs, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.ReLU6(True)),
            *(nn.Conv2d(wide, wide, 3, stride, 1, groups=wide, bias=False), nn.BatchNorm2d(wide), nn.ReLU6(True)),
            *(nn.Conv2d(wide, outputs, 1, bias=False), nn.BatchNorm2d(outputs)),
        )

    def forward(self, x):
        return x + self.body(x) if self.adds else self.body(x)


def mobile():
    widths, strides = [16, 24, 24, 32, 32, 64, 64, 96, 96, 160, 160, 320], [2, 1, 2, 1, 2, 1, 1, 1, 2, 1, 1]
    blocks = map(Inverted, widths, widths[1:], strides)
    return nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(320, 100))


class Speech(nn.Module):
    """DeepSpeech's shape: convolutions over time, and then recurrent layers that go both ways."""

    def __init__(self, width=384):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(80, width, 11, 2, 5), nn.GELU(), nn.Conv1d(width, width, 11, 1, 5))
        self.gru = nn.GRU(width, width, 3, dropout=0.1, bidirectional=True, batch_first=True)
        self.head = nn.Linear(2 * width, 100)

    def forward(self, x):
        return self.head(self.gru(self.front(x).mT)[0].mean(1))


class Generative(nn.Sequential):
    """A small GPT with dropout, as nanoGPT trains on Shakespeare."""

    def __init__(self, width=384):
        layer = nn.TransformerEncoderLayer(width, 6, 4 * width, 0.2, "gelu", batch_first=True, norm_first=True)
        super().__init__(nn.Embedding(65, width), nn.TransformerEncoder(layer, 6, enable_nested_tensor=False))

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        return self[1](self[0](tokens), mask, is_causal=True)[:, -1]


# Each has its model, its input for a batch size, the usual batch size, and the type of its autocast.
WORKLOADS = {
    "bert": (Masked, lambda batch: torch.randint(30522, (batch, 256)), 16, torch.float16),
    "mobilenet": (mobile, lambda batch: torch.randn(batch, 3, 224, 224), 32, torch.bfloat16),
    "speech": (Speech, lambda batch: torch.randn(batch, 80, 400), 32, None),
    "small-gpt": (Generative, lambda batch: torch.randint(65, (batch, 256)), 32, torch.bfloat16),
}


def peak_mb():
    if sys.platform != "linux":
        return psutil.Process().memory_info().rss >> 20
    with open("/proc/self/status") as status:
        return int(status.read().split("VmHWM:")[1].split()[0]) >> 10


def main(name, device, batch=None):
    build, draw, usual_batch, half = WORKLOADS[name]
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])  # its imports are no part of the model's memory
    idle_mb, is_mixed = peak_mb(), device == "cuda" and half is not None
    torch.manual_seed(0)
    model = build().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    scaler = torch.amp.GradScaler("cuda", init_scale=1024.0, enabled=is_mixed and half is torch.float16)
    x = draw(int(batch or usual_batch))
    y, seconds, losses = torch.randint(2, (len(x),)), [], []
    for _ in range(3):
        started = time.perf_counter()
        with torch.autocast("cuda", half or torch.float16, enabled=is_mixed):
            loss = F.cross_entropy(model(x.to(device)), y.to(device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - started)
    device_mb = torch.cuda.max_memory_allocated() >> 20 if device == "cuda" else None
    figures = {"step_s": min(seconds[1:]), "added_mb": peak_mb() - idle_mb, "device_mb": device_mb, "losses": losses}
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
