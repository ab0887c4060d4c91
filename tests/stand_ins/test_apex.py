"""apex's stand-in: optimizers against their update rules, and norms, amp and parallel against plain torch."""

import copy
import importlib.util
import pickle

import numpy as np
import pytest
import torch
from host import LOOPBACK
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from redirecting import stored
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import torchferry
from torchferry.errors import UnsupportedError

pytestmark = pytest.mark.skipif(importlib.util.find_spec("apex") is not None, reason="the real package is installed")
needs_half = pytest.mark.torch_from(2, 5)
FLAG, DECAY = st.booleans(), st.sampled_from([0.0, 0.1])
MOMENTS = {"betas": st.sampled_from([(0.9, 0.999), (0.5, 0.8)]), "bias_correction": FLAG, "eps": st.just(1e-3)}


@pytest.fixture
def apex(real):
    import apex

    yield apex
    apex.amp._amp_state.is_casting = False


def corrections(options, step):
    return [1 - beta**step if options["bias_correction"] else 1 for beta in options["betas"]]


# Each rule gives the update of one tensor, in float64 and before the learning rate.
def adam_rule(w, g, state, step, options, norm_of_all):
    (beta1, beta2), (first, second) = options["betas"], corrections(options, step)
    decay = options["weight_decay"] * w
    g = g if options["adam_w_mode"] else g + decay
    state["m"] = beta1 * state.get("m", 0) + (1 - beta1 if options.get("grad_averaging", True) else 1) * g
    state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * g**2
    return state["m"] / first / (np.sqrt(state["v"] / second) + options["eps"]) + decay * options["adam_w_mode"]


def lamb_rule(w, g, state, step, options, norm_of_all):
    update = adam_rule(w, g / max(norm_of_all / options["max_grad_norm"], 1), state, step, options, None)
    is_layerwise = (options["weight_decay"] or options["use_nvlamb"]) and w.any()
    return update * np.linalg.norm(w) / np.linalg.norm(update) if is_layerwise else update


def novograd_rule(w, g, state, step, options, norm_of_all):
    (beta1, beta2), (first, second) = options["betas"], corrections(options, step)
    size = (g**2).sum() if options["norm_type"] == 2 else abs(g).max()
    state["v"] = beta2 * state.get("v", 0 if options["init_zero"] else size) + (1 - beta2) * size
    divisor = (np.sqrt(state["v"]) if options["norm_type"] == 2 else state["v"]) / np.sqrt(second) + options["eps"]
    decay, is_inside = options["weight_decay"] * w, options["reg_inside_moment"]
    share = 1 - beta1 if options["grad_averaging"] else 1
    state["m"] = beta1 * state.get("m", 0) + share * (g / divisor + decay if is_inside else g)
    return state["m"] / first if is_inside else state["m"] / first / divisor + decay


def sgd_rule(w, g, state, step, options, norm_of_all):
    decay, momentum = options["weight_decay"] * w, options["momentum"]
    g = g if options["wd_after_momentum"] else g + decay
    state["m"] = momentum * state["m"] + (1 - options.get("dampening", 0)) * g if state and momentum else g
    return (g + momentum * state["m"] if options.get("nesterov") else state["m"]) + decay * options["wd_after_momentum"]


def adagrad_rule(w, g, state, step, options, norm_of_all):
    decay = options["weight_decay"] * w
    g = g if options["adagrad_w_mode"] else g + decay
    state["sum"] = state.get("sum", 0) + g**2
    return g / (np.sqrt(state["sum"]) + options["eps"]) + decay * options["adagrad_w_mode"]


LAMB = {"adam_w_mode": FLAG, "grad_averaging": FLAG, "use_nvlamb": FLAG, "max_grad_norm": st.sampled_from([1, 100])}
NOVOGRAD = {"reg_inside_moment": FLAG, "grad_averaging": FLAG, "init_zero": FLAG, "norm_type": st.sampled_from([0, 2])}
RULES = [
    ("FusedAdam", adam_rule, {**MOMENTS, "adam_w_mode": FLAG, "capturable": FLAG}),
    ("FusedLAMB", lamb_rule, MOMENTS | LAMB),
    ("FusedNovoGrad", novograd_rule, MOMENTS | NOVOGRAD),
    ("FusedSGD", sgd_rule, {"momentum": st.sampled_from([0, 0.9]), "dampening": DECAY, "wd_after_momentum": FLAG}),
    ("FusedSGD", sgd_rule, {"momentum": st.just(0.9), "nesterov": st.just(True), "wd_after_momentum": FLAG}),
    ("FusedAdagrad", adagrad_rule, {"eps": st.just(1e-3), "adagrad_w_mode": FLAG}),
]


@pytest.mark.parametrize(("name", "rule", "choices"), RULES, ids=[name for name, *_ in RULES])
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), seed=st.integers(0, 2**31))
def test_an_optimizer_follows_its_rule_across_a_checkpoint(apex, name, rule, choices, data, seed):
    options, random = data.draw(st.fixed_dictionaries({**choices, "weight_decay": DECAY})), np.random.default_rng(seed)
    wanted = [random.normal(size=(3, 2)), np.zeros(4), random.normal(size=())]
    weights = [nn.Parameter(torch.tensor(values, dtype=torch.float32).cuda()) for values in wanted]

    def build():
        return getattr(apex.optimizers, name)(
            [{"params": weights[:2]}, {"params": weights[2:], "lr": 0.01}], 0.1, **options
        )

    optimizer, states = build(), [{}, {}, {}]
    for step in range(1, 5):
        gradients = [random.normal(size=values.shape) for values in wanted]
        norm_of_all = np.sqrt(sum((gradient**2).sum() for gradient in gradients))
        for at, rate in enumerate([0.1, 0.1, 0.01]):
            weights[at].grad = torch.tensor(gradients[at], dtype=torch.float32).cuda()
            wanted[at] = wanted[at] - rate * rule(wanted[at], gradients[at], states[at], step, options, norm_of_all)
        optimizer.step()
        if step == 2:
            saved, optimizer = copy.deepcopy(optimizer.state_dict()), build()
            optimizer.load_state_dict(saved)
    for weight, values in zip(weights, wanted, strict=True):
        np.testing.assert_allclose(weight.detach().cpu().numpy(), values, atol=2e-5, rtol=1e-4)


def test_adam_counts_steps_for_the_group_and_clears_gradients(apex):
    early, late = (nn.Parameter(torch.zeros(1, device="cuda")) for _ in range(2))
    optimizer = apex.optimizers.FusedAdam([early, late], lr=1.0)
    for weight in (early, late):
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert early.grad is late.grad is None
    assert late.item() == pytest.approx(-(0.1 / 0.19) / (0.001 / (1 - 0.999**2)) ** 0.5, rel=1e-4)
    saved = optimizer.state_dict()
    assert saved["param_groups"][0]["step"] == 2 and set(saved["state"][0]) == {"exp_avg", "exp_avg_sq"}


@needs_half
def test_adam_keeps_moments_and_masters_in_float32(apex):
    weight = nn.Parameter(torch.ones(1, device="cuda").half())
    optimizer = apex.optimizers.FusedAdam([weight], lr=1e-4, capturable=True, master_weights=True)
    weight.grad = torch.full_like(weight, 1e-4)  # its square underflows in float16, and so does each step
    for _ in range(10):
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert weight.item() == pytest.approx(0.999, abs=1e-4)


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop", "ignore:.*lr_scheduler.step")
@pytest.mark.filterwarnings("ignore:.*torch.cuda.amp.GradScaler")
@pytest.mark.parametrize(("capturable", "unscales"), [(False, False), (True, False), (True, True)])
def test_adam_with_a_scaler_and_a_scheduler(apex, capturable, unscales):
    def train(kind, **options):
        weight = nn.Parameter(torch.ones(2, device="cuda"))
        optimizer, scaler = kind([weight], lr=0.1, eps=1.0, weight_decay=0.1, **options), torch.cuda.amp.GradScaler()
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for factor in (1.0, float("inf"), 3.0):
            optimizer.zero_grad()
            scaler.scale(weight.square().sum() * factor).backward()
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
        return [*weight.tolist(), scaler.get_scale()]

    assert train(apex.optimizers.FusedAdam, capturable=capturable) == pytest.approx(train(torch.optim.AdamW))


@pytest.mark.parametrize(("clip", "rate"), [(True, 0.01), (False, 0.01 * 0.5 * 5 / 3)])
def test_larc_scales_the_rate_by_the_norms(apex, clip, rate):
    weight = nn.Parameter(torch.tensor([3.0, 4.0]).cuda())
    optimizer = apex.parallel.LARC.LARC(torch.optim.SGD([weight], 0.01, weight_decay=0.2), 0.5, clip)
    weight.grad = torch.tensor([2.0, 0.0]).cuda()
    optimizer.step()
    assert weight.tolist() == pytest.approx([3 - rate * 2.6, 4 - rate * 0.8])
    assert optimizer.state_dict()["param_groups"][0]["weight_decay"] == 0.2


@pytest.mark.parametrize("name", ["FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"])
def test_a_norm_has_the_values_and_gradients_of_its_formula(apex, name):
    norm, x = getattr(apex.normalization, name)((3, 4), eps=0.1).cuda(), torch.randn(2, 3, 4).cuda().requires_grad_()
    assert set(norm.state_dict()) == ({"weight"} if "RMS" in name else {"weight", "bias"})
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    centred = x if "RMS" in name else x - x.mean((1, 2), keepdim=True)
    wanted = centred / (centred.square().mean((1, 2), keepdim=True) + 0.1).sqrt() * norm.weight
    results = [norm(x), wanted + getattr(norm, "bias", 0)]
    gradients = [torch.autograd.grad(y.sin().sum(), [x, *norm.parameters()]) for y in results]
    assert_close((results[0], gradients[0]), (results[1], gradients[1]), atol=1e-5, rtol=1e-4)


@needs_half
def test_the_type_of_a_norms_result(apex):
    norms, x = apex.normalization, torch.full((2, 8), 300.0).cuda()  # its square overflows in float16
    assert_close(norms.FusedRMSNorm(8).cuda().half()(x.half()), torch.ones_like(x).half())
    assert norms.MixedFusedLayerNorm(8).cuda().half()(x).dtype is torch.float16
    assert apex.contrib.layer_norm.FastLayerNorm(8).cuda()(x.half()).dtype is torch.float32
    with torchferry.activate(x.device.type, precision="keep", quiet=True), torch.autocast("cuda"):
        assert norms.FusedLayerNorm(8, elementwise_affine=False)(x).dtype is torch.float16


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.torchscript
def test_a_layer_norm_can_be_scripted(apex):
    x = torch.randn(2, 8).cuda()
    assert_close(torch.jit.script(apex.normalization.FusedLayerNorm(8).cuda())(x), functional.layer_norm(x, [8]))


def test_sync_batch_norm_alone_is_batch_norm(apex):
    plain, x = nn.Sequential(nn.BatchNorm1d(3)).cuda(), torch.randn(4, 3, 5).cuda()
    nn.init.normal_(plain[0].weight)
    converted = apex.parallel.convert_syncbn_model(copy.deepcopy(plain), channel_last=True)
    assert_close(converted(x.transpose(1, 2)).transpose(1, 2), plain(x))
    assert_close(converted.state_dict(), plain.state_dict())


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).cuda()


@pytest.mark.parametrize("level", ["O0", "O1", *(pytest.param(level, marks=needs_half) for level in ("O2", "O3"))])
@pytest.mark.parametrize("delays", [False, True])
def test_amp_accumulates_and_clips_as_float32_does(apex, level, delays):
    amp, plain, model, batches = apex.amp, network(), network(), torch.randn(3, 2, 16, 4).cuda()
    reference, optimizer = (torch.optim.SGD(net.parameters(), 0.5, momentum=0.5) for net in (plain, model))
    [model], [optimizer] = amp.initialize([model], [optimizer], opt_level=level, loss_scale="128.0")
    for pair in batches:
        for position, batch in enumerate(pair):
            plain(batch).square().mean().backward()
            with amp.scale_loss(model(batch).square().mean(), optimizer, delay_unscale=delays and not position) as loss:
                loss.backward()
        norms = [nn.utils.clip_grad_norm_(amp.master_params(each), 0.2).item() for each in (optimizer, reference)]
        assert norms[0] == pytest.approx(norms[1], rel=0.05)
        for each, net in ((reference, plain), (optimizer, model)):
            each.step()
            net.zero_grad()
    assert_close(model.state_dict(), plain.state_dict(), atol=0.01, rtol=0)
    assert model[0].weight.dtype is (torch.float16 if level in ("O2", "O3") else torch.float32)
    assert model[1].weight.dtype is (torch.float16 if level == "O3" else torch.float32)


@needs_half
def test_o2_casts_a_batch_of_the_scripts_own_class_and_lets_masters_be_restored(apex):
    class Images:
        def __init__(self, tensors):
            self.tensors = tensors

        def to(self, dtype):
            return Images(self.tensors.to(dtype))

    class Net(nn.Linear):
        def forward(self, images):
            return Images(super().forward(images.tensors))

    model = Net(2, 1).cuda()
    model, optimizer = apex.amp.initialize(model, torch.optim.SGD(model.parameters(), 1), opt_level="O2")
    assert model(Images(torch.ones(2).cuda())).tensors.dtype is torch.float32
    optimizer._lazy_init_maybe_master_weights()
    assert {master.dtype for master in apex.amp.master_params(optimizer)} == {torch.float32}


@needs_half
def test_o2_takes_its_masters_from_weights_that_were_loaded_later(apex):
    model = nn.Linear(1, 1, bias=False).cuda()
    model, optimizer = apex.amp.initialize(
        model, torch.optim.SGD(model.parameters(), 1e-4), opt_level="O2", loss_scale=8
    )
    model.load_state_dict({"weight": torch.ones(1, 1)})
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    for _ in range(10):  # each step alone would be lost in float16
        optimizer.zero_grad()
        with apex.amp.scale_loss(model(torch.ones(1).cuda()).sum(), optimizer) as loss:
            loss.backward()
        optimizer.step()
        schedule.step()
    assert model.weight.item() == pytest.approx(0.999, abs=1e-4)


def test_an_overflow_skips_one_step_and_halves_that_losss_scale(apex):
    amp, models = apex.amp, [nn.Linear(1, 1).cuda(), nn.Linear(1, 1).cuda()]
    optimizers = [apex.optimizers.FusedSGD(model.parameters(), 1.0) for model in models]
    amp.initialize(models, optimizers, num_losses=2, max_loss_scale=1024)

    def moves(number, factor):
        before = models[number].bias.item()
        optimizers[number].zero_grad()
        with amp.scale_loss(models[number].bias.sum() * factor, optimizers[number], loss_id=number) as loss:
            loss.backward()
        optimizers[number].step()
        return pytest.approx(before - models[number].bias.item())

    assert [moves(0, 1), moves(1, float("inf")), moves(1, 2)] == [1, 0, 2]
    scalers = {
        "loss_scaler0": {"loss_scale": 1024, "unskipped": 1},
        "loss_scaler1": {"loss_scale": 512, "unskipped": 1},
    }
    assert amp.state_dict() == scalers
    amp.load_state_dict({name: {**state, "unskipped": 1999} for name, state in scalers.items()})
    assert [moves(0, 1), moves(1, 1)] == [1, 1]
    assert [state["loss_scale"] for state in amp.state_dict().values()] == [1024, 1024]


@pytest.mark.torch_from(2, 6)
@pytest.mark.parametrize(("precision", "dtype"), [("keep", torch.float16), ("bf16", torch.bfloat16)])
def test_o1_casts_as_precision_says_except_where_told_not_to(apex, real, precision, dtype):
    amp, seen = apex.amp, []

    class Model(nn.Linear):
        def note(self, *tensors):
            seen.append(tensors[0].dtype)

        def forward(self, x):
            self.note(y := super().forward(x))
            amp.half_function(self.note)(x)
            self.in_float(y)
            amp.promote_function(self.note)(y, x)
            with amp.disable_casts():
                self.note(super().forward(x))
            return {"y": y}

        in_float = note

    amp.register_float_function(Model, "in_float")
    with torchferry.activate(real, precision=precision, quiet=True):
        output = amp.initialize(Model(2, 2).cuda())(torch.ones(2).cuda())
    assert [*seen, output["y"].dtype] == [dtype, dtype, *[torch.float32] * 4]


def test_a_copy_of_an_o1_model_runs_its_own_weights(apex):
    model = apex.amp.initialize(nn.Linear(1, 1, bias=False).cuda())
    assert b"torchferry" not in stored(model).getvalue()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        nn.init.zeros_(twin.weight)
        assert twin(torch.ones(1).cuda()).item() == 0 != model(torch.ones(1).cuda()).item()


def test_what_cannot_be_honoured_is_an_error(apex):
    with pytest.raises(RuntimeError, match="letter O"):
        apex.amp.initialize(network(), opt_level="01")
    with pytest.raises(RuntimeError, match="master_weights"):
        apex.amp.initialize(network(), master_weights=True)
    with pytest.raises(RuntimeError, match="AMSGrad"):
        apex.optimizers.FusedLAMB(network().parameters(), amsgrad=True)
    with pytest.raises(UnsupportedError, match="retain_allreduce_buffers"):
        apex.parallel.DistributedDataParallel(network(), retain_allreduce_buffers=True)


def test_one_rank_keeps_its_gradients(apex, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        models = [network(), apex.parallel.DistributedDataParallel(apex.parallel.convert_syncbn_model(network()))]
        batch = torch.randn(8, 4).cuda()
        for model in models:
            model(batch).square().mean().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in models))


RANKS = """
    import copy, torch, torch.distributed as dist
    from apex import amp, parallel
    from torch import nn
    from torch.testing import assert_close

    dist.init_process_group("nccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def network(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)).cuda()

    plain, batches = network(0), torch.randn(2, ranks, 4, 3).cuda()
    model = parallel.convert_syncbn_model(network(rank), parallel.create_syncbn_process_group(ranks))
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 0.1), opt_level="O0", loss_scale=4)
    model = parallel.DistributedDataParallel(model, gradient_predivide_factor=2.0)
    for batch in batches:
        plain(batch.flatten(0, 1)).square().mean().backward()
        with amp.scale_loss(model(batch[rank]).square().mean(), optimizer) as loss:
            loss.backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    assert_close(model.module.state_dict(), plain.state_dict())

    # Each rank uses another branch, and the gradients are summed only after the second pass.
    branches = nn.ModuleList(nn.Linear(1, 1) for _ in range(ranks)).cuda()
    wrapper = parallel.DistributedDataParallel(branches, delay_allreduce=True, gradient_average=False)
    for switch in (wrapper.disable_allreduce, wrapper.enable_allreduce):
        switch()
        branches[rank](torch.ones(1).cuda()).sum().backward()
    assert [branch.bias.grad.item() for branch in branches] == [2] * ranks

    reducer = parallel.Reducer(layer := network(rank)[0])
    (layer.bias.sum() * rank).backward()
    reducer.reduce()
    assert_close((layer.weight, layer.bias.grad), (plain[0].weight, torch.full_like(layer.bias, (ranks - 1) / 2)))
    print("agreed")
    """


@pytest.mark.torch_from(2, 6)
@pytest.mark.parametrize("flags", ["--device=cpu", pytest.param("--simulate", marks=pytest.mark.simulator)])
def test_ranks_agree_with_one_process_on_the_whole_batch(shell, flags):
    shell.env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=shell.torchrun(2)[-1].partition("=")[2])
    shell.write(RANKS)
    starts = [f"RANK={rank} WORLD_SIZE=2 python script.py &" for rank in range(2)]  # quicker than torchrun
    done = shell.ferry("run", flags, "sh", "-c", " ".join([*starts, "wait"]))
    assert done.stdout.count("agreed") == 2, done.stderr


def test_lamb_leaves_its_update_in_the_gradients(apex):
    (weight := nn.Parameter(torch.ones(2).cuda())).grad = torch.tensor([0.5, -0.25]).cuda()
    apex.optimizers.FusedLAMB([weight], weight_decay=0.5).step()
    assert weight.grad.tolist() == pytest.approx([1.5, -0.5], abs=1e-4)
