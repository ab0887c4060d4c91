"""CUDA graphs. Replays are compared with the same steps run eagerly."""

import cmath
import copy
import gc
import importlib.util
import json
import random
import threading
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from redirecting import stored
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchferry as ferry
from torchferry.errors import UnsupportedError

pytestmark = pytest.mark.torch_from(2, 6)


def captured(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def on_a_side_stream(work, times=2):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(times):
            work()
    torch.cuda.current_stream().wait_stream(stream)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(4, 3, num_layers=2, dropout=0.2, batch_first=True)

    def forward(self, x):
        return self.layer(x)[0][:, -1]


class Checkpointed(nn.Sequential):
    def __init__(self, is_reentrant):
        super().__init__(nn.Linear(4, 8), nn.Sequential(nn.Dropout(), nn.Linear(8, 8)), nn.Dropout(), nn.Linear(8, 3))
        self.is_reentrant = is_reentrant

    def forward(self, x):
        return self[3](self[2](checkpoint(self[1], self[0](x), use_reentrant=self.is_reentrant)))


def perceptron():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.ReLU(inplace=True), nn.Linear(8, 3))


def convolutional():
    layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.RReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 3)).to(memory_format=torch.channels_last)


def transformer():
    return nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.Flatten(), nn.Linear(20, 3))


def assert_trains_as_eagerly(make_model, shape, make_optimizer, between=lambda optimizer: None, update=None):
    """Also checks that the capture itself changes nothing."""

    def train(is_graphed):
        def step():
            loss = F.cross_entropy(model(x), y) if update is None else update(model, optimizer, x, y, kept)
            if update is None:
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
            return loss

        def fresh_step():
            optimizer.zero_grad()
            return step()

        def state():
            return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], torch.cuda.get_rng_state()])

        torch.manual_seed(1)
        model, kept = make_model().cuda(), {}
        optimizer = make_optimizer(model.parameters())
        x, y = torch.randn(shape, device="cuda"), torch.randint(3, shape[:1], device="cuda")
        on_a_side_stream(fresh_step)
        if is_graphed:
            before = state()
            graph, loss = captured(fresh_step)
            torch.testing.assert_close(state(), before, rtol=0, atol=0)
        losses = []
        for _ in range(3):
            x.copy_(torch.randn(shape))
            between(optimizer)
            losses.append((graph.replay() or loss if is_graphed else fresh_step()).item())
        return losses, state(), [parameter.grad for parameter in model.parameters()]

    assert_same(train(is_graphed=True), train(is_graphed=False))


@pytest.mark.parametrize(
    ("make_model", "shape"),
    [
        pytest.param(perceptron, (6, 4), id="perceptron"),
        pytest.param(convolutional, (6, 2, 6, 6), id="convolutional"),
        pytest.param(transformer, (6, 5, 4), id="transformer"),
        pytest.param(lambda: Recurrent(nn.LSTM), (6, 5, 4), id="lstm"),
        pytest.param(lambda: Recurrent(nn.GRU), (6, 5, 4), id="gru"),
        pytest.param(lambda: Checkpointed(True), (6, 4), id="reentrant-checkpoint"),
        pytest.param(lambda: Checkpointed(False), (6, 4), id="checkpoint"),
    ],
)
def test_a_replayed_step_trains_as_the_eager_one(real, make_model, shape):
    assert_trains_as_eagerly(make_model, shape, lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {}) for name in ("Adadelta", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")],
        ("Adam", {"foreach": True, "amsgrad": True}),
        ("AdamW", {"fused": True}),
    ],
)
def test_a_capturable_optimizer_counts_steps_and_follows_its_learning_rate(real, name, options):
    def make_optimizer(parameters):
        rate = 0.01 if name in ("ASGD", "Rprop") else torch.tensor(0.01, device="cuda")
        return getattr(torch.optim, name)(parameters, rate, capturable=True, **options)

    def halve_the_rate(optimizer):
        if isinstance(rate := optimizer.param_groups[0]["lr"], torch.Tensor):
            rate.mul_(0.5)

    assert_trains_as_eagerly(perceptron, (6, 4), make_optimizer, halve_the_rate)


@pytest.mark.parametrize("is_cached", [True, False])
def test_autocast_and_the_scaler(real, is_cached):
    def update(model, optimizer, x, y, kept):
        scaler = kept.setdefault("scaler", torch.amp.GradScaler(init_scale=2.0**18, growth_interval=2))
        with torch.autocast("cuda", cache_enabled=is_cached):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss + scaler._scale.log2()

    with ferry.activate(real, precision="keep", quiet=True):
        fused = lambda parameters: torch.optim.Adam(parameters, fused=True, capturable=True)  # noqa: E731
        assert_trains_as_eagerly(perceptron, (6, 4), fused, update=update)


def test_numbers_are_frozen_and_state_made_in_the_capture_is_made_again(real):
    weight = torch.ones(1, device="cuda", requires_grad=True)
    optimizer = torch.optim.Adam([weight], lr=0.25, capturable=True)
    graph, _ = captured(lambda: (weight.sum().backward(), optimizer.step()))
    optimizer.param_groups[0]["lr"] = 100
    for _ in range(3):
        graph.replay()
    assert weight.item() == pytest.approx(0.25) and optimizer.state[weight]["step"] == 1


def test_gradients_are_overwritten_if_made_in_the_capture_and_else_accumulate(real):
    new, old = (torch.ones(2, device="cuda", requires_grad=True) for _ in range(2))
    old.grad = torch.ones_like(old)
    graph, _ = captured(lambda: (3 * new + 2 * old).sum().backward())
    assert old.grad.tolist() == [1, 1]
    graph.replay(), graph.replay()
    assert (new.grad.tolist(), old.grad.tolist()) == ([3, 3], [5, 5])


@pytest.mark.parametrize("is_sparse", [False, True])
def test_inputs_may_hold_garbage_in_the_capture(real, is_sparse):
    if is_sparse and real.type != "cpu":
        pytest.skip("the sparse kernels of MPS depend on the release")
    table, bag = nn.Embedding(4, 3, sparse=is_sparse).cuda(), nn.EmbeddingBag(4, 3).cuda()
    twins = copy.deepcopy([table, bag])
    rows = torch.full((2, 2), 2**40, device="cuda")

    def step(table, bag):
        (F.cross_entropy(table(rows[0]) + bag(rows), rows[1]) + (7 // (rows - 2**40)).sum()).backward()
        torch.optim.SGD([table.weight, bag.weight], lr=1).step()
        return F.one_hot(rows, 4)

    graph, marks = captured(lambda: step(table, bag))
    with pytest.raises((IndexError, RuntimeError)):
        graph.replay()
    rows.copy_(torch.tensor([[3, 1], [0, 2]]))
    graph.replay()
    assert_same([marks, table.weight, bag.weight], [step(*twins), twins[0].weight, twins[1].weight])


def test_each_replay_draws_the_numbers_that_an_eager_run_would(real):
    generator, x = torch.Generator("cuda"), torch.ones(16, device="cuda")

    def draw():
        return torch.stack([F.dropout(x), torch.rand(16, device="cuda"), x.clone().normal_(generator=generator)])

    for seed in (torch.manual_seed, torch.cuda.manual_seed):
        seed(5), generator.manual_seed(6)
        expected, host = [draw(), draw()], torch.get_rng_state()
        torch.cuda.manual_seed(5), generator.manual_seed(6)
        graph, drawn = captured(draw)
        assert_same([graph.replay() or drawn.clone() for _ in range(2)], expected)
        assert not torch.equal(*expected) and torch.equal(torch.get_rng_state(), host)


def test_work_on_the_host_runs_once(real):
    x, calls, factor = torch.zeros(2, device="cuda"), torch.zeros(()), torch.tensor(2.0)

    def work():
        calls.add_(1)
        x.add_(factor * calls).add_(int(torch.ones(3).sum()))
        x[0] += torch.FloatTensor([4]).item()
        return torch.rand(2)

    graph, noise = captured(work)
    before = noise.clone()
    factor.fill_(100)
    graph.replay(), graph.replay()
    assert x.tolist() == [18, 10] and calls == 1 and torch.equal(noise, before) and not noise.is_cuda


def test_copies_that_do_not_block_are_replayed(real):
    source, sink = torch.zeros(2, pin_memory=True), torch.zeros(2, pin_memory=True)
    x = torch.zeros(2, device="cuda")

    def work():
        total = x.copy_(source, non_blocking=True) + source.to("cuda", non_blocking=True) + 1
        sink.copy_(total, non_blocking=True)
        return total.to("cpu", non_blocking=True)

    graph, fetched = captured(work)
    assert sink.tolist() == [0, 0]
    source.fill_(3)
    graph.replay()
    assert sink.tolist() == fetched.tolist() == [7, 7] and not fetched.is_cuda


def test_a_graph_keeps_to_memory_and_not_to_tensors(real):
    x, out = torch.arange(4.0, device="cuda").view(2, 2), torch.empty(0, device="cuda")
    graph, result = captured(lambda: (torch.mul(x, 2, out=out), (x + 1).t_()[0])[1])
    address, memory = result.data_ptr(), x.view(4)
    x.t_()
    x.data = torch.zeros(3, device="cuda")
    memory += 10
    graph.replay()
    assert out.tolist() == [[20, 22], [24, 26]] and result.tolist() == [11, 13] and result.data_ptr() == address


def test_graphs_feed_each_other_and_can_be_captured_again(real):
    x = torch.ones(2, device="cuda")
    first, doubled = captured(lambda: x * 2, pool=torch.cuda.graph_pool_handle(), capture_error_mode="thread_local")
    second, _ = captured(lambda: x.copy_(doubled + 1), pool=first.pool(), stream=torch.cuda.Stream())
    for graph in (first, second, first, second):
        graph.replay()
    assert x.tolist() == [7, 7] and first.pool() == second.pool() and isinstance(first, torch.cuda.CUDAGraph)
    first.reset()
    with torch.cuda.stream(torch.cuda.Stream()):
        first.capture_begin()
        x.neg_()
        first.capture_end()
    first.replay()
    assert x.tolist() == [-7, -7]


def test_only_streams_that_joined_the_capture_are_recorded(real):
    joined, apart, seen = torch.zeros(1, device="cuda"), torch.zeros(1, device="cuda"), []

    def work():
        on_a_side_stream(lambda: seen.append(torch.cuda.is_current_stream_capturing()) or joined.add_(1), times=1)
        with torch.cuda.stream(torch.cuda.Stream()):
            seen.append(torch.cuda.is_current_stream_capturing())
            apart.add_(1)
        thread = threading.Thread(target=lambda: seen.append(apart.item()))
        thread.start(), thread.join()

    graph, _ = captured(work)
    graph.replay(), graph.replay()
    assert (joined.item(), apart.item(), seen) == (2, 1, [True, False, 1])
    assert not torch.cuda.is_current_stream_capturing()


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_decoding_with_a_cache(real, mode):
    def decode(token, position, cache):
        cache[:, position] = table(token)[None]
        mask = torch.arange(4, device="cuda") <= position
        scores = F.scaled_dot_product_attention(table(token)[None], cache, cache, mask[None])
        token.copy_(head(scores.reshape(1, -1)).argmax(-1))
        position += 1

    table, head = nn.Embedding(5, 4).cuda(), nn.Linear(4, 5).cuda()
    with mode():
        state = [torch.tensor([2]).cuda(), torch.tensor([0]).cuda(), torch.zeros(1, 4, 4).cuda()]
        expected = copy.deepcopy(state)
        graph, _ = captured(lambda: decode(*state))
        for _ in range(4):
            decode(*expected)
    with torch.autocast("cuda", torch.bfloat16):  # the modes of a replay's caller do not reach it
        for _ in range(4):
            graph.replay()
    assert_same(state, expected)


def test_make_graphed_callables(real):
    def train(is_graphed):
        torch.manual_seed(1)
        model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 3)).cuda(), torch.randn(6, 4).cuda()
        optimizer, measure = torch.optim.Adam(model.parameters()), lambda y: y.square().mean()
        if is_graphed:
            samples = (torch.zeros_like(x),), (torch.zeros(6, 3, device="cuda", requires_grad=True),)
            model, measure = torch.cuda.make_graphed_callables((model, measure), samples)
        torch.manual_seed(2)
        for step in range(3):
            optimizer.zero_grad()
            measure(model(x + step)).backward()
            optimizer.step()
        return model.state_dict(), model.eval()(x)

    assert_same(train(is_graphed=True), train(is_graphed=False))
    refusal = pytest.raises(RuntimeError, match="cache_enabled")
    with ferry.activate(real, precision="keep", quiet=True), torch.autocast("cuda", torch.bfloat16), refusal:
        torch.cuda.make_graphed_callables(torch.sin, (torch.ones(1).cuda(),))


def test_compiled_code_runs_eagerly_in_a_capture(real):
    def opaque(graph, inputs):
        return lambda *args: compiled_calls.append(1) or graph(*args)

    weight, compiled_calls = torch.ones(2, device="cuda", requires_grad=True), []
    square = torch.compile(lambda w: (w * w * torch.tensor(1.0, device="cuda")).sum(), backend=opaque, fullgraph=True)
    optimizer = torch.optim.RMSprop([weight], lr=0.25, alpha=0)
    update = torch.compile(optimizer.step, backend="eager")
    square(weight).backward(), optimizer.step(), optimizer.zero_grad()
    graph, _ = captured(lambda: (square(weight).backward(), update()))
    graph.replay(), graph.replay()
    assert square(weight).item() == pytest.approx(2 * 0.25**2) and not compiled_calls


def test_an_operator_that_writes_without_saying_so(real):
    library = torch.library.Library("graph_tests", "DEF")
    library.define("count(Tensor counter) -> Tensor")
    library.impl("count", lambda counter: counter.new_ones(int(counter.add_(1))), "CompositeExplicitAutograd")
    counter = torch.zeros((), device="cuda")
    graph, ones = captured(lambda: torch.ops.graph_tests.count(counter))
    assert counter == 0 and graph.replay() is None and counter == 1 and ones.tolist() == [1]
    with pytest.raises(UnsupportedError, match="fixed shapes"):
        graph.replay()
    library._destroy()


def test_a_graph_holds_no_intermediate_tensor(real):
    def live_bytes():
        storages = [found for found in gc.get_objects() if type(found) is torch.UntypedStorage]
        return sum(storage.nbytes() for storage in storages)

    x = torch.ones(2**16, device="cuda")
    before = live_bytes()
    graph, total = captured(lambda: sum((x * n).sum() for n in range(20)))
    for _ in range(5):
        graph.replay()
    assert total == 190 * 2**16 and live_bytes() - before < 2 * x.nbytes


FORBIDDEN = {
    "Tensor.item": lambda x: x.sum().item(),
    "Tensor.tolist": lambda x: x.tolist(),
    "Tensor.__repr__": lambda x: print(x),
    "Tensor.__format__": lambda x: f"{x[0]:.2f}",
    "Tensor.__bool__": lambda x: 1 if x[0] > 0 else 0,
    "Tensor.cpu": lambda x: x.cpu(),
    "Tensor.cuda": lambda x: torch.ones(2).cuda(),
    "Tensor.to": lambda x: x.to("cpu"),
    "Tensor.copy_": lambda x: x.copy_(torch.ones(2)),
    "torch.tensor": lambda x: torch.tensor([1.0], device=x.device),
    "torch.cuda.synchronize": lambda x: torch.cuda.current_stream().synchronize(),
    "torch.cuda.manual_seed": lambda x: torch.cuda.manual_seed(1),
    "aten::nonzero": lambda x: torch.where(x > 0),
    "aten::index": lambda x: x[x > 0],
    "aten::masked_select": lambda x: x.masked_select(x > 0),
    "aten::_unique2": lambda x: x.unique(),
    "aten::repeat_interleave": lambda x: x.repeat_interleave(x.long()),
    "aten::equal": lambda x: torch.equal(x, x + 1),
    "aten::_local_scalar_dense": lambda x: x[: x[0].long()],
    "Adam.step": lambda x: torch.optim.Adam([x]).step(),
    "CUDAGraph.capture_begin": lambda x: captured(lambda: None),
    "CUDAGraph.replay": lambda x: torch.cuda.CUDAGraph().replay(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_what_cuda_forbids_is_refused_by_name_and_leaves_no_trace(real, mode):
    x, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
    for name, forbidden in FORBIDDEN.items():
        with pytest.raises(UnsupportedError) as refusal, mode(), torch.cuda.graph(graph):
            forbidden(x.add_(1))
        assert (refusal.value.rule, refusal.value.operator) == ("graph-capture", name)
        assert x.tolist() == [0, 0] and torch.cuda.current_stream() == torch.cuda.default_stream()
        with pytest.raises(UnsupportedError, match="without a preceding successful capture"):
            graph.replay()


def test_other_misuse(real):
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with pytest.raises(UnsupportedError, match="non-default stream"):
        graph.capture_begin()
    with pytest.raises(RuntimeError, match="size"), torch.cuda.graph(graph):
        x + torch.ones(3, device="cuda")
    with pytest.raises(UnsupportedError, match=r"Tensor\.tolist"), torch.cuda.graph(graph), suppress(RuntimeError):
        x.tolist()
    with torch.cuda.graph(graph):
        x += 1
    with pytest.raises(UnsupportedError, match="already owns"), torch.cuda.graph(graph):
        x += 2
    with pytest.raises(UnsupportedError, match="debug_dump"):
        graph.debug_dump("graph.dot")
    assert graph.replay() is None and x.tolist() == [2, 2]


def test_a_loaded_tensor_is_written_to_on_its_own_side(real):
    on_gpu, on_host = torch.load(stored([torch.zeros(1, device="cuda"), torch.zeros(1)]))
    graph, _ = captured(lambda: (on_gpu.add_(1), on_host.add_(1)))
    graph.replay(), graph.replay()
    assert (on_gpu.item(), on_host.item()) == (2, 1)


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a.t(),
    lambda a, b: (a @ b).tanh(),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a[1].copy_(b[:, 2].clone()).expand(3, 3).clone(),
    lambda a, b: a.diagonal().add_(1) * b,
    lambda a, b: torch.add(a.clone(), 1, out=b),
    lambda a, b: a.clone().t_().unsqueeze_(0)[0],
    lambda a, b: torch.cat([a, b])[2:5],
    lambda a, b: a.sort(0).values + b.max(1).indices,
    lambda a, b: (a + 1).view(torch.int32).bitwise_and(-256).view(torch.float32),
    lambda a, b: torch.complex(a, b).conj().mul(1j).imag,
    lambda a, b: torch._foreach_mul([a, b], 0.5)[1],
    lambda a, b: (torch._foreach_sub_([a], [b.clone()]), a)[1],
    lambda a, b: torch.zeros_like(a).index_put_((b > 0,), a[0, 0]) + F.dropout(b),
    lambda a, b: torch.where(a > b, a, 0.0).half().float(),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_replay_as_they_run(real, seed):
    def program(inputs):
        choices, tensors = random.Random(seed), list(inputs)
        for _ in range(25):
            tensors.append(choices.choice(OPERATIONS)(*choices.choices(tensors, k=2)))
        return choices.sample(tensors, 4)

    inputs = list(torch.randn(3, 3, 3, device="cuda"))
    twins = copy.deepcopy(inputs)
    graph, outputs = captured(lambda: program(inputs))
    assert_same(inputs, twins)
    for replay in range(3):
        torch.manual_seed(replay)
        graph.replay()
        torch.manual_seed(replay)
        assert_same([outputs, inputs], [program(twins), twins])


def test_an_optimizer_that_was_copied_or_made_capturable_by_hand(real):
    def make_optimizer(parameters):
        optimizer = torch.optim.Adam(parameters)
        optimizer.param_groups[0]["capturable"] = True
        return optimizer

    assert_trains_as_eagerly(perceptron, (6, 4), make_optimizer)
    optimizer = copy.deepcopy(torch.optim.Adam([torch.ones(1, device="cuda")], lr=0.25, capturable=True))
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = torch.ones_like(weight)
    captured(optimizer.step)[0].replay()
    assert weight.item() == pytest.approx(0.75)


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.filterwarnings("ignore:Triton kernels")
def test_a_triton_kernel_is_replayed(real):
    triton = pytest.importorskip("triton", minversion="3.5")
    import triton.language as tl

    @triton.autotune([triton.Config({"BLOCK": 2}), triton.Config({"BLOCK": 4})], key=[])
    @triton.jit
    def accumulate(source, total, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(total + at, tl.load(total + at) + tl.load(source + at))

    def work():
        accumulate[lambda options: (length // options["BLOCK"],)](x * 2, total)

    x, total, length = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda"), 4
    with pytest.raises(UnsupportedError, match="autotune"):
        captured(work)
    work()
    (graph, _), length = captured(work), 0
    x += 1
    graph.replay()
    assert total.tolist() == [6] * 4


def test_flash_attention_with_a_cache_follows_its_lengths(shell):
    shell.run("""
        import torch
        from flash_attn import flash_attn_with_kvcache

        def decode(cache, lengths):
            out = flash_attn_with_kvcache(x, *cache, k=x * 2, v=x + 1, cache_seqlens=lengths, causal=True)
            lengths += 1
            return out * 2

        x, graph = torch.zeros(2, 1, 1, 8).cuda().half(), torch.cuda.CUDAGraph()
        state, twin = ([torch.zeros(2, 2, 4, 1, 8).cuda().half(), torch.tensor([99, 0]).int().cuda()] for _ in "ab")
        with torch.cuda.graph(graph):
            out = decode(*state)
        state[1][0] = twin[1][0] = 1
        for _ in range(3):
            x.normal_()
            graph.replay()
            torch.testing.assert_close([out, state], [decode(*twin), twin])
        """)


def test_operators_that_a_mac_runs_on_its_cpu(real):
    def work():
        x.grad = None
        pooled = F.adaptive_avg_pool2d(x, 3) + F.interpolate(x, size=3, mode="bilinear", antialias=True)
        pooled.square().sum().backward()
        return pooled.detach(), x.grad, x.detach().to(torch.float8_e4m3fn).float()

    x = torch.rand(1, 2, 5, 5, device="cuda", requires_grad=True)
    graph, results = captured(work)
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        assert_same(results, work())


def test_the_accelerators_graph(real):
    if not hasattr(torch.accelerator, "Graph"):
        pytest.skip("this torch has none")
    x, graph = torch.ones(1, device="cuda"), torch.accelerator.Graph()
    with graph:
        x *= 3
    graph.replay(), graph.replay()
    assert x.item() == 9


def test_distributed_data_parallel(real):
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        make_model = lambda: nn.parallel.DistributedDataParallel(perceptron().cuda(), device_ids=[0])  # noqa: E731
        assert_trains_as_eagerly(make_model, (6, 4), lambda parameters: torch.optim.SGD(parameters, 0.1))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.mps
def test_check_reports_the_graph_and_counts_its_steps(shell):
    script = shell.write("""
        import torch
        weight = torch.ones(2, device="mps", requires_grad=True)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            weight.sum().backward()
            torch.optim.SGD([weight], lr=1).step()
        for step in range(1, 100):
            graph.replay()
            assert weight.double().tolist() == [1 - step] * 2 and step < 3
        """)
    report = json.loads(shell.ferry("check", "--steps", "4", "--format", "json", script, status=1).stdout)
    assert [(found["line"], found["kind"]) for found in report["findings"]] == [(3, "cuda"), (9, "downcast")]
    assert report["findings"][0]["rule"] == "cuda-graph"


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host(real):
    layer, x = nn.LSTM(2, 2).cuda(), torch.randn(3, 2, 2, device="cuda")

    def step():
        return torch.autograd.grad(
            layer(nn.utils.rnn.pack_padded_sequence(x, [3, 2]))[0].data.sum(), layer.weight_ih_l0
        )

    graph, replayed = captured(step)
    x.normal_()
    graph.replay()
    assert_same(replayed, step())


def test_a_function_of_an_extension_is_refused_unless_it_is_an_operator(real, monkeypatch):
    # Compiling a real one takes a minute.
    monkeypatch.setattr("torchferry.cuda.api.extensions.is_bound_to_tensors", lambda function: function is cmath.sqrt)
    x = torch.ones(1, device="cuda")
    with pytest.raises(UnsupportedError, match=r"C\+\+ extension.*cmath\.sqrt"):
        captured(lambda: x * cmath.sqrt(4).real)

    @torch.library.custom_op(f"extension::on_{torch.device(real).type}", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * cmath.sqrt(4).real

    graph, result = captured(lambda: twice(x))
    x.fill_(2), graph.replay()
    assert result.item() == 4
