"""What safe saving and exact resuming add: to a loader's batches, and to a save as its folder grows."""

import tempfile
import warnings
from pathlib import Path

import torch
from measuring import compare, finish, report, seconds
from torchdata.stateful_dataloader import StatefulDataLoader

import torchferry as ferry

warnings.filterwarnings("ignore", "'set_vital'")


class Images(torch.utils.data.Dataset):
    def __init__(self, count, side):
        self.count, self.side = count, side

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.rand(3, self.side, self.side).flip(2)


def epoch_timer(folder, dataset, batch_size, workers):
    loader = StatefulDataLoader(dataset, batch_size, shuffle=True, num_workers=workers)
    if folder:
        ferry.Checkpoints(folder, loader=loader)
    return lambda: seconds(lambda: sum(1 for _ in loader))


def save_timer(folder, neighbours):
    folder.mkdir()
    for number in range(neighbours):
        (folder / f"{number}.pt").touch()
    return lambda: seconds(lambda: torch.save(torch.ones(1), folder / "new.pt"), 20)


def checkpoint_timer(folder, earlier):
    checkpoints = ferry.Checkpoints(folder, model=torch.nn.Linear(1, 1))
    for step in range(earlier + 1):
        checkpoints.save(step)
    return lambda: seconds(lambda: checkpoints.save(earlier))


with tempfile.TemporaryDirectory(dir=".") as name:
    root = Path(name)
    for label, *case in (("32 images of 128 x 128", Images(1024, 128), 32), ("4 of 4 x 4", Images(4000, 4), 4)):
        for workers in (0, 2):
            times = compare(5, ours=epoch_timer(root, *case, workers), plain=epoch_timer(None, *case, workers))
            report(f"batches of {label}, {workers} workers, with Checkpoints / without", times["ours"] / times["plain"])
    times = compare(7, many=checkpoint_timer(root / "many", 1000), one=checkpoint_timer(root / "one", 0))
    report("a tiny Checkpoints.save beside 1,000 earlier ones / beside none", times["many"] / times["one"])
    with ferry.activate("cpu", quiet=True):
        times = compare(7, full=save_timer(root / "full", 30_000), empty=save_timer(root / "empty", 0))
    report("torch.save under run, beside 30,000 files / beside none", times["full"] / times["empty"], 1.5)
finish()
