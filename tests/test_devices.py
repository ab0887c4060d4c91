import json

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


def test_capabilities_agree_with_the_device(torchferry_device):
    try:
        torch.ones(1, dtype=torch.float64, device=torchferry_device)
    except TypeError:
        assert not ferry.capabilities(torchferry_device).float64
    else:
        assert ferry.capabilities(torchferry_device).float64


def test_doctor_lists_devices_and_fixes(shell):
    report = json.loads(shell.ferry("doctor", "--json").stdout)
    assert report["torch"] == torch.__version__ and report["devices"][-1]["capabilities"]["float64"]
    assert all(fix["why"].startswith("for torch") for fix in report["fixes"])
    assert "save-requires-grad" in shell.ferry("doctor").stdout


def test_importing_changes_nothing_and_help_needs_no_torch(shell):
    shell.python(
        shell.write("""
        import os, sys, torchferry
        from torchferry import cli
        try:
            cli.main(["run", "--help"])
        except SystemExit:
            assert "torch" not in sys.modules
        import torch
        def look():
            return dict(os.environ), torch.get_rng_state().tolist(), torch.zeros, torch.Tensor.to, sys.meta_path[:]
        before = look()
        for name in dir(torchferry):
            getattr(torchferry, name)
        assert look() == before and torch.zeros is before[2]
        """)
    )
