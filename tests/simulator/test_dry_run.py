"""A dry run: real sizes, no values in large float tensors, and nothing left behind."""

import json
import sys

import pytest
from host import SUPPORT

from torchferry import _machine

pytestmark = pytest.mark.simulator
both_devices = pytest.mark.parametrize("device", ["cuda", "mps"])
CAPPED = """
        import resource, sys
        resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30, 2 * 2**30))
        import torch
        from torch import nn
        device = sys.argv[1]
"""
SPARED = """
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < (2**30 if sys.platform == "darwin" else 2**20)
"""


def dry(shell, script, device="cuda", **options):
    flags = ["--device", device, "--memory=200GB", "--dry-run"]
    return shell.ferry("simulate", *flags, shell.write(script), device, **options)


@both_devices
def test_a_large_model_trains_saves_and_loads_in_little_memory(shell, device):
    script = """
        import copy, io, os, torch.distributed.checkpoint
        from safetensors.torch import load_file, save_file
        layers = [nn.Linear(16384, 16384) for _ in range(4)]
        model = nn.Sequential(nn.Embedding(1000, 16384), *layers, nn.LayerNorm(16384))
        model.register_buffer("counts", torch.arange(300_000))
        model.register_buffer("scale", torch.tensor(3.0))
        average = copy.deepcopy(model.to(device))
        optimizer = torch.optim.AdamW(model.parameters())
        scaler = torch.amp.GradScaler(device, enabled=device == "cuda")
        loader = torch.utils.data.DataLoader(torch.randint(1000, (8, 512)), 4, num_workers=device == "cuda")
        losses = []
        for ids in loader:
            with torch.autocast(device):
                loss = model(ids.to(device)).float().square().mean()
            assert torch.isfinite(loss) and not loss.isnan()
            scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
            losses.append(loss.item())
        assert losses[1] < losses[0] and {int(state["step"]) for state in optimizer.state.values()} == {2}
        torch.save(model.state_dict(), "old.pt")
        save_file(model.state_dict(), "new.safetensors")
        for state in (torch.load("old.pt"), torch.load("old.pt", mmap=True), load_file("new.safetensors", device)):
            assert state["counts"].sum() == 44_999_850_000 and state["scale"] == 3
            average.load_state_dict(state)
        assert all(512 * os.stat(name).st_blocks < 2**25 for name in ("old.pt", "new.safetensors"))
        torch.save(model.cpu().share_memory(), io.BytesIO())
        torch.distributed.checkpoint.save(state := model.state_dict(), checkpoint_id="sharded")
        torch.distributed.checkpoint.load(state, checkpoint_id="sharded")
        """
    (shell.folder / "old.pt").write_text("the user's")
    done = dry(shell, CAPPED + script + SPARED, device)
    assert "losses mean nothing" in done.stderr and "depends on missing values" not in done.stderr
    assert sorted(path.name for path in shell.folder.iterdir()) == ["old.pt", "script.py"]
    assert (shell.folder / "old.pt").read_text() == "the user's"


def test_our_own_checkpoints_cost_nothing_either(shell):
    script = """
        import os, torchferry as ferry
        model = nn.Sequential(nn.Linear(2**15, 2**15), nn.BatchNorm1d(4)).cuda()
        model[1].num_batches_tracked += 7
        for name in ("a.pt", "a.safetensors"):
            ferry.save(model.state_dict(), name)
            assert os.stat(name).st_blocks * 512 < 2**25 and ferry.load(name)["1.num_batches_tracked"] == 7
        checkpoints = ferry.Checkpoints("run", model=model)
        checkpoints.save(3)
        assert checkpoints.restore() == 3
        """
    dry(shell, CAPPED + script + SPARED)
    assert [path.name for path in shell.folder.iterdir()] == ["script.py"]


def test_downloads_stay_and_features_of_made_up_values_do_not(shell):
    script = """
        import pathlib
        for name in ("huggingface/hub/model", "huggingface/datasets/cache-1.arrow", "mine/latents.npy"):
            (path := pathlib.Path("cache", name)).parent.mkdir(parents=True)
            path.touch()
        """
    ours = {"TORCHFERRY_CACHE": str(_machine.cache_folder()), "HF_HOME": "", "HF_HUB_CACHE": ""}
    dry(shell, script, env={**ours, "XDG_CACHE_HOME": str(shell.folder / "cache")})
    assert [path.name for path in (shell.folder / "cache").rglob("*")] == ["huggingface", "hub", "model"]


def test_a_file_from_before_zip_is_not_read(shell):
    shell.python(
        "-c",
        "import torch; torch.save([torch.ones(2**20), torch.arange(3)], 'f', _use_new_zipfile_serialization=False)",
    )
    assert (
        dry(shell, "import torch; a, b = torch.load('f'); print(a.numpy().sum(), b.tolist())").stdout
        == "0.0 [0, 1, 2]\n"
    )


@both_devices
def test_integers_masks_and_small_tensors_are_computed(shell, device):
    script = """
        mask = torch.ones(2048, 2048, dtype=torch.bool, device=device).tril()
        assert mask.sum() == 2048 * 2049 // 2 and torch.arange(2**20, device=device).max() == 2**20 - 1
        assert (torch.ones(3, device=device) * 2).tolist() == [2, 2, 2]
        logits, labels = torch.randn(4096, 2**16, device=device), torch.arange(4096, device=device) % 4
        assert logits[labels == 1].shape == (1024, 2**16) and logits[:, 0].masked_select(labels > 0).shape == (3072,)
        assert not logits.isnan().any() and logits.isfinite().all() and logits.isinf().sum() == 0
        square, ones = logits[:, :4096], torch.ones(4096, 4096, device=device)
        assert square[~torch.eye(4096, device=device).bool()].view(4096, 4095).requires_grad is False
        ones[0] *= 3
        assert (ones.triu(1) == 1).sum() == 4095 * 4094 // 2 and ones[:2, 0].long().tolist() == [3, 1]
        total = torch.zeros((), device=device)
        total += logits.sum()
        assert total.zero_().add_(2) == 2
        products = lambda: logits @ logits, lambda: logits @ logits.T.half()
        halves = lambda: square.half().masked_fill(square > 0, -1e9), lambda: square.index_add(0, labels, square.half())
        for wrong in (*products, *halves, lambda: logits + labels, lambda: logits[mask]):
            try:
                wrong()
            except (RuntimeError, IndexError):
                continue
            raise AssertionError("a wrong call passed")
        """
    dry(shell, CAPPED + script + SPARED, device)


def test_a_shape_that_depends_on_missing_values_is_the_largest_and_is_named(shell):
    script = """
        import torch
        x = torch.randn(4096, 1024, device="cuda")
        kept = x[:, 0] > 3
        assert len(x[kept]) == kept.sum() == 4096 and len(x[~kept]) == 4096
        assert (x > 1).nonzero().shape == (2**22, 2) and len(x[0].unique()) > 1000
        experts = x[:, :8].softmax(1).topk(2).indices
        counts = experts.flatten().bincount().tolist()
        assert counts == [4093, 4093, 1, 1, 1, 1, 1, 1], counts
        assert sorted(x[0].argsort().tolist()) == list(range(1024))
        """
    said = dry(shell, script).stderr
    assert all(f"script.py:{line}: a shape here depends on missing values" in said for line in (4, 5, 7))
    assert "script.py:6" not in said


def test_a_scaler_skips_no_step_even_where_the_values_are_real(shell):
    script = """
        import torch
        weight = torch.ones(2, device="cuda", requires_grad=True)
        optimizer, scaler = torch.optim.Adam([weight]), torch.amp.GradScaler()
        scaler.scale((weight.half() * 100).sum()).backward()
        scaler.step(optimizer); scaler.update()
        assert optimizer.state and scaler.get_scale() == 65536 and weight.isfinite().all()
        """
    dry(shell, script)


@pytest.mark.parametrize("kind", ["Llama", "Mixtral"])
def test_its_peak_is_the_computed_runs(shell, kind):
    script = f"""
        import torch, transformers
        torch.manual_seed(0)  # the computed peak depends on how the tokens are routed
        config = transformers.{kind}Config(
            vocab_size=2048, hidden_size=512, intermediate_size=512, num_hidden_layers=1, num_attention_heads=8,
            num_key_value_heads=8, num_local_experts=4, experts_implementation="eager",
        )
        model = transformers.{kind}ForCausalLM(config).cuda()
        optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(2048, (4, 256)).cuda()
        for _ in range(2):
            model(ids, labels=ids).loss.backward()
            optimizer.step(); optimizer.zero_grad()
        print(torch.cuda.max_memory_allocated())
        """
    pytest.importorskip("transformers")
    found, computed = int(dry(shell, script).stdout), int(shell.ferry("simulate", "--device=cuda", "script.py").stdout)
    assert found == pytest.approx(computed, rel=0 if kind == "Llama" else 0.02)  # other blocks are rounded otherwise


@both_devices
def test_every_operator_gives_the_shapes_of_a_computed_call(shell, device):
    pytest.importorskip("expecttest")
    done = shell.ferry("simulate", f"--device={device}", "--dry-run", SUPPORT / "dry_operators.py", device, "1")
    *differences, compared = done.stdout.splitlines()
    # In evaluation the meta kernel returns CUDA's statistics, where the CPU's returns none.
    expected = {"nonzero", "argwhere", "native_batch_norm", "_native_batch_norm_legit"}
    assert {line.partition(":")[0] for line in differences} <= expected and int(compared) > 2000, differences


def test_check_finds_moves_and_bad_indices_at_full_size(shell):
    script = """
        import torch
        table = torch.nn.Embedding(2**20, 4096).cuda()
        x = table(torch.tensor([1, 2]).cuda()) + torch.ones(4096)
        torch.save(table.state_dict(), "last.pt")
        table(torch.tensor([2**20 + 5]).cuda())
        """
    report = json.loads(
        shell.ferry("check", "--device=cuda", "--dry-run", "--format=json", shell.write(script), status=1).stdout
    )
    assert [(each["rule"], each["line"]) for each in report["findings"]] == [("mixed-devices", 3), ("crash", 5)]
    assert "1048581" in report["findings"][1]["problem"] and report["peak_allocated"] > 2**34 and report["dry_run"]
    assert not (shell.folder / "last.pt").exists()


def test_real_ranks_send_no_missing_values(shell):
    script = """
        torch.distributed.init_process_group("nccl")
        torch.cuda.set_device(torch.distributed.get_rank())
        model = nn.parallel.DistributedDataParallel(nn.Linear(2**15, 2**15).cuda())
        for _ in range(2):
            model(torch.ones(2**15).cuda()).sum().backward()
        torch.distributed.all_reduce(count := torch.ones((), device="cuda"))
        assert count == 2
        torch.distributed.destroy_process_group()
        """
    command = [sys.executable, *shell.torchrun(2), shell.write(CAPPED + script + SPARED), "cuda"]
    assert "clean" in shell.ferry("check", "--device=cuda", "--dry-run", *command).stdout
