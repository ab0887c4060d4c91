"""Scaled products of float8 matrices, against the same sums in float64."""

import json

import pytest
import torch

from torchferry.errors import UnsupportedError

pytestmark = pytest.mark.torch_from(2, 5)
ROWS, INNER, COLUMNS = 16, 256, 256


def matrices(left="float8_e4m3fn", right="float8_e4m3fn"):
    """Their products are far beyond float16's range."""
    first, second = ((torch.randn(size, INNER) * 150).clamp(-448, 448) for size in (ROWS, COLUMNS))
    return first.cuda().to(getattr(torch, left)), second.cuda().to(getattr(torch, right)).t()


def exact(tensor):
    return tensor.cpu().double()


def scale(*shape):
    return torch.rand(shape, device="cuda") / 100


@pytest.mark.parametrize("right_type", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shapes", [((), ()), ((1,), (1, 1)), ((ROWS, 1), (1, COLUMNS))])
def test_scales_types_and_bias(real, right_type, dtype, shapes):
    (left, right), scales = matrices(right=right_type), [scale(*shape) for shape in shapes]
    bias = torch.randn(COLUMNS, device="cuda", dtype=torch.bfloat16)
    with torch.autocast("cuda"):
        got = torch._scaled_mm(left, right, *scales, bias, out_dtype=dtype, use_fast_accum=True)
    want = exact(left) @ exact(right) * exact(scales[0]) * exact(scales[1]) + exact(bias)
    torch.testing.assert_close(got.cpu(), want.to(dtype), atol=1e-4, rtol=torch.finfo(dtype).eps)


def test_scales_for_blocks_of_128(real):
    (left, right), first, second = matrices(), scale(ROWS, 2), scale(2, 2)
    want = (exact(left) * exact(first).kron(torch.ones(1, 128))) @ (
        exact(right) * exact(second).kron(torch.ones(128, 128))
    )
    got = torch._scaled_mm(left, right, first, second, out_dtype=torch.float32)
    torch.testing.assert_close(exact(got), want, atol=1e-3, rtol=1e-4)


def test_out_is_filled_and_a_float8_result_saturates(real):
    left = torch.tensor([[1.0] * 17 + [0] * 15, [448] * 32], device="cuda").to(torch.float8_e4m3fn)
    right, one = torch.ones(16, 32, device="cuda").to(torch.float8_e4m3fn).t(), torch.ones((), device="cuda")
    out = torch.empty(2, 16, device="cuda")
    assert torch._scaled_mm(left, right, scale_a=one, scale_b=one, out_dtype=torch.float32, out=out) is out
    assert out[:, 0].tolist() == [17, 448 * 32]
    assert torch._scaled_mm(left, right, one, one, out_dtype=torch.float8_e4m3fn)[:, 0].float().tolist() == [16, 448]


@pytest.mark.torch_from(2, 10)
def test_the_public_function(real):
    (left, right), first, second = matrices(), scale(ROWS, 1), scale(1, COLUMNS)
    multiply, kinds = torch.nn.functional.scaled_mm, torch.nn.functional.ScalingType
    got = multiply(left, right, first, kinds.RowWise, second, kinds.RowWise, output_dtype=torch.float32)
    want = exact(left) @ exact(right) * exact(first) * exact(second)
    torch.testing.assert_close(exact(got), want, atol=1e-3, rtol=1e-4)
    with pytest.raises(UnsupportedError, match="by blocks"):
        multiply(left, right, first, kinds.BlockWise1x32, second, kinds.BlockWise1x32)


def test_other_scales_are_refused(real):
    left, right = matrices()
    with pytest.raises(UnsupportedError, match=r"scale of shape \[3, 1\]"):
        torch._scaled_mm(left, right, scale(3, 1), scale(1, COLUMNS), out_dtype=torch.float32)
    with pytest.raises(UnsupportedError, match="scale_result"):
        torch._scaled_mm(left, right, scale(), scale(), scale_result=scale(), out_dtype=torch.float8_e4m3fn)


@pytest.mark.torch_from(2, 9)
def test_compiled_code_rounds_and_multiplies_as_eager_code_does(real):
    def linear(x, weight, factor):
        x, weight = (x / factor).to(torch.float8_e4m3fn), (weight / factor).to(torch.float8_e5m2)
        return torch._scaled_mm(x, weight.t(), factor, factor, out_dtype=torch.float32)

    inputs = *torch.randn(2, 16, 32, device="cuda"), torch.tensor(0.01, device="cuda")
    torch.testing.assert_close(torch.compile(linear, backend="aot_eager", fullgraph=True)(*inputs), linear(*inputs))


@pytest.mark.simulator
def test_check_reports_the_missing_kernel(shell):
    script = shell.write(
        """
        import torch
        x, one = torch.ones(16, 16, device="mps").to(torch.float8_e5m2), torch.ones((), device="mps")
        torch._scaled_mm(x, x.t(), one, one, out_dtype=torch.bfloat16)
        """
    )
    found = json.loads(shell.ferry("check", "--format", "json", script, status=1).stdout)["findings"]
    assert "'aten::_scaled_mm' is not" in {finding["rule"]: finding["problem"] for finding in found}["scaled-mm"]
