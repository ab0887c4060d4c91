import io
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from host import ROOT, SUPPORT
from hypothesis import given
from hypothesis import strategies as st
from strategies import aliased_nests
from torch import nn

import torchferry as ferry
from torchferry import errors
from torchferry.checkpoint.runs.fingerprints import Fingerprints


class Run:
    def __init__(self, folder, device="cpu", width=4, wrap=lambda model: model, **options):
        self.device = device
        self.model = wrap(
            nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 1)).to(device)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5])
        self.scaler = ferry.GradScaler(growth_interval=2)
        self.noise = torch.Generator()
        parts = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "scaler", "noise")}
        self.checkpoints = ferry.Checkpoints(folder, **parts, **options)

    def train(self, steps):
        for _ in range(steps):
            batch = torch.randn(4, 3) + random.random() + np.random.rand() + torch.rand(1, generator=self.noise)
            self.optimizer.zero_grad()
            self.scaler.scale(self.model(batch.to(self.device)).square().mean()).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.scheduler.step()
        return self.state()

    def state(self):
        return (
            [value.tolist() for value in self.model.state_dict().values()],
            self.scaler.get_scale(),
            self.scheduler.last_epoch,
        )


@pytest.mark.parametrize("background", [False, True])
def test_a_resumed_run_is_bit_identical(tmp_path, torchferry_device, background):
    first = Run(tmp_path / "new", torchferry_device)
    assert first.checkpoints.restore() == 0
    first.train(3)
    path = first.checkpoints.save(3, background=background)
    unbroken = first.train(4)
    first.checkpoints.wait()
    second = Run(tmp_path / "new", torchferry_device)
    assert second.checkpoints.restore() == 3 and second.train(4) == unbroken
    assert torch.load(path)["step"] == 3


@pytest.mark.mps
@pytest.mark.parametrize(("before", "after"), [("mps", "cpu"), ("cpu", "mps")])
def test_it_resumes_on_another_device(tmp_path, before, after):
    first, second = Run(tmp_path, before), Run(tmp_path, after)
    state = first.train(2)
    first.checkpoints.save(2)
    assert second.checkpoints.restore() == 2 and second.state() == state and second.train(1) != state


@pytest.mark.torch_from(2, 2)
def test_wrapper_prefixes_do_not_matter(tmp_path):
    wrapped = Run(tmp_path, wrap=lambda model: torch.compile(nn.DataParallel(model), backend="eager"))
    wrapped.checkpoints.save(1)
    plain = Run(tmp_path)
    assert plain.checkpoints.restore() == 1 and plain.state() == wrapped.state()
    state = plain.train(1)
    plain.checkpoints.save(2)
    assert wrapped.checkpoints.restore() == 2 and wrapped.state() == state


def test_a_mismatch_names_the_keys_and_changes_nothing(tmp_path):
    first = Run(tmp_path)
    first.train(2)
    first.checkpoints.save(2)
    wider = Run(tmp_path, width=5, ema=nn.Linear(1, 1))
    wider.model.add_module("extra", nn.Linear(1, 1))
    before = wider.state(), torch.get_rng_state().tolist()
    with pytest.raises(
        errors.CheckpointMismatchError, match=r"no 'ema'.*lacks extra\.weight.*0\.weight \(saved \(4, 3\), now \(5, 3\)"
    ):
        wider.checkpoints.restore()
    assert (wider.state(), torch.get_rng_state().tolist()) == before and not wider.optimizer.state


def test_an_object_that_rejects_its_state_undoes_the_others(tmp_path):
    class Picky:
        def state_dict(self):
            return {"id": id(self)}

        def load_state_dict(self, state):
            if state != self.state_dict():
                raise KeyError("id")

    first, second = Run(tmp_path, picky=Picky()), Run(tmp_path, picky=Picky())
    first.train(2)
    first.checkpoints.save(2)
    before = second.state()
    with pytest.raises(errors.CheckpointMismatchError, match="picky"):
        second.checkpoints.restore()
    assert second.state() == before and not second.optimizer.state


class Pending(dict):
    def state_dict(self):
        return dict(self)

    def load_state_dict(self, state):
        self.clear()
        self.update(state)


def test_an_empty_state_is_restored_but_a_disabled_scalers_is_not_needed(tmp_path):
    ferry.Checkpoints(tmp_path, pending=Pending(), scaler=ferry.GradScaler(enabled=False)).save(1)
    pending, scaler = Pending(shard=0), ferry.GradScaler(init_scale=8.0)
    assert ferry.Checkpoints(tmp_path, pending=pending, scaler=scaler).restore() == 1
    assert pending == {} and scaler.get_scale() == 8


class Tally(nn.Module):
    def __init__(self, **counts):
        super().__init__()
        self.counts = counts

    def get_extra_state(self):
        return self.counts

    def set_extra_state(self, state):
        self.counts.update(state)


class Head(nn.Linear):
    vocabulary = "old"

    def get_extra_state(self):
        return self.vocabulary

    def set_extra_state(self, state):
        if state != self.vocabulary:
            raise ValueError("another vocabulary")


def test_a_module_that_rejects_its_state_leaves_everything_as_it_was(tmp_path):
    def parts(lazy):
        return {
            "plain": nn.Linear(2, 2),
            "pending": Pending(),
            "model": nn.Sequential(lazy, Head(2, 2)),
            "tally": Tally(n=0),
        }

    def weights():
        return [p.tolist() for module in (now["plain"], now["model"][1]) for p in module.parameters()]

    then, now = parts(nn.Linear(3, 2)), parts(nn.LazyLinear(2))
    then["pending"]["shard"], now["model"][1].vocabulary, before = 0, "new", weights()
    then["tally"].counts["n"] = 5
    ferry.Checkpoints(tmp_path, **then).save(1)
    with pytest.raises(errors.CheckpointMismatchError, match="another vocabulary"):
        ferry.Checkpoints(tmp_path, **dict(sorted(now.items(), reverse=True))).restore()  # the model comes last
    assert now["tally"].counts == {"n": 0}
    assert weights() == before and now["pending"] == {} and now["model"][0].has_uninitialized_params()


def quantization_aware(width=4):
    model = nn.Sequential(nn.Linear(4, width))
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
    return torch.ao.quantization.prepare_qat(model)


class Growing(nn.Linear):
    """Its buffer exists only once it has run, or has been loaded."""

    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("seen", None)

    def forward(self, x):
        self.seen = x.clone()
        return super().forward(x)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen = torch.empty_like(state[f"{prefix}seen"])
        super()._load_from_state_dict(state, prefix, *rest)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", [quantization_aware, lambda: nn.LazyLinear(2), lambda: nn.Sequential(Growing())])
def test_models_whose_shapes_settle_on_first_use_resume(tmp_path, build):
    def start():
        model = build()
        optimizer = torch.optim.Adam(model.parameters())
        return model, optimizer, ferry.Checkpoints(tmp_path, model=model, optimizer=optimizer)

    def train(model, optimizer, _):
        optimizer.zero_grad()
        model(torch.randn(2, 4)).sum().backward()
        optimizer.step()
        return {key: value.tolist() for key, value in model.state_dict().items()}

    first, second = start(), start()
    train(*first)
    first[2].save(1)
    unbroken = train(*first)
    assert second[2].restore() == 1 and train(*second) == unbroken


@pytest.mark.filterwarnings("ignore")
def test_a_quantization_aware_model_of_another_width_is_still_refused(tmp_path):
    (model := quantization_aware())(torch.randn(2, 4))
    ferry.Checkpoints(tmp_path, model=model).save(1)
    before = repr((wider := quantization_aware(5)).state_dict())
    with pytest.raises(errors.CheckpointMismatchError) as caught:
        ferry.Checkpoints(tmp_path, model=wider).restore()
    assert caught.value.keys == ("model.0.weight", "model.0.bias") and repr(wider.state_dict()) == before


def dynamically_quantized(width):
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, width)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build",
    [
        nn.LazyLinear,
        lambda width: nn.LazyConv1d(width, 3, groups=2),
        lambda width: nn.LazyConv1d(2, width),
        lambda width: nn.LazyConvTranspose1d(width, 3, groups=2),
        dynamically_quantized,
    ],
)
def test_a_layer_that_would_take_any_shape_keeps_the_size_it_was_built_with(tmp_path, build):
    batch = torch.randn(1, 6, 4)
    expected = (model := build(2))(batch)
    ferry.Checkpoints(tmp_path, model=model).save(1)
    with pytest.raises(errors.CheckpointMismatchError, match="the shape differs"):
        ferry.Checkpoints(tmp_path, model=build(4)).restore()
    assert ferry.Checkpoints(tmp_path, model=(same := build(2))).restore() == 1 and torch.equal(same(batch), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("background", [False, True])
def test_a_quantized_embedding_resumes_at_its_own_size_only(tmp_path, layer, background):
    def build(*size):
        recipe = {layer: torch.ao.quantization.float_qparams_weight_only_qconfig}
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer(*size)), recipe)[0]

    arguments = (torch.arange(8), torch.tensor([0, 4]))[: 1 if layer is nn.Embedding else 2]
    (checkpoints := ferry.Checkpoints(tmp_path, model=(model := build(8, 4)))).save(1, background=background)
    checkpoints.wait()
    assert ferry.Checkpoints(tmp_path, model=(same := build(8, 4))).restore() == 1
    assert torch.equal(same(*arguments), model(*arguments))
    for other in (build(8, 6), build(9, 4)):
        before = other(*arguments)
        with pytest.raises(errors.CheckpointMismatchError, match="the shape differs"):
            ferry.Checkpoints(tmp_path, model=other).restore()
        assert torch.equal(other(*arguments), before)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.torch_from(1, 13)
def test_what_quantized_layers_leave_out_of_their_state_dict_resumes(tmp_path):
    def build(slope, width=3):
        layers = torch.ao.nn.quantized
        model = nn.Sequential(layers.PReLU(slope / 10, 100, width), layers.ELU(slope / 20, 50))
        model[0].set_weight(torch.quantize_per_tensor(torch.full((width,), slope), 0.01, 0, torch.quint8))
        return model

    batch = torch.quantize_per_tensor(torch.tensor([[-2.0, -1, 3]]), 0.1, 100, torch.quint8)
    ferry.Checkpoints(tmp_path, model=(saved := build(0.5))).save(1)
    other = build(0.9)
    assert other(batch).dequantize().tolist() != saved(batch).dequantize().tolist()
    ferry.Checkpoints(tmp_path, model=other).restore()
    assert other(batch).dequantize().tolist() == saved(batch).dequantize().tolist()
    with pytest.raises(errors.CheckpointMismatchError, match="shape differs for 0.weight"):
        ferry.Checkpoints(tmp_path, model=build(0.5, width=4)).restore()


def test_a_failed_allocation_does_not_send_a_run_back(tmp_path, monkeypatch):
    checkpoints = ferry.Checkpoints(tmp_path, replay=(replay := Pending()))
    checkpoints.save(1)
    replay["data"] = torch.ones(12_345)
    checkpoints.save(2)
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda size, **kwargs: empty(2**60 if size == 4 * 12_345 else size, **kwargs))
    with pytest.raises(errors.CheckpointIOError, match="step-00000002.pt: it does not fit in memory"):
        checkpoints.restore()


def test_a_restore_that_races_the_trainers_pruning_takes_the_newer_step(tmp_path, monkeypatch):
    trainer, listdir = ferry.Checkpoints(tmp_path, keep=1), os.listdir
    trainer.save(1)

    def list_then_save(path):
        monkeypatch.undo()
        names = listdir(path)
        trainer.save(2)
        return names

    monkeypatch.setattr(os, "listdir", list_then_save)
    assert ferry.Checkpoints(tmp_path).restore() == 2


def test_a_checkpoint_that_torch_saved_again_restores_and_a_foreign_file_is_not_damage(tmp_path):
    path = ferry.Checkpoints(tmp_path, pending=Pending(shard=1)).save(1)
    torch.save(torch.load(path), path)
    torch.save({}, tmp_path / "step-00000002.pt")
    with pytest.warns(errors.TorchferryWarning, match="not written by"):
        assert ferry.Checkpoints(tmp_path, pending=(pending := Pending())).restore() == 1 and pending == {"shard": 1}
    path.unlink()
    with pytest.raises(errors.UnsupportedCheckpointError, match="not written by"):
        ferry.Checkpoints(tmp_path).restore()


@given(nest=aliased_nests(), data=st.data())
def test_ranks_compare_by_digests_that_follow_the_values(nest, data):
    state = [nest, {"b", "a"}, np.ones(2), torch.eye(2).to_sparse(), Path("runs")]
    ferry.save(state, file := io.BytesIO())
    twin = ferry.load(io.BytesIO(file.getvalue()))
    assert Fingerprints()(twin) == Fingerprints()(state)
    position = data.draw(st.integers(0, 4))
    changed = [
        {**nest, "all": [torch.cat([tensor.flatten(), tensor.new_ones(1)]) for tensor in nest["all"]]},
        {"a"},
        np.zeros(2),
        twin[3] * 2,
        Path("run"),
    ]
    twin[position] = changed[position]
    assert Fingerprints()(twin) != Fingerprints()(state)


@pytest.mark.torch_from(2, 6)
def test_ranks_get_their_own_state_back(shell):
    """`rank_checkpoints.py` makes the checks, on four ranks, then three, then two."""
    pytest.importorskip("torchdata")
    assert shell.python(SUPPORT / "rank_checkpoints.py", ROOT / "tests/stored").stdout.count("passed") == 16


def test_a_damaged_newest_falls_back_and_is_never_counted_as_kept(tmp_path):
    run = Run(tmp_path, keep=2)
    good, bad = run.checkpoints.save(1), run.checkpoints.save(2)
    bad.write_bytes(bad.read_bytes()[:-100])
    with pytest.warns(errors.TorchferryWarning, match="step-00000002.*step 1"):
        assert run.checkpoints.restore() == 1
    newest = run.checkpoints.save(3)
    assert good.exists()
    for path in (good, newest):
        path.write_bytes(b"")
    with pytest.raises(errors.DamagedCheckpointError, match="every checkpoint"):
        run.checkpoints.restore()


def test_it_prunes_only_its_own_files_and_only_after_success(tmp_path):
    torch.save({}, tmp_path / "step-00000000.pt")
    ferry.save({}, tmp_path / "step-00000001.pt")
    run = Run(tmp_path, keep=2)
    for step in (9, 10, 11, 5):
        run.checkpoints.save(step)
    expected = [f"step-{step:08d}.pt" for step in (0, 1, 5, 10, 11)]
    run.scheduler.unsavable = object()
    with pytest.raises(errors.UnsavableError, match="scheduler.unsavable"):
        run.checkpoints.save(12)
    assert sorted(os.listdir(tmp_path)) == ["abandoned.json", *expected]


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(TypeError, match="epoch is a int"):
        ferry.Checkpoints(tmp_path, epoch=3)
    with pytest.raises(ValueError, match="keep"):
        ferry.Checkpoints(tmp_path, keep=0)
    with pytest.raises(ValueError, match="step"):
        ferry.Checkpoints(tmp_path).save(-1)


@pytest.mark.torch_from(2, 6)
def test_fsdp2_resumes_on_any_number_of_ranks(shell):
    script = shell.write("""
        import os, sys, torch, torch.distributed as dist, torchferry as ferry
        folder, until = sys.argv[1], int(sys.argv[2])
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))
        if "RANK" in os.environ:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard
            dist.init_process_group("gloo")
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        checkpoints = ferry.Checkpoints(folder, keep=2, model=model, optimizer=optimizer)
        for step in range(checkpoints.restore(), until):
            optimizer.zero_grad()
            loss = model(torch.eye(3) * (step + 1)).square().mean()
            loss.backward()
            optimizer.step()
            checkpoints.save(step + 1)
            if os.environ.get("RANK", "0") == "0":
                print(f"{loss.item():.4f}", flush=True)
        os._exit(0)  # gloo's teardown can abort on a busy machine
        """)

    def losses(done):
        return re.findall(r"\d+\.\d{4}", done.stdout)  # gloo prints there too, in some releases

    unbroken = losses(shell.python(script, "one", 8))
    pieces = losses(shell.python(*shell.torchrun(2), script, "two", 2))
    assert any(name.endswith(".distcp") for name in os.listdir(shell.folder / "two/step-00000002/shards"))
    pieces += losses(shell.python(script, "two", 4))
    pieces += losses(shell.python(*shell.torchrun(2), script, "two", 7))[:2]
    shard = shell.folder / "two/step-00000007/shards/__1_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x01")
    last = shell.python(*shell.torchrun(2), script, "two", 8)
    assert len(unbroken) == 8 and pieces + losses(last) == unbroken and "Resuming from step 6" in last.stderr
    assert sorted(os.listdir(shell.folder / "two")) == ["step-00000007.1", "step-00000008"]


def named_layers(order, groups):
    model = nn.ModuleDict({name: nn.Linear(1, "qkv".index(name) // 2 + 1, bias=False) for name in order})
    optimizer = torch.optim.SGD([{"params": [model[name].weight for name in g]} for g in groups], lr=0, momentum=0.9)
    return {"model": model, "optimizer": optimizer}


def test_an_optimizers_state_follows_its_parameters_when_their_order_changes(tmp_path):
    saved, reordered = named_layers("qkv", ["qkv"]), named_layers("vkq", ["vkq"])
    for number, parameter in enumerate(saved["model"].parameters()):
        parameter.grad = torch.full_like(parameter, number)
    saved["optimizer"].step()
    ferry.Checkpoints(tmp_path, **saved).save(1)
    ferry.Checkpoints(tmp_path, **reordered).restore()
    state = reordered["optimizer"].state
    assert [state[reordered["model"][name].weight]["momentum_buffer"][0].item() for name in "qkv"] == [0, 1, 2]
    ferry.Checkpoints(tmp_path / "groups", **named_layers("qkv", ["q", "k"])).save(2)
    with pytest.raises(errors.CheckpointMismatchError, match=r"model.k.weight, model.q.weight in another group"):
        ferry.Checkpoints(tmp_path / "groups", **named_layers("qkv", ["k", "q"])).restore()


def test_a_model_that_cannot_hold_the_state_is_refused(tmp_path):
    def layers(device="cpu"):
        return nn.Sequential(*(nn.Linear(2, 2, device=device) for _ in range(2)))

    ferry.Checkpoints(tmp_path, model=(saved := layers())).save(1)
    with pytest.raises(errors.CheckpointMismatchError, match="on meta; call to_empty"):
        ferry.Checkpoints(tmp_path, model=layers("meta")).restore()
    tied = layers()
    tied[1].weight = tied[0].weight
    with pytest.raises(errors.CheckpointMismatchError, match="0.weight, 1.weight are now tied"):
        ferry.Checkpoints(tmp_path, model=tied).restore()
    saved[1].weight.data.copy_(saved[0].weight)
    ferry.Checkpoints(tmp_path, model=saved).save(2)
    assert ferry.Checkpoints(tmp_path, model=tied).restore() == 2 and torch.equal(tied[1].weight, saved[0].weight)
