"""On the CPU, 16-bit operators are computed in float32 and rounded, and those that only CUDA has are supplied."""

import pytest
import torch
import torch.nn.functional as F
from redirecting import stored
from torch import nn

import torchferry as ferry
from torchferry import _torch

pytestmark = [
    pytest.mark.torch_from(2, 9),
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is not redirected where it works"),
]
SIXTEEN_BIT = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)

# Each is given a tensor of shape (2, 4, 8, 8).
ONLY_ON_CUDA = {
    "bilinear": lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True),
    "bicubic": lambda x: F.interpolate(x, scale_factor=0.5, mode="bicubic", antialias=True),
    "avg_pool3d": lambda x: F.avg_pool3d(x[None], 2),
    "multi_margin_loss": lambda x: F.multi_margin_loss(x[0, 0], torch.arange(8, device=x.device)),
}
HEAVY = {
    "matmul": lambda x: x @ x.mT,
    "linear": lambda x: F.linear(x, x[0, 0], x[0, 0, 0]),
    "addmm_": lambda x: x[0, 0].clone().addmm_(x[0, 1], x[0, 2], beta=0.5),
    "baddbmm": lambda x: torch.baddbmm(x[0, 0], x[0], x[1], alpha=2),
    "conv2d": lambda x: F.conv2d(x, x[..., :3, :3], x[:, 0, 0, 0]),
    "channels_last": lambda x: F.conv2d(x.contiguous(memory_format=torch.channels_last), x[..., :3, :3]),
    "conv_transpose2d": lambda x: F.conv_transpose2d(x[:, :2], x[..., :3, :3], stride=2),
    "attention": lambda x: F.scaled_dot_product_attention(
        *(t.transpose(1, 2) for t in (x, x.flip(0), x)), is_causal=True
    ),
}


@pytest.fixture
def on_cpu():
    with ferry.activate("cpu", quiet=True, strict=True):
        yield


def result_and_gradient(operator, x):
    result = operator(x := x.detach().requires_grad_())
    return result, torch.autograd.grad(result.sum(), x)[0]


@SIXTEEN_BIT
@pytest.mark.parametrize("name", [*ONLY_ON_CUDA, *HEAVY])
def test_results_and_gradients_are_float32s_rounded(on_cpu, name, dtype):
    operator, x = (ONLY_ON_CUDA | HEAVY)[name], torch.rand(2, 4, 8, 8, device="cuda").to(dtype)
    narrow, wide = result_and_gradient(operator, x), result_and_gradient(operator, x.float())
    assert [(t.dtype, t.stride()) for t in narrow] == [(dtype, t.stride()) for t in wide]
    error = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close([t.float() for t in narrow], list(wide), rtol=error, atol=error)


@pytest.mark.parametrize("name", ONLY_ON_CUDA)
def test_the_cpu_itself_lacks_them(name):
    with pytest.raises(RuntimeError, match="not implemented for 'Half'"):
        ONLY_ON_CUDA[name](torch.rand(2, 4, 8, 8).half())


def test_every_16_bit_type_that_opinfo_gives_only_to_cuda_runs(shell):
    pytest.importorskip("expecttest")
    script = """
        import torch
        from torch.testing._internal.common_methods_invocations import op_db  # which freezes torch's flags
        for op in op_db:
            for dtype in {torch.float16, torch.bfloat16} & set(op.dtypesIfCUDA) - set(op.dtypes) if op.dtypes else ():
                sample = next(iter(op.sample_inputs("cpu", dtype)))
                op(sample.input, *sample.args, **sample.kwargs)
                print(op.name)
        """
    assert len(shell.run(script).stdout.split()) > 15


@SIXTEEN_BIT
@pytest.mark.torch_from(2, 14)
def test_a_sampled_product(on_cpu, dtype):
    pattern, x = torch.eye(4, device="cuda").to(dtype), torch.rand(4, 4, device="cuda").to(dtype)
    got = torch.sparse.sampled_addmm(pattern.to_sparse_csr(), x, x)
    torch.testing.assert_close(got.to_dense(), (pattern + x.float() @ x.float() * pattern).to(dtype))


def test_a_float16_convolution_by_fft(real):
    x = torch.rand(2, 16, device="cuda").half().requires_grad_()
    spectrum = torch.fft.rfft(x)
    result = torch.fft.irfft(spectrum)
    result.sum().backward()
    assert (spectrum.dtype, result.dtype) == (torch.complex32, torch.float16)
    torch.testing.assert_close([result, x.grad], [x, torch.ones_like(x)], atol=5e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.complex32], ids=str)
def test_a_trace_keeps_its_type(on_cpu, dtype):
    trace = torch.ones(4, 4, device="cuda").to(dtype).trace()
    assert (trace.dtype, trace.item()) == (dtype, 4)


def test_float32_code_is_unharmed_by_a_float16_fft(real, recwarn):
    torch.fft.rfft(torch.rand(8, device="cuda").half())
    x = torch.ones(64, device="cuda", requires_grad=True)
    torch.fft.rfft(x).abs().sum().backward()
    assert set(F.dropout(x).tolist()) == {0, 2} and x.pow(2).lerp(x, 0.5).div(2).sum() == 32
    assert not [warning for warning in recwarn if "autograd" in str(warning.message)]


ROWS = 6000
# A layer and its input. The gradient of its last parameter is a sum of ROWS ones.
SUMMING = {
    "embedding": lambda: (nn.Embedding(2, 4), torch.zeros(ROWS, dtype=torch.long)),
    "embedding bag": lambda: (nn.EmbeddingBag(2, 4, mode="sum"), torch.zeros(ROWS, 1, dtype=torch.long)),
    "linear": lambda: (nn.Linear(4, 4), torch.ones(ROWS, 4)),
    "layer norm": lambda: (nn.LayerNorm(4), torch.rand(ROWS, 4)),
    "group norm": lambda: (nn.GroupNorm(1, 4), torch.rand(ROWS, 4)),
    "batch norm": lambda: (nn.BatchNorm1d(4), torch.rand(ROWS, 4)),
    "convolution": lambda: (nn.Conv1d(1, 1, 1), torch.ones(ROWS, 1, 1)),
    "prelu": lambda: (nn.PReLU(), -torch.ones(ROWS)),
}


@SIXTEEN_BIT
@pytest.mark.parametrize("name", SUMMING)
def test_gradients_are_summed_in_float32(on_cpu, name, dtype):
    layer, x = SUMMING[name]()
    layer.to("cuda", dtype)(x.to("cuda", dtype if x.is_floating_point() else None)).sum().backward()
    assert [*layer.parameters()][-1].grad.abs().max().item() == pytest.approx(ROWS, rel=0.01)


@pytest.mark.parametrize("shape", [(20_000, 64), (200, 64, 10, 10)], ids=str)
def test_the_loss_of_a_large_batch_is_finite(on_cpu, shape):
    logits = torch.zeros(shape, device="cuda").half()
    assert F.cross_entropy(logits, logits[:, 0].long()).item() == pytest.approx(4.159, abs=0.01)


def test_a_product_can_have_a_float32_result(real):
    x = torch.full((2, 2), 300.0, device="cuda").half()
    assert torch.mm(x, x, out_dtype=torch.float32).tolist() == [[180_000] * 2] * 2


def test_out_is_written_and_mixed_types_are_still_refused(on_cpu):
    x, out = torch.ones(4, 4, device="cuda").half(), torch.empty(0, device="cuda").half()
    assert torch.mm(x, x, out=out) is out and out.tolist() == [[4] * 4] * 4
    with pytest.raises(RuntimeError, match="same dtype"):
        x @ x.float()


def has_python_kernel():
    return "register_kernels" in (dump := _torch.C._dispatch_dump("aten::avg_pool3d.out")) or "kernels.py" in dump


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(1).half(),
        lambda: torch.ones(1, dtype=torch.bfloat16),
        lambda: nn.Linear(1, 1).to(torch.float16),
        lambda: torch.ones(1).type(torch.cuda.HalfTensor),
        lambda: torch.from_numpy(HALF_ARRAY).cuda(),
        lambda: torch.load(stored(HALF)),
    ],
    ids=["cast", "factory", "module", "legacy type", "numpy", "file"],
)
def test_no_kernel_is_in_place_before_a_16_bit_tensor_or_after_an_undo(make):
    with ferry.activate("cpu", quiet=True):
        nn.Linear(2, 2).cuda()(torch.ones(2, device="cuda"))
        assert not has_python_kernel()
        make()
        assert has_python_kernel()
    assert not has_python_kernel()


HALF = torch.ones(1, dtype=torch.float16)
HALF_ARRAY = HALF.numpy()
