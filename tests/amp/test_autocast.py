import warnings

import pytest
import torch

import torchferry as ferry
from torchferry.amp import policy
from torchferry.errors import TorchferryWarning


def product_type(device="cpu"):
    return (torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)).dtype


@pytest.fixture
def processor(monkeypatch):
    def with_flags(flags):
        monkeypatch.setattr("torchferry._machine.processor_info", lambda: {"flags": flags})
        policy._native_types.cache_clear()
        policy.choose.cache_clear()

    yield with_flags
    with_flags("")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no native 16-bit kernels in this build")
@pytest.mark.parametrize(("flags", "expected"), [("avx2 f16c", torch.float32), ("avx512_bf16", torch.bfloat16)])
def test_auto_never_picks_an_emulated_type(processor, flags, expected):
    processor(flags)
    with ferry.autocast("cpu") as region:
        assert product_type() is region.dtype is expected
    assert policy.choose(torch.device("cpu"), torch.float16, insist=False).dtype is expected


def test_an_explicit_type_is_honoured_or_warned_about(torchferry_device):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with ferry.autocast(torchferry_device, "fp16"):
            ran = product_type(torchferry_device)
    said = [str(w.message) for w in caught if w.category is TorchferryWarning]
    assert (ran is torch.float16 and not said) or f"running in {str(ran)[6:]} instead" in said[0]


def test_regions_nest_and_decorate():
    region = ferry.autocast("cpu", torch.bfloat16)
    with region, region:
        assert ferry.autocast("cpu", "fp32")(product_type)() is torch.float32
        assert product_type() is torch.bfloat16
    assert product_type() is torch.float32 and region(product_type)() is torch.bfloat16


def test_a_bad_precision_lists_the_good_ones():
    with pytest.raises(ValueError, match="bf16"):
        ferry.autocast("cpu", "half")


@pytest.mark.torch_from(2, 9)
def test_it_can_be_compiled():
    def forward(x):
        with ferry.autocast(x.device, "bf16"):
            return x @ x

    assert torch.compile(forward, backend="eager", fullgraph=True)(torch.ones(2, 2)).dtype is torch.bfloat16
