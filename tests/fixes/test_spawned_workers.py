"""Scripts that were written for Linux's forked workers, where workers are spawned, as on macOS and Windows."""

import pytest

SPAWNING = """import multiprocessing.context, torch
multiprocessing.context._default_context._default_context = multiprocessing.get_context("spawn")
"""
WITHOUT_FORK = "import os\ndel os.fork\n"
LOAD = "print(sum(int(batch) for batch in torch.utils.data.DataLoader({}, num_workers=1)))"
SCRIPTS = {
    "no `__main__` guard": LOAD.format("range(4)"),
    "cannot be pickled": "class Data(list):\n    pass\nif __name__ == '__main__':\n"
    "    (data := Data(range(4))).file = open(__file__)\n    " + LOAD.format("data"),
    "`file`": (
        "class Data(list):\n    def __getitem__(self, index):\n        return index + file.closed\n"
        "if __name__ == '__main__':\n    file = open(__file__)\n    " + LOAD.format("Data(range(4))")
    ),
}


@pytest.mark.parametrize("reason", SCRIPTS)
def test_it_dies_in_plain_python_and_trains_with_a_finding(shell, reason):
    shell.python(shell.write(SPAWNING + SCRIPTS[reason]), status=1)
    done = shell.run(SPAWNING + SCRIPTS[reason])
    assert done.stdout == "6\n" and "forked a worker" in done.stderr and reason in done.stderr


def test_without_fork_it_loads_in_the_main_process(shell):
    done = shell.run(WITHOUT_FORK + SPAWNING + SCRIPTS["cannot be pickled"])
    assert done.stdout == "6\n" and "loaded in the main process" in done.stderr


def test_without_fork_an_init_function_is_not_skipped_and_a_worker_has_the_seed(shell):
    script = """
def start(worker):
    print("started", flush=True)
def draw():
    print(torch.equal(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(7))), flush=True)
if __name__ == "__main__":
    torch.manual_seed(7)
    (worker := multiprocessing.Process(target=draw)).start(), worker.join()
    list(torch.utils.data.DataLoader([open(__file__)], num_workers=1, collate_fn=len, worker_init_fn=start))
"""
    done = shell.run(WITHOUT_FORK.replace("del os.fork", "vars(os).pop('fork', 0)") + SPAWNING + script, status=1)
    assert done.stdout == "True\n" and "cannot pickle" in done.stderr


READS = "class Data(list):\n    def __getitem__(self, index):\n        return {}\n"
LATE = {
    "a default": ("size = 0\n" + READS.format("size"), "size = 6"),
    "a global": ("def main():\n    global size\n    size = 6\n" + READS.format("size"), "main()"),
    "a table": ("sizes = {'image': 0}\n" + READS.format("sizes['image']"), "sizes.update(image=6)"),
    "a call": ("import config\nfrom data import Data\n", "setattr(config, 'size', 6)"),
    "a third module": ("import config, setter\nfrom data import Data\n", "setter.configure()"),
    "a class": ("class Options:\n    size = 0\n" + READS.format("Options.size"), "Options.size = 6"),
    "a default argument": (
        "def size(box=[0]):\n    return box[0]\n" + READS.format("size()"),
        "size.__defaults__[0][0] = 6",
    ),
    "a guarded function": (READS.format("size()"), "def size(): return 6"),
    "another module": ("import config\nfrom data import Data\n", "config.size = 6"),
}


@pytest.mark.parametrize("name", LATE)
def test_a_worker_sees_what_the_script_set_as_it_ran(shell, name):
    shell.write("size = 0", "config.py")
    shell.write("import config\n" + READS.format("config.size"), "data.py")
    shell.write("import config\ndef configure():\n    config.size = 6", "setter.py")
    top, guarded = LATE[name]
    script = f"{SPAWNING}{top}if __name__ == '__main__':\n    {guarded}\n    {LOAD.format('Data([0])')}"
    done = shell.run(script)
    assert done.stdout == "6\n" and "forked" not in done.stderr


def test_lambdas_and_closures_are_sent_to_a_pool_and_its_workers_children(shell):
    done = shell.run(f"""{SPAWNING}
import concurrent.futures as futures
scale = 0
def inner(n):
    return __name__, scale * n
def outer(n):
    with multiprocessing.Pool(1) as pool:
        return pool.apply(inner, (n,))
def main(shift):
    with futures.ProcessPoolExecutor(1) as pool:
        print(*pool.submit(outer, 2).result())
    {LOAD.format("range(4), collate_fn=lambda items: items[0] * scale + shift")}
if __name__ == "__main__":
    scale = 3
    main(1)
""")
    assert done.stdout == "__mp_main__ 6\n22\n" and "forked" not in done.stderr


def test_a_worker_that_asked_to_be_spawned_starts_afresh_as_on_linux(shell):
    top = "size = 0\ndef show():\n    print(__name__, size)\n"
    guarded = "    size = 6\n    multiprocessing.get_context('spawn').Process(target=show).start()"
    assert shell.run(f"{SPAWNING}{top}if __name__ == '__main__':\n{guarded}").stdout == "__mp_main__ 0\n"


@pytest.mark.simulator
@pytest.mark.parametrize(("change", "status"), [("OPTIONS.update(scale=2)", 1), ("np.load('a.npy')", 0)])
def test_check_names_a_global_only_if_the_worker_would_miss_its_value(shell, change, status):
    script = f"""import numpy as np, torch
OPTIONS = {{"scale": 1, "names": {{"a", "b"}}, "mean": torch.ones(2)}}
{READS.format("np.load('a.npy') * OPTIONS['scale']")}
if __name__ == "__main__":
    np.save("a.npy", np.ones(1, np.float32))
    {change}
    for batch in torch.utils.data.DataLoader(Data([0]), num_workers=1):
        batch.to("mps")
"""
    assert ("`OPTIONS`" in shell.ferry("check", shell.write(script), status=status).stdout) == bool(status)


@pytest.mark.smoke
def test_a_pool_needs_no_guard_either(shell):
    script = SPAWNING + "def twice(n):\n    return 2 * n\nprint(multiprocessing.Pool(1).map(twice, [1, 2]))"
    assert shell.run(script).stdout == "[2, 4]\n"


def test_what_can_be_spawned_still_is(shell):
    guarded = "if __name__ == '__main__':\n    torch.set_num_threads(1)\n    " + LOAD.format("Data([0])")
    script = SPAWNING + "print('imported')\nsize = 1\n" + READS.format("torch.ones(size)") + guarded
    done = shell.run(script)
    assert done.stdout.count("imported") == 2 and "forked" not in done.stderr


@pytest.mark.parametrize("passed", ["args=([[Data()]],)", "kwargs={'data': [[Data()]]}"])
def test_a_late_global_is_found_in_nested_arguments(shell, passed):
    top = "size = 0\n" + READS.format("size") + "def show(data):\n    print(data[0][0][0])\n"
    guarded = f"    size = 6\n    multiprocessing.Process(target=show, {passed}).start()"
    assert shell.run(f"{SPAWNING}{top}if __name__ == '__main__':\n{guarded}").stdout == "6\n"


INDIRECT = """import functools, config, helpers
size = 0
def read(*_):
    return size
def decorate(function):
    return lambda *args: function(*args)
class Reader:
    def __call__(self):
        return size
    def method(self):
        return size
class Sample:
    def __init__(self):
        self.size = size
class Box:
    __slots__ = ("content",)
reader, box = Reader(), Box()
box.content = read
class Data(list):
    def __init__(self, call=None):
        self.call = call
    def __len__(self):
        return 1
    def __getitem__(self, index):
        return {}
    {}
if __name__ == '__main__':
    size = 6
    config.size = 6
    print(int(next(iter(torch.utils.data.DataLoader(Data({}), num_workers=1)))))
"""
WAYS = {
    "a comprehension": ("[size for _ in 'x'][0]", "", ""),
    "a lambda": ("(lambda: size)()", "", ""),
    "a property": ("self.value", "value = property(read)", ""),
    "a static method": ("self.value()", "value = staticmethod(read)", ""),
    "a decorator": ("self.value()", "value = decorate(read)", ""),
    "a global object": ("reader()", "", ""),
    "a constructor": ("Sample().size", "", ""),
    "a partial": ("self.call()", "", "functools.partial(read, 1)"),
    "a bound method": ("self.call()", "", "Reader().method"),
    "a slot": ("self.call.content()", "", "box"),
    "deep nesting": ("self.call[0][0][0][0][0][0][0][0]()", "", "[[[[[[[[read]]]]]]]]"),
    "a module's function": ("helpers.read()", "", ""),
    "a module's import": ("helpers.config.size", "", ""),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_late_global_is_found_however_the_worker_reaches_it(shell, way):
    shell.write("size = 0", "config.py")
    shell.write("import config\ndef read():\n    return config.size", "helpers.py")
    assert shell.run(SPAWNING + INDIRECT.format(*WAYS[way])).stdout == "6\n"


@pytest.mark.simulator
def test_a_workers_memory_and_settings_are_those_of_a_forked_one(shell):
    script = """
import numpy as np
class Data(torch.utils.data.Dataset):
    def __init__(self):
        self.small, self.large = torch.full((1,), 8.0), torch.full((2**19,), 8.0)
        self.shared, self.mapped = torch.zeros(1).share_memory_(), np.memmap("file", "f", "w+", shape=(4, 2))[1:, 1]
    def __len__(self):
        return 1
    def __getitem__(self, index):
        self.shared += 1
        self.mapped[1] += 1
        return float(self.small.div_(2)[0] + self.large.div_(2)[0]), str(torch.ones(1).dtype), hash("word")
if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    data = Data()
    for epoch in range(3):
        [(total, dtype, hashed)] = torch.utils.data.DataLoader(data, None, num_workers=1)
        data.large += 2 * epoch
        print(total, dtype, hashed == hash("word"), data.shared.item(), np.fromfile("file", "f")[5])
"""
    on_linux = shell.python(shell.write("import torch" + script)).stdout
    done = shell.run("import torch" + script, "--simulate")
    assert done.stdout == on_linux and on_linux.endswith("9.0 torch.float64 True 3.0 3.0\n")
    assert "forked" not in done.stderr


@pytest.mark.simulator
def test_a_log_that_is_opened_outside_the_guard_is_not_emptied_by_a_worker(shell):
    guarded = f"if __name__ == '__main__':\n    print('kept', file=log, flush=True)\n    {LOAD.format('range(4)')}"
    done = shell.run(f"import torch\nlog = open('log', 'w')\n{guarded}", "--simulate")
    assert done.stdout == "6\n" and (shell.folder / "log").read_text() == "kept\n"
