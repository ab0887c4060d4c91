import itertools
import sys
import types

import pytest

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
