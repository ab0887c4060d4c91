"""Mixed-precision training as it is written for an NVIDIA GPU. Plain Python fails on any other machine."""

import torch
from torch import nn

torch.manual_seed(0)
points = torch.randn(2048, 2, dtype=torch.float64)
inside = (points.norm(dim=1) < 1.2).long()
points, inside = points.cuda().float(), inside.cuda()

model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 2)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scaler = torch.amp.GradScaler("cuda")

for step in range(1, 201):
    with torch.autocast("cuda", dtype=torch.float16):
        loss = nn.functional.cross_entropy(model(points), inside)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

torch.cuda.synchronize()
print(f"accuracy {(model(points).argmax(1) == inside).float().mean():.1%}")
