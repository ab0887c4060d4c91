"""Plain CUDA code and what it must give. It runs under `activate`, and on the simulated GPUs, which vouch for it."""

import copy
import io
import json
import pickle
import threading
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.fx
import torch.nn.functional as F
from redirecting import stored
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchferry as ferry

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning", "ignore::DeprecationWarning")
PLACES = ["cpu", "cuda:0", "cuda:1"]


@pytest.fixture(autouse=True)
def two_gpus(torchferry_device):
    if not torch.cuda.is_available():
        with ferry.activate(torchferry_device, quiet=True, gpus=2):
            yield
    elif torchferry_device.type == "cuda" and torch.cuda.device_count() > 1:
        yield
    else:
        pytest.skip("needs two GPUs, or none")


def places(*tensors):
    return [str(tensor.device) for tensor in tensors]


def ones(place, **options):
    return torch.ones(2, 2, device=place, **options)


def test_a_device_that_is_named_at_run_time():
    host = json.loads('"cpu"')
    assert places(ones("cuda").to(host), ones(host), ones(torch.device(host + ":0"))) == ["cpu"] * 3


def test_each_index_is_a_gpu_of_its_own():
    first = ones("cuda")
    second = first.to("cuda:1")
    first += 1
    assert places(first, second, second * 2, second.cuda(), first.cuda(1)) == [f"cuda:{n}" for n in (0, 1, 1, 0, 1)]
    with torch.cuda.device(1):
        assert second.cuda() is second and places(ones("cuda"), first + 1) == ["cuda:1", "cuda:0"]
    assert second.tolist() == [[1, 1], [1, 1]]


RESULTS = {
    "a host scalar": lambda x: torch.tensor(2.0) * x,
    "a host index": lambda x: x[torch.tensor([1, 0])],
    "a mask": lambda x: x[x > 0],
    "keywords": lambda x: torch.add(input=x, other=1),
    "a list": lambda x: torch.cat([x, x]),
    "a tuple of results": lambda x: x.max(0).indices,
    "an operator by name": lambda x: torch.ops.aten.add(x, x),
    "a Python function": lambda x: F.normalize(x),
    "a cast": lambda x: x.half().to(torch.int32),
    "a copy": lambda x: copy.deepcopy(x),
    "a copied parameter": lambda x: copy.deepcopy(nn.Parameter(x)),
    "sparse": lambda x: (x.to_sparse() * 2).to_dense(),
    "an emptied tensor": lambda x: x.clone().set_(),
    "a subclass": lambda x: x.as_subclass(type("Image", (torch.Tensor,), {})).exp().to(torch.float16),
    "one of a list": lambda x: torch._foreach_add([torch.ones(1), x, torch.ones(1).cuda()], 1)[1],
    "a distribution": lambda x: torch.distributions.Normal(x, 1).sample(),
    "packed": lambda x: nn.utils.rnn.pack_padded_sequence(x, [2, 1]).data,
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_is_where_its_operands_are(name):
    assert places(*(RESULTS[name](ones(place)) for place in PLACES)) == PLACES


def test_what_stays_on_the_host_beside_a_gpus_tensor():
    count, host, gpu = torch.tensor(2, device="cuda"), ones("cpu"), ones("cuda")
    packed = nn.utils.rnn.pack_padded_sequence(gpu, [2, 1])
    made = torch.arange(count), torch.randperm(count), torch.tensor([count, count]), host.repeat(count, 1)
    same = host.copy_(gpu), host.view_as(gpu), packed.batch_sizes, nn.utils.rnn.pad_packed_sequence(packed)[1]
    assert places(*made, *same) == ["cpu"] * 8


def test_threads_long_loops_and_workers():
    def compute():
        for step in range(400):
            last = [ones(place) for place in PLACES][step % 3] * 2 if step > 396 else ones("cuda") * 2
        return places(last, *(ones(place).exp() for place in PLACES))

    assert compute() == ThreadPoolExecutor(1).submit(compute).result() == ["cpu", *PLACES]
    operands, seen = [ones(place) for place in PLACES], []
    thread = threading.Thread(target=lambda: seen.extend(x * 2 for x in operands))
    thread.start(), thread.join()
    assert places(*seen) == PLACES


class Watched(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seen):
        ctx.seen = seen
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        ctx.seen += [gradient, gradient * 2]
        return gradient * 2, None


@pytest.mark.parametrize("place", PLACES)
def test_gradients_are_where_their_tensors_are(place):
    seen, at_home = [], []
    source, layers = ones("cpu", requires_grad=True), nn.Sequential(nn.Linear(2, 2), nn.ReLU()).to(place)
    source.register_hook(at_home.append)
    (x := source.to(place)).register_hook(lambda gradient: seen.extend([gradient, gradient + 1]))
    layers[0].register_full_backward_hook(lambda module, inputs, outputs: seen.extend([*inputs, *outputs]))
    layers[1].register_backward_hook(lambda module, inputs, outputs: seen.extend([*inputs, *outputs]))
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: seen.append(saved) or saved, lambda saved: saved):
        loss = Watched.apply(layers(x), seen).exp().sum().cpu()
    weight, on_host = torch.autograd.grad(loss, [layers[0].weight, source], retain_graph=True)
    loss.backward()
    assert set(places(*seen, weight, layers[0].weight.grad)) == {place} and len(seen) > 16
    assert set(places(*at_home, on_host, source.grad)) == {"cpu"}


@pytest.mark.torch_from(2, 4)
def test_fused_sgd_keeps_its_momentum_on_the_gpu():
    optimizer = torch.optim.SGD([weight := ones("cuda:1", requires_grad=True)], 0.1, 0.9, fused=True)
    weight.sum().backward(), optimizer.step()
    assert places(optimizer.state[weight]["momentum_buffer"]) == ["cuda:1"]


def test_dlpack_shares_the_gpus_memory():
    assert places(torch.from_dlpack(ones("cuda")), torch.from_dlpack(ones("cpu"))) == ["cuda:0", "cpu"]


def test_a_layers_gradients_are_on_its_own_gpu():
    (layer := nn.Linear(2, 2).cuda(1))(ones("cuda:1")).sum().backward()
    assert places(layer.weight.grad, layer.bias.grad) == ["cuda:1"] * 2


@pytest.mark.torch_from(2, 5)
def test_subclasses_that_wrap_tensors():
    class Wrapper(torch.Tensor):
        def __new__(cls, inner):
            return torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)

        __torch_dispatch__ = classmethod(lambda *args: NotImplemented)

    jagged = torch.nested.nested_tensor([ones("cuda:1"), ones("cuda:1")[:1]], layout=torch.jagged)
    assert places(Wrapper(ones("cuda:1")), jagged * 2, *(jagged * 2).unbind()) == ["cuda:1"] * 4


def test_fx_traces_code_that_names_a_tensors_device():
    def shifted(x):
        return x + torch.ones(2).to(x.device) + torch.ones(x.size(0), device=x.device)

    result = torch.fx.symbolic_trace(shifted)(ones("cuda"))
    assert result.tolist() == [[3, 3]] * 2 and result.is_cuda


@pytest.mark.torch_from(2, 9)
@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_the_gpus_branch(strict):
    class Branching(nn.Module):
        def forward(self, x):
            return x + (x * 2).is_cuda + 10 * (x.device.type == "cuda")

    sums = [torch.export.export(Branching(), (ones(p),), strict=strict).module()(ones(p)).sum() for p in PLACES[:2]]
    assert [total.item() for total in sums] == [4, 48]


@pytest.mark.torch_from(2, 3)
def test_the_module_of_a_tensors_device_is_cudas():
    assert torch.get_device_module() is torch.get_device_module(ones("cuda").device) is torch.cuda
    assert torch.get_device_module("cpu") is torch.cpu


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad"])
def test_an_optimizer_keeps_its_state_beside_each_parameter(name):
    weights = [torch.linspace(1, 2, 6).view(2, 3).to(place).requires_grad_() for place in PLACES]
    optimizers = [
        getattr(torch.optim, name)([w], 0.1, weight_decay=0.1, **{"momentum": 0.9} if name == "SGD" else {})
        for w in weights
    ]
    for _ in range(3):
        for weight, optimizer in zip(weights, optimizers, strict=True):
            optimizer.zero_grad()
            weight.sin().sum().backward()
            nn.utils.clip_grad_norm_([weight], 1)
            stale = weight.square().sum()
            optimizer.step()
    for weight, optimizer in zip(weights, optimizers, strict=True):
        assert {value.device for key, value in optimizer.state[weight].items() if key != "step"} == {weight.device}
        torch.testing.assert_close(weight.cpu(), weights[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def through_a_legacy_file(value, folder):
    torch.save(value, folder / "old.pt", _use_new_zipfile_serialization=False)
    return torch.load(folder / "old.pt")


FILES = {
    "zip": lambda value, folder: torch.load(stored(value)),
    "legacy": through_a_legacy_file,
    "pickle": lambda value, folder: pickle.loads(pickle.dumps(value)),
}


@pytest.mark.parametrize("way", FILES)
def test_sides_survive_a_file(way, tmp_path):
    tensors = [torch.ones(size, device=place) for size in (0, 2) for place in reversed(PLACES)]
    tensors += [tensors[3][1:], nn.Parameter(tensors[4])]
    loaded = FILES[way](tensors, tmp_path)
    assert places(*loaded) == places(*tensors) and all(tensor.to(tensor.device) is tensor for tensor in loaded)


def test_a_map_location_is_given_cudas_tags():
    def load(place):
        return places(*torch.load(stored([ones(place) for place in PLACES]), map_location=place))

    tags = []
    assert load({"cuda:0": "cpu", "cuda:1": "cuda:0"}) == ["cpu", "cpu", "cuda:0"] and load("cuda:1") == ["cuda:1"] * 3
    assert load(lambda storage, tag: tags.append(tag) or storage) == ["cpu"] * 3 and tags == PLACES


def test_files_that_follow_each_other_in_one_stream():
    stream = io.BytesIO()
    for value in (1, 2):
        torch.save(ones("cuda") * value, stream, _use_new_zipfile_serialization=False)
    stream.seek(0)
    assert [torch.load(stream).sum().item() for _ in range(2)] == [4, 8]


def test_sides_survive_a_file_with_plain_classes_in_it():
    options = {"weights_only": False} if torch.cuda.device_count() > 1 and ones("cuda").storage().is_cuda else {}
    saved = {"args": Namespace(rate=0.1), "tensors": [ones(place) for place in PLACES]}
    assert places(*torch.load(stored(saved), **options)["tensors"]) == PLACES


def test_the_librarys_moves_copy():
    model = nn.Linear(1, 1).to(ferry.device())
    best, arrays, before = ferry.to(model.state_dict(), "cpu"), ferry.to_numpy(model.state_dict()), model.bias.item()
    model.bias.data += 1
    assert best["bias"].item() == arrays["bias"].item() == before and places(model.bias) == ["cuda:0"]
    assert places(*ferry.to(best, "cuda:1").values(), ferry.to(model, "cpu").bias) == ["cuda:1", "cuda:1", "cpu"]


def test_the_librarys_files_load_onto_the_side_that_is_named(tmp_path):
    def make():
        model = nn.Linear(2, 2).cuda(1)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved, restored = make(), make()
    saved["model"](ones("cuda:1")).sum().backward(), saved["optimizer"].step()
    ferry.Checkpoints(tmp_path / "run", **saved).save(1), ferry.Checkpoints(tmp_path / "run", **restored).restore()
    weight = restored["model"].weight
    assert places(weight, restored["optimizer"].state[weight]["exp_avg"]) == ["cuda:1"] * 2
    ferry.save([weight, weight[0]], tmp_path / "a.pt")
    assert [places(*ferry.load(tmp_path / "a.pt", place)) for place in PLACES] == [[place] * 2 for place in PLACES]


def test_a_pinning_loader_copies():
    images = torch.full((2, 4), 255.0)
    loader = torch.utils.data.DataLoader(images, batch_size=None, pin_memory=True)
    assert [batch.div_(255)[0].item() for _ in range(2) for batch in loader] == [1] * 4 and loader.pin_memory


@pytest.mark.torch_from(2, 1)
def test_torch_func():
    weight, x = torch.ones(3, device="cuda:1"), torch.ones(2, 3)
    gradients = torch.func.vmap(torch.func.grad(lambda w, x: (w * x.to(w.device)).sum()), (None, 0))(weight, x)
    assert places(gradients, torch.func.jacrev(torch.sin)(weight)) == ["cuda:1"] * 2 and gradients.sum() == 6


def upload_and_scale(x, like):
    return x.to(like.device).div_(255)


class Uploading(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.calls = nn.ModuleList([nn.Identity(), nn.Linear(2, 2)]), 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        x = upload_and_scale(x, self.total)
        self.calls += 1
        self.total += x.sum()
        for layer in self.layers:
            x = layer(x)
        return x, x.cpu()


COMPILERS = [
    pytest.param(lambda code: torch.compile(code, backend="eager"), id="compile", marks=pytest.mark.torch_from(2, 5)),
    pytest.param(lambda code: torch.jit.script(code), id="script", marks=pytest.mark.torchscript),
]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_compiled_code_moves_as_eager_code_does(compiler):
    images, there = torch.full((2,), 255.0), torch.full((2,), 255.0, device="cuda")
    function, model = compiler(upload_and_scale), compiler(nn.Sequential(Uploading()).cuda())
    assert function(images, there).tolist() == [1, 1] and function(there, there).is_cuda and there.tolist() == [1, 1]
    assert [places(*model(images)) for _ in range(2)] == [["cuda:0", "cpu"]] * 2 and images.tolist() == [255, 255]
    part = next(module for module in model.modules() if hasattr(module, "calls"))
    assert (part.calls, part.total.item()) == (2, 4)


@pytest.mark.torchscript
def test_a_trace_and_a_loaded_script_run_on_their_tensors_side():
    model, x = nn.Linear(2, 2).to("cuda:1"), ones("cuda:1")
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()), map_location="cuda:1")
    assert places(torch.jit.trace(model, x)(x), loaded(x), loaded.weight, copy.deepcopy(loaded).bias) == ["cuda:1"] * 4


@pytest.mark.torch_from(2, 4)
def test_a_custom_operator_sees_its_own_results(request):
    @torch.library.custom_op(f"as_on_a_gpu::op{abs(hash(request.node.name))}", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        assert places(x * 2, x.cpu() * 2) == ["cuda:1", "cpu"]
        return x * 2

    assert places(double(ones("cuda:1"))) == ["cuda:1"]


@pytest.mark.torch_from(2, 9)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_autocast_and_dropout(reentrant):
    layer, x, gradients = nn.Sequential(nn.Linear(2, 64), nn.Dropout()).cuda(), ones("cuda", requires_grad=True), []
    for call in (layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        with torch.autocast("cuda", torch.bfloat16):
            out = call(x)
        x.grad = None
        out.sum().backward()
        gradients.append((x.grad.tolist(), torch.rand(1, device="cuda").item()))
    assert gradients[0] == gradients[1] and out.dtype is torch.bfloat16


def test_each_gpu_has_a_stream_of_its_own():
    torch.manual_seed(1)
    first = torch.rand(4, device="cuda:0").tolist()
    with torch.random.fork_rng(devices=[1]):
        again = torch.rand(4, device="cuda:1").tolist(), torch.rand(4, device="cuda:0").tolist()
    assert torch.rand(4, device="cuda:1").tolist() == first == again[0]
    assert torch.rand(4, device="cuda:0").tolist() not in again


def test_dropout_in_evaluation_draws_nothing():
    state = torch.cuda.get_rng_state()
    F.dropout(ones("cuda"), training=False)
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_data_parallel_gives_each_gpu_its_part():
    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(1, momentum=1)

        def forward(self, x, power):
            assert x.device == self.norm.weight.device == torch.ones(1).cuda().device
            return {"normalised": self.norm(x), "loss": (self.norm.weight * x**power).mean()}

    model = nn.DataParallel(WithLoss().cuda())
    results = model(torch.tensor([[0.0], [2], [10], [14]]), power=1)
    results["loss"].sum().backward()
    assert results["loss"].tolist() == [1, 12] and places(*results.values()) == ["cuda:0"] * 2
    assert results["normalised"].flatten().tolist() == pytest.approx([-1, 1, -1, 1], abs=1e-4)
    assert (model.module.norm.running_mean.item(), model.module.norm.weight.grad.item()) == (1, 13)
