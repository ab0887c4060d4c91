"""Small real models, trained as CUDA scripts train them. It prints each step's loss, and the first and last weights.

All randomness is the host's, since a GPU's own numbers may differ.
"""

import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

# Of each step's loss. Rounding differences grow from step to step, and faster in 16 bits.
TOLERANCES = {"llama": 1e-2, "gpt2": 1e-4, "convolutional": 1e-3, "recurrent": 1e-4}


def tokens():
    return TensorDataset((torch.randint(16, (32, 1)) + torch.arange(12)) % 16)


def language_model(kind, config, dtype=None):
    model = kind(config).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scaler = torch.amp.GradScaler("cuda", 1024, enabled=dtype is torch.float16)

    def step(ids):
        with torch.autocast(model.device.type, dtype, enabled=dtype is not None):
            loss = model(ids.to(model.device), labels=ids.to(model.device)).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_([p for p in model.parameters() if p.device == torch.device("cuda:0")], 0.5)
        scaler.step(optimizer)
        scaler.update()
        return loss

    return model, tokens(), step


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return language_model(LlamaForCausalLM, LlamaConfig(vocab_size=16, **sizes), torch.float16)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = GPT2Config(vocab_size=16, n_embd=32, n_layer=2, n_head=2, n_positions=12, **no_dropout)
    return language_model(GPT2LMHeadModel, config)


def convolutional():
    blocks = [layer for n in (1, 8) for layer in (nn.Conv2d(n, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU())]
    model = nn.DataParallel(nn.Sequential(*blocks, nn.Flatten(), nn.Linear(128, 4))).cuda()
    optimizer, labels = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9), torch.arange(32) % 4

    def step(images, labels):
        images = images.cuda(non_blocking=True).div_(255) + 0.05 * torch.randn(images.shape).cuda()
        (loss := F.cross_entropy(model(images), labels.cuda())).backward()
        optimizer.step()
        return loss

    return model, TensorDataset(255 * torch.rand(4, 1, 8, 8)[labels], labels), step


def recurrent():
    model = nn.ModuleList([nn.Embedding(16, 16), nn.LSTM(16, 32, 2, batch_first=True), nn.Linear(32, 16)])
    model[:2].cuda(), model[2].cuda(1)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)

    def step(ids):
        hidden, _ = model[1](model[0](ids[:, :-1].cuda()))
        (loss := F.cross_entropy(model[2](hidden.cuda(1)).transpose(1, 2), ids[:, 1:].cuda(1))).backward()
        optimizer.step()
        return loss

    return model, tokens(), step


def train(make):
    torch.manual_seed(0)
    model, data, step = make()
    start, losses = [value.cpu() for value in model.state_dict().values()], []
    for _ in range(5):
        for batch in DataLoader(data, 8, shuffle=True, pin_memory=True):
            model.zero_grad()
            losses.append(step(*batch).item())
    ends = {"start": start, "end": model.state_dict().values()}
    weights = {end: [n for t in ends[end] if t.is_floating_point() for n in t.flatten().tolist()] for end in ends}
    return {"losses": losses, **weights}


if __name__ == "__main__":
    print(json.dumps({name: train(globals()[name]) for name in TOLERANCES}))
