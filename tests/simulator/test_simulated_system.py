"""The rest of macOS: what Python says about the system, and how workers start."""

import os
import platform
import sys

import pytest
import torch

pytestmark = pytest.mark.simulator

LIBRARIES = {
    "lightning_fabric/accelerators/mps": """
        import platform, sys
        def device():
            return "mps" if sys.platform == "darwin" and platform.machine() == "arm64" else "cpu"
        """,
    "facts": "import platform\ndef is_apple():\n    return platform.system() == 'Darwin'",
    "native": """
        import ctypes, os, platform
        SUFFIX = {"Darwin": ".dylib", "Linux": ".so.6"}[platform.system()]
        cores, name = os.sched_getaffinity(0), "mps"
        ctypes.CDLL("libm" + SUFFIX)
        """,
}


@pytest.mark.smoke
def test_the_script_and_device_choosers_see_macos_and_loaders_see_the_truth(shell):
    for package in ("lightning_fabric", "lightning_fabric/accelerators"):
        shell.write("", f"site-packages/{package}/__init__.py")
    for name, source in LIBRARIES.items():
        shell.write(source, f"site-packages/{name}.py")
    script = shell.write("""
        import ctypes, multiprocessing, os, platform, resource, select, sys
        import facts, native, pytest
        from lightning_fabric.accelerators import mps as chooser
        from os import *
        from sys import platform as imported
        assert sys.platform == imported == "darwin" and (platform.system(), os.uname().machine) == ("Darwin", "arm64")
        assert platform.mac_ver()[0] == "26.1" and platform.release() == platform.uname().release == "25.1.0"
        assert platform.platform().startswith("macOS-26.1-arm64") and platform.uname().processor == "arm"
        assert not hasattr(os, "sched_getaffinity") and not hasattr(select, "epoll") and hasattr(os, "fork")
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > 2**22
        assert chooser.device() == "mps"
        assert not facts.is_apple()
        ctypes.CDLL("libm.dylib" if sys.platform == "darwin" else "libm.so.6")
        def cores():
            if sys.platform == "darwin":
                return os.popen("sysctl -n hw.ncpu").read()
            return len(os.sched_getaffinity(0))
        assert cores() > 0
        assert multiprocessing.get_start_method() == multiprocessing.get_all_start_methods()[0] == "spawn"
        with pytest.raises(NotImplementedError):
            multiprocessing.get_context("fork").Queue().qsize()
        """)
    shell.ferry("simulate", "--macos", "26.1", script, env={"PYTHONPATH": "site-packages"})


@pytest.mark.mps
def test_compiled_code_sees_the_system_that_the_script_sees():
    def answers(x):
        return x + 1, sys.platform, platform.machine(), hasattr(os, "sched_getaffinity")

    compiled = torch.compile(answers, backend="eager", fullgraph=True)
    assert compiled(torch.ones(1))[1:] == compiled(torch.ones(1))[1:] == ("darwin", "arm64", False)


def test_pytest_takes_the_options_of_simulate(shell):
    suite = """
        import platform, sys
        from torchferry.simulator import startup
        def test_mac():
            print("seen:", sys.platform, platform.mac_ver()[0], startup._simulated.memory)
        """
    pytest_with = "-m", "pytest", "-s", "-p", "no:cacheprovider", shell.write(suite, "test_suite.py")
    options = "--simulate-macos=26.1", "--simulate-memory", "1KB"
    assert "seen: darwin 26.1 1024" in shell.python(*pytest_with, "--simulate-mps", *options).stdout
    assert "seen: linux  2048" in shell.python(*pytest_with, "--simulate-mps", "--keep-linux", "--memory=2KB").stdout
    assert "add --simulate-mps" in shell.python(*pytest_with, "--simulate-keep-linux", status=4).stderr


def test_one_flag_keeps_linux(shell):
    script = shell.write("""
        import multiprocessing, os, platform, sys
        assert (sys.platform, platform.system(), multiprocessing.get_start_method()) == ("linux", "Linux", "fork")
        assert os.sched_getaffinity(0) and platform.processor() != "arm"
        """)
    shell.ferry("simulate", "--keep-linux", script)
    shell.ferry("simulate", script, status=1)


def test_cores_can_be_counted_under_run_even_before_torch_is_imported(shell):
    script = "import os\nassert not hasattr(os, 'sched_getaffinity')\nprint(len(os.sched_getaffinity(0)) > 0)"
    assert "no attribute 'sched_getaffinity'" in shell.ferry("simulate", shell.write(script), status=1).stderr
    done = shell.run(script, "--simulate")
    assert done.stdout == "True\n" and "script.py:3" in done.stderr


def test_a_worker_that_sends_an_mps_tensor_fails_its_reader_rather_than_hanging(shell):
    script = shell.write("""
        import torch
        assert torch.multiprocessing.get_all_sharing_strategies() == {"file_system"}
        rows = [torch.ones(2, device="mps")]
        list(torch.utils.data.DataLoader(rows, None, num_workers=1, multiprocessing_context="fork"))
        """)
    assert "only available on CPU" in shell.ferry("simulate", script, status=1, timeout=60).stderr


def test_a_spawned_worker_gets_and_returns_mps_tensors_under_run(shell):
    script = """
        import torch
        if __name__ == "__main__":
            rows = torch.utils.data.TensorDataset(torch.arange(4.0, device="mps"))
            print([(batch.is_mps, batch.tolist()) for (batch,) in torch.utils.data.DataLoader(rows, 2, num_workers=1)])
        """
    assert shell.run(script, "--simulate").stdout == "[(True, [0.0, 1.0]), (True, [2.0, 3.0])]\n"
