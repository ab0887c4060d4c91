"""`check` leaves the user's files as it found them."""

import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from torchferry.launch.keeping import system_calls

pytestmark = [pytest.mark.mps, pytest.mark.skipif(os.name == "nt", reason="needs links and signals")]


def state_of(folder):
    """Every path under a folder, with what it holds."""

    def described(path):
        found = path.lstat()
        if path.is_symlink():
            return os.readlink(path)
        return found.st_mode if path.is_dir() else (path.read_bytes(), found.st_mode, found.st_mtime_ns, found.st_ino)

    return {str(path.relative_to(folder)): described(path) for path in folder.rglob("*")}


def wait_until(is_so, seconds=120):
    deadline = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.02)


WRITERS = """
    import os, pathlib, shutil, sqlite3, subprocess, sys, numpy as np, safetensors.torch, torch
    os.chdir("work")
    torch.ones(1, device="mps")
    torch.save(torch.ones(1), "a")
    assert torch.load("a") == 1
    safetensors.torch.save_file({"x": torch.ones(1)}, "b")
    open("c", "a").write("more")
    assert open("c").read() == "the user's cmore"
    open("d", "r+").write("over")
    np.memmap("e", mode="r+")[:] = 0
    torch.from_file("l", shared=True, size=2, dtype=torch.uint8).zero_()
    os.replace("f", "g")
    os.truncate("h", 1), os.chmod("i", 0o400)
    shutil.rmtree("data")
    os.rename("runs", "runs.old"), os.mkdir("runs")
    pathlib.Path("runs.old/last").write_text("x"), pathlib.Path("runs/last").write_text("y")
    open("link", "w").close()
    os.close(os.open("last", os.O_WRONLY | os.O_TRUNC, dir_fd=os.open("other", os.O_RDONLY)))
    subprocess.run([sys.executable, "-c", "open('j', 'w')"], check=True)
    sqlite3.connect("base").execute("create table runs (loss)")
    os.makedirs("out/deep"), open("out/deep/new", "w").close()
    raise ValueError("and then it crashed")
    """


@pytest.fixture
def work(shell):
    for name in [*"abcdefghijkl", "data/images/0", "runs/last", "other/last"]:
        shell.write(f"the user's {name}", f"work/{name}")
    shell.write("", "work/base")
    (shell.folder / "work/link").symlink_to("k")
    return shell.folder / "work"


@pytest.mark.smoke
def test_every_kind_of_write_is_undone_after_a_crash_and_new_files_are_named(shell, work):
    pytest.importorskip("safetensors")
    before = state_of(work)
    done = shell.ferry("check", shell.write(WRITERS), status=1)
    after = state_of(work)
    assert "and then it crashed" in done.stdout and "new files: work/out, work/runs.old\n" in done.stderr
    assert {name: after.pop(name) for name in before} == before
    assert set(after) == {"out", "out/deep", "out/deep/new", "runs.old", "runs.old/last"}
    assert (work / "runs.old/last").read_text() == "x"


def test_a_log_that_began_empty_can_be_followed_through_every_trial(shell, work):
    shell.ferry("check", "--fix", shell.write("import torch\ntorch.ones(1).cuda()\nopen('work/base', 'a').write('x')"))
    assert len((work / "base").read_text()) > 2


def test_a_new_folder_in_a_links_place_is_set_aside_and_named(shell, work):
    script = shell.write("import os\nos.remove('work/link'), os.mkdir('work/link'), open('work/link/new', 'w')")
    assert "new files: work/link.from-check\n" in shell.ferry("check", script).stderr
    assert (work / "link").is_symlink() and (work / "link.from-check/new").exists()


def test_a_flag_keeps_the_writes(shell, work):
    shell.ferry("check", "--keep-writes", shell.write("open('work/a', 'w').write('new')"))
    assert (work / "a").read_text() == "new"


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_changes_is_undone(shell, work, seed):
    rng, before = random.Random(seed), state_of(work)
    names = ["a", "b", "link", "data", "data/images", "data/images/0", "runs", "runs/last", "new", "new/last", "new/0"]
    calls = ["os.rename({}, {})", "os.replace({}, {})", "os.remove({})", "shutil.rmtree({})", "os.mkdir({})"]
    calls += ["open({}, 'w').write('x')", "open({}, 'a').write('y')", "os.symlink({}, {})", "os.link({}, {})"]
    calls += ["shutil.copy({}, {})", "shutil.move({}, {})"]
    steps = (rng.choice(calls).format(*map(repr, rng.choices(names, k=2))) for _ in range(150))
    body = "".join(f"with contextlib.suppress(OSError): {step}\n" for step in steps)
    shell.ferry("check", "--diff", shell.write(f"import contextlib, os, shutil\nos.chdir('work')\n{body}"))
    assert state_of(work) == before


def test_a_data_set_is_never_copied(shell, work):
    with open(work / "tokens", "wb") as file:
        file.truncate(2**29)
    script = shell.write("""
        import os, numpy as np, pytest
        before = os.stat("work/tokens").st_ino
        tokens = np.memmap("work/tokens")
        tokens[0] = 7
        open("work/tokens", "ab").write(b"more")
        with pytest.raises(PermissionError, match="--keep-writes"):
            open("work/tokens", "r+b")
        assert tokens[0] == 7 and os.stat("work/tokens").st_ino == before
        os.remove("work/tokens")
        """)
    shell.ferry("check", script)
    with open(work / "tokens", "rb") as file:
        assert file.read(1) == b"\0" and file.seek(0, os.SEEK_END) == 2**29
    assert (work / "tokens").stat().st_blocks < 100


@pytest.mark.parametrize(
    ("number", "flags"), [(signal.SIGKILL, []), (signal.SIGINT, ["--fix"]), (signal.SIGTERM, ["--fix"])]
)
def test_however_it_is_stopped_nothing_outlives_it_and_nothing_is_changed(shell, work, number, flags):
    script = shell.write("""
        import os, signal, subprocess, sys, time, torch
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        torch.ones(1).cuda()
        os.remove("work/a")
        if "fix" not in sys.argv or "DEV" + "ICE" in open(__file__).read():
            stray = subprocess.Popen(["sleep", "600"], start_new_session=True)
            os.system(f"echo {os.getpid()} {stray.pid} > partial && mv partial pids")
            time.sleep(600)
        """)
    before, source = state_of(work), (shell.folder / script).read_text()
    heeding = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    check = shell.start("-m", "torchferry", "check", *flags, script, *["fix"] * len(flags), **heeding)
    wait_until((shell.folder / "pids").exists)
    processes = [psutil.Process(int(pid)) for pid in (shell.folder / "pids").read_text().split()]
    check.send_signal(number)
    assert check.wait(20) != 0
    wait_until((work / "a").exists, 20 * (number == signal.SIGKILL))
    assert not [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    assert state_of(work) == before and (shell.folder / script).read_text() == source


def has_notifications():
    if not (machine := sys.platform == "linux" and system_calls._MACHINES.get(os.uname().machine)):
        return False
    with ThreadPoolExecutor(1) as thread:  # the filter ends with it
        listener = thread.submit(system_calls._install_filter, {}, *machine[1:]).result()
    return listener >= 0 and not os.close(listener)


def test_a_shells_own_changes_are_undone_and_its_failed_step_counts(shell, work):
    if not has_notifications():
        pytest.skip("needs seccomp's notifications")
    before = state_of(work)
    shell.write("raise SystemExit(3)", "prepare.py")
    commands = """set -e; cd work; rm -r data; echo x > a; echo x >> b; mv c d; cp e f; sed -i s/u/x/ g; mv runs old
        rm -r old; ln -sf h i; test "$(cat a)" = x; test ! -e data; python ../prepare.py | cat; echo went on"""
    done = shell.ferry("check", "bash", "-c", commands, status=2)
    assert "went on" in done.stdout and "prepare.py` exited with status 3" in done.stderr
    assert state_of(work) == before
