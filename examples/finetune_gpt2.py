"""Fine-tune a language model on a text file. It is written for CUDA and knows nothing of torchferry.

torchferry run examples/finetune_gpt2.py my_text.txt
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--output", default="finetuned")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--length", type=int, default=64, help="tokens in each sample")
args = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8-sig"), verbose=False).input_ids)
if len(tokens) < args.length:
    parser.error(f"{args.text} has {len(tokens)} tokens; use a longer text or a smaller --length")
samples = tokens.unfold(0, args.length, 1)

model = AutoModelForCausalLM.from_pretrained(args.model).cuda().train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
scaler = torch.amp.GradScaler("cuda")

for step in range(1, args.steps + 1):
    batch = samples[torch.randint(len(samples), (args.batch_size,))].pin_memory().cuda(non_blocking=True)
    with torch.autocast("cuda", dtype=torch.float16):
        loss = model(batch, labels=batch).loss
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(f"step {step}: loss {loss.item():.3f}, {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")

model.save_pretrained(args.output)
tokenizer.save_pretrained(args.output)
