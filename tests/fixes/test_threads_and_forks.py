"""Threads that share MPS, and processes that are forked from one that has used it."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torchferry import activate

pytestmark = [pytest.mark.mps, pytest.mark.torch_from(2, 9)]


@pytest.fixture
def overlaps():
    """The kernels that began while another thread's was running, of some that the test's calls use."""
    import upstream_faults as faults

    running, found = threading.Lock(), []

    def slow(kernel, *args, **options):
        if not running.acquire(blocking=False):
            return found.append(kernel)
        time.sleep(0.001)
        return running.release()

    with faults.in_place_of_kernels(faults.in_kernel("tanh_backward sigmoid sqrt linspace.out")(slow)):
        yield found


def train_beside_a_thread(device):
    weight = torch.ones(4, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([weight], foreach=False)
    with ThreadPoolExecutor(1) as pool:
        made = pool.map(lambda n: torch.linspace(0, 1, n, device=device).sigmoid().cpu(), range(1, 41))
        for _ in range(40):
            weight.tanh().sum().backward()
            optimizer.step()
        assert list(map(len, made)) == list(range(1, 41))


@pytest.mark.simulator
def test_no_two_kernels_run_at_once_in_forward_backward_or_a_step(overlaps):
    train_beside_a_thread("mps")
    assert overlaps
    overlaps.clear()
    with activate("mps", quiet=True):
        train_beside_a_thread("cuda")
    assert not overlaps


def test_a_backward_hook_may_wait_for_a_thread_that_uses_the_device():
    with activate("mps", quiet=True), ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        weight = torch.ones(2, device="cuda", requires_grad=True)
        weight.register_hook(lambda gradient: pool.submit(lambda: gradient.cpu().cuda() * 3).result(timeout=20))
        weight.sum().backward()
        assert weight.grad.tolist() == [3, 3]


THREADS = """import contextlib, threading, torch
lock = threading.Lock() if {is_locked} else contextlib.nullcontext()
def work(device):
    for _ in range(60):
        with lock:
            torch.ones(8, device=device).exp()
(thread := threading.Thread(target=work, args=["{device}"])).start()
{then}
"""


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("device", "is_locked", "then", "rules"),
    [
        ("mps", False, "work('mps')", {"two-threads"}),
        ("mps", True, "work('mps')", set()),
        ("cpu", False, "work('mps')", set()),
        ("mps", False, "thread.join(), work('mps')", set()),
    ],
)
def test_check_reports_only_threads_that_can_meet_on_mps(shell, device, is_locked, then, rules):
    script = shell.write(THREADS.format(device=device, is_locked=is_locked, then=then))
    report = json.loads(shell.ferry("check", "--format", "json", script, status=len(rules)).stdout)
    assert {finding["rule"] for finding in report["findings"]} == rules


FORK = """import multiprocessing, sys, torch
def work():
    print(torch.ones(2).sum().item())
    torch.ones(2).to("mps")
torch.ones(1, device="mps")
(child := multiprocessing.get_context("fork").Process(target=work)).start()
child.join()
sys.exit(child.exitcode)
"""


@pytest.mark.simulator
@pytest.mark.parametrize("command", [["simulate"], ["run", "--simulate"]])
def test_a_forked_process_has_the_cpu_and_is_refused_mps_with_the_cure(shell, command):
    done = shell.ferry(*command, shell.write(FORK), status=1)
    assert done.stdout == "2.0\n" and "forked process" in done.stderr and "'spawn'" in done.stderr
    assert ("UnsupportedError" in done.stderr) == ("run" in command)
