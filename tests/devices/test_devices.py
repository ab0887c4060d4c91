import json
import os
import types

import pytest
import torch

import torchferry as ferry
from torchferry import devices
from torchferry.errors import DeviceError


def test_auto_is_the_best_working_device_and_equals_its_tensors(monkeypatch):
    monkeypatch.delenv("TORCHFERRY_DEVICE", raising=False)
    best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    assert ferry.device().type == best and ferry.device() == torch.ones(1, device=best).device


def test_the_environment_decides_auto_but_not_an_explicit_request(monkeypatch):
    monkeypatch.setenv("TORCHFERRY_DEVICE", "CPU")
    assert ferry.device() == torch.device("cpu")
    monkeypatch.setenv("TORCHFERRY_DEVICE", "toaster")
    assert ferry.device("cpu") == torch.device("cpu")
    with pytest.raises(DeviceError, match="toaster.*TORCHFERRY_DEVICE"):
        ferry.device()


@pytest.mark.parametrize("request_", ["cuda:99", "xpu:99", "gpu", ""])
def test_an_absent_device_lists_what_is_here(request_):
    with pytest.raises(DeviceError, match="This machine has: .*cpu"):
        ferry.device(request_)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a device that is absent")
def test_a_device_that_is_reported_but_does_not_work_is_passed_over(monkeypatch):
    monkeypatch.setattr(devices.BACKENDS["cuda"], "count", lambda: 1)
    assert ferry.device().type != "cuda"


@pytest.mark.parametrize(
    ("count", "current", "environment", "expected"),
    [
        (4, 0, {}, 0),
        (4, 0, {"LOCAL_RANK": "2", "SLURM_LOCALID": "1"}, 2),
        (4, 0, {"SLURM_LOCALID": "3", "TORCHFERRY_DEVICE": "cuda"}, 3),
        (4, 0, {"OMPI_COMM_WORLD_LOCAL_RANK": "5"}, 1),
        (4, 0, {"LOCAL_RANK": "-1"}, 0),
        (4, 3, {"LOCAL_RANK": "1"}, 3),
        (4, 0, {"LOCAL_RANK": "1", "TORCHFERRY_DEVICE": "cuda:2"}, 2),
        (1, 0, {"LOCAL_RANK": "1"}, 0),
    ],
)
def test_each_rank_gets_its_own_gpu(monkeypatch, count, current, environment, expected):
    gpus = types.SimpleNamespace(is_initialized=lambda: True, current_device=lambda: current)
    monkeypatch.setattr(type(devices.BACKENDS["cuda"]), "module", gpus, raising=False)
    monkeypatch.setattr(devices.BACKENDS["cuda"], "count", lambda: count)
    monkeypatch.setattr(devices, "_allocate_on", torch.device)
    monkeypatch.setattr(os, "environ", environment)
    assert ferry.device() == torch.device("cuda", expected)


def test_capabilities_agree_with_the_device(torchferry_device):
    try:
        torch.ones(1, dtype=torch.float64, device=torchferry_device)
    except TypeError:
        assert not ferry.capabilities(torchferry_device).float64
    else:
        assert ferry.capabilities(torchferry_device).float64


@pytest.mark.smoke
def test_doctor_lists_devices_and_fixes(shell):
    report = json.loads(shell.ferry("doctor", "--json").stdout)
    assert report["torch"] == torch.__version__ and report["devices"][-1]["capabilities"]["float64"]
    assert all(fix["why"].startswith("for torch") for fix in report["fixes"])
    assert "save-requires-grad" in shell.ferry("doctor").stdout


@pytest.mark.smoke
def test_importing_changes_nothing(shell):
    script = shell.write("""
        import os, pickle, random, sys, warnings
        import numpy, torch

        def snapshot():
            values = {
                "environment": dict(os.environ),
                "sys.meta_path": sys.meta_path[:],
                "sys.path": sys.path[:],
                "sys.excepthook": sys.excepthook,
                "os._exit": os._exit,
                "warnings.filters": warnings.filters[:],
                "Python's RNG": random.getstate(),
                "numpy's RNG": pickle.dumps(numpy.random.get_state()),
                "torch's RNG": torch.get_rng_state().tolist(),
            }
            # By identity, since a wrapper compares equal to what it wraps. Holding each value keeps its id unique.
            for owner in (torch, torch.cuda, torch.Tensor, torch.nn.Module):
                values.update({f"{owner.__name__}.{name}": (id(value), [value]) for name, value in vars(owner).items()})
            return values

        assert "torchferry" not in sys.modules
        os.environ.clear()  # inherited from pytest, which has imported torchferry already
        before = snapshot()
        import torchferry
        for name in dir(torchferry):
            value = getattr(torchferry, name)
            for inner in getattr(value, "__all__", ()):
                getattr(value, inner)
        after = snapshot()
        # Importing one of torch's submodules adds it to torch's namespace, which is no change of behaviour.
        added = [name for name in after if name not in before and name not in sys.modules]
        changed = [name for name in before if name not in after or after[name] != before[name]]
        assert added + changed == [], added + changed
        """)
    shell.python(script)


def test_importing_and_help_need_no_torch(shell):
    for command in (["-c", "import torchferry"], ["-m", "torchferry", "run", "--help"]):
        lines = shell.python("-X", "importtime", *command).stderr.splitlines()
        imported = {line.rpartition("|")[2].strip() for line in lines}
        assert "torchferry" in imported and "torch" not in imported
