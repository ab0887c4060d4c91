"""A redirected autocast region gives the types that CUDA's own gives."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from redirecting import in_library
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchferry as ferry

pytestmark = [
    pytest.mark.torch_from(2, 4),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is not redirected where it works"),
]

# Each is given two 4 x 4 matrices.
OPERATORS = {
    **{name: getattr(torch, name) for name in "mm matmul add mul atan2 maximum dist cdist pow".split()},  # noqa: SIM905
    **{
        name: lambda a, b, name=name: getattr(torch, name)(a)
        for name in "sum mean prod exp log log1p expm1 sqrt rsqrt reciprocal tanh sinh tan trace norm var".split()  # noqa: SIM905
    },
    **{
        name: getattr(F, name)
        for name in "linear mse_loss l1_loss smooth_l1_loss kl_div cosine_similarity cross_entropy".split()  # noqa: SIM905
    },
    "einsum": lambda a, b: torch.einsum("ij,jk", a, b),
    "mv": lambda a, b: torch.mv(a, b.diag()),
    "addcmul": lambda a, b: torch.addcmul(a, b, b),
    "cat": lambda a, b: torch.cat([a, b]),
    "stack": lambda a, b: torch.stack([a, b]),
    "conv1d": lambda a, b: F.conv1d(a.unsqueeze(0), b.unsqueeze(2)),
    "attention": lambda a, b: F.scaled_dot_product_attention(*(t.view(1, 1, 4, 4) for t in (a, b, b))),
    "softmax": lambda a, b: a.softmax(0),
    "softmax, with a type": lambda a, b: a.softmax(0, dtype=b.dtype),
    "log_softmax": lambda a, b: a.log_softmax(0),
    "cumsum": lambda a, b: a.cumsum(0),
    "sum of an axis": lambda a, b: a.sum(0),
    "logsumexp": lambda a, b: a.logsumexp(0),
    "softplus": lambda a, b: F.softplus(a),
    "gelu": lambda a, b: F.gelu(a),
    "layer_norm": lambda a, b: F.layer_norm(a, (4,), b.diag()),
    "group_norm": lambda a, b: F.group_norm(a, 2),
    "interpolate": lambda a, b: F.interpolate(a.view(1, 1, 4, 4), scale_factor=2),
    "reflection": lambda a, b: F.pad(a.view(1, 1, 4, 4), (1, 1, 1, 1), "reflect"),
    "max_pool3d": lambda a, b: F.max_pool3d(a.view(1, 2, 2, 4), 2),
}
TYPES = list(itertools.product([torch.float16, torch.float32], repeat=2))


def types_on_cuda(operator):
    """Fake CUDA tensors need no GPU, and go through torch's own AutocastCUDA kernels."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.nn.attention import SDPBackend, sdpa_kernel

    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode(), sdpa_kernel(SDPBackend.MATH):  # choosing another kernel would ask cuDNN
            return [operator(*(torch.empty(4, 4, device="cuda", dtype=t) for t in pair)).dtype for pair in TYPES]
    except RuntimeError as error:
        if "Cannot query cuDNN version" not in str(error):
            raise
        pytest.skip("a CUDA build asks cuDNN even so, and the simulated Mac hides it")
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.torch_from(2, 9)
@pytest.mark.parametrize("name", OPERATORS)
def test_results_have_the_types_of_cudas_autocast(torchferry_device, name):
    operator = OPERATORS[name]
    expected = types_on_cuda(operator)
    with ferry.activate(torchferry_device, precision="keep", quiet=True), torch.autocast("cuda"):
        assert [operator(*(torch.rand(4, 4).to("cuda", t) for t in pair)).dtype for pair in TYPES] == expected


@pytest.mark.parametrize("precision", ["auto", "keep", "bf16", "fp32"])
def test_half_reductions_do_not_overflow(real, precision):
    x = torch.full((1000,), 100.0, device="cuda").half()
    with ferry.activate(real, precision=precision, quiet=True), torch.autocast("cuda"):
        assert (x.sum().item(), (x * 3).pow(2)[0].item()) == (100_000, 90_000) and (x / 5).exp().isfinite().all()
    assert x.sum().isinf()


@pytest.mark.parametrize("reentrant", [False, True])
def test_nested_and_checkpointed_regions_survive_a_replacement_by_float32(real, reentrant):
    net, x = nn.Linear(4, 4).cuda(), torch.ones(2, 4).cuda().half().requires_grad_()
    with ferry.activate(real, precision="fp32", quiet=True):
        with torch.autocast("cuda", torch.float16), torch.autocast("cuda", torch.float16):
            out = checkpoint(net, x, use_reentrant=reentrant)
        out.sum().backward()
    assert out.dtype is torch.float32 and net.weight.grad.unique().tolist() == [2]


@pytest.mark.parametrize(("precision", "expected"), [("keep", torch.float16), ("fp32", torch.float32)])
def test_a_region_named_by_a_tensor_is_a_cuda_region(real, precision, expected):
    x = torch.rand(4, 4).cuda()
    with ferry.activate(real, precision=precision, quiet=True), torch.autocast(x.device.type):
        assert (x @ x).dtype is expected


@pytest.mark.torch_from(2, 9)
def test_each_side_has_its_own_regions(real):
    host, gpu = torch.rand(4, 4), torch.rand(4, 4).cuda()
    with ferry.activate(real, precision="keep", quiet=True):
        with torch.autocast("cpu"):
            assert ((host @ host).dtype, (gpu @ gpu).dtype) == (torch.bfloat16, torch.float32)
        with torch.autocast("cuda"):
            assert ((host @ host).dtype, (gpu @ gpu).dtype) == (torch.float32, torch.float16)


@pytest.mark.torch_from(2, 9)
def test_switching_one_side_off_leaves_the_others_region_on(real):
    host, gpu = torch.rand(4, 4), torch.rand(4, 4).cuda()
    with ferry.activate(real, precision="keep", quiet=True):
        with torch.autocast("cuda"), torch.autocast("cpu", enabled=False):
            assert ((host @ host).dtype, (gpu @ gpu).dtype) == (torch.float32, torch.float16)
            with torch.autocast("cuda", enabled=False):
                assert (gpu @ gpu).dtype is torch.float32
        with torch.autocast("cpu"), torch.autocast("cuda", enabled=False):
            assert ((host @ host).dtype, (gpu @ gpu).dtype) == (torch.bfloat16, torch.float32)
        with torch.autocast("cuda"), torch.autocast(gpu.device.type, enabled=False):
            assert (gpu @ gpu).dtype is torch.float32
        assert ((host @ host).dtype, (gpu @ gpu).dtype) == (torch.float32, torch.float32)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_a_write_through_numpy_reaches_a_result_of_a_replaced_type(real, precision):
    x = torch.ones(2, 2).cuda()
    with ferry.activate(real, precision=precision, quiet=True):
        with torch.autocast("cuda"):
            result = (x @ x).cpu()
        result.numpy()[0] = 7
    assert result.tolist() == [[7, 7], [2, 2]]


def llamas_rotary_product(x):
    kind = x.device.type
    kind = kind if isinstance(kind, str) and kind != "mps" else "cpu"
    with torch.autocast(device_type=kind, enabled=False):
        return x @ x


def product_for_cuda_or_else_the_cpu(x):
    with torch.autocast("cuda" if x.device.type == "cuda" else "cpu", enabled=False):
        return x @ x


@pytest.mark.parametrize("product", [llamas_rotary_product, product_for_cuda_or_else_the_cpu])
def test_a_region_that_falls_back_to_the_cpus_name_still_switches_the_gpus_off(torchferry_device, product):
    with ferry.activate(torchferry_device, precision="keep", quiet=True), torch.autocast("cuda", torch.bfloat16):
        assert product(torch.ones(2, 2).cuda()).dtype is torch.float32


def test_the_state_can_be_set_without_a_region(torchferry_device):
    with ferry.activate(torchferry_device, precision="keep", quiet=True):
        x = torch.ones(2, 2).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            torch.set_autocast_enabled("cuda", False)
            assert (x @ x).dtype is torch.float32
        with torch.autocast("cuda", enabled=False):
            torch.set_autocast_enabled(True)
            assert (x @ x).dtype is torch.float16 and (x @ x).sum().dtype is torch.float32
        assert (x @ x).dtype is torch.float32


@pytest.mark.torch_from(2, 9)
@pytest.mark.parametrize("names", [("cpu", "cuda"), ("cuda", "cpu")])
def test_regions_for_both_sides_are_independent(real, names):
    host, gpu = torch.rand(4, 4), torch.rand(4, 4).cuda()
    with torch.autocast(names[0]):
        assert torch.is_autocast_enabled(names[0]) and not torch.is_autocast_enabled(names[1])
        with torch.autocast(names[1]):
            assert ((host @ host).dtype, (gpu @ gpu).dtype) == (torch.bfloat16, torch.float16)


@pytest.mark.torch_from(2, 9)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_by_default_a_region_keeps_the_scripts_type(real, dtype):
    x = torch.ones(2, 2).cuda()
    with ferry.activate(real, strict=True, quiet=True), torch.autocast("cuda", dtype):
        assert (x @ x).dtype is dtype


@pytest.mark.parametrize("name", ["x.device.type", "'cuda' if x.is_cuda else 'cpu'"])
def test_a_library_switches_the_gpus_region_off_by_its_name_for_the_device(real, name):
    x = torch.ones(2, 2).cuda()
    with torch.autocast("cuda"):
        with in_library(f"torch.autocast({name}, enabled=False)", x=x):
            assert (x @ x).dtype is torch.float32
        assert torch.is_autocast_enabled("cuda")


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_half_norms_and_buffers_take_results_of_a_replaced_type(torchferry_device, precision):
    with ferry.activate(torchferry_device, precision=precision, quiet=True):
        linear, norm = nn.Linear(4, 4).cuda(), nn.BatchNorm1d(4).cuda().half()
        rows = torch.zeros(2, 4, device="cuda").half()
        with torch.autocast("cuda"):
            hidden = linear(torch.randn(2, 4, device="cuda"))
            assert norm(hidden).dtype is torch.float16
            assert torch.equal(rows.index_copy(0, torch.arange(2, device="cuda"), hidden), hidden.half())
