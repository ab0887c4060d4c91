"""Real training libraries, under the runner and on the simulated Mac."""

import pytest

pytest.importorskip("lightning")
pytest.importorskip("transformers")

SCRIPT = """
    import sys, torch, accelerate, lightning, transformers
    gpu = torch.cuda.is_available()
    def is_placed(device):
        return torch.UntypedStorage(device=device).device.type == sys.argv[1] and gpu <= (device.type == "cuda")
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    model = transformers.AutoModelForCausalLM.from_pretrained("tiny", device_map="cuda" if gpu else None)
    rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
    arguments = transformers.TrainingArguments(
        "out", max_steps=12, learning_rate=0.05, report_to=[], save_strategy="no",
        tf32=gpu or None, bf16=gpu and torch.cuda.is_bf16_supported()
    )
    assert transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss < 2.8
    assert is_placed(model.device)

    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(mixed_precision="fp16" if gpu else "no")
    line = torch.nn.Linear(1, 1)
    line, optimizer = accelerator.prepare(line, torch.optim.SGD(line.parameters(), lr=0.1))
    for _ in range(30):
        optimizer.zero_grad()
        accelerator.backward(loss := (line(torch.ones(1, device=accelerator.device)) - 3).square().sum())
        optimizer.step()
    assert loss < 0.01 and is_placed(loss.device)

    class Fit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = torch.nn.Linear(1, 1)
        def training_step(self, batch):
            assert is_placed(batch.device)
            return (self.line(batch) - 3).square().mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    options = {"accelerator": "gpu", "devices": [0], "precision": "16-mixed"} if gpu else {}
    fit = Fit()
    lightning.Trainer(max_steps=30, logger=False, **options).fit(fit, torch.utils.data.DataLoader(torch.ones(30, 1)))
    assert abs(fit.line(torch.ones(1)).item() - 3) < 0.1
    """


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("command", "device"),
    [
        (["run", "--device", "cpu"], "cpu"),
        pytest.param(["run", "--simulate"], "mps", marks=pytest.mark.mps),
        pytest.param(["simulate"], "mps", marks=pytest.mark.mps),
    ],
    ids=["run", "run on mps", "simulate"],
)
def test_transformers_accelerate_and_lightning_train(shell, command, device):
    shell.ferry(*command, shell.write(SCRIPT), device)


@pytest.mark.simulator
def test_an_accelerate_that_refuses_float16_on_mps_gets_its_scaler(shell):
    """The installed release is made to refuse as 1.6 does."""
    script = """
        import accelerate, torch
        torch.amp.is_autocast_available = lambda kind: kind != "mps"
        accelerator = accelerate.Accelerator(mixed_precision="fp16")
        model = accelerator.prepare(torch.nn.Linear(1, 1))
        assert accelerator.native_amp and accelerator.scaler.get_scale() == 2**16
        assert model.weight.device == torch.ones(1, device=accelerator.device).device == torch.device("cuda", 0)
        """
    pytest.importorskip("accelerate")
    shell.run(script, "--simulate")


DEVICE_MAPS = """
    import sys, torch, accelerate, diffusers, transformers
    def is_placed(device):
        return torch.UntypedStorage(device=device).device.type == sys.argv[1] and device.type == "cuda"
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=1, n_positions=8)
    plain = transformers.GPT2LMHeadModel(config).eval()
    plain.save_pretrained("tiny")
    ids = torch.arange(8)[None]
    offloaded = {"transformer.h.1": "cpu", "transformer.h.0": 1, "lm_head": 0}
    offloaded |= {f"transformer.{name}": 0 for name in ("wte", "wpe", "drop", "ln_f")}
    for options in (
        {"device_map": "auto"},
        {"device_map": "auto", "max_memory": {0: "1GB", 1: "1GB", "cpu": "1GB"}},
        {"device_map": {"": 0}},
        {"device_map": offloaded},
    ):
        model = transformers.GPT2LMHeadModel.from_pretrained("tiny", **options)
        assert is_placed(model.device)
        torch.testing.assert_close(model(ids.cuda()).logits.cpu(), plain(ids).logits)

    line = torch.nn.Sequential(torch.nn.Linear(2, 2))
    assert set(accelerate.infer_auto_device_map(line).values()) == {0}
    accelerate.Accelerator().save_model(line, "line")
    for options in ({"device_map": "auto", "max_memory": {0: "1GB"}}, {"device_map": {"": "cuda:0"}}):
        with accelerate.init_empty_weights():
            empty = torch.nn.Sequential(torch.nn.Linear(2, 2))
        loaded = accelerate.load_checkpoint_and_dispatch(empty, "line", **options)
        assert is_placed(loaded[0].weight.device) and loaded[0].weight.cpu().equal(line[0].weight)
        assert "cpu" not in loaded.hf_device_map.values()  # which would mean offloaded

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    diffusers.DDPMPipeline(diffusers.UNet2DModel(8, **blocks), diffusers.DDPMScheduler()).save_pretrained("pipe")
    diffusers.AutoencoderKL().save_pretrained("coder")
    coder = diffusers.AutoencoderKL.from_pretrained("coder", device_map="auto", max_memory={0: "1GB"})
    assert is_placed(coder.device)
    for options in ({"device_map": "cuda"}, {"device_map": "balanced", "max_memory": {0: "1GB"}}):
        assert is_placed(diffusers.DDPMPipeline.from_pretrained("pipe", **options).unet.device)
    """


@pytest.mark.parametrize(
    ("flags", "device"), [(["--device", "cpu"], "cpu"), pytest.param(["--simulate"], "mps", marks=pytest.mark.mps)]
)
def test_device_maps_name_gpus(shell, flags, device):
    pytest.importorskip("diffusers")
    shell.ferry("run", *flags, shell.write(DEVICE_MAPS), device)


@pytest.mark.simulator
def test_the_cpu_of_a_mac_is_kept_to_while_it_is_chosen(shell):
    script = """
        import accelerate, lightning, torch, torchferry, transformers

        def chosen(**options):
            arguments = transformers.TrainingArguments("out", report_to=[], **options)
            return arguments.device, accelerate.PartialState().device

        def lightnings(**options):
            return lightning.Trainer(logger=False, **options).strategy.root_device, lightning.Fabric(**options).device

        def types():
            asked = torch.backends.mps.is_available(), torch.mps.is_available()
            asked += (transformers.utils.is_torch_mps_available(),)
            real = {torch.UntypedStorage(device=device).device.type for device in chosen() + lightnings()}
            return real | {"mps" if yes else "cpu" for yes in asked}

        assert types() == {"mps"}
        with torchferry.activate("cpu"):
            assert types() == {"cpu"}
            assert all(device.type == "cuda" for device in chosen() + lightnings())
            assert not any(device.type == "cuda" for device in chosen(use_cpu=True) + lightnings(accelerator="cpu"))
            branch = torch.compile(lambda x: x + torch.backends.mps.is_available(), backend="eager", fullgraph=True)
            assert branch(torch.zeros(())) == 0
            with torchferry.activate("mps"):
                assert types() == {"mps"}
        assert types() == {"mps"}

        torchferry.activate("cpu", gpus=2, strict=True)
        arguments = transformers.TrainingArguments("out", report_to=[], max_steps=1, save_strategy="no")
        config = transformers.GPT2Config(vocab_size=4, n_embd=4, n_layer=1, n_head=1)
        model, parts = transformers.GPT2LMHeadModel(config), []
        model.lm_head.register_forward_hook(lambda layer, inputs, out: parts.append((len(out), out.device.index)))
        transformers.Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}] * 16).train()
        assert parts == [(8, 0), (8, 1)]
        """
    shell.ferry("simulate", shell.write(script))
