"""Teach Stable Diffusion 1.x or 2.x a new word from a folder of images, on any device.

    python examples/textual_inversion.py MODEL IMAGES my-word.pt

Run the same command again to resume, on this device or another. A `.pt` output has the Stable Diffusion web UI's
layout and a `.safetensors` one has diffusers'. Needs diffusers, transformers, pillow and tqdm.
It has run only on a tiny pipeline with random weights, and never on Stable Diffusion's own.
"""

import argparse
import hashlib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from PIL import Image, ImageOps
from tqdm import tqdm
from transformers import CLIPTextModel, CLIPTokenizer

import torchferry as ferry

PROMPTS = ("a photo of {}", "a picture of {}", "a close-up photo of {}", "a rendering of {}")
WEB_UI_PLACEHOLDER = 265  # CLIP's token for "*", which the web UI expects in every embedding


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a model id, or a folder in diffusers' layout")
    parser.add_argument("images", type=Path, help="a folder of images")
    parser.add_argument("output", type=Path, help="WORD.pt or WORD.safetensors")
    parser.add_argument("--token", help="the new word (default: the output's name)")
    parser.add_argument("--like", default="object", help="an existing word to start from")
    parser.add_argument("--vectors", type=int, default=1)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--checkpoints", type=Path, help="default: WORD-checkpoints beside the output")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto", choices=("auto", "fp32", "bf16", "fp16"))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.output.suffix not in (".pt", ".safetensors"):
        parser.error("the output's name must end in .pt or .safetensors")
    if min(args.vectors, args.steps, args.batch_size, args.save_every) < 1:
        parser.error("--vectors, --steps, --batch-size and --save-every must be at least 1")
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    files = [path for path in args.images.glob("*") if path.suffix.lower() in suffixes]
    args.files = sorted(path for path in files if not path.name.startswith("."))
    if not args.files:
        parser.error(f"there are no images in {args.images}")
    args.token = args.token or args.output.stem
    args.checkpoints = args.checkpoints or args.output.with_name(f"{args.output.stem}-checkpoints")
    return args


class NewWord(torch.nn.Module):
    """The vectors being learned. They stand beside the frozen table, so no other row can change."""

    def __init__(self, table, first_id, start):
        super().__init__()
        self.first_id = first_id
        self.vectors = torch.nn.Parameter(start.clone())
        table.register_forward_pre_hook(self.hide_new_ids)
        table.register_forward_hook(self.fill_in)

    def hide_new_ids(self, table, inputs):
        self.ids = inputs[0]
        return self.ids.clamp(max=table.num_embeddings - 1)

    def fill_in(self, table, inputs, rows):
        learned = F.embedding((self.ids - self.first_id).clamp(min=0), self.vectors)
        return torch.where((self.ids >= self.first_id)[..., None], learned.to(rows.dtype), rows)


@torch.no_grad()
def encode_images(model, files, latent_size, device):
    """Each image's latent mean and deviation. In float32, because this encoder overflows float16."""
    vae = ferry.to(AutoencoderKL.from_pretrained(model, subfolder="vae"), device)
    size = latent_size * 2 ** (len(vae.config.block_out_channels) - 1)
    encoded = []
    for path in files:
        image = ImageOps.fit(ImageOps.exif_transpose(Image.open(path)).convert("RGB"), (size, size))
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
        latent = vae.encode(ferry.to(pixels, device)).latent_dist
        encoded.append(torch.cat([latent.mean, latent.std]) * vae.config.scaling_factor)
    return torch.stack(encoded).unbind(1)


def write_embedding(args, vectors, step, table):
    if args.output.suffix == ".safetensors":
        ferry.save({args.token: vectors.detach()}, args.output)
        return
    embedding = {
        "string_to_token": {"*": WEB_UI_PLACEHOLDER},
        "string_to_param": {"*": vectors.detach()},
        "name": args.token,
        "step": step,
        "sd_checkpoint": hashlib.sha256(ferry.to_numpy(table.weight).tobytes()).hexdigest()[:10],
        "sd_checkpoint_name": Path(args.model).name,
    }
    ferry.save(embedding, args.output)


def main():
    args = parse_arguments()
    device = ferry.device(args.device)
    torch.manual_seed(args.seed)

    tokenizer = CLIPTokenizer.from_pretrained(args.model, subfolder="tokenizer")
    scheduler = DDPMScheduler.from_pretrained(args.model, subfolder="scheduler")
    text_encoder = CLIPTextModel.from_pretrained(args.model, subfolder="text_encoder").float().requires_grad_(False)
    unet = UNet2DConditionModel.from_pretrained(args.model, subfolder="unet").requires_grad_(False)

    first_id, table = len(tokenizer), text_encoder.get_input_embeddings()
    tokens = [args.token, *(f"{args.token}_{n}" for n in range(1, args.vectors))]
    tokenizer.add_tokens(tokens)
    if len(tokenizer) != first_id + len(tokens):
        raise SystemExit(f"the model already knows {args.token!r}; choose another word with --token")
    start = table.weight[tokenizer.encode(args.like, add_special_tokens=False)].mean(0)
    word = NewWord(table, first_id, start.repeat(args.vectors, 1))
    texts = [prompt.format(" ".join(tokens)) for prompt in PROMPTS]
    prompts = tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt").input_ids

    text_encoder, unet, word, prompts = ferry.to((text_encoder, unet, word, prompts), device)
    means, deviations = encode_images(args.model, args.files, unet.config.sample_size, device)
    optimizer, scaler = torch.optim.AdamW(word.parameters(), lr=args.lr), ferry.GradScaler()
    checkpoints = ferry.Checkpoints(args.checkpoints, keep=2, word=word, optimizer=optimizer, scaler=scaler)
    args.output.parent.mkdir(parents=True, exist_ok=True)

    done = checkpoints.restore()
    progress = tqdm(range(done + 1, args.steps + 1), desc=f"{args.token} on {device}", initial=done, total=args.steps)
    for done in progress:
        chosen = torch.randint(len(means), (args.batch_size,), device=device)
        latents = means[chosen] + deviations[chosen] * torch.randn_like(means[chosen])
        noise = torch.randn_like(latents)
        times = torch.randint(scheduler.config.num_train_timesteps, (args.batch_size,), device=device)
        predicts_noise = scheduler.config.prediction_type == "epsilon"
        target = noise if predicts_noise else scheduler.get_velocity(latents, noise, times)
        with ferry.autocast(device, args.precision):
            text = text_encoder(prompts[torch.randint(len(prompts), (args.batch_size,), device=device)])[0]
            prediction = unet(scheduler.add_noise(latents, noise, times), times, text).sample
        loss = F.mse_loss(prediction.float(), target)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        progress.set_postfix(loss=f"{loss.item():.4f}", refresh=False)
        if done % args.save_every == 0 or done == args.steps:
            checkpoints.save(done)
            write_embedding(args, word.vectors, done, table)
    write_embedding(args, word.vectors, done, table)  # also when there was nothing left to train
    print(f"wrote {args.output} at step {done}")


if __name__ == "__main__":
    main()
