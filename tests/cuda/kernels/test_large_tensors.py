"""Kernels that work in pieces give what torch's own give in float64, with the same strides, in little memory."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import torchferry as ferry
from torchferry.cuda.kernels import convolutions, in_pieces, installing, losses, pieces, products

pytestmark = [
    pytest.mark.torch_from(2, 9),
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is not redirected where it works"),
]
TYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
SIXTEEN_BIT = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
SIZES = st.integers(1, 24)
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def cut_small(monkeypatch):
    """The CPU, taken for one with no 16-bit arithmetic, with pieces of a few elements."""
    monkeypatch.setattr(installing.Kernels, "_emulated_types", lambda kernels: {torch.float16, torch.bfloat16})
    for module in (pieces, convolutions, in_pieces, losses):
        monkeypatch.setattr(module, "PIECE", 64)
    monkeypatch.setattr(in_pieces, "_LARGE", 128)
    monkeypatch.setattr(convolutions, "_LARGEST_WIDENED", 200)
    monkeypatch.setattr(products, "_TILE", 100)
    monkeypatch.setattr(products, "_FEWEST_FOR_ONEDNN", 0)
    monkeypatch.setattr(products, "_NARROWEST_FOR_ONEDNN", 2)
    monkeypatch.setattr(products, "is_onednn_faster", torch.backends.mkldnn.is_available)
    with ferry.activate("cpu", quiet=True):
        torch.ones(1).half()
        yield


def check(operator, tensors, dtype, same_strides=True):
    """Compare the result and every gradient with float64's, which none of our kernels takes."""
    results = []
    for kind in (dtype, torch.float64):
        inputs = [each.to(dtype).to("cuda", kind).requires_grad_() for each in tensors]
        output = operator(*inputs)
        gradient = torch.linspace(-1, 2, output.numel()).to(dtype).to(output).view(output.shape)
        results.append([output, *torch.autograd.grad(output, inputs, gradient)])
    for ours, exact in zip(*results, strict=True):
        assert ours.dtype is dtype and ours.is_cuda and ours.shape == exact.shape
        error = max(4 * torch.finfo(dtype).eps, 1e-5) * max(exact.abs().max().item(), 1)
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=error)
    ours, exact = results[0][0], results[1][0]
    assert not same_strides or ours.is_contiguous() == exact.is_contiguous()
    return ours


def matrix(*shape, layout):
    if layout == "transposed":
        return torch.randn(*shape[:-2], shape[-1], shape[-2]).mT
    return torch.randn(*shape)


LAYOUTS = st.sampled_from(["plain", "transposed"])
PRODUCTS = {
    "mm": lambda c, a, b: a[0] @ b[0] + c[0, 0, 0],
    "strided": lambda c, a, b: a[0, ::2] @ b[0, :, ::2] + c[0, 0, 0],
    "linear": lambda c, a, b: F.linear(a, b[0].T, c[0, 0]),
    "addmm": lambda c, a, b: torch.addmm(c[0, :, :1], a[0], b[0], beta=0.5, alpha=-2),
    "addmm_": lambda c, a, b: c[0].clone().addmm_(a[0], b[0], beta=2),
    "bmm": lambda c, a, b: a @ b + c[0, 0, 0],
    "baddbmm": lambda c, a, b: torch.baddbmm(c[0], a, b, alpha=0.5),
    "addbmm": lambda c, a, b: torch.addbmm(c[0], a, b, beta=-1),
}


@with_fixtures
@pytest.mark.parametrize("name", PRODUCTS)
@given(dtype=TYPES, sizes=st.tuples(st.integers(1, 9), SIZES, SIZES, SIZES), layouts=st.tuples(LAYOUTS, LAYOUTS))
def test_products(cut_small, name, dtype, sizes, layouts):
    torch.manual_seed(0)
    batch, m, k, n = sizes
    factors = matrix(batch, m, k, layout=layouts[0]), matrix(batch, k, n, layout=layouts[1])
    check(PRODUCTS[name], [torch.randn(batch, m, n), *factors], dtype)


def test_a_product_ignores_what_it_adds_with_beta_0_and_refuses_wrong_shapes(cut_small):
    x = torch.ones(20, 20, device="cuda").half()
    assert (torch.addmm(x * torch.nan, x, x, beta=0) == 20).all()
    assert (torch._addmm_activation(x[0], -x, x) == 0).all()
    for wrong in (lambda: x @ x[:19], lambda: torch.addmm(x[:3], x, x), lambda: x[0].addmm_(x, x)):
        with pytest.raises(RuntimeError, match="shape|size"):
            wrong()


@settings(with_fixtures, max_examples=200)
@given(
    dtype=TYPES,
    axes=st.integers(1, 3),
    sizes=st.tuples(*[st.integers(1, 6)] * 3),
    groups=st.sampled_from([1, 1, 2]),
    kernel=st.integers(1, 3),
    stride=st.integers(1, 2),
    flags=st.tuples(*[st.booleans()] * 3),
)
def test_convolutions(cut_small, dtype, axes, sizes, groups, kernel, stride, flags):
    torch.manual_seed(0)
    (batch, inputs, outputs), (is_transposed, has_bias, channels_last) = sizes, flags
    x = torch.randn(batch, inputs * groups, *[(40, 8, 4)[axes - 1]] * axes)
    if channels_last and axes == 2:
        x = x.contiguous(memory_format=torch.channels_last)
    channels = (inputs * groups, outputs) if is_transposed else (outputs * groups, inputs)
    tensors = [x, torch.randn(*channels, *[kernel] * axes), *[torch.randn(outputs * groups)] * has_bias]
    convolve = getattr(F, f"conv{'_transpose' * is_transposed}{axes}d")
    result = check(lambda *args: convolve(*args, stride=stride, padding=1, groups=groups), tensors, dtype, False)
    if inputs > 1:
        layout = torch.channels_last if channels_last and axes == 2 else torch.contiguous_format
        assert result.is_contiguous(memory_format=layout)


def test_a_wrong_convolution_gets_torchs_error(cut_small):
    x, weight = torch.ones(4, 3, 9, 9, device="cuda"), torch.ones(2, 4, 3, 3, device="cuda")
    with pytest.raises(RuntimeError, match=r"expected input\[4, 3, 9, 9\] to have 4 channels"):
        F.conv2d(x, weight)


def distinct(*shape):
    """Values that stay apart in bfloat16, so that each window has one maximum."""
    return (torch.arange(torch.Size(shape).numel()) * 37 % 251.0).view(shape)


def indices(*shape):
    return torch.arange(torch.Size(shape).numel(), device="cuda").view(shape) * 3 % 7


# Each gives its tensors for a batch size, and the operator.
OTHERS = {
    "max_pool2d": (lambda n: [distinct(n, 40, 7, 6)], lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True)),
    "avg_pool3d": (lambda n: [torch.randn(n, 5, 4, 4, 4)], lambda x: F.avg_pool3d(x, 2)),
    "avg_pool3d without a batch": (lambda n: [torch.randn(n, 6, 6, 6)], lambda x: F.avg_pool3d(x, 2)),
    "antialiasing": (
        lambda n: [torch.randn(n, 5, 8, 8)],
        lambda x: F.interpolate(x, (3, 5), mode="bilinear", antialias=True),
    ),
    "layer_norm": (
        lambda n: [torch.randn(n, 9, 4, 6), torch.randn(4, 6), torch.randn(4, 6)],
        lambda x, *affine: F.layer_norm(x, (4, 6), *affine),
    ),
    "plain layer_norm": (lambda n: [torch.randn(n, 200)], lambda x: F.layer_norm(x, (200,))),
    "group_norm": (
        lambda n: [torch.randn(n, 6, 5, 5), torch.randn(6), torch.randn(6)],
        lambda x, *affine: F.group_norm(x, 2, *affine),
    ),
    "embedding": (lambda n: [torch.randn(7, 10 * n)], lambda table: F.embedding(indices(3, 5), table, padding_idx=1)),
    **{
        f"embedding_bag {mode}": (
            lambda n: [distinct(7, 10 * n)],
            lambda table, mode=mode: F.embedding_bag(indices(3, 5), table, mode=mode),
        )
        for mode in ("sum", "mean", "max")
    },
    "attention": (
        lambda n: [torch.randn(n, 4, 9, 8), torch.randn(n, 2, 11, 8), torch.randn(n, 2, 11, 8)],
        lambda *qkv: F.scaled_dot_product_attention(*qkv, indices(len(qkv[0]), 1, 9, 11) > 1, enable_gqa=True),
    ),
}


@SIXTEEN_BIT
@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("batch", [1, 2, 5])
def test_other_operators(cut_small, name, dtype, batch):
    tensors, operator = OTHERS[name]
    check(operator, tensors(batch), dtype)


def test_an_fft(cut_small):
    x = torch.randn(20, 16, device="cuda").half()
    spectrum = torch.view_as_real(torch.fft.rfft(x))
    torch.testing.assert_close(spectrum, torch.view_as_real(torch.fft.rfft(x.float())).half())


@with_fixtures
@given(
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    shape=st.sampled_from([(30, 7), (4, 7, 5), (3, 7, 2, 4)]),
    reduction=st.sampled_from(["none", "mean", "sum"]),
    flags=st.tuples(st.booleans(), st.booleans()),
)
def test_losses(cut_small, dtype, shape, reduction, flags):
    torch.manual_seed(0)
    (has_weight, is_in_autocast), target = flags, indices(shape[0], *shape[2:])
    weight = torch.rand(7, device="cuda").to(dtype)

    def loss(scores):
        with torch.autocast("cuda", dtype, enabled=is_in_autocast):
            own = weight.to(scores.dtype) if has_weight else None
            result = F.cross_entropy(scores, target, own, ignore_index=3, reduction=reduction)
        assert result.dtype is (torch.float32 if is_in_autocast and scores.dtype is dtype else scores.dtype)
        return result.to(scores.dtype)

    check(loss, [torch.randn(shape)], dtype)


LARGE = {
    "mm": lambda x: x.view(-1, 1024) @ x.view(-1, 1024)[:64].T,
    "bmm": lambda x: x.view(64, -1, 256) @ x.view(64, -1, 256)[:, :16].mT,
    "conv2d": lambda x: F.conv2d(x.view(-1, 16, 64, 64), x[:144].view(1, 16, 3, 3)),
    "conv2d of one sample": lambda x: F.conv2d(x.view(1, 64, 512, -1), x[:64].view(1, 64, 1, 1)),
    "layer_norm": lambda x: F.layer_norm(x.view(-1, 1024), (1024,), x[:1024]),
    "embedding": lambda x: F.embedding(indices(8), x.view(-1, 1024)),
    "cross_entropy": lambda x: F.cross_entropy(x.view(-1, 4096), indices(len(x) // 4096)),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(-1, 8, 32, 64)] * 3),
}


@pytest.mark.parametrize("name", LARGE)
def test_no_whole_float32_copy_is_made(name):
    with ferry.activate("cpu", quiet=True):
        x = torch.ones(2**24, device="cuda", dtype=torch.float16, requires_grad=True)
        with torch.profiler.profile(profile_memory=True) as profile:
            with torch.autocast("cuda", enabled=name == "cross_entropy"):
                result = LARGE[name](x)
            result.backward(torch.ones_like(result))
    allocations = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert max(allocations) == x.nbytes


def test_small_float32_models_meet_no_python_product():
    def has_ours():
        return "kernels.py" in torch._C._dispatch_dump("aten::convolution")

    with ferry.activate("cpu", quiet=True):
        torch.nn.Linear(32, 32).cuda()
        assert not has_ours()
        torch.nn.Linear(512, 512).cuda()
        assert has_ours()
    assert not has_ours()
