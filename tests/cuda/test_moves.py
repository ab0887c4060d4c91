"""A move between host and GPU copies, and one within a side does not. The simulated Mac has memory of its own."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from redirecting import in_library, stored
from torch import nn

import torchferry as ferry
from torchferry._patch import modes

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is not redirected where it works"),
]


def gpu(*values):
    return torch.tensor(values or (1.0, 2.0), device="cuda")


def share_memory(first, second):
    before = second.tolist()
    with torch.no_grad():
        first.add_(1)
    return second.tolist() != before


TO_THE_GPU = {
    "cuda": lambda x: x.cuda(),
    "cuda, index": lambda x: x.cuda(0, non_blocking=True),
    "string": lambda x: x.to("cuda:0"),
    "device": lambda x: x.to(torch.device("cuda")),
    "index": lambda x: x.to(0),
    "keywords": lambda x: x.to(device="cuda", dtype=torch.float32, non_blocking=True),
    "tensor": lambda x: x.to(gpu()),
    "a tensor's device": lambda x: x.to(gpu().device),
    "a module's device": lambda x: x.to(next(nn.Linear(1, 1).cuda().parameters()).device),
    "a copied device": lambda x: x.to(copy.deepcopy(gpu().device)),
    "type_as": lambda x: x.type_as(gpu()),
    "type": lambda x: x.type(torch.cuda.FloatTensor),
    "a tensor's type": lambda x: x.type(gpu().type()),
    "as_tensor": lambda x: torch.as_tensor(x, device="cuda"),
    "in a library": lambda x: in_library("x.to(device)", x=x, device=torch.device("cuda")),
}
TO_THE_HOST = {
    "cpu": lambda x: x.cpu(),
    "string": lambda x: x.to("cpu"),
    "device": lambda x: x.to(torch.device("cpu")),
    "keywords": lambda x: x.to(device="cpu", non_blocking=False),
    "tensor": lambda x: x.to(torch.ones(1)),
    "a tensor's device": lambda x: x.to(torch.ones(1).device),
    "type_as": lambda x: x.type_as(torch.ones(1)),
    "type": lambda x: x.type(torch.FloatTensor),
    "as_tensor": lambda x: torch.as_tensor(x, device="cpu"),
    "in a library": lambda x: in_library("x.cpu()", x=x),
}
MOVES = [
    pytest.param(move, here, there, id=f"to {there}: {name}")
    for moves, here, there in [(TO_THE_GPU, "cpu", "cuda"), (TO_THE_HOST, "cuda", "cpu")]
    for name, move in moves.items()
]


@pytest.mark.parametrize(("move", "here", "there"), MOVES)
def test_a_move_copies_and_passes_gradients(real, move, here, there):
    original = torch.ones(2, device=here, requires_grad=True)
    moved = move(original)
    (moved * 3).sum().backward()
    assert original.grad.tolist() == [3, 3] and moved.is_cuda == (there == "cuda")
    assert not share_memory(original, moved) and not share_memory(moved, original)


@pytest.mark.parametrize(("move", "here", "there"), MOVES)
def test_a_move_to_where_it_is_returns_the_tensor(real, move, here, there):
    gpu()
    for tensor in (torch.ones(2, device=there, requires_grad=True), torch.ones(2, 2, device=there)[0]):
        assert move(tensor) is tensor


@pytest.mark.parametrize(("move", "here", "there"), MOVES)
def test_a_computed_tensor_is_where_its_operands_are(real, move, here, there):
    gpu()
    stays, crosses = (torch.ones(2, device=device).exp() * torch.tensor(2.0) for device in (there, here))
    assert move(stays) is stays and not share_memory(move(crosses), crosses)


@pytest.mark.torch_from(2, 1)
def test_what_is_made_under_a_default_device_is_on_the_gpu(real):
    with torch.device("cuda"):
        made, on_host = [torch.ones(2), nn.Linear(1, 1).bias, torch.ones(2) + 1], torch.ones(2, device="cpu")
    torch.set_default_device("cuda")
    made.append(torch.ones(2))
    torch.set_default_device(None)
    assert all(t.is_cuda and t.cuda() is t and not share_memory(t, t.cpu()) for t in made) and not on_host.is_cuda


ON_THE_HOST = {
    "from_numpy": lambda: torch.from_numpy(np.ones(2, "float32")),
    "Tensor": lambda: torch.Tensor([1, 1]),
    "FloatTensor": lambda: torch.FloatTensor([1, 1]),
    "pinned": lambda: torch.ones(2).pin_memory(),
    "loaded": lambda: torch.load(stored(gpu()), map_location="cpu"),
    "from a worker": lambda: next(iter(torch.utils.data.DataLoader(torch.ones(2), 2, num_workers=1))),
    "fetched": lambda: gpu().cpu(),
}


@pytest.mark.parametrize("source", ON_THE_HOST)
def test_what_starts_on_the_host(real, source):
    gpu()
    tensor = ON_THE_HOST[source]()
    assert not tensor.is_cuda and tensor.cpu() is tensor and not share_memory(tensor, tensor.cuda())


def test_what_was_made_before_the_first_move_is_on_the_host(real):
    early = torch.ones(2).exp()
    assert not share_memory(early, early.cuda()) and early.cpu() is early and not early.is_cuda


def test_arrays_share_memory_with_the_host_alone(real):
    array, weight = np.zeros(2, "float32"), gpu()
    sent, alias = torch.as_tensor(array, device="cuda"), torch.as_tensor(array)
    array += 1
    weight.cpu().numpy()[:] = 0
    assert (sent.tolist(), alias.tolist(), weight.tolist()) == ([0, 0], [1, 1], [1, 2])


def test_the_best_weights_stay_as_they_were(real):
    model = nn.Linear(1, 1).cuda()
    optimizer, kept = torch.optim.SGD(model.parameters(), lr=1), []
    for _ in range(100):
        kept.append({name: value.cpu() for name, value in model.state_dict().items()})
        optimizer.zero_grad()
        model(torch.ones(1).cuda()).sum().backward()
        optimizer.step()
    assert np.diff([state["bias"].item() for state in kept]) == pytest.approx([-1] * 99, abs=1e-4)


def test_a_long_loop_leaves_its_data_set_alone_and_writes_through_on_the_gpu(real):
    images, total = torch.full((4,), 255.0), gpu(0.0)
    for _ in range(300):
        batch = images[torch.tensor([0, 1])].cuda()
        view = images[2:].cuda()
        batch /= 255
        view /= 255
        total.to("cuda").add_(batch.sum() + view.sum())
    assert images.tolist() == [255] * 4 and total.item() == 1200


def test_a_module_keeps_its_parameters_and_their_ties(real):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = weight = model[0].weight
    on_host = weight.detach()
    assert model.cuda()[0].weight is model[1].weight is weight and not share_memory(weight, on_host)
    on_gpu = weight.detach()
    assert share_memory(model.cuda().to("cuda")[0].weight, on_gpu)
    assert model.cpu()[0].weight is model[1].weight is weight and not share_memory(weight, on_gpu)


def test_a_move_in_another_thread_copies(real):
    host, moved = torch.ones(2), []
    thread = threading.Thread(target=lambda: moved.append(host.cuda()))
    thread.start()
    thread.join()
    assert not share_memory(host, moved[0]) and moved[0].cuda() is moved[0]


def test_a_thread_that_is_older_than_the_activation_is_followed(torchferry_device):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with ferry.activate(torchferry_device, quiet=True):
            assert pool.submit(lambda: (torch.ones(1).cuda(1) * 2).device.index).result() == 1
        assert pool.submit(lambda: (torch.ones(1) * 2).item()).result() == 2


def test_a_script_that_never_uses_the_gpu_copies_nothing(real):
    computed = torch.ones(2).exp()
    assert computed.cpu() is computed.to("cpu") is computed.to(torch.ones(1).device) is computed


def test_following_leaves_nothing_behind():
    with ferry.activate("cpu", quiet=True):
        assert len(modes.stack()) == 1
    assert modes.stack() == []


@pytest.mark.torch_from(2, 3)
def test_following_does_not_change_a_transformers_fast_path():
    layer, x = nn.TransformerEncoderLayer(8, 2, batch_first=True).eval(), torch.randn(2, 3, 8)
    with torch.no_grad():
        expected = layer(x)
        with ferry.activate("cpu", quiet=True):
            assert torch.equal(layer.cuda()(x.cuda()).cpu(), expected)


def test_a_repeated_idle_move_still_sees_layouts_and_tracers(real):
    def ordered(x):
        return x.to(memory_format=torch.channels_last)

    def cast(x):
        return x.to(torch.float32)

    images = torch.ones(2, 2, 2, 2).cuda()
    for _ in range(2):
        assert ordered(last := ordered(images)) is last and cast(images) is images
    assert ordered(images).stride() == last.stride()
    if hasattr(torch.jit, "trace"):
        assert "aten::to" in str(torch.jit.trace(cast, images).graph)


def test_a_line_that_repeats_still_judges_each_tensor(real, capsys):
    with ferry.activate(real):
        tensors = [torch.ones(2), gpu(), torch.ones(2, dtype=torch.int64), nn.Parameter(gpu())]
        for _ in range(300):
            for tensor, is_there in zip(tensors, [False, True, False, True], strict=True):
                moved, back = tensor.to("cuda"), tensor.to("cpu")
                assert (moved is tensor, back is tensor, moved.is_cuda) == (is_there, not is_there, True)
    assert "(1202x)" in capsys.readouterr().err


def test_a_line_that_did_nothing_moves_once_an_equal_name_means_another_side(real):
    x, names = gpu(), in_library("x.device, str(x.device), x.device.type", x=gpu())
    for name, other in [*zip(names, [torch.device("cpu"), "cpu", "cpu"], strict=True), (names[2], names[2])]:
        moved = []
        for current, device in [(0, name), (0, name), (1, other)]:
            with torch.cuda.device(current):
                moved.append(x.to(device))
        assert [tensor is x for tensor in moved] == [True, True, False]


def test_a_librarys_own_to_hands_on_the_scripts_cpu(real):
    source = "type('Model', (torch.nn.Linear,), {'to': function})"
    to = in_library("lambda self, *args: torch.nn.Module.to(self, *args)")
    to.__code__ = to.__code__.replace(co_name="to")
    model = in_library(source, function=to)(1, 1).to("cuda")
    best = model.to("cpu").state_dict()
    assert not best["bias"].is_cuda and not share_memory(model.to("cuda").bias, best["bias"])
    on_gpu = model.bias.detach()
    assert not share_memory(in_library("model.to('cpu')", model=model).bias, on_gpu)


@pytest.mark.torch_from(2, 5)
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_move_in_compiled_code_copies(real, backend):
    images, weight = torch.full((2,), 255.0), gpu()
    scaled = torch.compile(lambda x, w: (x.cuda().div_(255), w.cpu().zero_()), backend=backend)(images, weight)[0]
    assert (scaled.tolist(), images.tolist(), weight.tolist()) == ([1, 1], [255, 255], [1, 2])


def test_sides_outlast_an_activation():
    with ferry.activate("cpu", quiet=True):
        weight = gpu()
    with ferry.activate("cpu", quiet=True):
        assert not share_memory(weight.cpu(), weight) and weight.is_cuda


def test_a_move_of_what_was_loaded_copies(real):
    images = torch.load(stored(torch.full((4,), 255.0)))
    images[:2].cuda().div_(255)
    assert images.tolist() == [255] * 4


@pytest.mark.torch_from(2, 3)
def test_what_safetensors_loads_is_on_the_side_that_was_named(real, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file({"images": torch.full((2,), 255.0)}, path := tmp_path / "data.safetensors")
    with ferry.activate(real, strict=True, quiet=True):
        on_gpu, on_host = safetensors.load_file(path, "cuda")["images"], safetensors.load_file(path)["images"]
        on_host.cuda().div_(255)
        assert on_host.tolist() == [255] * 2 and not on_host.is_cuda and on_gpu.cuda() is on_gpu


@pytest.mark.torch_from(2, 6)
def test_a_snapshot_of_adams_state_stays_as_it_was(real):
    weight = torch.ones(2, device="cuda", requires_grad=True)
    optimizer = torch.optim.Adam([weight], betas=(torch.tensor(0.5), torch.tensor(0.5)))
    snapshots = []
    for _ in range(20):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        snapshots.append(optimizer.state[weight]["exp_avg"].cpu())
    assert [snapshot[0].item() for snapshot in snapshots] == [1 - 0.5**step for step in range(1, 21)]
