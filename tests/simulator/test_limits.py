"""What a Mac's kernels refuse and accept beyond the CPU's, and the repairs. A real Mac can confirm these too."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchferry
from torchferry import _release, fixes
from torchferry._patch.session import SESSION
from torchferry.errors import StrictError
from torchferry.simulator.mac.limits import LIMITS

pytestmark = [pytest.mark.mps, pytest.mark.torch_from(2, 13), pytest.mark.filterwarnings("ignore::UserWarning")]

IN_THIS_PROCESS = [limit for limit in LIMITS if not limit.needs_new_process]
# No tensor can stand in for one that the device cannot hold, and the last call fails on every device.
WITHOUT_REPAIR = ("17-dimensions", "largest-buffer", "linear-integer-weight")


def has(limit):
    macos = next(version for version in ((15, 1), (15, 0), (14, 0)) if torch.backends.mps.is_macos_or_newer(*version))
    return limit.applies(_release.VERSION, macos)


def reproduce(limit):
    exec(limit.reproducer, {"torch": torch, "F": F})


def faults():
    """The rule of each fault that the newest scope has repaired, once for each time."""
    return [each.rule for each in SESSION.log.tallies[-1].findings if each.problem for _ in range(each.count)]


def on_both(compute):
    """The results on the CPU and on MPS, from the same random numbers."""
    results = []
    for device in ("cpu", "mps"):
        torch.manual_seed(0)
        results.append([tensor.cpu() for tensor in compute(device)])
    return results


@pytest.fixture
def fixed():
    with fixes.apply():
        yield


@pytest.mark.parametrize("limit", IN_THIS_PROCESS, ids=lambda limit: limit.name)
def test_a_limit_refuses_its_reproducer(limit):
    if limit.needs:
        pytest.importorskip(limit.needs)
    if not has(limit):
        pytest.skip("other versions have this limit")
    with pytest.raises(limit.error, match=re.escape(limit.message)):
        reproduce(limit)


def test_every_limit_is_repaired_with_a_finding():
    limits = [limit for limit in IN_THIS_PROCESS if has(limit) and not limit.needs and limit.name not in WITHOUT_REPAIR]
    with torchferry.activate("mps", quiet=True, float64="narrow"):
        for limit in limits:
            before = len(faults())
            reproduce(limit)
            assert len(faults()) > before, limit.name


@pytest.mark.simulator
@pytest.mark.skipif(_release.VERSION >= (2, 15), reason="this torch needs macOS 15")
def test_check_finds_an_old_systems_limits_and_late_watermarks(shell):
    script = shell.write("""
        import os, torch
        os.environ["PYTORCH_MPS_HIGH_WATERMARK_RATIO"] = "0.7"
        sound = torch.ones(1, 1, 70_000, device="mps")
        assert torch.conv1d(sound, sound[..., :3], stride=2).max() == 3
        assert torch.conv1d(sound, sound[..., :3]).max() == 3
        labels = torch.tensor([1, 0], device="mps")
        assert labels.scatter_reduce(0, labels, labels + 2, "amax").tolist() == [2, 3]
        """)
    report = shell.ferry("check", "--macos", "14.7", "--format", "json", script, status=1).stdout
    found = {finding["line"]: finding for finding in json.loads(report)["findings"]}
    assert [finding["rule"] for finding in found.values()] == ["watermarks", "operator-limits", "operator-limits"]
    assert "low watermark ratio 1.4" in found[3]["problem"] and "65536" in found[5]["problem"]


@pytest.mark.simulator
def test_the_watermarks_are_read_on_first_use(shell):
    script = shell.write("""
        import pytest, torch
        from torchferry.simulator.mac.limits import LIMITS
        for limit in LIMITS:
            if limit.needs_new_process:
                with pytest.raises(limit.error, match=limit.message):
                    exec(limit.reproducer)
                print(limit.name)
        """)
    assert shell.ferry("simulate", script).stdout.split() == ["high-watermark", "low-watermark"]


def test_strict_mode_refuses_a_repair_before_it_writes():
    x = torch.zeros(2, dtype=torch.int64, device="mps")
    with fixes.apply("operator-limits", strict=True), pytest.raises(StrictError):
        x.index_reduce_(0, x.clone(), x + 1, "amax")
    assert x.tolist() == [0, 0]


ONLY_ON_MPS = {
    "avg_pool3d": (torch.float16, lambda x: F.avg_pool3d(x.view(1, 2, 2, 4), 2)),
    "stft": (torch.float16, lambda x: torch.view_as_real(torch.stft(x, 4, window=x[:4], return_complex=True))),
    "histc": (torch.int32, lambda x: torch.histc(x, 4)),
    "out": (torch.bfloat16, lambda x: F.avg_pool3d(x.view(1, 2, 2, 4), 2, out=x.new_empty(0))),
}


@pytest.mark.parametrize("name", ONLY_ON_MPS)
def test_types_that_only_the_cpu_lacks(name):
    dtype, compute = ONLY_ON_MPS[name]
    values = torch.arange(16.0)
    torch.testing.assert_close(compute(values.to("mps", dtype)).cpu(), compute(values).to(dtype))


ON_NEITHER = {
    "inv": lambda x: torch.linalg.inv(x.half()),
    "gelu": lambda x: F.gelu(x.long()),
    "mm": lambda x: x.bool() @ x.bool(),
    "logaddexp": lambda x: torch.logaddexp(x.long(), x.long()),
}


@pytest.mark.parametrize("name", ON_NEITHER)
def test_types_that_both_lack_are_still_refused(name):
    with pytest.raises(RuntimeError):
        ON_NEITHER[name](torch.eye(2, device="mps"))


def test_ldexp():
    x, powers = torch.ones(2, device="mps", requires_grad=True), torch.tensor([1, 3], device="mps")
    torch.ldexp(x, powers).sum().backward()
    assert x.grad.tolist() == x.detach().ldexp_(powers).tolist() == [2, 8]


def test_attention_has_a_second_derivative():
    def penalty(device):
        x = torch.randn(1, 2, 4, 8).to(device).requires_grad_()
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH) if device == "cpu" else torch.enable_grad():
            output = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        (slope,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    torch.testing.assert_close(*on_both(penalty), rtol=1e-3, atol=1e-3)


def test_a_gradient_penalty_on_channels_last_equals_the_cpus(fixed):
    def penalty(device):
        model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.MaxPool2d(3, 2, 1), nn.Tanh()).to(device)
        x = torch.randn(2, 2, 6, 6).to(device, memory_format=torch.channels_last).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope, *torch.autograd.grad(slope.square().sum(), [model[0].weight, model[1].weight])

    torch.testing.assert_close(*on_both(penalty), rtol=1e-3, atol=1e-3)


def test_a_first_derivative_of_max_pooling_is_no_finding():
    x = torch.rand(1, 4, 4, device="mps", requires_grad=True)
    with fixes.apply("max-pool-second-derivative"):
        torch.autograd.grad(F.max_pool2d(x, 2).square().sum(), x, create_graph=True)
        assert not faults()


def through_a_gradient(x):
    wide = torch.ones(2, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(wide.to("mps", torch.float32), wide, x)[0]


INTO_FLOAT64 = {
    "copy_": lambda x: torch.zeros(2, dtype=torch.float64).copy_(x),
    "to": lambda x: x.to("cpu", torch.float64),
    "type": lambda x: x.type(torch.DoubleTensor),
    "tensor": lambda x: torch.as_tensor(x, dtype=torch.float64, device="cpu"),
    "new_tensor": lambda x: torch.zeros(1, dtype=torch.float64).new_tensor(x),
    "gradient": through_a_gradient,
}


@pytest.mark.parametrize("name", INTO_FLOAT64)
def test_copies_into_float64_stay_float64(name):
    with fixes.apply("float64", "float64-copy"):
        result = INTO_FLOAT64[name](torch.tensor([1.0, 2.0], device="mps"))
        assert faults() == ["float64-copy"]
    assert result.is_cpu and result.dtype is torch.float64 and result.tolist() == [1, 2]


@pytest.mark.parametrize("mask_shape", [None, (9,), (1, 1, 7, 9)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_in_blocks_equals_attention_at_once(monkeypatch, mask_shape, is_causal):
    from torchferry.fixes.missing import long_attention

    monkeypatch.setattr(long_attention, "_MOST_BYTES", 500)
    query, key = (torch.randn(1, *shape, 8, device="mps", requires_grad=True) for shape in ((4, 7), (2, 9)))
    mask = mask_shape and torch.randn(mask_shape, device="mps")
    whole = torch.zeros(7, 9, device="mps") + (0 if mask is None else mask)
    whole = whole.masked_fill(torch.ones_like(whole).triu(1).bool() & is_causal, -torch.inf)
    outputs = (
        F.scaled_dot_product_attention(query, key, key, whole, enable_gqa=True),
        long_attention._in_blocks(F.scaled_dot_product_attention, query, key, key, mask, 0, is_causal, enable_gqa=True),
    )
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.square().sum(), [query, key])) for out in outputs))


def test_attention_in_blocks_repeats_its_dropout():
    from torchferry.fixes.missing import long_attention

    query, value = torch.zeros(1, 1, 32, 1, device="mps"), torch.randn(1, 1, 32, 1, device="mps", requires_grad=True)
    output = long_attention._in_blocks(F.scaled_dot_product_attention, query, query, value, dropout_p=0.5).sum()
    torch.testing.assert_close((torch.autograd.grad(output, value)[0] * value).sum(), output)


def test_torchvisions_operators():
    ops = pytest.importorskip("torchvision").ops

    def detect(device):
        maps = torch.rand(1, 4, 6, 6).to(device).requires_grad_()
        regions = torch.tensor([[0.0, 0, 0, 4, 4], [0, 0, 0, 4, 5]], device=device)
        pooled = [pool(maps, regions, 2) for pool in (ops.roi_align, ops.roi_pool, ops.ps_roi_align, ops.ps_roi_pool)]
        deformed = ops.deform_conv2d(maps, maps[:, :2], maps[..., :1, :1])
        kept = ops.nms(regions[:, 1:], regions[:, 4], 0.5)
        return kept, deformed, *torch.autograd.grad(sum(part.sum() for part in pooled), maps)

    torch.testing.assert_close(*on_both(detect))
    boxes, scores = torch.tensor([[0.0, 0, 400, 400], [0, 0, 400, 410]], device="mps"), torch.arange(2.0, device="mps")
    assert ops.nms(boxes, scores.half(), 0.5).tolist() == [1]
    with fixes.apply("vision-autocast"), torch.autocast("mps"):
        assert ops.nms(boxes.half(), scores, 0.5).tolist() == [1]
        maps = torch.ones(1, 1, 4, 4, device="mps", dtype=torch.float16, requires_grad=True)
        pooled = ops.roi_pool(maps, [boxes[:1] / 100], 2)
        assert pooled.dtype is torch.float16 and torch.autograd.grad(pooled.sum(), maps)[0].sum() == 4
    with fixes.apply("operator-limits"):
        for limit in LIMITS:
            if limit.needs == "torchvision":
                reproduce(limit)


@pytest.mark.simulator
def test_another_packages_operator_is_said_to_be_unknown():
    library = torch.library.Library("ferry_extension", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CPU")
    with pytest.raises(NotImplementedError, match="cannot know"):
        torch.ops.ferry_extension.twice(torch.ones(1, device="mps"))


@pytest.mark.parametrize("pick", [lambda x, index: x.gather(0, index), lambda x, index: x.index_select(0, index)])
def test_gradients_that_accumulate_are_refused_when_deterministic_and_run_on_the_cpu(pick):
    x, index = torch.ones(3, device="mps", requires_grad=True), torch.tensor([0, 0, 2], device="mps")
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
            pick(x, index).sum().backward()
        assert index.scatter_add(0, index, index).tolist() == [0, 0, 4]  # integers add up alike in any order
        with fixes.apply("operator-limits"):
            assert torch.autograd.grad(pick(x, index).sum(), x)[0].tolist() == [2, 0, 1]
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.skipif(_release.MPS_HAS_FUSED_ATTENTION_BACKWARD, reason="this torch keeps no scores")
@pytest.mark.parametrize(("device", "gpus"), [("cuda", None), ("mps", None), ("mps", 0)])
def test_training_keeps_attentions_scores_and_run_does_not(device, gpus):
    def attend(x):
        before = torch.mps.current_allocated_memory()
        output = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        kept = torch.mps.current_allocated_memory() - before
        assert device == "cuda" or output.is_contiguous()  # a script for MPS may count on that
        return kept, output.cpu(), torch.autograd.grad(output.square().sum(), x)[0].cpu()

    x, scores = torch.randn(1, 1024, 4, 8).transpose(1, 2), 4 * 4 * 1024**2
    kept, *plain = attend(x.to("mps").requires_grad_())
    with torchferry.activate("mps", quiet=True, gpus=gpus):
        kept_under_run, *under_run = attend(x.to(device).requires_grad_())
    assert kept >= scores > 16 * kept_under_run
    torch.testing.assert_close(under_run, plain, atol=1e-4, rtol=1e-4)
