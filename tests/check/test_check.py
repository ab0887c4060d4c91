import json

import pytest

from torchferry import _release

mps = pytest.mark.mps

TROUBLED = """
    import torch, helper
    x = torch.ones(1, 1, 4, 4, requires_grad=True).cuda()
    torch.cuda.synchronize()
    if torch.cuda.is_available():
        torch.cuda.CUDAGraph()
    torch.cuda.manual_seed(0), torch.cuda.empty_cache(), torch.ones(1, dtype=torch.float64), torch.ones(1).to(0)
    wide = helper.widen(x)
    small = torch.nn.functional.interpolate(x, size=2, mode="bilinear", antialias=True)
    small.sum().backward()
    torch.ones(1).to("mps", non_blocking=True)
    with torch.autocast("cuda"):
        print("the program's own output")
    x + torch.ones(4)
    x.view(5)
    x.double()
    """


@pytest.mark.smoke
@mps
def test_one_run_lists_every_problem_and_ends_with_the_crash(shell):
    shell.write("def widen(x):\n    return x.double()", "site-packages/helper.py")
    done = shell.ferry(
        "check", "--format", "json", shell.write(TROUBLED), env={"PYTHONPATH": "site-packages"}, status=1
    )
    report = json.loads(done.stdout)
    by_line = {finding["line"]: finding for finding in report["findings"]}
    backward = {8: "fallback"} if _release.VERSION < (2, 14) else {}
    expected = {2: "redirect", 3: "cuda", 7: "downcast", **backward, 10: "hazard", 11: "redirect"}
    expected |= {13: "unsupported", 14: "crash"}
    assert {line: finding["kind"] for line, finding in by_line.items()} == expected
    assert all(finding["problem"] and finding["advice"] and finding["source"] for finding in by_line.values())
    assert by_line[7]["library"].endswith("helper.py:2") and "not compiled with CUDA" in by_line[3]["problem"]
    assert report["findings"][-1]["kind"] == "crash" and report["cut_short"] and "own output" in done.stderr


@mps
def test_steps_acceptance_and_formats(shell):
    script = shell.write("""
        import torch
        weight = torch.ones(1, device="mps", requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=1)
        while True:
            weight.double()  # torchferry: accept
            weight.cuda().sum().backward()
            optimizer.step()
        """)
    shown = shell.ferry("check", "--steps", "3", script, status=1).stdout
    assert "cuda-device: Tensor.cuda (3x)" in shown and "weight.cuda().sum()" in shown and "1 accepted" in shown
    assert shell.ferry("check", "--steps", "1", "--format", "github", script, status=1).stdout.startswith(
        "::error file=script.py,line=6,"
    )
    assert "2 accepted" in shell.ferry("check", "--steps", "1", "--accept", "script.py:6", script).stdout


@mps
def test_clean_is_said_only_of_a_run_that_used_the_device(shell):
    used = "import torch; torch.ones(1, device='mps'); torch.mps.empty_cache()"
    assert "clean" in shell.ferry("check", shell.write(used)).stdout
    unused = shell.ferry("check", shell.write("import torch; torch.ones(1); torch.manual_seed(0)")).stdout
    assert "never used" in unused and "clean" not in unused
    assert "--require-device" in shell.ferry("check", "--require-device", "script.py", status=2).stderr


@mps
def test_a_program_that_cannot_run_exits_2_and_a_killed_one_is_cut_short(shell):
    assert "could not check" in shell.ferry("check", shell.write("def broken("), status=2).stderr
    assert "could not check" in shell.ferry("check", shell.write("import torch, not_installed"), status=2).stderr
    killed = shell.ferry(
        "check", shell.write("import os, torch\ntorch.ones(1).cuda()\nos.kill(os.getpid(), 9)"), status=1
    ).stdout
    assert "script.py:2" in killed and "SIGKILL" in killed and "cut short" in killed


@mps
def test_the_scripts_own_activation_does_not_switch_the_check_off(shell):
    script = shell.write("""
        import subprocess, sys, torch, torchferry
        torchferry.fixes.apply().undo()
        with torchferry.activate(quiet=True):
            torch.ones(1, device="mps").double()
            if len(sys.argv) == 1:
                subprocess.run([sys.executable, __file__, "child"], check=True)
        torchferry.fixes.undo()
        torch.ones(1, device="mps").double()
        """)
    report = json.loads(shell.ferry("check", "--format", "json", script, status=1).stdout)
    assert [(f["line"], f["rule"], f["count"]) for f in report["findings"]] == [(4, "float64", 2), (8, "float64", 2)]
    assert "2 accepted" in shell.ferry("check", "--accept", "float64", script).stdout


NO_ROOM = "resource.setrlimit(resource.RLIMIT_FSIZE, (0, -1))"
LOSSES = {
    "the disk fills": NO_ROOM,
    "the disk fills for a child": f"if os.fork(): os.wait(); sys.exit()\n{NO_ROOM}",
    "the folder is removed": "[shutil.rmtree(folder) for folder in glob.glob('tmp/torchferry-*')]",
    "the program is replaced": "os.execv(sys.executable, [sys.executable, '-I', '-c', ''])",
}


@mps
@pytest.mark.parametrize("loss", LOSSES)
def test_a_check_that_loses_sight_exits_2(shell, loss):
    (shell.folder / "tmp").mkdir()
    start = "import glob, os, resource, shutil, sys, torch\ntorch.ones(1, device='mps'); torch.mps.empty_cache()"
    script = shell.write(f"{start}\n{LOSSES[loss]}\ntorch.ones(1).cuda()")
    done = shell.ferry("check", script, env={"TMPDIR": "tmp"}, status=2)
    assert (
        "could not check" in done.stderr
        and "clean" not in done.stdout
        and not any(shell.folder.glob("tmp/torchferry*"))
    )


@mps
def test_a_temporary_folder_that_cannot_be_used_is_passed_over(shell):
    script = shell.write("import torch\ntorch.ones(1, device='mps').double()")
    assert "script.py:2" in shell.ferry("check", script, env={"TMPDIR": f"{script}/tmp"}, status=1).stdout
