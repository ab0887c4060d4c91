"""Files that released versions wrote. They must open in every later one, so never regenerate them."""

import pytest
import torch
from host import ROOT

import torchferry as ferry

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("name", ["v1.pt", "v1.safetensors"])
def test_version_1_files(name):
    state = ferry.load(STORED / name)
    state["row"].zero_()
    state["z"].mul_(2)
    assert state["a"] is state["b"] and state["a"].tolist() == [[0, 1, 2], [0, 0, 0]] and state["a"].requires_grad
    assert state["conj"].resolve_conj().tolist() == [2 - 4j, -6j] and state["step"] == 7


def test_plain_torch_of_any_release_opens_version_1():
    assert torch.load(STORED / "v1.pt")["conj"].tolist() == [1 - 2j, -3j]


def test_version_1_run():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    assert ferry.Checkpoints(STORED / "v1-run", model=model, optimizer=optimizer).restore() == 1
    assert model.weight[0].tolist() == pytest.approx([0.999, 0.999]) and optimizer.state[model.weight]["step"] == 1


def test_runs_of_two_ranks_in_one_process():
    """`rank_checkpoints.py` restores them on two."""
    ferry.Checkpoints(
        STORED / "v1-ranks", model=(old := torch.nn.Linear(2, 1, bias=False)), noise=torch.Generator()
    ).restore()
    with pytest.warns(ferry.errors.TorchferryWarning, match="also holds 'stage'"):
        ferry.Checkpoints(
            STORED / "v2-ranks", model=(new := torch.nn.Linear(512, 1, bias=False)), noise=torch.Generator()
        ).restore()
    assert old.weight.tolist() == [[3] * 2] and new.weight.tolist() == [[3] * 512]


@pytest.mark.torch_from(2, 13)  # the torch that wrote it
def test_version_1_program():
    """Its forward adds 1 to `counts`, then returns `x * tail * gain + tied`. `tail` is `counts[2:]`."""
    program = ferry.export.load(STORED / "v1.pt2")
    state = {**program.state_dict, **program.constants}
    assert state["gain"] is state["tied"] and state["gain"].tolist() == [2, 3] and state["gain"].requires_grad
    run = program.module()
    assert [run(torch.ones(2)).tolist() for _ in range(2)] == [[4, 6], [6, 9]]
    state["counts"].copy_(torch.arange(4))
    assert state["tail"].tolist() == [2, 3]
