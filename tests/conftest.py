import gc
import os
import socket
import subprocess
import sys
import textwrap

import hypothesis
import pytest
import torch
from host import IS_LINUX, LOOPBACK, SUPPORT

from torchferry._release import VERSION

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("quick")

# A command starts without these, whichever earlier test or library set them in this process.
_NOT_INHERITED = (
    "TORCHFERRY_SIMULATOR",
    "TORCHFERRY_JOB",
    "TORCHFERRY_BOOT",
    "TORCHFERRY_DEVICE",
    "PYTORCH_ENABLE_MPS_FALLBACK",
    "PYTORCH_NVML_BASED_CUDA_CHECK",
)


def pytest_configure(config):
    gc.set_threshold(100_000)  # fewer collections save minutes
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # the workers already fill the cores, and torch's idle threads spin
    config.addinivalue_line("markers", "torch_from(major, minor): needs this torch or a newer one")
    config.addinivalue_line("markers", "simulator: needs the simulated Mac itself, not just any mps device")
    config.addinivalue_line("markers", "two_gpus: needs two CUDA devices, real or simulated")
    config.addinivalue_line("markers", "torchscript: needs torch.jit's compiler, which torch 2.16 removed")
    config.addinivalue_line("markers", "smoke: starts a Python, and `make test` runs it all the same")
    config.addinivalue_line("markers", "starts_python: given to each test that uses the `shell` fixture")
    config.addinivalue_line("markers", "slow: left to `make test-all`; given to each of those that is not marked smoke")


def pytest_itemcollected(item):
    if "shell" in item.fixturenames:
        item.add_marker("starts_python")
        if not item.get_closest_marker("smoke"):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    from torchferry.simulator.build import OLDEST_TORCH

    for mark in item.iter_markers("torch_from"):
        if mark.args > VERSION:
            pytest.skip(f"needs torch {mark.args}")
    if item.get_closest_marker("simulator") and (not IS_LINUX or VERSION < OLDEST_TORCH):
        pytest.skip("needs the simulated Mac")
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    if item.get_closest_marker("two_gpus") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs; pass --simulate-cuda --gpus 2")


class Shell:
    """Runs programs in a scratch folder as a user would, outside the simulator that this process may be in."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        paths = [path for path in self.env.get("PYTHONPATH", "").split(os.pathsep) if path and "_boot" not in path]
        self.env["PYTHONPATH"] = os.pathsep.join([str(SUPPORT / "quick_start"), *paths])
        self.env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), self.env.get("PATH", os.defpath)])
        self.env.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=LOOPBACK)

    def write(self, source, name="script.py"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"))
        return name

    def python(self, *args, status=0, env=None, timeout=240, **options):
        command = [sys.executable, *map(str, args)]
        done = subprocess.run(
            command,
            cwd=self.folder,
            env={**self.env, **(env or {})},
            capture_output=True,
            text=True,
            timeout=timeout,
            **options,
        )
        assert status is None or done.returncode == status, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def ferry(self, *args, **options):
        return self.python("-m", "torchferry", *args, **options)

    def run(self, source, *flags, **options):
        return self.ferry("run", *(flags or ("--device", "cpu")), self.write(source), **options)

    def start(self, *args, **options):
        return subprocess.Popen([sys.executable, *map(str, args)], cwd=self.folder, env=self.env, text=True, **options)

    @staticmethod
    def torchrun(ranks):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        return [
            "-m",
            "torch.distributed.run",
            f"--nproc_per_node={ranks}",
            "--master_addr=127.0.0.1",
            f"--master_port={port}",
        ]


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture
def real(torchferry_device):
    """Each device present in turn, with CUDA redirected to it. A test's file counts as the script's own code."""
    import torchferry

    if torch.cuda.is_available():
        pytest.skip("CUDA is not redirected where it works")
    with torchferry.activate(torchferry_device, quiet=True):
        yield torchferry_device


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
