"""`inspect` and `convert`, in this process unless the test is about the process."""

import argparse
import collections
import contextlib
import io
import json
import os
import pickle
import subprocess
import zipfile

import numpy as np
import pytest
import torch
from test_real_files import sharded
from torch import nn

import torchferry as ferry
from torchferry import cli
from torchferry.cli.columns import width_of


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # also undoes what convert adds

    def run(*arguments, status=0):
        assert cli.main(arguments) == status
        return capsys.readouterr()

    return run


def test_a_report_can_be_captured_in_a_string(tmp_path):
    ferry.save({"größe": torch.ones(2)}, tmp_path / "x.pt")
    with contextlib.redirect_stdout(io.StringIO()) as captured:
        assert cli.main(["inspect", str(tmp_path / "x.pt")]) == 0
    assert "größe" in captured.getvalue()


def test_convert_keeps_safetensors_metadata_or_says_that_it_cannot(command):
    library = pytest.importorskip("safetensors.torch")
    metadata = {"format": "mlx", "ss_network_alpha": "8", "trigger": "é\n\x1b[2J"}
    library.save_file({"w": torch.ones(2)}, "lora.safetensors", metadata)
    for _ in range(2):
        assert command("convert", "lora.safetensors", "lora.safetensors", "--dtype", "fp16").err == ""
    assert library.safe_open("lora.safetensors", "pt").metadata().items() >= metadata.items()
    assert json.loads(command("inspect", "--json", "--verify", "lora.safetensors").out)["metadata"] == metadata
    assert "lacks ss_network_alpha, trigger" in command("convert", "lora.safetensors", "lora.pt").err


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_convert_narrows_weights_but_not_optimizer_state_and_keeps_the_mark(command, tmp_path, dtype):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    (model(torch.ones(2)).sum() * 1e-4).backward()
    optimizer.step()
    moment = optimizer.state[model.weight]["exp_avg_sq"].clone()
    checkpoints = ferry.Checkpoints("run", keep=1, model=model, optimizer=optimizer)
    path = str(checkpoints.save(1))
    assert "optimizer state keeps its type" in command("convert", path, path, "--dtype", dtype).err
    assert ferry.load(path)["state"]["model"]["weight"].dtype is getattr(torch, dtype)
    assert checkpoints.restore() == 1 and torch.equal(optimizer.state[model.weight]["exp_avg_sq"], moment)
    checkpoints.save(2)
    assert os.listdir(tmp_path / "run") == ["step-00000002.pt"]  # only a marked file is pruned


def test_convert_reports_values_that_vanish(command):
    tiny = torch.full((4,), 1e-9)
    ferry.save({"opt.state.0.exp_avg_sq": tiny.clone(), "variances": tiny, "weight": torch.randn(1000)}, "a.pt")
    said = command("convert", "a.pt", "b.pt", "--dtype", "float16").err
    assert said.endswith("underflowed float16 and became zero in variances\n")
    assert torch.equal(ferry.load("b.pt")["opt.state.0.exp_avg_sq"], tiny)


def test_both_commands_take_shards(command, tmp_path):
    state, index = sharded(tmp_path)
    report = json.loads(command("inspect", "--json", "--verify", ".").out)
    assert [row["key"] for row in report["tensors"]] == list(state) and report["integrity"] == "verified"
    assert report["bytes"] == sum(path.stat().st_size for path in tmp_path.iterdir())
    assert "part of the sharded model" in command("convert", ".", "model-00001-of-00002.safetensors", status=2).err
    command("convert", index.name, "whole.pt")
    assert repr(ferry.load("whole.pt")) == repr(state)


@pytest.mark.torch_from(2, 6)
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_inspect_warns_of_exactly_what_torch_load_refuses(command):
    tagged = torch.ones(1)
    tagged.note = 1
    values = [
        *(nn.Linear(1, 1).state_dict(), nn.Linear(1, 1), nn.Parameter(tagged), tagged, torch.eye(2).to_sparse()),
        *({1}, frozenset({1}), b"", b"x", 1j, range(2), torch.Size([1]), torch.float16, torch.__version__),
        *(argparse.Namespace(), np.float64(1), collections.Counter("a"), collections.defaultdict(list), 2**4000),
    ]
    for value, protocol in [*((value, 2) for value in values), (1, 3), (b"x", 3), ([1], 4), ([1], 1), (0.5, 0)]:
        torch.save(value, "x.pt", pickle_protocol=protocol)
        try:
            torch.load("x.pt")
        except pickle.UnpicklingError:
            assert "torch.load refuses it by default" in command("inspect", "x.pt").out, value
        else:
            assert json.loads(command("inspect", "--json", "x.pt").out)["torch_load_problems"] == [], value


@pytest.mark.parametrize("folder, method", [("", zipfile.ZIP_STORED), ("archive/", zipfile.ZIP_BZIP2)])
def test_inspect_warns_of_a_zip_that_torch_cannot_open(command, folder, method):
    ferry.save(torch.ones(1), "x.pt")
    with zipfile.ZipFile("x.pt") as old, zipfile.ZipFile("y.pt", "w", method) as new:
        for name in old.namelist():
            new.writestr(name.replace("archive/", folder), old.read(name))
    with pytest.raises(RuntimeError):
        torch.load("y.pt")
    assert "its zip has" in json.loads(command("inspect", "--json", "y.pt").out)["torch_load_problems"][0]


@pytest.mark.parametrize("width", [40, 80, 100])
def test_inspect_fits_the_terminal(command, monkeypatch, width):
    weight, long = torch.ones(1024, 2), "model.diffusion_model.output_blocks." * 4
    ferry.save({f"{long}q": weight, f"{long}k": weight, "重み" * 40: torch.ones(1), "other" * 30: 1}, "x.pt")
    monkeypatch.setenv("COLUMNS", str(width))
    shown = command("inspect", "x.pt").out
    assert max(map(width_of, shown.splitlines())) <= width and shown.count("float32") == 3
    monkeypatch.delenv("COLUMNS")
    assert f"same as {long}q" in command("inspect", "x.pt").out


def test_a_whole_file_that_inspect_cannot_read_is_not_status_1(command):
    np.save("x.npy", np.ones(1))
    assert "numpy.load" in command("inspect", "x.npy", status=2).err


@pytest.mark.smoke
def test_inspect_survives_a_closed_pipe_and_a_narrow_encoding(shell):
    ferry.save({f"é{n}": torch.ones(1) for n in range(3000)}, shell.folder / "x.pt")
    shell.env["PYTHONIOENCODING"] = "ascii"
    with shell.start("-m", "torchferry", "inspect", "x.pt", stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        first = [process.stdout.readline() for _ in range(3)]
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 0) and "\\xe90" in first[2]
