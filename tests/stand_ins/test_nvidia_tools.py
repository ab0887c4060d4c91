"""nvidia-smi and pynvml answer for the real device, to the script and not to libraries' probes."""

import os
import shutil
import subprocess

import pytest
import torch
from host import IS_LINUX
from redirecting import in_library

import torchferry
from torchferry.stand_ins.nvidia import smi

pytestmark = pytest.mark.skipif(bool(shutil.which("nvidia-smi")) or os.name == "nt", reason="no stand-in is needed")

GPUTIL_FIELDS = (
    "index,uuid,utilization.gpu,memory.total,memory.used,memory.free,driver_version,name,gpu_serial,display_active,"
    "display_mode,temperature.gpu"
)


def ask(arguments):
    return smi.answer(smi.describe("cpu", 2), arguments.split())


def test_a_script_gets_the_name_and_memory_that_torch_gives(real):
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    name, mebibytes = subprocess.check_output(query, text=True).split(", ")
    assert name.endswith(" (torchferry stand-in)")
    assert torch.cuda.get_device_name().startswith(name.removesuffix("(torchferry stand-in)"))
    if IS_LINUX:
        assert int(mebibytes) == torch.cuda.get_device_properties(0).total_memory >> 20


def test_the_newest_activation_decides_and_none_leaves_a_trace():
    path = os.environ["PATH"]
    with torchferry.activate("cpu", gpus=3, quiet=True):
        with torchferry.activate("cpu", gpus=0, quiet=True):
            assert shutil.which("nvidia-smi") is None
        assert len(subprocess.getoutput("nvidia-smi -L").splitlines()) == 3
    assert os.environ["PATH"] == path


def test_a_library_finds_none():
    with torchferry.activate("cpu", quiet=True):
        assert shutil.which("nvidia-smi") and os.system("nvidia-smi > /dev/null") == 0
        assert in_library("shutil.which('nvidia-smi')", shutil=shutil) is None
        assert in_library("os.system('nvidia-smi 2> /dev/null')", os=os) != 0
        with pytest.raises(FileNotFoundError):
            in_library("subprocess.run(['nvidia-smi'])", subprocess=subprocess)
        assert (
            in_library("subprocess.getoutput('nvidia-smi -L')", subprocess=subprocess, __name__="GPUtil")[:3] == "GPU"
        )


def test_an_installed_one_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").touch(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    with torchferry.activate("cpu", quiet=True):
        assert os.environ["PATH"] == str(tmp_path)


@pytest.mark.smoke
@pytest.mark.simulator
def test_it_is_there_before_torch_and_shows_the_simulated_memory(shell):
    shell.write("raise SystemExit('the stand-in imported this')", "data/json.py")
    script = "import os, sys; os.chdir('data'); os.system('nvidia-smi'); assert 'torch' not in sys.modules"
    printed = shell.ferry("run", "--simulate", "--memory", "6GB", shell.write(script)).stdout
    assert "Apple GPU" in printed and "0MiB / 4096MiB" in printed  # the share that Metal recommends


def test_there_is_none_without_gpus(shell):
    assert shell.run("import shutil; print(shutil.which('nvidia-smi'))", "--gpus", "0").stdout == "None\n"


def test_queries_have_the_real_layout():
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    assert ask("-i 1 --query-gpu index,memory.total --format=csv") == ["index, memory.total [MiB]", f"1, {total} MiB"]
    assert ask("--query-gpu=count,pstate --format=csv,noheader --id=0") == ["2, [N/A]"]
    assert ask("--query-compute-apps=pid --format=csv") == ["pid"]
    cells = ask(f"--query-gpu={GPUTIL_FIELDS} --format=csv,noheader,nounits")[1].split(", ")
    assert [float(cells[at]) for at in (0, 2, 3, 4, 5, 11)] == [1, 0, total, 0, total, 0]
    report = ask("-q -d Memory")
    fourth_after_each_gpu = [report[at + 4].split() for at, line in enumerate(report) if line.startswith("GPU")]
    assert fourth_after_each_gpu == [["Free", ":", str(total), "MiB"]] * 2


@pytest.mark.parametrize(
    "arguments",
    ["--gpu-reset", "topo -m", "-i 2", "-i", "-q -d CLOCK", "--query-gpu=name", "--query-gpu=nmae --format=csv"],
)
def test_what_it_does_not_know_is_an_error(arguments, capsys):
    assert smi.main("cpu", "2", *arguments.split()) == 2
    printed = capsys.readouterr()
    assert "stand-in" in printed.err and not printed.out


def test_pynvml_describes_the_real_device(real):
    import pynvml

    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(0)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    assert pynvml.nvmlDeviceGetCount() == torch.cuda.device_count()
    assert memory.total == memory.used + memory.free == torch.cuda.get_device_properties(0).total_memory
    name = pynvml.nvmlDeviceGetName(handle)
    assert name.endswith("stand-in)") and torch.cuda.get_device_name().startswith(name.rpartition(" (")[0])
    with pytest.raises(pynvml.NVMLError) as caught:
        pynvml.nvmlDeviceGetHandleByIndex(1)
    assert caught.value.value == pynvml.NVML_ERROR_INVALID_ARGUMENT
    with pytest.raises(pynvml.NVMLError):
        pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    pynvml.nvmlShutdown()
    with pytest.raises(pynvml.NVMLError):
        pynvml.nvmlDeviceGetCount()


def test_an_installed_pynvml_answers_the_script_even_before_torch_is_imported(shell):
    without_a_driver = """
        class NVMLError(Exception): pass
        def nvmlInit(): raise NVMLError("no driver")
        def nvmlDeviceGetCount(): raise NVMLError("no driver")
        def nvmlDeviceGetHandleByIndex(index): raise NVMLError("no driver")
        """
    shell.write(without_a_driver, "site-packages/pynvml.py")
    shell.write("import pynvml\ndef probe(): pynvml.nvmlInit()", "site-packages/library.py")
    script = """
        from pynvml import *
        import library
        nvmlInit()
        print(nvmlDeviceGetCount())
        for call in (library.probe, lambda: nvmlDeviceGetHandleByIndex(2)):
            try:
                call()
            except NVMLError as error:
                print(error)
        """
    env = {"PYTHONPATH": os.pathsep.join([str(shell.folder / "site-packages"), shell.env["PYTHONPATH"]])}
    assert shell.run(script, "--device", "cpu", "--gpus", "2", env=env).stdout == "2\nno driver\n2\n"
