import gc
import itertools
import sys
import types

import pytest
import torch

import torchferry as ferry
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Stage, wrap_function
from torchferry._patch.ledger import Patches


@pytest.mark.parametrize("order", list(itertools.permutations("abc")), ids="".join)
def test_ledgers_can_be_undone_in_any_order(order):
    owner, ledgers = types.SimpleNamespace(word=lambda: ""), {letter: Patches() for letter in "abc"}
    for letter, patches in ledgers.items():
        patches.wrap(owner, "word", lambda inner, letter=letter: lambda: inner() + letter)
    left = "abc"
    for letter in order:
        ledgers[letter].undo()
        left = left.replace(letter, "")
        assert owner.word() == left


def test_a_failure_rolls_back_and_an_inherited_name_is_inherited_again():
    class Child(list):
        pass

    patches = Patches()
    with pytest.raises(KeyError), patches.rollback_on_failure():
        patches.set(Child, "append", None)
        raise KeyError
    assert "append" not in vars(Child)


def test_a_module_is_patched_when_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    patches = Patches()
    patches.when_imported("late_module", lambda module: patches.set(module, "value", 2))
    module = __import__("late_module")
    assert module.value == 2 and type(module.__loader__).__name__ == "SourceFileLoader"
    patches.undo()
    assert sys.modules.pop("late_module").value == 1


def test_the_collector_is_paused_for_a_watched_import_even_one_that_fails(tmp_path, monkeypatch):
    (tmp_path / "failing.py").write_text("import gc\nraise KeyError(gc.isenabled())")
    monkeypatch.syspath_prepend(tmp_path)
    (patches := Patches()).when_imported("failing", print)
    with pytest.raises(KeyError, match="False"):
        __import__("failing")
    patches.undo()
    assert gc.isenabled()


def test_a_module_that_is_half_loaded_is_patched_when_it_is_whole(tmp_path, monkeypatch):
    (tmp_path / "half_loaded.py").write_text("import builtins\nbuiltins.meanwhile()\nvalue = 1")
    monkeypatch.syspath_prepend(tmp_path)
    patches = Patches()

    def meanwhile():
        patches.when_imported("half_loaded", lambda module: patches.wrap(module, "value", lambda value: value + 1))

    monkeypatch.setattr("builtins.meanwhile", meanwhile, raising=False)
    module = __import__("half_loaded")
    assert module.value == 2 and type(module.__spec__).__name__ == "ModuleSpec"
    patches.undo()
    assert sys.modules.pop("half_loaded").value == 1


@pytest.mark.parametrize("order", list(itertools.permutations(Stage, 3)), ids=str)
def test_handlers_share_one_interceptor_and_run_by_stage(order):
    owner, ledgers = types.ModuleType("owner"), {stage: Patches() for stage in order}
    owner.stages = original = list
    seen = set()
    for stage, patches in ledgers.items():
        wrap_function(patches, owner, "stages", lambda rest, stage=stage: lambda: [stage, *rest()], stage)
        seen.add(id(owner.stages))
    kept = owner.stages
    assert len(seen) == 1 and kept.__wrapped__ is original
    for position, patches in enumerate(ledgers.values()):
        assert kept() == sorted(order[position:])
        patches.undo()
    assert owner.stages is original and kept() == []


@pytest.mark.parametrize(
    ("version", "holds"),
    [("2.0.9", False), ("2.1", True), ("2.1.0a0+git1", True), ("2.9.1", True), ("2.14.0+cpu", True), ("2.14.1", False)],
)
def test_a_librarys_release_is_judged_when_it_is_imported(tmp_path, monkeypatch, version, holds):
    (tmp_path / "versioned.py").write_text(f"__version__ = {version!r}")
    monkeypatch.syspath_prepend(tmp_path)
    when = When("cpu", numpy=Releases("1.0"), versioned=Releases("2.1", before="2.14.1"))
    patches, installed = Patches(), []
    when.then(patches, lambda: installed.append(True))
    assert not installed and "versioned" not in sys.modules and when.may_hold("cpu") and not when.may_hold("mps")
    __import__("versioned")
    assert bool(installed) == when.may_hold("cpu") == holds
    del sys.modules["versioned"]


def test_every_public_function_of_torchs_that_pickled_still_does(shell):
    script = """
        import contextlib, importlib, pickle, sys, torch, torchferry
        for name in "distributed.fsdp distributed.tensor export utils.checkpoint utils.cpp_extension _dynamo".split():
            with contextlib.suppress(ImportError):
                importlib.import_module(f"torch.{name}")

        def picklable():
            found = set()
            for name, module in list(sys.modules.items()):
                is_public = name.partition(".")[0] == "torch" and "._" not in name
                for attribute in vars(module).get("__all__", ()) if is_public else ():
                    with contextlib.suppress(Exception):
                        value = vars(module)[attribute]
                        if callable(value) and not isinstance(value, type) and pickle.dumps(value):
                            found.add((name, attribute))
            return found

        before = picklable()
        with torchferry.activate("cpu"):
            assert not (lost := before - picklable()) and len(before) > 800, lost
            assert pickle.loads(pickle.dumps(torch.Tensor.cuda))(torch.ones(1)).is_cuda
            assert pickle.loads(pickle.dumps(torch.ones(1).to))("cuda").is_cuda
        """
    shell.python(shell.write(script))


def test_a_table_of_overrides_finds_methods_and_attributes_whenever_it_was_built(torchferry_device):
    def subclass():
        table = {torch.Tensor.device.__get__: "device", torch.Tensor.is_cuda.__get__: "is_cuda", torch.Tensor.to: "to"}
        override = classmethod(lambda kind, func, types, args=(), kwargs=None: table.get(func))
        return torch.ones(1).as_subclass(type("Tabled", (torch.Tensor,), {"__torch_function__": override}))

    def answers(tensor):
        return tensor.device, tensor.is_cuda, tensor.to(torch.float16)

    early = subclass()
    with ferry.activate(torchferry_device, quiet=True):
        late = subclass()
        assert answers(early) == answers(late) == ("device", "is_cuda", "to")
    assert answers(late) == ("device", "is_cuda", "to")
