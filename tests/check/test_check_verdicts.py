"""`check` on programs that catch errors, mix devices, choose the CPU or run their work elsewhere."""

import ast
import json
import shutil
import sys

import pytest

from torchferry.launch.checking import choices

pytestmark = pytest.mark.mps


def check(shell, *args, status=1, **options):
    return json.loads(shell.ferry("check", "--format", "json", *args, status=status, **options).stdout)


def marked(shell, name="script.py"):
    """Each line that ends in `# rule`, with the rule."""
    lines = enumerate((shell.folder / name).read_text().splitlines(), 1)
    return {(number, line.partition("  # ")[2]) for number, line in lines if "  # " in line}


def found(report):
    return {(finding["line"], finding["rule"]) for finding in report["findings"]}


def test_a_caught_error_is_raised_and_one_that_is_only_logged_is_found(shell):
    script = shell.write("""
        import logging, torch
        x = torch.eye(2, device="mps")
        fell_back = []
        for attempt in (x.double, x.cuda, x.numpy, lambda: torch.pdist(x), lambda: x + torch.ones(2)):
            try:
                attempt()
            except (TypeError, AssertionError, RuntimeError):
                fell_back.append(x.cpu())
        assert len(fell_back) == 5
        def train():
            x.double()  # float64
        try:
            train()
        except Exception:
            logging.exception("giving up")
        """)
    assert found(check(shell, script)) == marked(shell)


@pytest.mark.smoke
def test_mixed_devices_are_repaired_with_the_right_values_wherever_they_run(shell):
    script = shell.write("""
        import concurrent.futures, threading, numpy, torch
        from torch.utils.checkpoint import checkpoint
        x = torch.ones(2, device="mps", requires_grad=True)
        assert (x + torch.arange(2)).tolist() == [1, 2]  # mixed-devices
        assert torch.cat([torch.zeros(1), x]).is_mps  # mixed-devices
        total = torch.zeros(2)
        total += x.detach()  # mixed-devices
        assert total.is_cpu and total.tolist() == [1, 1] and (x + torch.tensor(1)).is_mps
        assert numpy.asarray(x.detach()).sum() == 2  # to-numpy
        torch.nn.Linear(2, 1)(x)  # mixed-devices
        torch.rand(2, device="mps", generator=torch.Generator())  # mixed-devices
        def triple(x):
            return x * torch.full((2,), 3.0)  # mixed-devices
        checkpoint(triple, x, use_reentrant=True).sum().backward()
        assert x.grad.tolist() == [3, 3]
        def dies():
            x.view(7)  # unseen-error
        thread = threading.Thread(target=dies)
        thread.start(), thread.join()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(lambda: torch.ones(2) - x)  # mixed-devices
        """)
    report = check(shell, script)
    assert found(report) == marked(shell) and not report["cut_short"]


def test_a_choice_of_the_cpu_is_reported_and_what_follows_is_checked_on_mps(shell):
    shell.write(
        """
        import torch
        def pick(wants_cpu):
            if not wants_cpu and torch.cuda.is_available():  # idle-gpu
                return torch.device("cuda:0")
            else:
                return torch.device("cpu")
        def knows_macs():
            if torch.backends.mps.is_available():
                return "mps"
            return "cuda" if torch.cuda.is_available() else "cpu"
        """,
        "choosing.py",
    )
    script = shell.write("""
        import multiprocessing, torch, choosing
        device = "cuda" if torch.cuda.is_available() else "cpu"  # idle-gpu
        def work():
            torch.ones(1, device=device).double()  # float64
        if __name__ == "__main__":
            assert not torch.cuda.is_available() and __file__.endswith("script.py")
            assert choosing.pick(True).type == "cpu" and choosing.pick(False).type == choosing.knows_macs() == "mps"
            worker = multiprocessing.get_context("spawn").Process(target=work)
            worker.start(), worker.join()
        """)
    assert found(check(shell, script)) == marked(shell) | marked(shell, "choosing.py")


def test_a_rank_is_right_to_choose_the_cpu(shell):
    script = shell.write("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu"))
        dist.destroy_process_group()
        """)
    assert check(shell, script, status=0)["findings"] == []


CUDA, MPS = "torch.cuda.is_available()", "torch.backends.mps.is_available()"


@pytest.mark.parametrize(
    ("count", "source"),
    [
        (1, f"device = 'cpu'\nif {CUDA}: device = 'cuda'"),
        (1, f"def pick():\n if {CUDA}: return 'cuda'\n return 'cpu'"),
        (1, f"DEVICE = 'cuda' if {CUDA} else 'mps' if {MPS} else 'cpu'\nother = 'cuda:0' if {CUDA} else 'cpu'"),
        (1, f"assert {CUDA} or {MPS}\ndevice = 'cuda' if {CUDA} else 'cpu'"),
        (0, f"device = 'cpu'\nif {CUDA}: device = 'cuda'\nelif {MPS}: device = 'mps'"),
        (0, f"device = 'cuda' if {CUDA} else 'cpu'\nif {MPS}: device = 'mps'"),
        (0, f"other = 'cpu'\nif {CUDA}: device = 'cuda'"),
    ],
)
def test_which_choices_pass_mps_over(count, source):
    assert len(list(choices.find(ast.parse(source)))) == count


@pytest.mark.torch_from(2, 13)
def test_the_forward_line_is_blamed_after_anomaly_mode_is_reset_and_a_helpers_callers_are_named(shell):
    script = shell.write("""
        import torch
        torch.autograd.set_detect_anomaly(False)
        assert not torch.is_anomaly_enabled()
        x = torch.rand(1, 1, 4, 4, device="mps", requires_grad=True)
        small = torch.nn.functional.interpolate(x, size=2, mode="bilinear", antialias=True)
        (small.sum() * float("nan")).backward()
        def widen(x):
            return x.double()
        widen(x)
        widen(x)
        """)
    by_line = {finding["line"]: finding for finding in check(shell, script)["findings"]}
    assert by_line.keys() == ({5, 8} if sys.modules["torch"].__version__ < "2.14" else {8})
    assert [caller.rpartition("/")[2] for caller in by_line[8]["callers"]] == ["script.py:9", "script.py:10"]


def test_an_installed_project_is_reported_and_edited_in_its_repository(shell):
    shell.write("import torch\n\ndef make():\n    return torch.ones(1).cuda()\n", "src/project/__init__.py")
    shutil.copytree(shell.folder / "src", shell.folder / "env/site-packages")
    installed, env = shell.folder / "env/site-packages/project/__init__.py", {"PYTHONPATH": "env/site-packages"}
    before, script = installed.read_text(), shell.write("import project\nproject.make()")
    diff = shell.ferry("check", "--diff", script, env=env, status=1)
    assert diff.stdout.startswith("--- a/src/project/__init__.py") and installed.read_text() == before
    assert diff.stderr.count("\nsrc/project/__init__.py:4") == 1
