"""The host and the GPU each have a stream of random numbers, also where the CPU plays both."""

import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from redirecting import in_library, stored
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torchferry as ferry
from torchferry import _torch
from torchferry.cuda.sides.following import DRAWS as DRAWING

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


def test_activation_checkpointing_repeats_dropout_after_a_cuda_seed(real):
    torch.cuda.manual_seed(7)
    x = torch.ones(64, device="cuda", requires_grad=True)
    dropped = checkpoint(F.dropout, x, use_reentrant=True)
    dropped.sum().backward()
    assert torch.equal(x.grad, dropped)


@pytest.mark.parametrize("draw", DRAWS)
def test_the_gpus_draws_leave_the_hosts_stream_alone(real, draw):
    before = torch.get_rng_state()
    DRAWS[draw]()
    assert torch.equal(torch.get_rng_state(), before)


def test_equal_seeds_give_unrelated_numbers(real):
    for seed in range(8):
        torch.manual_seed(seed)
        own = torch.Generator("cuda").manual_seed(seed)
        drawn = torch.randn(4096).cuda(), torch.randn(4096, device="cuda", generator=own)
        assert torch.corrcoef(torch.stack(drawn))[0, 1].abs() < 0.1
        assert torch.equal(torch.randn(4096, device="cuda"), drawn[1])


def test_the_draws_of_one_seed_are_unrelated_to_each_other_and_to_the_next_seeds(real):
    rows = []
    for seed in range(4):
        torch.manual_seed(seed)
        rows += [torch.randn(2048, device="cuda") for _ in range(50)]
    assert (torch.corrcoef(torch.stack(rows).cpu()) - torch.eye(200)).abs().max() < 0.12


@pytest.mark.mps
def test_a_script_for_the_mac_seeds_its_own_way():
    with ferry.activate("mps", quiet=True):
        assert len({torch.mps.manual_seed(1) or torch.rand(1, device="mps").item() for _ in range(2)}) == 1


def test_a_library_may_draw_on_the_host_from_the_gpus_generator(real):
    """diffusers' pipelines do that where the device is MPS."""
    own, host = torch.Generator("cuda"), torch.get_rng_state()
    draws = [in_library("torch.rand(2, generator=own)", own=own.manual_seed(1)).tolist() for _ in range(2)]
    assert draws[0] == draws[1] and torch.equal(torch.get_rng_state(), host)


def test_a_state_is_a_real_gpus(real):
    """CUDA's is a seed and an offset. Old releases put 800 unused bytes before them."""
    state = torch.tensor([*(1234).to_bytes(8, "little"), *(8).to_bytes(8, "little")], dtype=torch.uint8)
    torch.cuda.manual_seed(1234)
    expected = [torch.rand(3, device="cuda") for _ in range(3)][-1]
    for saved in (state, torch.cat([torch.full((800,), 255, dtype=torch.uint8), state])):
        torch.cuda.set_rng_state_all([saved] * 8)
        own = torch.Generator("cuda").set_state(saved)
        assert torch.equal(torch.cuda.get_rng_state(), state) and own.initial_seed() == 1234
        for generator in (copy.deepcopy(own), own, None):
            assert torch.equal(torch.rand(3, device="cuda", generator=generator), expected)


@pytest.mark.torch_from(2, 3)
def test_a_pickled_generator_goes_on_and_opens_in_plain_torch(torchferry_device):
    with ferry.activate(torchferry_device, quiet=True):
        torch.rand(1, device="cuda:1", generator=(own := torch.Generator("cuda:1").manual_seed(1)))
        twin = pickle.loads(pickled := pickle.dumps(own))
        assert twin.device == torch.device("cuda:1") and torch.equal(twin.get_state(), own.get_state())
    assert pickle.loads(pickled).device.type == torchferry_device.type


@pytest.mark.torch_from(2, 0)  # before that, torch.save drops a tensor's attributes
def test_a_library_that_saves_the_hosts_state_resumes_the_gpus_too(real):
    torch.rand(1, device="cuda")
    file = stored(in_library("torch.random.get_rng_state()"))
    expected = torch.rand(4, device="cuda")
    torch.manual_seed(99)
    in_library("torch.set_rng_state(torch.load(file))", file=file)
    assert torch.equal(torch.rand(4, device="cuda"), expected)


def test_checkpoints_resume_every_gpus_stream(real, tmp_path):
    own = torch.Generator("cuda").manual_seed(3)

    def draws():
        places = ("cuda:0", None), ("cuda:1", None), ("cuda", own)
        return [torch.rand(2, device=device, generator=generator).tolist() for device, generator in places]

    with ferry.activate(real, quiet=True, gpus=2):
        draws(), (checkpoints := ferry.Checkpoints(tmp_path, noise=own)).save(1)
        expected = draws()
        assert checkpoints.restore() == 1 and draws() == expected


def test_a_thread_that_draws_on_the_host_never_meets_the_gpus_seed(real):
    expected = [torch.rand(20_000)[0].item() for _ in range(200)]
    torch.manual_seed(0)
    with ThreadPoolExecutor(1) as pool:
        drawn = pool.submit(lambda: [torch.rand(20_000)[0].item() for _ in range(200)])
        while not drawn.done():
            torch.rand(20_000, device="cuda")
    assert drawn.result() == expected


@pytest.mark.torch_from(2, 9)
def test_every_operator_that_torch_tags_as_random_is_known():
    operators = (_torch.find_operator(name) for name in torch._C._dispatch_get_all_op_names() if name[:6] == "aten::")
    tagged = {op.overloadpacket.__name__ for op in operators if torch.Tag.nondeterministic_seeded in op.tags}
    of_one_backend = re.compile(r"^_.*(attention|sdp|mem_eff|rnn|lstm|cudnn|philox|nested)|miopen")
    assert {name for name in tagged if name.strip("_") not in DRAWING and not of_one_backend.search(name)} == set()


@pytest.mark.torch_from(2, 9)
def test_each_function_in_torchs_own_catalogue_draws_and_answers_on_the_gpu(shell):
    shell.run("""
        import contextlib, torch
        from unittest import mock
        from torch.testing._internal import common_methods_invocations as catalogue
        from torch.utils._pytree import tree_leaves, tree_map

        def placed(value):
            return value.cuda() if isinstance(value, torch.Tensor) else "cuda" if value == "cpu" else value

        tried, leaks = 0, set()
        for entry in catalogue.op_db:
            with contextlib.suppress(Exception):
                samples = list(zip(range(3), entry.sample_inputs("cpu", torch.float32)))
                for _, sample in samples:
                    first, args, kwargs = tree_map(placed, (sample.input, sample.args, sample.kwargs))
                    if not isinstance(first, torch.Tensor) and "device" not in kwargs:
                        continue
                    with mock.patch.object(torch, "manual_seed"), mock.patch.object(torch, "set_rng_state"):
                        before = torch.get_rng_state()
                        results = tree_leaves(entry.op(first, *args, **kwargs))
                        tried += 1
                        is_lost = any(isinstance(t, torch.Tensor) and not t.is_cuda for t in results)
                        if is_lost or not torch.equal(before, torch.get_rng_state()):
                            leaks.add(entry.name)
        assert tried > 1500 and not leaks, (tried, leaks)
        """)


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
def test_compiled_code_draws_from_the_gpus_stream(real, compiler):
    x, dropout, host = torch.ones(64).cuda(), nn.Dropout(), torch.get_rng_state()
    compiled = torch.compile(dropout, backend="aot_eager") if compiler == "compile" else torch.jit.script(dropout)
    masks = [torch.cuda.manual_seed(seed) or compiled(x).tolist() for seed in (1, 2, 1)]
    assert masks[0] == masks[2] != masks[1] and torch.equal(torch.get_rng_state(), host)
