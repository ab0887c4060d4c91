"""A resumed loader gives the samples and the random draws of one that was never stopped, nor given to Checkpoints."""

import copy
import random
import sys
import weakref

import numpy as np
import pytest
import torch
from torch.utils import data

import torchferry as ferry
from torchferry import errors

stateful = pytest.importorskip("torchdata.stateful_dataloader")
pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'", "ignore:This DataLoader will create")
SIZE, STEPS = 8, 11


class Augmented(data.Dataset):
    def __init__(self):
        self.transforms = [{"own": np.random.default_rng(random.getrandbits(32))}]

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        own = self.transforms[0]["own"].random()
        return torch.tensor([int(index), random.random(), np.random.rand(), torch.rand(1).item(), own])


MODULE_LEVEL = np.random.default_rng()


class Scattered(Augmented):
    """It draws from a generator in each place where one can be."""

    of_the_class, lazy = random.Random(), None

    def __init__(self):
        seed = random.getrandbits(32)
        MODULE_LEVEL.bit_generator.state = np.random.PCG64(seed).state
        self.of_the_class.seed(seed)
        enclosed = torch.Generator().manual_seed(seed)
        self.draws = [lambda: torch.rand(1, generator=enclosed).item(), np.random.RandomState(seed).rand]

    def __getitem__(self, index):
        if self.lazy is None:
            self.lazy = np.random.default_rng(random.getrandbits(32))
        own = (self.lazy.random(), MODULE_LEVEL.random(), self.of_the_class.random())
        return torch.tensor([*own, *(draw() for draw in self.draws)])


class Stream(data.IterableDataset):
    position = epoch = 0

    def __iter__(self):
        worker = data.get_worker_info()
        while self.position < (3 + 2 * worker.id if worker else SIZE):
            self.position += 1
            yield torch.tensor([self.position, self.epoch, random.random()])
        self.position, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"position": self.position, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


class Buckets:
    """It draws for each batch, from the generator that training draws from too."""

    def __iter__(self):
        for _ in range(4):
            yield random.sample(range(SIZE), 2)


ORDERS = {
    "shuffled": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(random.getrandbits(32))},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(1, SIZE + 1), SIZE)},
    "unbatched": lambda: {"sampler": data.RandomSampler(range(SIZE), num_samples=4), "batch_size": None},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(SIZE), 1, 0)},
    "stateful": lambda: {"sampler": stateful.sampler.StatefulDistributedSampler(range(SIZE), 1, 0)},
    "buckets": lambda: {"batch_sampler": Buckets(), "batch_size": 1},
    "rare snapshots": lambda: {"shuffle": True, "snapshot_every_n_steps": 3},
    "scattered": lambda: {"dataset": Scattered()},
    "stream": lambda: {"dataset": Stream()},
}
FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}
WORKERS = {"none": {}, "fresh": FORKED, "persistent": {**FORKED, "persistent_workers": True}}


def train(folder, options, seed=0, until=STEPS, saves="in the loop"):
    """Return what each step saw. With no folder there is no Checkpoints."""
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(seed)
    loader = stateful.StatefulDataLoader(**{"dataset": Augmented(), "batch_size": 2, **options()})
    checkpoints = folder and ferry.Checkpoints(folder, loader=loader)
    step, seen = checkpoints.restore() if folder else 0, []
    while step < until:
        getattr(loader.sampler, "set_epoch", int)(step // 4)
        for batch in loader:
            seen.append((batch.tolist(), random.random(), torch.rand(1).item()))
            if (step := step + 1) == until and saves == "in the loop":
                break
    if folder:
        checkpoints.save(step)
    if loader.num_workers and loader._iterator is not None:
        loader._iterator._shutdown_workers()
    return seen


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("order", ORDERS)
def test_a_loader_resumes_wherever_it_stopped(tmp_path, order, workers):
    def options():
        return {**ORDERS[order](), **WORKERS[workers]}

    if workers != "none" and sys.platform == "win32":
        pytest.skip("needs fork")
    unbroken, seen = train(None, options, until=16), []
    # Before the start, in an epoch, at its last batch, with no progress, after an epoch, and in a later one.
    for seed, (until, saves) in enumerate([(0, ""), (1, ""), (4, ""), (4, ""), (5, "after"), (10, ""), (16, "")]):
        seen += train(tmp_path, options, seed, until, saves or "in the loop")
    assert seen == unbroken


@pytest.mark.parametrize(
    ("make", "cure"),
    [
        (lambda: data.DataLoader(range(4)), "StatefulDataLoader"),
        (lambda: stateful.StatefulDataLoader(range(4), num_workers=1, in_order=False), "in_order at True"),
        (lambda: stateful.StatefulDataLoader(data.ChainDataset([])), r"state_dict\(\) and load_state_dict"),
    ],
)
def test_a_loader_that_cannot_resume_is_refused_at_once(tmp_path, make, cure):
    with pytest.raises(errors.UnresumableLoaderError, match=cure):
        ferry.Checkpoints(tmp_path, loader=make())


def test_an_iterator_that_checkpoints_did_not_see_is_refused(tmp_path):
    loader = stateful.StatefulDataLoader(range(4), sampler=data.RandomSampler(range(4)))
    next(iter(loader))
    checkpoints = ferry.Checkpoints(tmp_path, loader=loader)
    with pytest.raises(errors.UnresumableLoaderError, match="before iterating"):
        checkpoints.save(1)
    next(batches := iter(loader))
    checkpoints.save(1)
    checkpoints.restore()
    with pytest.raises(errors.UnresumableLoaderError, match="before restore"):
        next(batches)
    assert len(list(loader)) == 3


def test_a_changed_loader_starts_a_new_epoch_only_on_request(tmp_path):
    train(tmp_path, dict, until=1)
    loader = stateful.StatefulDataLoader(Augmented(), batch_size=4)
    checkpoints = ferry.Checkpoints(tmp_path, loader=loader)
    with pytest.raises(errors.CheckpointMismatchError, match=r"batch_size was 2, and is 4.*may_drop=\['loader'\]"):
        checkpoints.restore()
    assert checkpoints.restore(may_drop=["loader"]) == 1 and len(list(loader)) == 2


def test_a_sampler_with_hidden_state_is_noticed(tmp_path):
    class Rotating:
        turns = 0

        def __iter__(self):
            self.turns += 1
            return ((index + self.turns) % SIZE for index in range(SIZE))

    train(tmp_path, lambda: {"sampler": Rotating()}, until=5)
    loader = stateful.StatefulDataLoader(Augmented(), 2, sampler=Rotating())
    (checkpoints := ferry.Checkpoints(tmp_path, loader=loader)).restore()
    with pytest.raises(errors.UnresumableLoaderError, match="no longer gives the order.*state_dict"):
        iter(loader)
    loader = stateful.StatefulDataLoader(Augmented(), 2, sampler=Rotating())
    (checkpoints := ferry.Checkpoints(tmp_path, loader=loader)).restore(may_drop=["loader"])
    assert len(list(loader)) == 4 and checkpoints.save(13).exists()


def test_torchdatas_own_state_resumes_as_earlier_releases_saved_it(tmp_path):
    class Plain:
        def __init__(self, loader):
            self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict

    old, new = (stateful.StatefulDataLoader(range(SIZE), 2, shuffle=True) for _ in range(2))
    next(batches := iter(old))
    ferry.Checkpoints(tmp_path, loader=Plain(old)).save(1)
    ferry.Checkpoints(tmp_path, loader=new).restore()
    assert [batch.tolist() for batch in new] == [batch.tolist() for batch in batches]


def test_a_loader_is_freed_at_once_and_a_copy_is_its_own(tmp_path):
    loader = stateful.StatefulDataLoader([0, 1], batch_size=None)
    ferry.Checkpoints(tmp_path, loader=loader).save(1)
    twin, original = copy.deepcopy(loader), weakref.ref(loader)
    del loader
    assert original() is None and list(twin) == [0, 1]


def test_spawned_workers_resume(shell):
    script = shell.write("""
        import random, torchferry
        from torchdata.stateful_dataloader import StatefulDataLoader
        class Draws:
            __len__ = lambda self: 4
            __getitem__ = lambda self, index: random.random()
        def start():
            loader = StatefulDataLoader(Draws(), num_workers=1, multiprocessing_context="spawn")
            (checkpoints := torchferry.Checkpoints("run", loader=loader)).restore()
            return checkpoints, iter(loader)
        if __name__ == "__main__":
            checkpoints, batches = start()
            next(batches)
            checkpoints.save(1)
            print(len(rest := list(batches)), rest == list(start()[1]))
        """)
    assert shell.python(script).stdout.split() == ["3", "True"]
