import json
import re
import string
import subprocess
import time

import numpy as np
import pytest
import torch
from host import ROOT

import torchferry as ferry

EXAMPLES = ROOT / "examples"


@pytest.mark.smoke
@pytest.mark.torch_from(2, 3)
def test_the_demo_learns(shell):
    said = shell.ferry("run", EXAMPLES / "cuda_training.py").stdout
    assert float(re.search(r"accuracy ([\d.]+)%", said)[1]) > 95


def tiny_pipeline(folder):
    diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    letters = [*string.ascii_lowercase, "-"]
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: number for number, word in enumerate(words)}
    text = transformers.CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=24,
        bos_token_id=len(words) - 2,
        eos_token_id=len(words) - 1,
    )
    pipeline = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer(vocabulary, [], model_max_length=24),
        unet=diffusers.UNet2DConditionModel(
            sample_size=4,
            block_out_channels=(8,),
            down_block_types=("CrossAttnDownBlock2D",),
            up_block_types=("CrossAttnUpBlock2D",),
            layers_per_block=1,
            norm_num_groups=4,
            cross_attention_dim=16,
        ),
        scheduler=diffusers.DDPMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.save_pretrained(folder)
    return pipeline


@torch.no_grad()
def fixed_noise_loss(pipeline, image, word):
    latents = pipeline.vae.encode(torch.from_numpy(image).permute(2, 0, 1)[None] / 127.5 - 1).latent_dist.mean
    noise = torch.randn(256, 4, 4, 4, generator=torch.Generator().manual_seed(0))
    times = torch.linspace(0, 999, 256).long()
    noisy = pipeline.scheduler.add_noise(latents * pipeline.vae.config.scaling_factor, noise, times)
    text = pipeline.encode_prompt(f"a photo of {word}", "cpu", 256, False)[0]
    return (pipeline.unet(noisy, times, text).sample - noise).square().mean().item()


@pytest.mark.mps
def test_textual_inversion_survives_a_kill_and_a_change_of_device(shell):
    pipeline = tiny_pipeline(shell.folder / "model")
    image = np.random.default_rng(0).integers(0, 255, (4, 4, 3), dtype=np.uint8)
    (shell.folder / "images").mkdir()
    pytest.importorskip("PIL.Image").fromarray(image).save(shell.folder / "images/one.png")
    program = [EXAMPLES / "textual_inversion.py", "model", "images"]
    options = ["--like", "x", "--batch-size", "8", "--save-every", "5"]

    on_mac = ["-m", "torchferry", "simulate", *program, "zq.pt", *options, "--precision", "fp16"]
    first = shell.start(*on_mac, stderr=subprocess.PIPE)
    while first.poll() is None and not (shell.folder / "zq.pt").exists():
        time.sleep(0.05)
    first.kill()
    assert "zq on mps:0" in first.communicate()[1]
    stopped_at = max(int(path.stem[5:]) for path in (shell.folder / "zq-checkpoints").glob("step-*.pt"))
    resumed = shell.python(*program, "zq.pt", *options, "--steps", "120", "--device", "cpu")
    assert 0 < stopped_at < 120 and f"| {stopped_at}/120" in resumed.stderr
    shell.python(*program, "zq.safetensors", *options, "--steps", "120", "--token", "zr")

    embedding = torch.load(shell.folder / "zq.pt")
    assert embedding["string_to_token"] == {"*": 265} and (embedding["name"], embedding["step"]) == ("zq", 120)
    assert embedding["sd_checkpoint_name"] == "model" and embedding["string_to_param"]["*"].shape == (1, 16)
    before = pipeline.text_encoder.get_input_embeddings().weight.clone()
    pipeline.load_textual_inversion([str(shell.folder / "zq.pt"), str(shell.folder / "zq.safetensors")])
    after = pipeline.text_encoder.get_input_embeddings().weight
    assert torch.equal(after[:-2], before) and torch.equal(after[-2], after[-1])
    assert torch.equal(after[-1:], ferry.load(shell.folder / "zq.safetensors")["zr"])
    assert fixed_noise_loss(pipeline, image, "zq") < fixed_noise_loss(pipeline, image, "x")


@pytest.mark.mps
def test_fine_tuning_runs_on_the_cpu_and_on_mps_and_is_checked(shell):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.ByT5Tokenizer()
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=32, n_layer=1, n_head=2, n_positions=16)
    for part in (tokenizer, transformers.GPT2LMHeadModel(config)):
        part.save_pretrained(shell.folder / "tiny")
    program = [
        EXAMPLES / "finetune_gpt2.py",
        shell.write("the cat sat. " * 9, "text"),
        "--model",
        "tiny",
        "--length",
        "16",
    ]
    for target in (["--device", "cpu"], ["--simulate"]):
        losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", shell.ferry("run", *target, *program).stdout)]
        assert losses[-1] < losses[0] - 0.1
    report = json.loads(shell.ferry("check", "--steps", "2", "--format", "json", *program, status=1).stdout)
    assert {"Module.cuda", "torch.autocast", "GradScaler"} <= {finding["operator"] for finding in report["findings"]}
    assert report["stopped_after"] == 2 and not report["cut_short"]
