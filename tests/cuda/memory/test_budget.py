"""The budget: where it comes from, that a process keeps to it, and what happens when nothing more can be done."""

import os
import re
import signal
import subprocess
import sys

import pytest
import torch
from host import IS_LINUX

import torchferry as ferry
from torchferry import _container, _heap, _machine, _release
from torchferry.cuda.memory import disk
from torchferry.cuda.memory.budget import Budget

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is not redirected where it works")
on_linux = pytest.mark.skipif(not IS_LINUX, reason="reads Linux's own figures and limits")
spills = pytest.mark.skipif(not _release.SHOWS_SAVED_TENSORS, reason="this torch does not show what it has saved")
MB = 2**20

TRAINING = """
    import sys, torch
    from torch import nn
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    status = lambda name: int(open("/proc/self/status").read().split(name + ":")[1].split()[0]) >> 10
    peak = lambda: status("VmHWM") - status("RssFile")
    idle = peak()
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(40))).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(2):
        loss = model(torch.randn(2**16, 64).to(device)).square().mean()
        if "wait" in sys.argv:
            print(flush=True)
            sys.stdin.read()
        loss.backward()
        optimizer.step()
        print(loss.item().hex())
    print(peak() - idle)
    """


@spills
@on_linux
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["--device=cpu"], marks=pytest.mark.smoke),
        pytest.param(["--simulate"], marks=pytest.mark.simulator),
        ["--device=cpu", "--gpus=0"],
    ],
    ids=" ".join,
)
def test_a_process_keeps_to_its_budget_and_says_so_once(shell, flags):
    free, capped = shell.run(TRAINING, *flags), shell.run(TRAINING, *flags, "--memory=500MB")
    (*free_losses, free_mb), (*losses, mb) = free.stdout.split(), capped.stdout.split()
    assert losses == free_losses and int(mb) <= 500 and int(free_mb) > 650
    assert (free.stderr.count("disk"), capped.stderr.count("disk")) == (0, 1)


@spills
@on_linux
def test_the_files_are_private_not_in_memory_and_gone_after_a_kill(shell):
    shell.env["TMPDIR"] = "/dev/shm"
    command = "-m", "torchferry", "run", "--device=cpu", "--memory=500MB", shell.write(TRAINING), "wait"
    child = shell.start(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    child.stdout.readline()
    files = [f"/proc/{child.pid}/fd/{name}" for name in os.listdir(f"/proc/{child.pid}/fd")]
    held = [os.stat(file) for file in files if os.stat(file).st_size > 10 * MB]
    child.send_signal(signal.SIGKILL)
    child.communicate()
    assert held and all((file.st_nlink, file.st_mode & 0o077) == (0, 0) for file in held)
    assert os.stat("/dev/shm").st_dev not in {file.st_dev for file in held}


@spills
@on_linux
def test_a_disk_that_takes_no_more_is_named(shell):
    limited = "\n    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2**25, 2**25))" + TRAINING
    said = shell.run(limited, "--device=cpu", "--memory=500MB", status=1).stderr
    assert re.search("OutOfMemoryError: .* No more activations can go to disk in .*: File too large.* TMPDIR", said)


def test_some_of_the_disk_is_left_free(monkeypatch):
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda folder: (1000 * MB, 950 * MB, 50 * MB))
    with pytest.raises(OSError, match="No space left"):
        disk.Disk().write(torch.ones(4).untyped_storage() if _release.HAS_UNTYPED_STORAGE else torch.ones(4).storage())


TOO_LARGE = {
    "factory": lambda: torch.ones(2**29, device="cuda"),
    "broadcast": lambda: (row := torch.ones(2**15, device="cuda"))[:, None] * row,
    "repeat": lambda: torch.ones(2, device="cuda").repeat(2**14, 2**14),
    "move": lambda: torch.ones(1).expand(2**29).cuda(),
    "backward": lambda: torch.ones(1, device="cuda", requires_grad=True).expand(2**29)[0].backward(),
    "square": lambda: torch.eye(2**14, device="cuda"),
    "by its values": lambda: torch.nn.functional.one_hot(torch.full((8,), 2**24, device="cuda")),
    "by a float": lambda: torch.nn.functional.interpolate(torch.ones(1, 1, 8, 8, device="cuda"), scale_factor=2048.0),
    "a few large ones": lambda: [x.tanh() for x in [torch.ones(2**22, device="cuda")] * 30],
    "many small ones": lambda: [torch.ones(2**14, device="cuda") for _ in range(2**14)],
}


@on_linux
@pytest.mark.torch_from(2, 5)
@pytest.mark.parametrize("name", TOO_LARGE)
def test_what_cannot_fit_raises_cudas_error_and_the_script_goes_on(torchferry_device, name):
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    with ferry.activate(torchferry_device, memory="200MB", quiet=True):
        with pytest.raises(torch.OutOfMemoryError, match="^CUDA out of memory. .* budget on .* is 200.00 MiB"):
            TOO_LARGE[name]()
        assert torch.ones(2**22, device="cuda").sum() == 2**22
        assert resource.getrlimit(resource.RLIMIT_DATA) == before


@on_linux
@pytest.mark.torch_from(2, 5)
def test_the_default_budget_refuses_more_than_the_machine_has(real):
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(_machine.physical_memory() - MB, dtype=torch.uint8, device="cuda")


@on_linux
@pytest.mark.torch_from(2, 5)
def test_the_error_says_what_takes_the_memory(shell):
    script = """
        import torch
        model = torch.nn.Linear(4096, 4096, bias=False).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(4096).cuda()).sum().backward()
        optimizer.step()
        kept = model(torch.ones(512, 4096).cuda())
        torch.ones(2**28).cuda()
        """
    said = shell.run(script, "--device=cpu", "--memory=450MB", status=1).stderr
    sizes = "weights take 64.00 MiB, their gradients 64.00 MiB, the optimizer state 128.00 MiB, the activations "
    assert "Tried to allocate 1024.00 MiB" in said and sizes in said and "Use a smaller model" in said


@on_linux
def test_batch_size_finders_work(shell):
    pytest.importorskip("accelerate"), pytest.importorskip("lightning")
    script = """
        import accelerate, lightning, torch
        from lightning.pytorch.tuner import Tuner

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.batch_size, self.scale = 2, torch.nn.Parameter(torch.ones(1))

            def training_step(self, batch, index=0):
                return (batch[:, None].expand(-1, 2**22) * self.scale).sum()  # 16 MB for each sample

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.0)

            def train_dataloader(self):
                return torch.utils.data.DataLoader(torch.ones(4096), self.batch_size)

        @accelerate.find_executable_batch_size(starting_batch_size=256)
        def train(size):
            Model().cuda().training_step(torch.ones(size).cuda()).backward()
            return size

        trainer = lightning.Trainer(accelerator="gpu", logger=False, enable_progress_bar=False)
        print(train(), Tuner(trainer).scale_batch_size(Model(), steps_per_trial=1))
        """
    found = shell.run(script, "--device=cpu", "--memory=1GB").stdout.split()[-2:]
    assert all(8 <= int(size) < 64 for size in found)


@on_linux
def test_the_host_can_still_map_and_reserve_more_than_the_budget(tmp_path):
    import numpy as np

    with open(path := tmp_path / "data", "wb") as file:
        file.truncate(2**30)
    with ferry.activate("cpu", memory="200MB", quiet=True):
        mapped, untouched = torch.from_file(str(path), size=2**28), np.zeros(2**27)
        assert mapped[: 2**20].cuda().add_(1).sum() + untouched[0] == 2**20


@on_linux
def test_threads_leave_the_data_limit_as_it_was():
    import resource
    from concurrent.futures import ThreadPoolExecutor

    before, interval = resource.getrlimit(resource.RLIMIT_DATA), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ferry.activate("cpu", quiet=True), ThreadPoolExecutor(4) as pool:
            x = torch.ones(2**13, device="cuda")
            assert all(pool.map(lambda _: (x + x)[0] == 2, range(5000)))
    finally:
        sys.setswitchinterval(interval)
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


@on_linux
@pytest.mark.torch_from(2, 5)
@pytest.mark.torchscript
def test_scripted_code_keeps_to_the_budget():
    with ferry.activate("cpu", memory="200MB", quiet=True), pytest.raises(torch.OutOfMemoryError):
        torch.jit.trace(lambda x: x[:, None] * x, torch.ones(2).cuda())(torch.ones(2**14).cuda())


@on_linux
def test_a_process_that_starts_during_a_call_has_the_users_data_limit():
    def show():
        return subprocess.getoutput("ulimit -d")

    before, seen = show(), []
    with ferry.activate("cpu", memory="1GB", quiet=True):
        x = torch.ones(1, device="cuda", requires_grad=True)
        x.register_hook(lambda gradient: seen.append(show()))
        x.backward()
    assert seen == [before]


def test_the_script_is_shown_the_budget_and_its_own_fraction_holds(torchferry_device):
    with ferry.activate(torchferry_device, memory="1GB", quiet=True), ferry.activate(torchferry_device, quiet=True):
        assert torch.cuda.get_device_properties(0).total_memory == torch.cuda.mem_get_info()[1] == 2**30
        torch.cuda.set_per_process_memory_fraction(0.25)
        assert 128 * MB < torch.cuda.mem_get_info()[0] <= 256 * MB


def test_ranks_share_it(shell):
    script = """
        import torch
        def show(rank):
            torch.distributed.init_process_group("nccl", "file://" + __file__ + ".store", rank=rank, world_size=2)
            assert torch.cuda.mem_get_info()[1] == 2**30
        if __name__ == "__main__":
            torch.multiprocessing.spawn(show, nprocs=2)
            print(torch.cuda.mem_get_info()[1])
        """
    assert int(shell.run(script, "--device=cpu", "--gpus=2", "--memory=2GB").stdout) == 2**31


@pytest.mark.simulator
def test_on_cuda_the_budget_is_the_allocators(shell):
    script = "import torch\ntorch.empty(2**27, device='cuda')\nprint('fits')\ntorch.empty(2**29, device='cuda')"
    done = shell.ferry("simulate", "--device=cuda", "torchferry", "run", "--memory=1GB", shell.write(script), status=1)
    assert done.stdout == "fits\n" and "1024.00 MiB allowed" in done.stderr


def test_a_size_without_a_unit_is_refused(shell):
    with pytest.raises(ValueError, match="write it with a unit"):
        ferry.activate(memory="12")
    assert "write it with a unit" in shell.run("", "--memory=lots", status=2).stderr


CONTAINERS = {
    "version 2": (
        "0::/jobs/one\n",
        {
            "jobs/one/memory.max": "max\n",
            "jobs/one/cpu.max": "max 100000\n",
            "jobs/memory.max": f"{1000 * MB}\n",
            "jobs/memory.current": f"{700 * MB}\n",
            "jobs/memory.stat": f"anon {200 * MB}\nactive_file {100 * MB}\ninactive_file {400 * MB}\n",
            "jobs/cpu.max": "150000 100000\n",
        },
    ),
    "version 1, which shows only its own group": (
        "4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc\n",
        {
            "memory/memory.limit_in_bytes": f"{1000 * MB}\n",
            "memory/memory.usage_in_bytes": f"{700 * MB}\n",
            "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {500 * MB}\n",
            "cpu/cpu.cfs_quota_us": "200000\n",
            "cpu/cpu.cfs_period_us": "100000\n",
        },
    ),
}


@on_linux
@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_containers_limits_hold(tmp_path, monkeypatch, kind):
    membership, files = CONTAINERS[kind]
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(_container, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(_container, "ROOT", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert Budget(torch.device("cpu"), lambda: None).limit() == pytest.approx(700 * MB, abs=10 * MB)
    assert Budget(torch.device("cpu"), lambda: 2**33).limit() == pytest.approx(750 * MB, abs=10 * MB)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(8)
        with ferry.activate("cpu", quiet=True):
            assert torch.get_num_threads() == 2
        assert torch.get_num_threads() == 8
    finally:
        torch.set_num_threads(threads)


@on_linux
def test_huge_pages_are_asked_for_beside_the_users_own_settings(shell):
    script = "import os; print(os.environ['GLIBC_TUNABLES'])"
    assert shell.run(script, env={"GLIBC_TUNABLES": "a=1"}).stdout.startswith("a=1:glibc.malloc.hugetlb=1:")
    assert _heap.variables_for({"GLIBC_TUNABLES": "glibc.malloc.hugetlb=0"}) == {}
