"""The host and the GPU each have a stream of random numbers, also where the CPU plays both."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torchferry as ferry
from torchferry.errors import StrictError

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is not redirected where it works")

DRAWS = {
    "factory": lambda: torch.randn(8, device="cuda"),
    "like": lambda: torch.rand_like(torch.ones(8).cuda()),
    "method": lambda: torch.empty(8, device="cuda").uniform_(),
    "dropout": lambda: F.dropout(torch.ones(64).cuda()),
    "multinomial": lambda: torch.multinomial(torch.ones(99).cuda(), 8),
    "distribution": lambda: torch.distributions.Normal(torch.zeros(8).cuda(), 1).sample(),
    "init": lambda: nn.Linear(8, 1, device="cuda").weight,
}


def test_the_later_seed_wins(real):
    def run(seed):
        torch.cuda.manual_seed_all(42)
        torch.manual_seed(seed)
        return torch.randn(3, device="cuda").tolist()

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize("seeds_the_gpu_first", [True, False])
def test_no_draw_is_replayed(real, seeds_the_gpu_first):
    for seed in [torch.manual_seed, torch.cuda.manual_seed_all][:: -1 if seeds_the_gpu_first else 1]:
        seed(1)
    drawn = [torch.randn(4).cuda(), torch.randn(4).cuda(), torch.randn(4, device="cuda")]
    assert len({tuple(tensor.tolist()) for tensor in drawn[:2]}) == 2 and not torch.equal(*drawn[1:])


@pytest.mark.parametrize("seed", [0, 123], ids=["the host's seed", "another"])
@pytest.mark.parametrize("draw", DRAWS)
def test_a_cuda_seed_repeats_the_gpus_draws_and_leaves_the_shuffle_alone(real, draw, seed):
    torch.manual_seed(0)
    loader, orders, noises = DataLoader(range(12), batch_size=12, shuffle=True), set(), set()
    for _ in range(4):
        orders |= {tuple(batch.cuda().tolist()) for batch in loader}
        torch.cuda.manual_seed(seed)
        noises.add(tuple(DRAWS[draw]().flatten().tolist()))
    assert (len(orders), len(noises)) == (4, 1)


@pytest.mark.torch_from(2, 3)
def test_the_streams_stay_apart_in_a_long_loop(real):
    host, gpu, epochs = torch.ones(4), torch.ones(64, device="cuda"), []
    for _ in range(3):
        torch.cuda.manual_seed(2)
        for _ in range(100):
            drawn = torch.randn_like(host * 2), F.dropout(gpu * 2)
        epochs.append([tuple(tensor.tolist()) for tensor in drawn])
    assert [len(set(draws)) for draws in zip(*epochs, strict=True)] == [3, 1]


def test_restoring_one_stream_leaves_the_other_alone(real):
    torch.ones(1).cuda()
    state = torch.cuda.get_rng_state()
    first = torch.rand(4, device="cuda").tolist(), torch.rand(4).tolist()
    torch.cuda.set_rng_state(state)
    assert torch.rand(4, device="cuda").tolist() == first[0] and torch.rand(4).tolist() != first[1]
    state = torch.get_rng_state()
    first = torch.rand(4).tolist(), torch.rand(4, device="cuda").tolist()
    torch.set_rng_state(state)
    assert torch.rand(4).tolist() == first[0] and torch.rand(4, device="cuda").tolist() != first[1]


def test_a_restored_gpu_state_repeats_its_draws_though_the_host_drew_in_between(real):
    def draws(count):
        return [tuple(torch.rand(4, device=side).tolist()) for _ in range(count) for side in ("cpu", "cuda")]

    torch.rand(9999)  # the simulated device's stream would keep in step with the host's
    draws(300)
    state, first = torch.cuda.get_rng_state(), draws(2)
    for _ in range(2):
        torch.cuda.set_rng_state(state)
        again = draws(4)
        assert again[1:4:2] == first[1::2] and len({*first, *again}) == 10


@pytest.mark.parametrize("has_its_own_seed", [False, True])
def test_a_fork_of_the_host_alone_replays_none_of_the_gpus_draws(real, has_its_own_seed):
    if has_its_own_seed:
        torch.cuda.manual_seed(7)
    host, gpu = set(), set()
    for _ in range(3):
        with torch.random.fork_rng(devices=[]):
            host.add(torch.rand(1).item())
            gpu.add(torch.rand(1, device="cuda").item())
    assert (len(host), len(gpu)) == (1, 3)


@pytest.mark.parametrize("has_its_own_seed", [False, True])
def test_saving_both_states_resumes_both(real, has_its_own_seed):
    if has_its_own_seed:
        torch.cuda.manual_seed(7)
    torch.rand(4, device="cuda")
    host, gpu = torch.get_rng_state(), torch.cuda.get_rng_state()
    expected = torch.rand(4).tolist(), torch.rand(4, device="cuda").tolist()
    torch.manual_seed(99)
    torch.set_rng_state(host)
    torch.cuda.set_rng_state(gpu)
    assert (torch.rand(4).tolist(), torch.rand(4, device="cuda").tolist()) == expected


@pytest.mark.torch_from(2, 4)
def test_activation_checkpointing_repeats_dropout_after_a_cuda_seed(real):
    torch.cuda.manual_seed(7)
    x = torch.ones(64, device="cuda", requires_grad=True)
    dropped = checkpoint(F.dropout, x, use_reentrant=True)
    dropped.sum().backward()
    assert torch.equal(x.grad, dropped)


def test_a_script_that_seeds_once_keeps_the_losses_of_a_port():
    def losses(device):
        torch.manual_seed(3)
        torch.cuda.manual_seed_all(3)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)).to(device)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(4)
            torch.rand(1)
        batches = DataLoader(torch.randn(12, 4), 4, shuffle=True)
        return [model(batch.to(device) + torch.randn(4, device=device)).sum().item() for batch in batches]

    with ferry.activate("cpu", quiet=True):
        redirected = losses("cuda")
    assert redirected == losses("cpu")


@pytest.mark.torch_from(2, 1)
def test_a_loader_shuffles_under_a_default_device(real):
    with torch.device("cuda"):
        orders = [next(iter(DataLoader(range(12), 12, shuffle=True))).tolist() for _ in range(2)]
    assert orders[0] != orders[1] and sorted(orders[0]) == list(range(12))


@pytest.mark.torch_from(2, 1)
def test_dropout_is_replayed_from_the_states_that_checkpointings_helpers_save(real):
    x = torch.ones(64).cuda()
    host_state, (devices, states) = torch.get_rng_state(), torch.utils.checkpoint.get_device_states(x)
    first, second = F.dropout(x), F.dropout(x)
    with torch.random.fork_rng(devices=devices):
        torch.set_rng_state(host_state)
        torch.utils.checkpoint.set_device_states(devices, states)
        assert torch.equal(F.dropout(x), first)
    assert not any(map(F.dropout(x).equal, (first, second)))


@pytest.mark.torch_from(2, 5)
@pytest.mark.parametrize("compiler", ["compile", *["script"] * hasattr(torch.jit, "script")])
def test_compiled_code_that_misses_the_gpus_own_seed_is_announced(compiler):
    with ferry.activate("cpu", strict=True, quiet=True):
        x, dropout = torch.ones(8).cuda(), nn.Dropout()
        compiled = torch.compile(dropout, backend="aot_eager") if compiler == "compile" else torch.jit.script(dropout)
        for seed in (1, 2):
            torch.cuda.manual_seed(seed)
            torch.manual_seed(seed)
            compiled(x)
        with pytest.raises(StrictError, match="compiled code draws"):
            torch.cuda.manual_seed(3)
            compiled(x)
            torch.cuda.manual_seed(3)
