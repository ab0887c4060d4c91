"""The fixes for silent faults: what they compute, and that they leave sound code alone."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchferry import activate, fixes
from torchferry._patch.session import SESSION
from torchferry.fixes import registry

pytestmark = [pytest.mark.mps, pytest.mark.torch_from(2, 9)]


@pytest.fixture
def faults():
    import upstream_faults  # needs a newer torch than some that collect this file

    return upstream_faults


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def values_and_gradients(function, inputs, device):
    leaves = [x.to(device, copy=True).requires_grad_() for x in inputs]
    result = function(*leaves)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(device, result.dtype)
    return [x.detach().cpu().float() for x in (result, *torch.autograd.grad(result, leaves, weights))]


def batch_norm(x, weight):
    return F.batch_norm(x, None, None, weight, training=True)


def bce(x, weight):
    return F.binary_cross_entropy(x.sigmoid(), (x > 0).float(), weight.detach(), reduction="none") * weight


def attend(query, key):
    """No gradient flows through the fused kernel."""
    with torch.no_grad():
        causal = F.scaled_dot_product_attention(query.half(), key.half(), key.half(), None, 0.0, True, scale=0.1)
    return causal * query * key.mean()


LONG, FRAMES = 33_000, (1, 2, 2, 256, 256)
# Calls that differ from the reproducer's: by fix, the function and the shapes of its inputs.
VARIANTS = [
    ("batch-norm-gradients", lambda x, w: batch_norm(channels_last(x), w), (2, 3, 4, 5), (3,)),
    ("pooling-gradients", lambda x: F.adaptive_avg_pool2d(channels_last(x), 2), (2, 3, 4, 6)),
    ("channels-last-slices", lambda x, w: batch_norm(channels_last(x)[1:], w), (3, 3, 3, 5), (3,)),
    ("channels-last-slices", lambda x, w: F.conv2d(channels_last(x)[:, 1:], w), (2, 3, 4, 5), (2, 2, 3, 3)),
    ("sliced-filters", lambda x, w: F.conv_transpose2d(x, w[:, :, ::2]), (2, 3, 4, 5), (3, 2, 4, 3)),
    ("long-filters", lambda x, w, b: F.conv1d(x, w, b, stride=2), (3, 2, 300), (4, 2, 256), (4,)),
    ("large-padding", lambda x: F.pad(x, (1, 2, -1, 3, 1, -1), value=2.5), FRAMES),
    ("large-padding", lambda x: F.pad(x, (1, 0, 0, 1, 1, 1), "reflect"), FRAMES),
    ("large-padding", lambda x: F.pad(x, (0, 0, 0, 0, 2, 0), "replicate"), FRAMES),
    ("long-reflection", lambda x: F.pad(x, (0, 7), "reflect"), (2, 65_537)),
    ("long-reflection", lambda x: torch.stft(x, 64, 64, 64, x.new_ones(64), return_complex=True).real, (70_000,)),
    ("linear-batches", F.linear, (65_537, 2, 1, 2), (3, 2), (3,)),
    ("long-products", F.linear, (2, 8, LONG), (16, LONG), (16,)),
    ("long-products", F.linear, (2, LONG // 2, 16), (17, 16), (17,)),
    ("long-products", F.linear, (16, 17), (LONG, 17)),
    ("long-products", lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=3), (16,), (16, LONG), (LONG, 16)),
    ("long-batched-products", lambda a, b: torch.einsum("bki,bkj->bij", a, b), (2, LONG, 16), (2, LONG, 16)),
    ("small-variance", lambda x, w, b: F.layer_norm(x.mT / 2000, (4, 3), w, b, 1e-12), (2, 3, 4), (4, 3), (4, 3)),
    ("weighted-bce", bce, (2, 3, 1, 4), (4,)),
    ("strided-activations", lambda x: F.mish(x.mT).relu().sigmoid(), (2, 3, 4)),
    ("causal-attention", attend, (1, 2, 6, 8), (1, 2, 9, 8)),
]


@pytest.mark.parametrize("variant", VARIANTS, ids=[variant[0] for variant in VARIANTS])
def test_a_repair_gives_the_cpus_values_and_gradients(faults, variant):
    name, function, *shapes = variant
    inputs = [torch.randn(shape) for shape in shapes]
    with faults.modelled(name), faults.installed(name) as tally:
        on_mps = values_and_gradients(function, inputs, "mps")
    assert {finding.rule for finding in tally.findings} == {name}
    for ours, right in zip(on_mps, values_and_gradients(function, inputs, "cpu"), strict=True):
        torch.testing.assert_close(ours, right, rtol=0, atol=2e-3 * right.abs().max().item())


@pytest.mark.parametrize(("is_bidirectional", "is_batch_first", "has_bias"), [(True, True, True), (False,) * 3])
def test_an_lstm_is_its_layers_with_dropout_between(faults, is_bidirectional, is_batch_first, has_bias):
    options = {"bidirectional": is_bidirectional, "batch_first": is_batch_first, "bias": has_bias, "device": "mps"}
    net, directions = nn.LSTM(3, 4, 3, dropout=0.4, **options), 1 + is_bidirectional
    layers = [nn.LSTM(width, 4, **options) for width in (3, 4 * directions, 4 * directions)]
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(net.parameters()), nn.ModuleList(layers).parameters())

    def whole(x, hidden, cell):
        output, finals = net(x, (hidden, cell))
        return torch.cat([tensor.flatten() for tensor in (output, *finals)])

    def stacked(x, hidden, cell):
        finals = []
        for n, (layer, *state) in enumerate(zip(layers, hidden.chunk(3), cell.chunk(3), strict=True)):
            x, final = layer(F.dropout(x, 0.4, n > 0), state)
            finals.append(final)
        return torch.cat([tensor.flatten() for tensor in (x, *itertools.chain(*zip(*finals, strict=True)))])

    inputs, results = [torch.randn(5, 5, 3), *torch.randn(2, 3 * directions, 5, 4)], []
    with faults.modelled("lstm-dropout"), faults.installed("lstm-dropout"):
        for function in (whole, stacked):
            torch.manual_seed(0)
            results.append(values_and_gradients(function, inputs, "mps"))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("input_type", [torch.float32, torch.float16])
def test_an_lstms_state_is_cast_under_autocast(faults, input_type):
    net, x = nn.LSTM(2, 2).to("mps"), torch.ones(3, 1, 2, device="mps")
    state = torch.ones(1, 1, 2, device="mps")
    with faults.modelled("recurrent-autocast"), torch.autocast("mps", torch.float16):
        expected = net(x, (state, state))[0]
        with pytest.raises((RuntimeError, ValueError)):
            net(x.to(input_type), (state.half(), state))
        with faults.installed("recurrent-autocast") as tally:
            assert torch.equal(net(x.to(input_type), (state.half(), state))[0], expected)
    assert [bool(finding.problem) for finding in tally.findings] == [True]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.torchscript
def test_a_recurrent_layer_can_still_be_scripted(kind):
    net, x = nn.Sequential(kind(2, 2)).to("mps"), torch.ones(3, 1, 2, device="mps")
    with fixes.apply():
        assert torch.equal(torch.jit.script(net)(x)[0], net(x)[0])


def test_a_tensor_subclass_with_its_own_dispatch_trains_with_the_fixes_and_after():
    from torch.utils._mode_utils import no_dispatch

    class Logged(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            with no_dispatch():
                return func(*args, **(kwargs or {}))

    layer, x = nn.Linear(2, 1).to("mps"), torch.Tensor._make_subclass(Logged, torch.ones(20, 2, device="mps"))
    with fixes.apply():
        layer(x).sum().backward()
    layer(x).sum().backward()
    assert layer.weight.grad.tolist() == [[40, 40]]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_fused_optimizer_under_a_scaler_steps_as_a_plain_one(faults, kind):
    def train(is_fused):
        weight = torch.ones(3, device="mps", requires_grad=True)
        optimizer, scaler = kind([weight], lr=0.1, fused=is_fused), torch.amp.GradScaler("mps")
        for factor in (1.0, float("inf"), 3.0):
            optimizer.zero_grad()
            scaler.scale(weight.square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight

    with faults.modelled("fused-scaling"), faults.installed("fused-scaling"):
        torch.testing.assert_close(train(True), train(False))


def assigned(target, source):
    target[1] = source
    return target[1]


DOWNLOADS = {
    "to": lambda x: x.to("cpu", torch.float16),
    "type": lambda x: x.type(torch.IntTensor),
    "type_as": lambda x: x.type_as(torch.zeros(1, dtype=torch.int16)),
    "assignment": lambda x: assigned(torch.zeros(2, 4, dtype=torch.float16), x),
    "gaps": lambda x: assigned(torch.zeros(2, 4, 2)[..., 0], x.repeat_interleave(2)[::2]),
}


@pytest.mark.parametrize("name", DOWNLOADS)
def test_a_copy_to_the_cpu_is_right_and_spares_its_source(faults, name):
    def is_right():
        source = torch.arange(1.0, 5, device="mps")
        return DOWNLOADS[name](source).tolist() == source.tolist() == [1, 2, 3, 4]

    with faults.modelled("cpu-copies"):
        assert not is_right()
        with faults.installed("cpu-copies"):
            assert is_right()


def test_invalid_calls_keep_torchs_errors(faults):
    frames, wide = torch.zeros(FRAMES, device="mps"), torch.zeros(16, LONG, device="mps")
    with faults.posing_as("M1"), faults.installed("large-padding", "long-products", "impossible-samples") as tally:
        for call in (lambda: F.pad(frames, (0, 0, 0, 0, -3, 4)), lambda: wide @ wide, lambda: wide.multinomial(1)):
            with pytest.raises(RuntimeError):
                call()
    assert not tally.findings


class LanguageModel(nn.Sequential):
    def __init__(self):
        layer = nn.TransformerEncoderLayer(64, 1, 32, batch_first=True)
        super().__init__(nn.Linear(8, 64), layer, nn.LayerNorm(64), nn.Linear(64, 50_257))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def convolutional():
    pooling = nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), *pooling)


ORDINARY = {
    "mlp": (lambda: nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)), (64, 8)),
    "cnn": (convolutional, (4, 3, 8, 8)),
    "transformer": (LanguageModel, (2, 8, 8)),
    "lstm": (lambda: Recurrent(8, 8, 2, batch_first=True), (4, 5, 8)),
}


@pytest.mark.simulator
@pytest.mark.torch_from(2, 13)
@pytest.mark.parametrize("is_mixed", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_model_gets_no_finding_and_the_same_bits(name, is_mixed):
    make, shape = ORDINARY[name]
    initial, x = make().to("mps"), torch.randn(shape, device="mps")

    def train_and_evaluate():
        torch.manual_seed(0)
        model = copy.deepcopy(initial)
        with torch.autocast("mps", torch.bfloat16, enabled=is_mixed):
            model(x).sum().backward()
            with torch.no_grad():
                return [model.eval()(x), *(weight.grad for weight in model.parameters())]

    plain = train_and_evaluate()
    with activate("mps", quiet=True):
        assert all(map(torch.equal, train_and_evaluate(), plain))
        assert not [finding.rule for tally in SESSION.log.tallies for finding in tally.findings]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_guards_of_one_operator_come_and_go_in_any_order(faults, order):
    x, weight = torch.ones(1, 1, 3, 3, device="mps"), torch.ones(1, 1, 3, 3, device="mps")
    contexts = [faults.installed(name) for name in ("long-filters", "sliced-filters")]
    for context in contexts:
        context.__enter__()
    with fixes.apply():  # which puts `operator-limits` in front of them
        assert F.conv2d(x, weight).item() == 9
    for position in order:
        contexts[position].__exit__(None, None, None)
        assert F.conv2d(x, weight).item() == 9


@pytest.mark.simulator
def test_check_reports_the_faults_of_m1_and_m2_chips_by_name(shell):
    script = "import torch\nx = torch.ones(1, 16, 40_000, device='mps')\nassert x.bmm(x.mT).eq(40_000).all()"
    report = shell.ferry("check", shell.write(script), status=1).stdout
    assert "long-batched-products" in report and "M1 and M2" in report


@pytest.mark.parametrize(
    "download", [lambda x: x.to("cpu", non_blocking=True), lambda x: torch.ones(2).copy_(x, non_blocking=True)]
)
def test_a_download_has_landed_when_it_returns(faults, download):
    def queued(operator, x, *args, **options):
        is_queued = options.get("non_blocking") or (operator is torch.ops.aten.copy_ and any(args[1:]))
        return (x if x.is_cpu else torch.empty(2)).zero_() if is_queued else None

    source = torch.ones(2, device="mps")
    with faults.WithFault(queued):
        assert download(source).tolist() == [0, 0]
        with faults.installed("non-blocking"):
            assert download(source).tolist() == [1, 1]


@pytest.mark.skipif(not registry.all_fixes()["cpu-scalars"].when.may_hold(), reason="this torch has no such fault")
def test_elements_of_a_cpu_table_are_right_in_place_reversed_and_in_gradients(faults):
    table = torch.tensor([9.0, 2.0, 4.0])
    with faults.modelled("cpu-scalars"), activate("mps", quiet=True):
        x = torch.ones(2, device="cuda", requires_grad=True)
        (y := table[1] * x / table[2]).add_(table[1]).sum().backward()
        table[2].copy_(y.detach()[0])
        assert (y.tolist(), x.grad.tolist(), table.tolist()) == ([2.5] * 2, [0.5] * 2, [9, 2, 2.5])
