"""Real training libraries, under the runner and on the simulated Mac."""

import pytest

pytest.importorskip("lightning")
pytest.importorskip("transformers")

SCRIPT = """
    import sys, torch, accelerate, lightning, transformers
    expected, gpu = sys.argv[1], torch.cuda.is_available()
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    model = transformers.AutoModelForCausalLM.from_pretrained("tiny", device_map="cuda" if gpu else None)
    rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
    arguments = transformers.TrainingArguments(
        "out", max_steps=12, learning_rate=0.05, report_to=[], save_strategy="no",
        tf32=gpu or None, bf16=gpu and torch.cuda.is_bf16_supported()
    )
    assert transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss < 2.8
    assert model.device.type == expected

    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(mixed_precision="fp16" if gpu else "no")
    line = torch.nn.Linear(1, 1)
    line, optimizer = accelerator.prepare(line, torch.optim.SGD(line.parameters(), lr=0.1))
    for _ in range(30):
        optimizer.zero_grad()
        accelerator.backward(loss := (line(torch.ones(1, device=accelerator.device)) - 3).square().sum())
        optimizer.step()
    assert loss < 0.01 and loss.device.type == expected

    class Fit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = torch.nn.Linear(1, 1)
        def training_step(self, batch):
            assert batch.device.type == expected
            return (self.line(batch) - 3).square().mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    options = {"accelerator": "gpu", "devices": [0], "precision": "16-mixed"} if gpu else {}
    fit = Fit()
    lightning.Trainer(max_steps=30, logger=False, **options).fit(fit, torch.utils.data.DataLoader(torch.ones(30, 1)))
    assert abs(fit.line(torch.ones(1)).item() - 3) < 0.1
    """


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
