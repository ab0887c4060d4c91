"""What a job meets on a Mac before it trains: the choice of device, the allocator's settings, and the shell."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch

import torchferry as ferry
from torchferry.errors import TorchferryWarning
from torchferry.launch.child import targets
from torchferry.launch.job import Job
from torchferry.launch.parent import shims
from torchferry.simulator import startup
from torchferry.simulator.mac.settings import Mac

HIGH = "PYTORCH_MPS_HIGH_WATERMARK_RATIO"
simulator = pytest.mark.simulator
posix = pytest.mark.skipif(os.name == "nt", reason="Windows gets no shims")


@simulator
def test_a_ratio_in_the_shell_is_mended_and_mps_is_used(shell):
    script = shell.write("import torch\nprint(torch.ones(1).cuda().device)")
    done = shell.ferry("simulate", "-m", "torchferry", "run", "--tensor-device", "real", script, env={HIGH: "0.7"})
    assert done.stdout == "mps:0\n" and "LOW_WATERMARK_RATIO: set to" in done.stderr


@simulator
@pytest.mark.parametrize("command", [["run", "--simulate"], ["check"]])
def test_a_ratio_that_is_set_after_the_import_counts(shell, command):
    script = "import os, torch\n{}\nheld = [torch.empty(2**24, dtype=torch.uint8, device='mps') for _ in range(6)]"
    shell.ferry(*command, "--memory", "64MB", shell.write(script.format("")), status=1)
    shell.ferry(*command, "--memory", "64MB", shell.write(script.format(f"os.environ['{HIGH}'] = '0.0'")))


@simulator
def test_neither_the_import_nor_a_worker_allocates(shell):
    script = """
        import torch
        def used(items):
            return torch.mps.driver_allocated_memory()
        if __name__ == "__main__":
            print(used([]), *torch.utils.data.DataLoader([0], num_workers=1, collate_fn=used))
        """
    assert shell.run(script, "--simulate").stdout == "0 0\n"


@simulator
def test_a_mac_without_mps_says_why_it_trains_on_the_cpu(shell):
    done = shell.ferry("simulate", "--macos", "13.0", "-m", "torchferry", "run", shell.write("import torch"))
    assert done.stderr.count("so the CPU is used: The MPS backend is supported on macOS") == 1


@pytest.mark.mps
def test_a_virtual_mac_whose_mps_cannot_allocate_says_so(capsys):
    failed = subprocess.CompletedProcess([], 1, "", "Traceback\nRuntimeError: MPS backend out of memory\n")
    job = Job(None, 0)
    virtual = mock.patch.object(torch.backends.mps, "get_name", lambda: "Apple Paravirtual device", create=True)
    with virtual, mock.patch.object(subprocess, "run", return_value=failed) as probe:
        assert targets.choose(job).type == "cpu"
        assert targets.choose(job._replace(announced=True)).type == "mps" and probe.call_count == 1
    assert "the CPU is used: RuntimeError: MPS backend out of memory" in capsys.readouterr().err


@pytest.mark.mps
def test_the_library_warns_when_it_passes_over_mps():
    def ones(*size, device, ones=torch.ones, **options):
        return ones(*size, **options) if device.type == "cpu" else torch.empty(2**60, device=device)

    with mock.patch.object(torch, "ones", ones), pytest.warns(TorchferryWarning, match="MPS is passed over"):
        assert ferry.device().type == "cpu"


def test_a_real_mac_says_that_the_simulated_ones_settings_do_not_apply(capsys):
    with mock.patch.object(startup, "sys", mock.Mock(platform="darwin", stderr=sys.stderr)):
        startup.prepare(Mac())
        assert not capsys.readouterr().err
        startup.prepare(Mac(macos=(14, 5)))
    assert "--macos" in capsys.readouterr().err


@pytest.mark.torch_from(2, 4)
def test_standalone_ranks_meet_although_the_machines_name_does_not_resolve(shell):
    shell.write("import socket\nsocket.getfqdn = lambda name='': 'no-such-mac.invalid'", "launch/name.py")
    shell.write("import name, torch.distributed.run as launcher\nlauncher.main()", "launch/main.py")
    rank = shell.write("import os\nprint(os.environ['MASTER_ADDR'])")
    words = "launch/main.py", "--standalone", "--nproc_per_node=1", rank
    assert shell.ferry("run", "--device", "cpu", *words).stdout == "127.0.0.1\n"


@pytest.mark.mps
@pytest.mark.torch_from(2, 5)
def test_the_accelerators_module_has_what_torch_cuda_has():
    with ferry.activate("mps", quiet=True):
        torch.mps.set_device(0)
        torch.mps.reset_peak_memory_stats()
        assert torch.mps.get_device_properties(0).total_memory > 0 and torch.mps.current_device() == 0
        assert not hasattr(torch.mps, "no_such_name")
        assert torch._utils._get_available_device_type() == "cuda"
    assert not hasattr(torch.mps, "get_device_properties")


@posix
@pytest.mark.parametrize("folder", ["bin", "a folder"])
def test_nproc_and_taskset_are_supplied_where_they_are_absent(tmp_path, folder):
    path = shims.on_path(str(tmp_path / folder), str(tmp_path))

    def run(line, **variables):
        command = [shutil.which("sh"), "-c", line]
        return subprocess.run(command, env={"PATH": path, **variables}, capture_output=True, text=True)

    cores = os.cpu_count()
    assert run("nproc; nproc --ignore=1").stdout.split() == [str(cores), str(max(cores - 1, 1))]
    assert run("nproc; nproc --all", OMP_NUM_THREADS="37").stdout.split() == ["37", str(cores)]
    assert run("taskset -c 0-3 /bin/echo -p 'a  b' && taskset 0x3 nproc --all").stdout == f"-p a  b\n{cores}\n"
    assert run("taskset -cp 0 $$").returncode == 0 and run("taskset 1 absent").returncode == 127


@posix
def test_another_pythons_shim_is_no_shell_script_since_macos_would_strip_its_variables(tmp_path_factory):
    other, folder = tmp_path_factory.mktemp("other"), tmp_path_factory.mktemp("shims") / "bin"
    (other / "python").symlink_to(shutil.which("env"))
    variables = {"PATH": shims.on_path(str(folder), str(other)), "DYLD_LIBRARY_PATH": "/x", "TORCHFERRY_BOOT": "/boot"}
    seen = subprocess.check_output(["python"], env={**variables, "PYTHONPATH": "."}, text=True).splitlines()
    assert "PYTHONPATH=/boot:." in seen and ("DYLD_LIBRARY_PATH=/x" in seen or sys.platform == "darwin")
    interpreter = (folder / "python").read_text().split()[0].removeprefix("#!")
    assert os.path.samefile(interpreter, sys.executable)
