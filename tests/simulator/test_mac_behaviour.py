"""What an mps device does and refuses. On a real Mac, these tests confirm or refute the simulator."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchferry
from torchferry import _release

pytestmark = pytest.mark.mps


def ones(*shape, **options):
    return torch.ones(shape, device="mps", **options)


def test_tensors_are_plain_and_views_share_memory():
    base = torch.zeros(2, 3, device="mps")
    base.t()[1].add_(1)
    assert type(base) is torch.Tensor and str(base.device) == "mps:0" and base.tolist() == [[0, 1, 0]] * 2
    assert torch.backends.mps.is_built() and torch.accelerator.current_accelerator().type == "mps"


def test_out_arguments_grow_and_overlap_is_noticed():
    out = torch.empty(0, device="mps")
    alias = out.view(0)
    assert torch.add(ones(3), 1, out=out) is out and alias.as_strided((3,), (1,)).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="memory location"):
        out.expand(2, 3).add_(1)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_training_matches_the_cpu(options):
    model = nn.Sequential(
        nn.Conv1d(4, 4, 3, padding=1),
        nn.BatchNorm1d(4),
        nn.MaxPool1d(2),
        nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True),
        nn.LSTM(4, 2),
    )
    x, losses = torch.randn(3, 4, 8), {}
    for device in ("cpu", "mps"):
        twin = copy.deepcopy(model).to(device)
        optimizer = torch.optim.SGD(twin.parameters(), lr=0.1, momentum=0.5, **options)
        for _ in range(3):
            optimizer.zero_grad()
            (loss := twin(x.to(device))[0].square().sum()).backward()
            optimizer.step()
        losses[device] = loss.item()
    assert losses["mps"] == pytest.approx(losses["cpu"], rel=1e-3)


def test_large_sixteen_bit_products_keep_their_type_and_values():
    layer, x = nn.Linear(96, 96), torch.randn(64, 96)
    output = copy.deepcopy(layer).half().to("mps")(x.half().to("mps"))
    assert output.dtype is torch.float16
    torch.testing.assert_close(output.cpu().float(), layer(x), atol=0.01, rtol=0.01)


def test_the_device_has_its_own_generator():
    seeded = torch.Generator("mps").manual_seed(1)
    assert torch.equal(*(torch.rand(2, device="mps", generator=g) for g in (copy.deepcopy(seeded), seeded)))
    host_state = torch.get_rng_state()
    torch.mps.manual_seed(3)
    state = torch.mps.get_rng_state()
    first = F.dropout(ones(64)) + torch.rand(64, device="mps")
    torch.mps.set_rng_state(state)
    assert torch.equal(F.dropout(ones(64)) + torch.rand(64, device="mps"), first)
    assert torch.equal(torch.get_rng_state(), host_state) and not torch.equal(F.dropout(ones(64)), F.dropout(ones(64)))


def test_saving_and_loading_keep_views():
    base = torch.arange(4.0, device="mps")
    torch.save([base, base[2:]], file := io.BytesIO())
    file.seek(0)
    whole, tail = torch.load(file)
    tail.zero_()
    assert whole.is_mps and copy.deepcopy(whole).tolist() == [0, 1, 0, 0]


def test_compile_export_and_vmap():
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True).to("mps")
    x = torch.randn(2, 3, 4, device="mps")
    torch.testing.assert_close(torch.compile(layer)(x), layer(x))
    torch.testing.assert_close(torch.export.export(layer, (x,)).run_decompositions().module()(x), layer(x))
    attend = lambda t: F.scaled_dot_product_attention(t, t, t)  # noqa: E731
    torch.testing.assert_close(torch.vmap(attend)(x), attend(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_on_channels_last_gives_the_same_gradients(dynamic):
    layers = nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(24, 2)
    model = nn.Sequential(*layers).to("mps", memory_format=torch.channels_last)
    x = torch.randn(2, 4, 7, 8, device="mps").contiguous(memory_format=torch.channels_last).requires_grad_()
    gradients = (torch.autograd.grad(f(x).square().sum(), x) for f in (torch.compile(model, dynamic=dynamic), model))
    torch.testing.assert_close(*gradients)


def test_compiled_code_is_autocast_twice_without_its_fix():
    def attend(x):
        with torch.autocast("mps", enabled=False):
            exact = x @ x.mT
        return exact, F.scaled_dot_product_attention(x, x, x)

    x = torch.randn(2, 2, 5, 8, device="mps", requires_grad=True)
    with torch.autocast("mps", torch.bfloat16):
        assert torch.compile(attend, backend="aot_eager")(x)[0].dtype is torch.bfloat16
        with torchferry.fixes.apply("compiled-autocast"):
            exact, attended = torch.compile(attend)(x)
    attended.sum().backward()
    torch.testing.assert_close(exact, x @ x.mT)


def test_sparse_gradients():
    table = nn.Embedding(4, 2, sparse=True).to("mps")
    table(torch.tensor([1, 1], device="mps")).sum().backward()
    assert table.weight.grad.coalesce().to_dense().tolist() == [[0, 0], [2, 2], [0, 0], [0, 0]]


def test_memory_and_events():
    before = torch.mps.current_allocated_memory()
    start, end = torch.mps.Event(enable_timing=True), torch.mps.Event(enable_timing=True)
    start.record()
    held = ones(2**20) + 1
    end.record()
    torch.accelerator.synchronize()
    assert torch.mps.driver_allocated_memory() >= torch.accelerator.memory_allocated() >= before + held.nbytes
    assert start.elapsed_time(end) > 0


@pytest.mark.parametrize(
    "route",
    [
        lambda: torch.ones(1, dtype=torch.float64).to("mps"),
        lambda: ones(1).double(),
        lambda: ones(1, dtype=torch.complex128),
        lambda: ones(2).sum(dtype=torch.float64),
        lambda: ones(2, dtype=torch.int64).mul(torch.tensor(0.5, dtype=torch.float64)),
        lambda: nn.Linear(1, 1).to("mps").double(),
    ],
)
def test_there_is_no_float64(route):
    with pytest.raises(TypeError, match="float64"):
        route()


def test_missing_kernels_fail_forward_and_backward():
    with pytest.raises(NotImplementedError, match="'aten::fake_quantize_per_tensor_affine_cachemask' is not currently"):
        torch.fake_quantize_per_tensor_affine(ones(2), 0.5, 0, 0, 255)
    if _release.VERSION < (2, 14):
        small = F.interpolate(ones(1, 1, 4, 4, requires_grad=True), size=2, mode="bilinear", antialias=True)
        with pytest.raises(NotImplementedError, match="_upsample_bilinear2d_aa_backward"):
            small.sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ones(2) + torch.ones(2), "Expected all tensors to be on the same device"),
        (lambda: torch.tensor(1.0).add_(ones(1).sum()), "same device"),
        (lambda: F.linear(torch.ones(2), ones(2, 2)), "input is on cpu but expected on mps"),
        (lambda: F.embedding(torch.tensor([0, 1]), ones(2, 2)), "Placeholder storage|same device"),
        (lambda: F.conv1d(ones(1, 1, 2), torch.ones(1, 1, 1)), "should be the same"),
        (lambda: torch.ones(2)[ones(1, dtype=torch.int64)], "indices should be either on cpu"),
        (
            lambda: torch.rand(1, device="mps", generator=torch.Generator()),
            "Expected a 'mps' device type for generator",
        ),
        (lambda: torch.rand(1, generator=torch.Generator("mps")), "Expected a 'cpu' device type for generator"),
        (lambda: F.linear(ones(2, dtype=torch.int64), ones(2, 2, dtype=torch.int64)), "non-float"),
        (lambda: nn.LSTM(2, 3, proj_size=1).to("mps")(ones(1, 2)), "projections"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


def test_cpu_scalars_and_indices_are_allowed():
    x = ones(3) * torch.tensor(2.0, dtype=torch.float64)
    x[torch.tensor([0])] = 5
    x[torch.tensor([False, True, False])] = ones(1)
    assert x[torch.tensor([0, 1, 2])].tolist() == [5, 1, 2]


@pytest.mark.skipif(_release.VERSION >= (2, 16), reason="this torch pools any size")
def test_adaptive_pooling_needs_sizes_that_divide():
    assert F.adaptive_avg_pool2d(ones(1, 6, 6), 3).shape == (1, 3, 3)
    with pytest.raises(RuntimeError, match="input sizes must be divisible"):
        F.adaptive_avg_pool2d(ones(1, 7, 7), 3)


@pytest.mark.torch_from(2, 3)
def test_attention_gives_a_learned_mask_its_gradient():
    q, bias = torch.randn(1, 2, 4, 8, requires_grad=True), torch.randn(1, 2, 4, 4, requires_grad=True)
    outs = [F.scaled_dot_product_attention(*[q.to(device)] * 3, bias.to(device)) for device in ("mps", "cpu")]
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), bias) for out in outs))
