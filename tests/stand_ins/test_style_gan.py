import itertools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

cpp_extension = pytest.importorskip("torch.utils.cpp_extension")


@pytest.fixture(autouse=True)
def as_if_published(monkeypatch):
    monkeypatch.setattr("torchferry.stand_ins.published.first_changed", lambda names, files: None)


def test_the_fused_activation_and_its_derivatives(real):
    fused = cpp_extension.load("fused", sources=["op/fused_bias_act.cpp", "op/fused_bias_act_kernel.cu"])
    x, bias, none = torch.tensor([[[1.0, -4], [2, -1]]]).cuda(), torch.tensor([2.0, -1]).cuda(), torch.empty(0).cuda()
    out = fused.fused_bias_act(x, bias, none, 3, 0, 0.25, 2)
    assert out.tolist() == [[[6, -1], [2, -1]]]
    assert fused.fused_bias_act(-torch.ones_like(x), none, out, 3, 1, 0.25, 2).tolist() == [[[-2, -0.5], [-2, -0.5]]]
    assert not fused.fused_bias_act(x, none, out, 3, 2, 0.25, 2).any()


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.tuples(*[st.integers(1, 2)] * 4), st.tuples(*[st.integers(-1, 2)] * 4))
def test_resampling_follows_its_definition(real, factors, pads):
    (up_x, up_y, down_x, down_y), x, kernel = factors, torch.randn(2, 4, 5, 2), torch.randn(2, 3)
    want = torch.zeros(2, 4 * up_y + pads[2] + pads[3] - 1, 5 * up_x + pads[0] + pads[1] - 2, 2)
    for row, column, i, j in itertools.product(range(4), range(5), range(2), range(3)):
        y, z = row * up_y + pads[2] + i - 1, column * up_x + pads[0] + j - 2
        if 0 <= y < want.shape[1] and 0 <= z < want.shape[2]:
            want[:, y, z] += x[:, row, column] * kernel[i, j]
    extension = cpp_extension.load(name="upfirdn2d", sources=["upfirdn2d.cpp", "upfirdn2d_kernel.cu"])
    got = extension.upfirdn2d(x.cuda(), kernel.cuda(), *factors, *pads)
    torch.testing.assert_close(got.cpu(), want[:, ::down_y, ::down_x])
