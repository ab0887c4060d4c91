"""Starting, describing and building the simulated Mac."""

import os
import shlex
import signal
import subprocess
import time

import pytest
from host import IS_LINUX

from torchferry import _release, _torch
from torchferry.errors import SimulatorError
from torchferry.simulator import build, kernel_table
from torchferry.simulator.mac import limits
from torchferry.simulator.mac.settings import Mac

simulator = pytest.mark.simulator
MISSING = 'torch.fake_quantize_per_tensor_affine(torch.ones(2, device="mps"), 0.5, 0, 0, 255)'


@pytest.mark.parametrize(("text", "size"), [("16GB", 2**34), ("1.5 gib", 3 * 2**29), ("512M", 2**29), (4096, 4096)])
def test_memory_sizes(text, size):
    assert Mac.from_text(Mac.parse("14.5.1", text).to_text()) == Mac((14, 5), size)


@pytest.mark.parametrize("text", ["16", "-1GB", "0GB", "GB", ""])
def test_a_size_needs_a_number_and_a_unit(text):
    with pytest.raises(SimulatorError, match="16GB"):
        Mac.parse(None, text)


@simulator
def test_the_kernel_table_is_read_as_a_yaml_parser_reads_it():
    yaml = pytest.importorskip("yaml")
    entries = {
        entry["func"].partition("(")[0]: entry for entry in yaml.safe_load(kernel_table.table_path().read_text())
    }

    def has_kernel(entry):
        keys = ",".join(entry.get("dispatch", ())).replace(" ", "").split(",")
        return "MPS" in keys or ("structured_delegate" in entry and has_kernel(entries[entry["structured_delegate"]]))

    assert {name for name, key in kernel_table.kernels_for("MPS") if key == "MPS"} == {
        n for n, e in entries.items() if has_kernel(e)
    }


@simulator
def test_every_limit_names_real_operators_and_arguments():
    for operator, found in limits.applicable(_release.VERSION, (14, 0)).items():
        if operator.startswith("torchvision::"):
            continue
        arguments = {argument.name for argument in _torch.find_operator(f"aten::{operator}")._schema.arguments}
        assert {limit.argument for limit in found if limit.types} <= arguments, operator


@simulator
def test_the_macs_size_and_system_reach_children_and_nothing_is_repaired(shell):
    script = shell.write("""
        import subprocess, sys
        if len(sys.argv) == 1:
            sys.exit(subprocess.run([sys.executable, __file__, "child"]).returncode)
        import pytest, torch
        assert torch.backends.mps.is_macos_or_newer(15, 0) and not torch.backends.mps.is_macos_or_newer(15, 1)
        with pytest.raises(NotImplementedError, match="Output channels > 65536"):
            torch.nn.Conv1d(1, 65537, 1).to("mps")(torch.ones(1, 1, device="mps"))
        column = torch.ones(2**20, 1, device="mps")
        fill = lambda: len([torch.empty(2**23, device="mps") for _ in range(8)])
        with pytest.raises(RuntimeError, match="MPS backend out of memory"):
            fill()
        torch.mps.set_per_process_memory_fraction(0.0)
        fill()
        for too_large in (lambda: torch.empty(2**24, device="mps"), lambda: column @ column.T):
            with pytest.raises(RuntimeError, match="Invalid buffer size"):
                too_large()
        assert torch.mps.current_allocated_memory() == column.nbytes and not torch.cuda.is_available()
        with pytest.raises(AssertionError, match="not compiled with CUDA"):
            column.cuda()
        """)
    shell.ferry("simulate", "--memory", "128MB", "--macos", "15.0", script)


@simulator
def test_a_system_too_old_for_this_torch_has_no_mps(shell):
    script = shell.write("import torch\nassert not torch.backends.mps.is_available()\ntorch.ones(1, device='mps')")
    assert "supported on macOS" in shell.ferry("simulate", "--macos", "13.6", script, status=1).stderr


@simulator
def test_the_fallback_variable_counts_only_before_torch_loads(shell):
    setting = "import os; os.environ['PYTORCH_ENABLE_MPS_FALLBACK'] = '1'"
    early = shell.ferry("simulate", shell.write(f"{setting}\nimport torch\nassert {MISSING}.is_mps"))
    assert "script.py:3: UserWarning" in early.stderr and "will fall back to run on the CPU" in early.stderr
    late = shell.ferry("simulate", shell.write(f"import torch\n{setting}\n{MISSING}"), status=1)
    assert "NotImplementedError" in late.stderr and "torchferry" not in late.stderr


@simulator
def test_enable_from_code(shell):
    shell.python("-c", "import torchferry; torchferry.simulator.enable(); import torch; torch.ones(1, device='mps')")
    late = shell.python("-c", "import torch, torchferry; torchferry.simulator.enable()", status=1)
    assert "before `import torch`" in late.stderr


@pytest.mark.skipif(_release.VERSION >= build.OLDEST_TORCH or not IS_LINUX, reason="for releases that are too old")
def test_an_old_torch_is_named(shell):
    assert "needs torch" in shell.ferry("simulate", shell.write(""), status=2).stderr


@simulator
def test_without_a_compiler_it_says_what_to_install(shell):
    said = shell.ferry(
        "simulate", shell.write(""), env={"TORCHFERRY_CACHE": "cache", "PATH": "", "CXX": ""}, status=2
    ).stderr
    assert "apt-get install g++" in said


@simulator
def test_the_build_survives_a_kill_a_race_and_a_damaged_file(shell):
    script = shell.write("import torch; torch.ones(1, device='mps')")
    shell.env["TORCHFERRY_CACHE"] = str(shell.folder / "cache")
    whole = build.built_core(build.torch_folder())
    (shell.folder / "cache").mkdir()
    code = whole.read_bytes()
    (shell.folder / "cache" / whole.name).write_bytes(code[:5000] + bytes(50_000) + code[55_000:])
    # The real compiler built `whole`, and would take half a minute more.
    shell.env["CXX"] = f"""sh -c 'sleep 2; for last; do :; done; cp "$0" "$last"' {shlex.quote(str(whole))}"""
    killed = shell.start("-m", "torchferry", "simulate", script, stderr=subprocess.PIPE, start_new_session=True)
    assert "building" in killed.stderr.readline()
    time.sleep(0.5)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()
    racers = [shell.start("-m", "torchferry", "simulate", script, stderr=subprocess.PIPE) for _ in range(2)]
    said = "".join(racer.communicate()[1] for racer in racers)
    assert [racer.returncode for racer in racers] == [0, 0] and said.count("building") == 1


@simulator
def test_a_script_may_end_while_autograds_thread_is_still_tidying_up(shell):
    script = """
        import ctypes, os, sys, time, torch
        class SlowToEnd:
            def __del__(self, sleep=time.sleep):
                sleep(0.5)
        kept, sleep_holding_the_gil = SlowToEnd(), ctypes.PyDLL(None).usleep
        sys.setswitchinterval(0.3)
        # As on a loaded machine, that thread runs only when this one does not.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        x = torch.ones(2, device="mps", requires_grad=True)
        x.register_hook(lambda _: os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0)))
        (x * x).sum().backward()
        sleep_holding_the_gil(100_000)
        """
    assert shell.ferry("simulate", "--keep-linux", shell.write(script)).stderr == ""


SUITE = """
    import pytest, torch

    def test_each(torchferry_device):
        assert torch.ones(1, device=torchferry_device).device == torchferry_device

    @pytest.mark.mps
    def test_mac():
        torch.ones(1, device="mps")
    """


@simulator
def test_the_pytest_plugin(shell):
    shell.write(SUITE, "test_suite.py")
    shell.write("import torch", "conftest.py")
    shell.env["CUDA_VISIBLE_DEVICES"] = ""
    assert "1 passed, 1 skipped" in shell.python("-m", "pytest").stdout
    assert "3 passed" in shell.python("-m", "pytest", "--simulate-mps", "-n", "1").stdout
    assert (
        "torchferry simulate -m pytest"
        in shell.python("-m", "pytest", "-p", "torch", "--simulate-mps", status=4).stderr
    )
