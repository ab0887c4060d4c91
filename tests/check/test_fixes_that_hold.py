"""`--fix` makes one change that holds together, on a Mac, a CPU and a GPU."""

import json

import pytest

pytestmark = pytest.mark.simulator


def fix(shell, *args, status=0):
    return shell.ferry("check", "--fix", *args, status=status).stderr


def text_of(shell, name="script.py"):
    return (shell.folder / name).read_text()


def everywhere(shell, *command):
    """What a program prints on a Mac, a CPU and a GPU."""
    runs = shell.ferry("simulate", *command), shell.python(*command), shell.ferry("simulate", "--device=cuda", *command)
    return [done.stdout.strip() for done in runs]


def test_the_old_style_is_reported_and_rewritten(shell):
    script = shell.write("""
        import torch, os.path
        import torch.utils.data
        cuda = True if torch.cuda.is_available() else False
        net, loss = torch.nn.Linear(2, 1), torch.nn.MSELoss()
        if cuda:
            net = net.cuda()
            loss.cuda()
        Tensor = torch.cuda.FloatTensor if cuda else torch.FloatTensor
        error = loss(net(torch.arange(2).type(Tensor)), Tensor(1).normal_())
        error.backward()
        print(error.device.type)
        """)
    assert "script.py:3:16: idle-gpu" in shell.ferry("check", script, status=1).stdout
    said = fix(shell, script)
    assert "Mac it trains, on mps" in said and "CPU it trains" in said and "1 seeded losses are unchanged" in said
    assert everywhere(shell, script) == ["mps", "cpu", "cuda"]
    assert "import torch.utils.data" in text_of(shell)
    assert "\nnet = net.to(DEVICE)\nloss.to(DEVICE)\nTensor = torch.cuda.FloatTensor if cuda else" in text_of(shell)
    assert "torch.arange(2).to(DEVICE, torch.float32)), Tensor(1).to(DEVICE).normal_()" in text_of(shell)


def test_a_flag_from_another_file_keeps_its_option_and_guards_lines_that_did_not_run(shell):
    shell.write("import sys, torch\nuse_gpu = 'off' not in sys.argv and torch.cuda.is_available()\n", "config.py")
    script = shell.write("""
        import sys, torch, config
        x = torch.ones(1)
        if config.use_gpu:
            x = x.cuda()
        if "late" in sys.argv:
            y = torch.ones(1)
            if config.use_gpu:
                y = y.cuda()
                torch.cuda.synchronize()
            x = x + y
        print(x.device.type)
        """)
    fix(shell, script)
    assert everywhere(shell, script, "late") == ["mps", "cpu", "cuda"]
    assert shell.ferry("simulate", script, "off").stdout == "cpu\n"
    assert sum(path.read_text().count("mps.is_available") for path in shell.folder.glob("*.py")) == 1


def test_a_script_with_a_branch_for_mps_is_not_idle(shell):
    script = shell.write("""
        import torch
        x = torch.ones(1)
        if torch.cuda.is_available():
            x = x.cuda()
        elif torch.backends.mps.is_available():
            x = x.to("mps")
        """)
    assert shell.ferry("check", script).stdout.startswith("torchferry check: clean")


def test_the_projects_own_option_chooses_for_every_file(shell):
    shell.write("", "nets/__init__.py")
    shell.write("import torch\n\ndef mask():\n    return torch.ones(1).cuda()\n", "nets/masks.py")
    script = shell.write("""
        import argparse, torch
        from nets.masks import mask
        def main():
            parser = argparse.ArgumentParser()
            parser.add_argument("--device", default="cuda")
            args = parser.parse_args()
            print((torch.ones(1).to(args.device) + torch.ones(1).cuda() + mask()).device.type)
        main()
        """)
    fix(shell, script)
    assert everywhere(shell, script) == ["mps", "cpu", "cuda"] and text_of(shell).count(".to(args.device)") == 2
    assert shell.ferry("simulate", script, "--device", "cpu").stdout == "cpu\n"
    assert sum(path.read_text().count("mps.is_available") for path in shell.folder.rglob("*.py")) == 1


def test_the_option_reaches_a_function_that_cannot_see_it(shell):
    script = shell.write("""
        import argparse, torch
        def mask():
            return torch.ones(1).cuda()
        def main():
            parser = argparse.ArgumentParser()
            parser.add_argument("--device", default="cuda")
            args = parser.parse_args()
            print((torch.ones(1).to(args.device) + mask()).device.type)
        main()
        """)
    fix(shell, script)
    assert [shell.ferry("simulate", script, *more).stdout for more in ([], ["--device=cpu"])] == ["mps\n", "cpu\n"]


def test_a_loader_that_needs_fork_loads_in_the_main_process_elsewhere(shell):
    script = shell.write("import torch\nprint(len(list(torch.utils.data.DataLoader(range(2), num_workers=1))))")
    fix(shell, script)
    assert everywhere(shell, script) == ["2"] * 3


def test_autocast_goes_with_its_scaler(shell):
    shell.write("import torch\ndef make():\n    return torch.cuda.amp.GradScaler()\n", "site-packages/scalers.py")
    script = shell.write("""
        import torch, scalers
        net, scaler = torch.nn.Linear(2, 1, bias=False).cuda(), scalers.make()
        with torch.cuda.amp.autocast():
            loss = net(torch.ones(1, 2).cuda()).float().sum() * 1e-8
        scaler.scale(loss).backward()
        print(net.weight.grad[0, 0].item() > 0)
        """)
    env = {"PYTHONPATH": "site-packages"}
    assert "float16 needs a scaler" in shell.ferry("check", "--fix", script, env=env, status=1).stderr
    assert shell.ferry("simulate", script, env=env).stdout == "True\n"


def test_a_move_that_is_written_to_still_copies(shell):
    script = shell.write("""
        import torch
        images, buffer, kept = torch.full((4,), 255.0), torch.zeros(1), []
        total = torch.zeros(1).cuda()
        for epoch in range(3):
            batch = images[:2].cuda()
            batch /= 255
            kept.append(buffer.cuda())
            buffer += 1
            total += images.to("cuda")[0]
        print(batch[0].item(), [each.item() for each in kept])
        """)
    fix(shell, script)
    assert everywhere(shell, script) == ["1.0 [0.0, 1.0, 2.0]"] * 3


def test_edits_that_change_a_gpus_losses_are_dropped(shell):
    script = shell.write("""
        import torch
        weight = torch.ones(1, device="cuda", requires_grad=True)
        (weight * len(open(__file__).read())).backward()
        """)
    before = text_of(shell)
    assert "they change the losses on a GPU" in fix(shell, script, status=1) and text_of(shell) == before


@pytest.mark.parametrize("is_spawned", [False, True])
def test_a_distributed_script_runs_everywhere(shell, is_spawned):
    script = shell.write("""
        import os, sys, torch, torch.distributed as dist
        def work(rank, size):
            meeting = f"file://{os.getcwd()}/{os.getppid()}"
            dist.init_process_group("nccl", init_method=meeting, rank=rank, world_size=size)
            torch.cuda.set_device(rank % torch.cuda.device_count())
            net = torch.nn.SyncBatchNorm.convert_sync_batchnorm(torch.nn.BatchNorm1d(2)).to(rank)
            net = torch.nn.parallel.DistributedDataParallel(net, device_ids=[rank])
            (loss := net(torch.eye(2).cuda(rank)).sum()).backward()
            dist.all_reduce(loss)
            print(loss.device.type)
            dist.destroy_process_group()
        if __name__ == "__main__" and "RANK" in os.environ:
            work(0, 1)
        elif __name__ == "__main__":
            count = torch.cuda.device_count()
            torch.multiprocessing.spawn(work, (count,), nprocs=count)
        """)
    command = [script] if is_spawned else [*shell.torchrun(1), script]
    fix(shell, *command)
    assert everywhere(shell, *command) == ["mps", "cpu", "cuda"]


def test_ranks_on_mps_get_the_values_that_gloo_gives_on_a_cpu(shell):
    script = shell.write("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        def made(count=2):
            return torch.arange(count * 1.0).cuda() + rank
        results = [made() for _ in range(7)] + [made(4)]
        dist.all_reduce(results[0], dist.ReduceOp.AVG, async_op=True).wait()
        dist.broadcast(results[1], 1, dist.new_group([0, 1]))
        dist.all_gather(results[2:4], made())
        dist.reduce(results[4], 0)
        dist.reduce_scatter_tensor(results[5], made(4))
        dist.scatter(results[6], None if rank == 0 else [made() * 3, made()], 1)
        dist.all_gather_into_tensor(results[7], made())
        dist.gather_object(rank, objects := None if rank else [None, None])
        dist.barrier()
        if rank == 0:
            print(results[0].device.type, torch.cat(results).tolist(), objects)
        dist.destroy_process_group()
        """)
    fix(shell, *(command := [*shell.torchrun(2), script]))
    values = [0.5, 1.5, 1.0, 2.0, 0.0, 1.0, 1.0, 2.0, 1.0, 3.0, 1.0, 3.0, 3.0, 6.0, 0.0, 1.0, 1.0, 2.0]
    assert shell.ferry("simulate", *command).stdout == f"mps {values} [0, 1]\n"
    assert shell.python(*command).stdout == f"cpu {values} [0, 1]\n"


def test_ranks_keep_the_cpu_if_they_need_more_than_mps_can_be_given(shell):
    script = shell.write("""
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        dist.all_to_all_single(result := torch.zeros(2).cuda(), torch.ones(2).cuda())
        print(result.device.type, result.tolist())
        dist.destroy_process_group()
        """)
    assert "they are given the CPU" in fix(shell, *(command := [*shell.torchrun(1), script]))
    assert everywhere(shell, *command) == [f"{device} [1.0, 1.0]" for device in ("cpu", "cpu", "cuda")]
    assert not (shell.folder / "gloo_mps.py").exists()


def test_a_notebook_keeps_its_magics_outputs_and_layout(shell):
    sources = [["%time a = 1\n", "import torch"], ["# é\n", "x = torch.ones(1).cuda()\n", "print(x.device.type)"]]
    cells = [{"cell_type": "code", "metadata": {}, "outputs": [{"text": "é"}], "source": each} for each in sources]
    cells.insert(1, {"cell_type": "markdown", "source": ["x.cuda()"]})
    notebook = shell.folder / "a.ipynb"
    notebook.write_text(json.dumps({"cells": cells, "nbformat": 4}, indent=1, ensure_ascii=False) + "\n")
    fix(shell, notebook.name)
    choice = 'DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"'
    cells[0]["source"][1:] = ["import torch\n", "\n", choice]
    cells[2]["source"][1] = "x = torch.ones(1).to(DEVICE)\n"
    assert notebook.read_text() == json.dumps({"cells": cells, "nbformat": 4}, indent=1, ensure_ascii=False) + "\n"


def test_forgotten_moves_are_mended_for_a_gpu(shell):
    script = shell.write("""
        import torch
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        net, head = torch.nn.Linear(2, 2).to(device), torch.nn.Linear(2, 1)
        for x, y in [(torch.ones(2), torch.ones(1))]:
            hidden = net(x)
            hidden = hidden + torch.arange(2)
            loss = torch.nn.functional.mse_loss(head(hidden), y)
            loss.backward()
            print(head.weight.grad.device.type, loss.detach().numpy() > 0)
        """)
    fix(shell, "--device=cuda", script)
    assert shell.ferry("simulate", "--device=cuda", script).stdout == "cuda True\n"
    assert "torch.arange(2, device=hidden.device)" in text_of(shell) and shell.python(script).stdout == "cpu True\n"


def test_a_type_that_a_constant_holds_is_narrowed_on_mps_alone(shell):
    script = shell.write("""
        import torch
        WIDE, SIZES = torch.float64, {"float64": 8}
        total = torch.ones(1).cuda()
        print(total.to(WIDE).dtype, torch.cuda.max_memory_allocated() >= 0)
        """)
    assert "did not run" not in shell.ferry("check", "--fix", script).stdout
    assert everywhere(shell, script) == [f"torch.float{bits} True" for bits in (32, 64, 64)]


def test_the_devices_module_stays_in_the_project_whatever_name_its_files_are_imported_by(shell):
    shell.write("import torch\nvalue = torch.ones(1).cuda()", "net/layers.py")
    (shell.folder / "a/b").mkdir(parents=True)
    (shell.folder / "a/b/net").symlink_to(shell.folder / "net")
    fix(shell, script := shell.write("import torch, a.b.net.layers\nprint(torch.ones(1).cuda().device.type)"))
    assert "from a.b.net.default_device import DEVICE" in text_of(shell)
    assert (shell.folder / "net/default_device.py").exists() and everywhere(shell, script) == ["mps", "cpu", "cuda"]


def test_a_shared_flag_and_type_hold_in_files_and_branches_that_did_not_run(shell):
    common = """
        import torch
        cuda = torch.cuda.is_available()
        Tensor = torch.cuda.FloatTensor if cuda else torch.FloatTensor
        def build():
            net = torch.nn.Linear(1, 1)
            return net.cuda() if cuda else net
        def evaluate(net):
            x = torch.ones(1)
            if torch.cuda.is_available():
                x = x.cuda()
            return net(x)
        """
    predict = """
        import torch
        from common import Tensor, build, cuda, evaluate
        x = torch.ones(1)
        if cuda:
            x = x.cuda()
        print((build()(Tensor([1]) + x) + evaluate(build())).device.type)
        """
    shell.write(common, "common.py"), shell.write(predict, "predict.py")
    fix(shell, shell.write("import common\ncommon.build()(common.Tensor([1])).backward()"))
    assert everywhere(shell, "predict.py") == ["mps", "cpu", "cuda"]


def test_a_use_of_the_type_that_cannot_be_edited_safely_means_what_it_did(shell):
    script = shell.write("""
        import sys, torch
        def cast(x, kind):
            return x.type(kind)
        class Trainer:
            def __init__(self):
                self.cuda = torch.cuda.is_available()
                self.Tensor = torch.cuda.FloatTensor if self.cuda else torch.FloatTensor
                self.net = torch.nn.Linear(1, 1)
                if self.cuda:
                    self.net.cuda()
                self.net(self.Tensor([1])).backward()
        trainer = Trainer()
        if sys.argv[1:]:
            made = [torch.ones(1).type(trainer.Tensor), cast(torch.ones(1), trainer.Tensor)]
            print(*(each.device.type for each in made), cast(made[0], torch.LongTensor))
        """)
    assert "Mac it trains, on mps" in fix(shell, script)
    assert shell.ferry("simulate", "--device=cuda", script, "more").stdout == "cuda cuda tensor([1])\n"


def test_an_option_that_defaults_to_mps_accepts_it(shell):
    script = shell.write("""
        import argparse, torch
        parser = argparse.ArgumentParser()
        parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
        args = parser.parse_args()
        if args.device != "cpu" and not torch.cuda.is_available():
            raise SystemError("no GPU")
        print(torch.ones(1).to(args.device).device.type)
        """)
    fix(shell, script)
    assert shell.ferry("simulate", script, "--device=mps").stdout == "mps\n"


def test_a_type_that_is_imported_by_name_is_narrowed_on_mps_alone(shell):
    fix(
        shell,
        script := shell.write(
            "import torch\nfrom torch import float64\nx = torch.ones(1).cuda()\nprint(x.to(float64).dtype)"
        ),
    )
    assert everywhere(shell, script) == [f"torch.float{bits}" for bits in (32, 64, 64)]
