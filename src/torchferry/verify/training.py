"""A short training run, written for CUDA, that prints its losses. `doctor --verify` runs it on MPS and on the CPU.

It has what Macs have failed on: float64, attention, a worker with a lambda, a thread, and copies that do not block.
"""

from __future__ import annotations

import json
import queue
import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

STEPS, LENGTH, WIDTH, TOKENS = 8, 384, 32, 50


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.mix = nn.Embedding(TOKENS, WIDTH), nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.norm, self.project, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + (times - times[0]).float().sin()[:, None]
        x = x + F.gelu(self.mix(x.mT).mT)
        query, key, value = self.project(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        return self.head(
            x + F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        )


def train() -> list[float]:
    torch.manual_seed(0)
    model, rows = Model().cuda(), list(torch.randint(TOKENS, (2 * STEPS, LENGTH)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    times = 1.7e9 + torch.arange(LENGTH, dtype=torch.float64, device="cuda")
    loader: Any = torch.utils.data.DataLoader
    batches = iter(loader(rows, 2, num_workers=1, collate_fn=lambda items: torch.stack(items)))
    ready: queue.Queue[torch.Tensor] = queue.Queue(2)

    def prefetch() -> None:
        for batch in batches:
            ready.put(batch.cuda(non_blocking=True))

    (thread := threading.Thread(target=prefetch, daemon=True)).start()
    losses = torch.zeros(STEPS)
    for step in range(STEPS):
        tokens = ready.get()
        loss = F.cross_entropy(model(tokens, times).flatten(0, 1), tokens.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses[step].copy_(loss.detach(), non_blocking=True)
    thread.join()
    return losses.tolist()


if __name__ == "__main__":
    print(json.dumps(train()))
