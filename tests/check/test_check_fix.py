"""`check --fix` and `--diff`: what is edited, what must stay, and what is undone."""

import ast
import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from torchferry.check.editing import proposals
from torchferry.check.editing.project import Facts, Project
from torchferry.check.editing.source import Source
from torchferry.findings.records import Finding

pytestmark = pytest.mark.mps

CUDA_SCRIPT = """
    import argparse, collections, os
    import numpy as np
    import torch
    from torch.cuda.amp import GradScaler, autocast

    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cuda:0")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.cuda.set_device(0)
    model = torch.nn.Linear(4, 1).cuda()  # the comment stays
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), GradScaler(16.0)
    data = {"x": torch.from_numpy(np.linspace(0, 1, 32).reshape(8, 4)), "y": torch.arange(8)}
    batch = {name: value.to(args.device) for name, value in data.items()}
    x, y = batch["x"].float(), batch["y"].type(torch.cuda.FloatTensor).view(8, 1)
    for _ in range(3):
        with autocast():
            loss = (model(x).float() - y).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.cuda.synchronize()
    assert torch.cuda.max_memory_allocated() >= 0 and isinstance([], collections.Iterable) and os.sched_getaffinity(0)
    roots = torch.linalg.eigvals(torch.eye(2, device="cuda") * 2)
    exact = (loss.detach().double().cpu() + 1e-12).item() - loss.item()
    print(roots.device.type, batch["x"].dtype, batch["y"].dtype, 0 < exact < 1e-11, loss.item())
    """


def fix(shell, *args, status=0):
    done = shell.ferry("check", "--fix", "--format", "json", *args, status=status)
    return json.loads(done.stdout), done.stderr


def loss_of_a_port():
    torch.manual_seed(0)
    model, x, y = torch.nn.Linear(4, 1), torch.linspace(0, 1, 32).view(8, 4), torch.arange(8.0).view(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := (model(x) - y).square().mean()).backward()
        optimizer.step()
    return loss.item()


@pytest.mark.simulator
def test_a_cuda_script_then_runs_without_torchferry_and_a_second_fix_changes_nothing(shell):
    script = shell.write(CUDA_SCRIPT)
    assert "CUDA" in shell.python(script, status=1).stderr.upper()
    report, _ = fix(shell, script)
    assert report["findings"] == [] and report["fixed"] >= 10
    fixed = (shell.folder / script).read_text()
    assert "torchferry" not in fixed and "# the comment stays" in fixed and "torch.cuda.amp" not in fixed
    *on_the_cpu, cpu_loss = shell.python(script).stdout.split()
    *on_a_mac, mac_loss = shell.ferry("simulate", script).stdout.split()
    *on_a_gpu, gpu_loss = shell.ferry("simulate", "--device=cuda", script).stdout.split()
    assert on_a_gpu == ["cuda", "torch.float64", "torch.int64", "True"]
    assert float(gpu_loss) == pytest.approx(loss_of_a_port(), rel=1e-2)
    assert on_the_cpu == ["cpu", "torch.float64", "torch.int64", "True"]
    assert on_a_mac == ["mps", "torch.float32", "torch.int64", "True"]
    assert float(cpu_loss) == pytest.approx(loss_of_a_port(), rel=1e-5)
    assert float(mac_loss) == pytest.approx(loss_of_a_port(), rel=1e-2)
    assert fix(shell, script)[0]["fixed"] == 0 and (shell.folder / script).read_text() == fixed


@pytest.mark.smoke
def test_the_diff_is_what_fix_does_and_each_file_keeps_its_encoding_and_line_ends(shell):
    body = "import torch\ndef f():\n\tname = 'é'; return torch.ones(1).cuda()  # né\nf()"
    files = {
        "windows.py": body.replace("\n", "\r\n").encode("utf-8-sig"),
        "latin.py": f"#!/usr/bin/env python\n# coding: latin-1\n{body}\n".encode("latin-1"),
        "script.py": b"import windows, latin, locked\n",
        "locked.py": body.encode(),
    }
    for name, content in files.items():
        (shell.folder / name).write_bytes(content)
    (shell.folder / "latin.py").chmod(0o755)
    (shell.folder / "locked.py").chmod(0o444)

    def contents():
        return {name: (shell.folder / name).read_bytes() for name in files}

    with (shell.folder / "edits.diff").open("wb") as patch:
        assert shell.start("-m", "torchferry", "check", "--diff", "script.py", stdout=patch).wait() == 1
    assert contents() == files
    report, said = fix(shell, "script.py", status=1)
    assert [Path(each["file"]).name for each in report["findings"]] == ["locked.py"] and "read-only" in said
    choice = "DEVICE = 'cuda' if torch.cuda.is_available() else 'mps' if torch.backends.mps.is_available() else 'cpu'"
    body = body.replace("torch\n", "torch\n\nfrom default_device import DEVICE\n\n").replace(".cuda()", ".to(DEVICE)")
    assert (shell.folder / "default_device.py").read_text().endswith(f"import torch\n\n{choice}\n")
    assert contents() == files | {
        "windows.py": body.replace("\n", "\r\n").encode("utf-8-sig"),
        "latin.py": f"#!/usr/bin/env python\n# coding: latin-1\n{body}\n".encode("latin-1"),
    }
    assert (shell.folder / "latin.py").stat().st_mode & 0o777 == 0o755
    subprocess.run(["git", "apply", "--reverse", "--whitespace=nowarn", "edits.diff"], cwd=shell.folder, check=True)
    assert contents() == files and not (shell.folder / "default_device.py").exists()


def test_an_edit_that_makes_things_worse_is_undone_and_the_rest_are_kept(shell):
    script = shell.write("""
        import torch
        class Pool:
            open = open  # the drafts replace it
            def cuda(self):
                return torch.ones(1, device="cuda")
        def place(value):
            return value.cuda()
        place(torch.ones(1)), place(Pool()), Pool().open(__file__).close()
        torch.ones(1).cuda()  # torchferry: accept
        """)
    report, said = fix(shell, script, status=1)
    fixed = (shell.folder / script).read_text()
    assert [each["source"] for each in report["findings"]] == ["return value.cuda()"] and not report["cut_short"]
    assert "undid an edit" in said and "device=DEVICE" in fixed and ".cuda()  # torchferry: accept" in fixed


def test_an_edit_that_changes_results_on_other_devices_needs_the_flag(shell):
    script = shell.write("""
        import numpy, torch
        x = torch.tensor(numpy.ones(2), device="mps", requires_grad=True)
        """)
    before = (shell.folder / script).read_text()
    assert "--unsafe-fixes" in fix(shell, script, status=1)[1] and (shell.folder / script).read_text() == before
    fix(shell, "--unsafe-fixes", script)
    assert (shell.folder / script).read_text() == before.replace("True)", "True, dtype=torch.float32)")


def test_a_default_type_becomes_a_default_device_that_the_old_constructor_follows(shell):
    script = shell.write("""
        import torch
        def main():
            return torch.ones(1) + torch.Tensor([2])
        torch.set_default_tensor_type("torch.cuda.FloatTensor")
        print(main().device.type)
        """)
    fix(shell, script)
    assert shell.ferry("simulate", script).stdout == "mps\n"


def test_a_script_that_demands_cuda_gets_mps_and_its_cpu_tensors_and_names_stay_as_they_were(shell):
    shell.write("DEVICE = 'cpu'\n", "settings.py")
    shell.write("import torch\ndef make():\n    return torch.ones(2).pin_memory().cuda()\n", "helper.py")
    shell.write("import torch\ndef unmended():\n    torch.ones(1).cuda()\n", "vendored/other.py")
    shell.write("gitdir: ../.git/modules/vendored", "vendored/.git")
    script = shell.write("""
        import json, sys, torch
        from settings import *
        from helper import *
        assert torch.cuda.is_available(), "needs a GPU"
        device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        options = json.loads('{"device": "cuda"}')
        x = make() + torch.ones(2).cuda() + torch.ones(2, device=options["device"])
        print(DEVICE, device.type, *((each + 1).double().dtype for each in (x, x.cpu())))
        if sys.argv[1:]:
            import vendored.other
            vendored.other.unmended()
        """)
    before = (shell.folder / script).read_text()
    _, said = fix(shell, script, "with-other", status=1)
    assert "test for CUDA is left as it is" in said and (shell.folder / script).read_text() == before
    fix(shell, script)
    assert shell.python(script).stdout == "cpu cpu torch.float64 torch.float64\n"
    assert shell.ferry("simulate", script).stdout == "cpu mps torch.float32 torch.float64\n"


@pytest.mark.parametrize(("export", "is_unsafe"), [("torch.jit.script(Net())", True), ("", False)])
def test_a_layer_that_may_be_scripted_is_not_made_to_read_a_global(export, is_unsafe):
    text = f"import torch\nclass Net:\n    def forward(self, x):\n        return x.cuda()\n{export}"
    project = Project([Source("/net.py", text.encode())], Facts("2.13.0"))
    found = [Finding("cuda-device", "cuda", False, "Tensor.cuda", "", "", "", "/net.py", 4)]
    assert proposals.for_findings(project, found, unsafe=True)
    assert bool(proposals.for_findings(project, found, unsafe=False)) is not is_unsafe


def test_a_test_suite_is_fixed_through_pytest(shell):
    shell.write("def mean(x):\n    return x.double().cpu().mean()\n", "library.py")
    shell.write(
        """
        import torch, library
        def test_mean():
            assert library.mean(torch.ones(2, device="mps")) == torch.ones(1, device="mps").numpy()[0]
        """,
        "test_it.py",
    )
    shell.ferry("check", "--fix", "-m", "pytest", "-q")
    assert "x.cpu().double().mean()" in (shell.folder / "library.py").read_text()
    assert ".cpu().numpy()" in (shell.folder / "test_it.py").read_text()


def test_a_gpus_checkpoint_and_a_module_with_float64_reach_a_mac(shell):
    tag_as_cuda = "torch.serialization.register_package(0, lambda storage: 'cuda:0', lambda *args: None)"
    shell.python("-c", f"import torch; {tag_as_cuda}; torch.save(torch.ones(1), 'gpu.pt')")
    script = shell.write("""
        import torch
        if not torch.cuda.is_available():
            raise RuntimeError("needs a GPU")
        plain = torch.load("gpu.pt")
        placed = torch.load("gpu.pt", map_location=lambda storage, _: storage.cuda(0))
        layer = torch.nn.Linear(1, 1, dtype=torch.float64)
        layer.to("cuda")
        print(layer(plain + placed).device.type)
        """)
    fix(shell, script)
    assert shell.ferry("simulate", script).stdout == "mps\n"


def test_each_trial_starts_from_the_same_files(shell):
    script = shell.write("""
        import os, torch
        device = "cuda"
        torch.ones(1, device=device)
        os.mkdir("saved")
        os.remove("data")
        torch.ones(1).cuda()
        """)
    shell.write("rows", "data")
    assert fix(shell, script)[0]["fixed"] == 2
    assert {path.name for path in shell.folder.iterdir()} == {"script.py", "data"}


def test_a_program_that_cannot_be_repeated_is_left_alone(shell):
    command = f"test ! -x {shell.write('', 'mark')} && chmod +x mark"  # a shell's chmod is not undone
    script = shell.write(f"import os, torch\nassert not os.system({command!r})\ntorch.ones(1).cuda()\n")
    assert "Make it repeatable" in shell.ferry("check", "--fix", script, status=2).stderr
    assert "DEVICE" not in (shell.folder / script).read_text()


@pytest.mark.parametrize("file", ["cuda/amp/autocast_mode.py", "cuda/random.py"])
def test_any_finding_on_any_call_gives_python_or_no_edit(file):
    path = str(Path(torch.__file__).resolve().parent / file)
    source = Source(path, Path(path).read_bytes())
    project, drafts = Project([source], Facts("2.13.0")), 0
    for call in source.all(ast.Call):
        name = source.dotted(call.func) or f"Tensor.{getattr(call.func, 'attr', '')}"
        blank = Finding("", "", False, name, "", "", "", path, call.lineno)
        found = [replace(blank, rule=rule) for rule in [*proposals._OF_CALLS, *proposals._OF_LINES]]
        for proposal in proposals.for_findings(project, found, unsafe=True):
            (draft,) = proposals.drafts_of([proposal])
            assert draft.text != source.text and draft.text.count("#") == source.text.count("#")
            drafts += 1
    assert drafts
