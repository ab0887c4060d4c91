import os
import random
import re

import numpy as np
import pytest
import torch
from torch import nn

import torchferry as ferry
from torchferry import errors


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
    assert sorted(os.listdir(tmp_path)) == expected


def test_a_background_save_reports_errors_and_finishes_before_exit(shell):
    (shell.folder / "blocked").touch()
    blocked = Run(shell.folder / "blocked" / "run")
    blocked.checkpoints.save(1, background=True)
    with pytest.raises(ferry.CheckpointError, match="blocked"):
        blocked.checkpoints.wait()
    script = shell.write("""
        import torch, torchferry
        model = torch.nn.Linear(3000, 3000)
        torchferry.Checkpoints("run", model=model).save(5, background=True)
        torchferry.Checkpoints("blocked/run", model=model).save(5, background=True)
        """)
    assert "background save failed" in shell.python(script).stderr
    assert ferry.Checkpoints(shell.folder / "run", model=nn.Linear(3000, 3000)).restore() == 5


@pytest.mark.parametrize("stop", [2, 5])
def test_a_stateful_data_loader_resumes(tmp_path, stop):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def drawn(save_at=None):
        loader = stateful.StatefulDataLoader(list(range(10)), batch_size=2, shuffle=True)
        checkpoints = ferry.Checkpoints(tmp_path, loader=loader)
        step, seen = checkpoints.restore(), []
        while step < 12:
            for batch in loader:
                seen.append((batch.tolist(), torch.rand(1).item()))
                if (step := step + 1) == save_at:
                    checkpoints.save(step)
        return seen

    assert drawn(save_at=stop)[stop:] == drawn()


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
