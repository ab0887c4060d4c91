import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchferry as ferry
from torchferry.amp import ThincGradScaler, kernels
from torchferry.errors import DeviceError, TorchferryWarning
from torchferry.fixes import registry


@pytest.fixture(params=["fused", "portable"])
def path(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(kernels, "has_fused", lambda device_type: False)
    elif not kernels.has_fused("cpu"):
        pytest.skip("this torch has no fused kernels for the CPU")
    return request.param


def train(scaler, device, scenario):
    """Twenty steps with overflows. Returns every weight and every scale."""
    torch.manual_seed(0)
    devices = (device, torch.device("cpu")) if scenario == "two devices" else (device, device)
    sparse = scenario == "sparse"
    first = (nn.Embedding(8, 4, sparse=True) if sparse else nn.Linear(4, 4)).to(devices[0])
    second = nn.Linear(4, 1).to(devices[1])
    groups = [[first], [second]] if scenario == "two optimizers" else [[first, second]]
    kind, options = (
        (torch.optim.SGD, {}) if sparse else (torch.optim.Adam, {"fused": True} if "fused" in scenario else {})
    )
    optimizers = [kind([p for part in group for p in part.parameters()], lr=0.01, **options) for group in groups]
    scales = []
    for step in range(20):
        for _ in range(2 if scenario == "accumulation" else 1):
            batch = (torch.randint(8, (6,)) if sparse else torch.randn(6, 4)).to(device)
            hidden = first(batch)
            losses = [second(hidden.to(devices[1])).square().mean().to(device), hidden.abs().mean()]
            torch.autograd.backward(scaler.scale(losses))
        if step in (3, 4, 11):
            second.bias.grad.fill_(float("inf") if step < 10 else float("nan"))
        for optimizer in optimizers:
            if "clipping" in scenario:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(first.parameters(), 0.1)
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        scales.append(scaler.get_scale())
    return [p.tolist() for p in (*first.parameters(), *second.parameters())], scales


@pytest.mark.torch_from(2, 4)
@pytest.mark.parametrize(
    "scenario",
    ["plain", "fused", "fused clipping", "two optimizers", "accumulation", "clipping", "sparse", "two devices"],
)
def test_bit_identical_to_torch(path, scenario, torchferry_device):
    options = {"init_scale": 1000.0, "growth_factor": 1.7, "backoff_factor": 0.3, "growth_interval": 3}
    if "fused" in scenario and path == "portable":  # the optimizer divides where the scaler multiplies
        options = {"growth_interval": 3}
    ours = ferry.GradScaler(**options)
    assert train(ours, torchferry_device, scenario) == train(
        torch.amp.GradScaler(torchferry_device.type, **options), torchferry_device, scenario
    )
    assert ours.skipped_steps == 3


@pytest.mark.torch_from(2, 3)
@given(
    st.floats(2**-100, 2**127, width=32), st.floats(1.001, 9), st.floats(0.01, 0.99), st.booleans(), st.integers(0, 2)
)
def test_the_portable_update_is_the_fused_one(scale, growth, backoff, overflowed, clean_steps):
    state = torch.tensor(scale), torch.tensor(clean_steps, dtype=torch.int32)
    torch._amp_update_scale_(*state, torch.tensor(float(overflowed)), growth, backoff, 2)
    assert kernels.next_scale(scale, clean_steps, overflowed, growth, backoff, 2) == (state[0].item(), state[1].item())


def step_once(scaler, optimizer, weight, factor=1.0):
    optimizer.zero_grad()
    scaler.scale((weight * factor).sum()).backward()
    scaler.step(optimizer)
    scaler.update()


def one_weight(device="cpu", **options):
    weight = nn.Parameter(torch.ones(2, device=device))
    return torch.optim.SGD([weight], lr=0.5, **options), weight


def test_skips_are_reported_and_the_scale_follows_the_rule(path, torchferry_device):
    scaler, (optimizer, weight) = ferry.GradScaler(init_scale=8.0, growth_interval=2), one_weight(torchferry_device)
    seen = []
    for factor in (1, float("inf"), 1, 1):
        step_once(scaler, optimizer, weight, factor)
        seen.append((scaler.last_step_skipped, scaler.skipped_steps, scaler.get_scale(), weight[0].item()))
    assert seen == [(False, 0, 8, 0.5), (True, 1, 4, 0.5), (False, 1, 4, 0), (False, 1, 8, -0.5)]


@pytest.mark.torch_from(2, 2)
def test_underflowing_gradients_learn_only_with_the_scaler(torchferry_device):
    def final_error(scaler):
        torch.manual_seed(0)
        model = nn.Linear(4, 1, bias=False).to(torchferry_device)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e7)
        x = torch.randn(32, 4).to(torchferry_device)
        for _ in range(40):
            with ferry.autocast(torchferry_device, "fp16"):
                error = (model(x).float() - x[:, :1]).square().mean()
            optimizer.zero_grad()
            scaler.scale(error * 1e-8).backward()
            scaler.step(optimizer)
            scaler.update()
        return error.item()

    assert final_error(ferry.GradScaler(enabled=False)) > 0.5 > 0.01 > final_error(ferry.GradScaler())


@pytest.mark.torch_from(2, 4)
@pytest.mark.parametrize("fused", [False, True])
def test_no_float64_and_no_more_waiting_than_torch(path, fused, torchferry_device):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        waits = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            assert getattr(result, "dtype", None) is not torch.float64
            Watch.waits += func is torch.ops.aten._local_scalar_dense.default
            return result

    scaler, (optimizer, weight) = ferry.GradScaler(), one_weight(torchferry_device, fused=fused)
    step_once(scaler, optimizer, weight)
    with Watch():
        for _ in range(10):
            step_once(scaler, optimizer, weight)
    assert Watch.waits <= (0 if fused else 10)


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.torch_from(2, 4))])
def test_a_collapsing_scale_names_the_parameters_once(fused, torchferry_device):
    model = nn.ModuleDict({"good": nn.Linear(1, 1), "bad": nn.Linear(1, 1)}).to(torchferry_device)
    optimizer, scaler = torch.optim.Adam(model.parameters(), **({"fused": True} if fused else {})), ferry.GradScaler()
    with pytest.warns(TorchferryWarning, match="bad.weight") as caught:
        for _ in range(40):
            step_once(scaler, optimizer, model.bad.weight * float("nan") + model.good.weight)
    assert len(caught) == 1 and "good" not in str(caught[0].message) and scaler.skipped_steps == 40


@pytest.mark.mps
@pytest.mark.torch_from(2, 9)
@pytest.mark.parametrize("release", [(2, 12, 0), (2, 13, 0)], ids=["by its version", "by trying"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("clips", [False, True])
def test_fused_optimizers_on_a_mac_that_ignores_the_scaler(release, kind, clips):
    from upstream_faults import modelled, posing_as

    def weights(device):
        weight = nn.Parameter(torch.ones(2, device=device))
        optimizer, scaler, seen = kind([weight], lr=0.1, fused=True), ferry.GradScaler(), []
        for factor in (1e-9, float("inf"), 1):
            optimizer.zero_grad()
            scaler.scale(weight.sum() * factor).backward()
            if clips:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            seen += [weight[0].item(), scaler.last_step_skipped]
        return seen

    with modelled("fused-scaling"), posing_as(release=release):
        assert weights("mps") == weights("cpu")


@pytest.mark.mps
@pytest.mark.torch_from(2, 9)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_weights_learn_on_a_mac_whose_kernels_fail_them(dtype):
    from upstream_faults import modelled, posing_as

    weight = nn.Parameter(torch.ones(2, device="mps", dtype=dtype))
    optimizer = torch.optim.SGD([weight], lr=0.5, fused=True)
    optimizer.grad_scale = torch.tensor(2.0, device="mps")  # the program's own divisor
    with modelled("half-unscaling"), modelled("fused-scaling"), posing_as(release=(2, 12, 0)):
        step_once(ferry.GradScaler(init_scale=8.0), optimizer, weight)
    assert weight.tolist() == [0.75, 0.75]


@pytest.mark.mps
@pytest.mark.torch_from(2, 9)
def test_the_fix_replaces_torchs_scaler_wherever_fused_optimizers_ignore_it():
    from upstream_faults import installed, modelled

    fix = registry.all_fixes()["grad-scaler"]
    assert [fix.when.packages["torch"].hold(release) for release in ("2.8", "2.12.1", "2.13")] == [True, True, False]
    with modelled("fused-scaling"):
        with pytest.raises(AssertionError):
            exec(fix.reproducer, {})
        with installed("grad-scaler"):
            exec(fix.reproducer, scope := {})
    assert scope["weight"].tolist() == pytest.approx([0.9, 0.9])


@pytest.mark.parametrize("scale", [1024, "1024", 1024.0, np.int64(128), np.float32(2), torch.tensor(1024.0), True])
def test_a_scale_in_the_devices_place_is_refused(scale):
    with pytest.raises(ValueError, match="init_scale="):
        ferry.GradScaler(scale)
    assert ferry.GradScaler(0, 8.0).get_scale() == 8


def test_sparse_gradients_among_dense_ones_are_unscaled_once(path, torchferry_device):
    dense, sparse = torch.full((2,), 8.0), torch.sparse_coo_tensor([[0, 0]], [8.0, 8.0], (1,))
    half = torch.sparse_coo_tensor([[0, 0]], [4e4, 4e4], (1,), dtype=torch.float16)
    dense = dense.to(torchferry_device)
    assert not any(kernels.unscale([dense, sparse], torch.tensor(0.5), allow_float16=False).values())
    assert dense.tolist() == [4, 4] and sparse.to_dense().tolist() == [8]
    if torch.__version__ >= "2.1":  # older releases cannot add sparse float16 on the CPU
        assert all(kernels.unscale([half], torch.tensor(0.5), allow_float16=True).values())


def test_on_cpu_is_decided_at_the_first_tensor():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        disabling, refusing = ferry.GradScaler(on_cpu="disable"), ferry.GradScaler(on_cpu="error")
    optimizer, weight = one_weight()
    with pytest.warns(TorchferryWarning, match="disabled") as caught:
        step_once(disabling, optimizer, weight)
        step_once(disabling, optimizer, weight)
    assert len(caught) == 1 and weight.tolist() == [0, 0] and not disabling.is_enabled() and disabling.get_scale() == 1
    ferry.GradScaler().load_state_dict(disabling.state_dict())
    with pytest.raises(DeviceError, match="on_cpu='scale'"):
        refusing.scale(weight)


def test_where_scaling_is_impossible_it_warns_and_passes_through():
    loss = torch.ones((), device="meta")
    with pytest.warns(TorchferryWarning, match="unscaled"):
        assert ferry.GradScaler().scale(loss) is loss


@pytest.mark.mps
def test_it_follows_a_model_that_moves():
    scaler, (optimizer, weight) = ferry.GradScaler(init_scale=8.0), one_weight()
    step_once(scaler, optimizer, weight, float("inf"))
    ferry.to(optimizer, "mps")
    step_once(scaler, optimizer, weight)
    assert scaler._scale.is_mps and scaler.get_scale() == 4 and weight.tolist() == [0.5, 0.5]


@pytest.mark.torch_from(2, 3)
def test_state_passes_both_ways_and_pickles():
    ours, theirs = ferry.GradScaler(init_scale=8.0), torch.amp.GradScaler("cpu")
    step_once(ours, *one_weight())
    theirs.load_state_dict(ours.state_dict())
    step_once(theirs, *one_weight())
    ours.load_state_dict(theirs.state_dict())
    for twin in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert twin.state_dict() == theirs.state_dict() and twin.state_dict()["_growth_tracker"] == 2


def test_misuse_gets_the_cure():
    scaler, (optimizer, weight) = ferry.GradScaler(), one_weight()
    with pytest.raises(RuntimeError, match=r"scaler\.scale\(loss\)"):
        scaler.step(optimizer)
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="once a step"):
        scaler.unscale_(optimizer)
    half = nn.Parameter(torch.ones(1).half())
    half.grad = torch.ones(1).half()
    with pytest.raises(ValueError, match="float32"):
        scaler.step(torch.optim.SGD([half], lr=1))
    for bad in (
        {"growth_factor": 1},
        {"backoff_factor": 2},
        {"init_scale": 0},
        {"growth_interval": 0},
        {"on_cpu": "yes"},
    ):
        with pytest.raises(ValueError, match=next(iter(bad))):
            ferry.GradScaler(**bad)


@pytest.mark.torch_from(2, 6)
def test_an_overflow_on_one_rank_skips_the_step_on_all(shell):
    script = shell.write("""
        import os, torch, torch.distributed as dist, torchferry as ferry
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2,))
        for wrap in (torch.nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
            model = wrap(torch.nn.Linear(2, 4))
            optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), ferry.GradScaler()
            skipped = []
            for poison in (1.0, float("inf") if dist.get_rank() else 1.0, 1.0):
                optimizer.zero_grad()
                # Only the last row overflows, and FSDP2 gives that to one rank.
                scaler.scale((model(torch.ones(2)) * torch.tensor([1, 1, 1, poison])).sum()).backward()
                scaler.step(optimizer)
                scaler.update()
                skipped.append(scaler.last_step_skipped)
            assert skipped == [False, True, False] and scaler.get_scale() == 2**15
        dist.barrier()
        os._exit(0)  # gloo's teardown can abort on a busy machine
        """)
    shell.python(*shell.torchrun(2), script)


def test_thinc_trains_through_the_adapter(torchferry_device, monkeypatch):
    api = pytest.importorskip("thinc.api")
    # Thinc reads a GPU's tensors with CuPy, which needs the hardware.
    monkeypatch.setattr("thinc.util.cupy_from_dlpack", lambda capsule: torch.from_dlpack(capsule).cpu().numpy())
    seen = []

    class Net(nn.Linear):
        def forward(self, x):
            with ferry.autocast(x.device, "fp16"):
                hidden = super().forward(x)
            seen.append(hidden.dtype)
            return hidden.float()

    scaler = ThincGradScaler(init_scale=2.0**22)
    model = api.PyTorchWrapper_v2(Net(3, 1), grad_scaler=scaler, device=torchferry_device)
    x = np.random.default_rng(0).normal(size=(16, 3)).astype("f")
    optimizer, overflows, errors = api.SGD(0.2), [], []
    for _ in range(40):
        output, backprop = model.begin_update(x)
        gradient = (output - x[:, :1]) / len(x)
        kept = gradient.copy()
        backprop(gradient)
        assert (gradient == kept).all()
        overflows.append(scaler.found_inf)
        errors.append(float(np.square(output - x[:, :1]).mean()))
        model.finish_update(optimizer)
    assert set(seen) == {torch.float16} and overflows[0] and errors[1] == errors[0] and errors[-1] < errors[0] / 20


def test_lightning_and_accelerate_take_it(torchferry_device):
    precision = pytest.importorskip("lightning.fabric.plugins.precision")
    accelerated = pytest.importorskip("accelerate.optimizer")
    scaler, (optimizer, weight) = ferry.GradScaler(), one_weight(torchferry_device)
    plugin = precision.MixedPrecision("16-mixed", torchferry_device.type, scaler)
    plugin.backward(weight.sum(), None)
    plugin.optimizer_step(optimizer)
    assert weight.tolist() == [0.5, 0.5]
    pytest.importorskip("accelerate").Accelerator()
    wrapped = accelerated.AcceleratedOptimizer(optimizer, device_placement=False, scaler=scaler)
    scaler.scale((weight * float("inf")).sum()).backward()
    wrapped.step()
    assert wrapped.step_was_skipped and weight.tolist() == [0.5, 0.5]
