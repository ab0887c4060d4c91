"""Scripts that were written for Linux's forked workers, where workers are spawned, as on macOS and Windows."""

import pytest

SPAWNING = "import multiprocessing, torch\nmultiprocessing.set_start_method('spawn', force=True)\n"
WITHOUT_FORK = "import os\ndel os.fork\n"
LOAD = "print(sum(int(batch) for batch in torch.utils.data.DataLoader({}, num_workers=1)))"
SCRIPTS = {
    "no `__main__` guard": LOAD.format("range(4)"),
    "cannot be pickled": "if __name__ == '__main__':\n    "
    + LOAD.format("range(4), collate_fn=lambda items: items[0]"),
    "`offset`": (
        "class Data(list):\n    def __getitem__(self, index):\n        return index + offset\n"
        "if __name__ == '__main__':\n    offset = 0\n    " + LOAD.format("Data(range(4))")
    ),
}


@pytest.mark.parametrize("reason", SCRIPTS)
def test_it_dies_in_plain_python_and_trains_with_a_finding(shell, reason):
    shell.python(shell.write(SPAWNING + SCRIPTS[reason]), status=1)
    for prelude, action in [("", "forked a worker"), (WITHOUT_FORK, "loaded in the main process")]:
        done = shell.run(prelude + SPAWNING + SCRIPTS[reason])
        assert done.stdout == "6\n" and action in done.stderr and reason in done.stderr


def test_a_pool_needs_no_guard_either(shell):
    script = SPAWNING + "def twice(n):\n    return 2 * n\nprint(multiprocessing.Pool(1).map(twice, [1, 2]))"
    assert shell.run(script).stdout == "[2, 4]\n"


def test_what_can_be_spawned_still_is(shell):
    script = SPAWNING + "print('imported')\nif __name__ == '__main__':\n    " + LOAD.format("range(4)")
    done = shell.run(script)
    assert done.stdout.count("imported") == 2 and "forked" not in done.stderr
