"""Activations and applied fixes, nested and undone in any order. This file counts as the script's own code."""

import itertools
import os
import sys
import traceback

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from redirecting import real_device

import torchferry as ferry
from torchferry import fixes
from torchferry._patch.session import SESSION, Part, Scope
from torchferry.errors import StrictError, TorchferryWarning
from torchferry.findings.log import Tally

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is not redirected where it works"),
    pytest.mark.filterwarnings("ignore::torchferry.errors.TorchferryWarning"),
]
mps = pytest.mark.mps

OPENERS = {
    "float64": lambda: fixes.apply("float64"),
    "strict float64": lambda: fixes.apply("float64", strict=True),
    "strict pinning": lambda: fixes.apply("pinned-memory", strict=True),
    "mps": lambda: ferry.activate("mps", quiet=True, gpus=2),
    "strict cpu": lambda: ferry.activate("cpu", quiet=True, strict=True, gpus=3),
}


def outcome(attempt):
    try:
        return attempt()
    except (TypeError, AssertionError, RuntimeError) as error:
        return StrictError if isinstance(error, StrictError) else "fails"


def assert_behaves_as(names):
    """The newest activation decides the options, a fix lasts while anyone wants it, and so does strictness."""
    activations = [name for name in names if name in ("mps", "strict cpu")]
    device, gpus = {"mps": ("mps", 2), "strict cpu": ("cpu", 3)}[activations[-1]] if activations else ("fails", 0)
    assert (outcome(lambda: real_device(torch.ones(1).cuda()).type), torch.cuda.device_count()) == (device, gpus)
    assert os.environ.get("TORCHFERRY_DEVICE", "fails") == device
    is_fixed, is_strict = (
        {"float64", "strict float64", "mps"} & set(names),
        {"strict float64", "strict cpu"} & set(names),
    )
    expected = "fails" if not is_fixed else StrictError if is_strict else torch.float32
    expected = torch.float64 if device == "cpu" else expected  # which then stands in for MPS too
    if device == "mps":  # which keeps float64 on the CPU
        expected = StrictError if "strict cpu" in names else torch.float64
    assert outcome(lambda: torch.ones(1, device="mps").double().dtype) == expected


@mps
@hypothesis.settings(max_examples=25)
@hypothesis.given(st.lists(st.sampled_from(list(OPENERS)), min_size=2, max_size=4), st.randoms(use_true_random=False))
def test_what_is_in_force_depends_only_on_what_is_open(names, random):
    opened = []
    try:
        for name in names:
            opened.append((name, OPENERS[name]()))
            assert_behaves_as([name for name, _ in opened])
        while opened:
            opened.pop(random.randrange(len(opened)))[1].undo()
            assert_behaves_as([name for name, _ in opened])
    finally:
        for _, handle in opened:
            handle.undo()


def everything():
    """Every attribute of torch's modules and of their classes, with the environment and the import hooks."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    classes = [
        value for module in modules for value in vars(module).values() if type(value) in (type, type(torch.Tensor))
    ]
    names = {(id(owner), name): value for owner in [*modules, *classes] for name, value in vars(owner).items()}
    kinds = (type, staticmethod, classmethod, property)
    code = {key: id(value) for key, value in names.items() if callable(value) or type(value) in kinds}
    return {**code, **os.environ, "hooks": list(sys.meta_path), "version": type(torch.version)}


@pytest.mark.parametrize("order", list(itertools.permutations(range(3)))[::2], ids=str)
def test_undo_leaves_nothing_behind(torchferry_device, order, tmp_path, monkeypatch):
    def use_and_undo():
        handles = [
            fixes.apply(),
            ferry.activate(torchferry_device, quiet=True),
            ferry.activate("cpu", quiet=True, gpus=2),
        ]
        with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda"):
            torch.nn.Linear(1, 1).cuda().bfloat16()(torch.ones(1).pin_memory().cuda().bfloat16())
        for position in order:
            handles[position].undo()

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    use_and_undo()  # whatever this imports stays
    before = everything()
    use_and_undo()
    assert everything() == before and not any(tmp_path.glob("torchferry*"))


def test_the_first_undo_leaves_no_new_attribute(shell):
    shell.python(
        shell.write("""
        import torch, torchferry
        owners = [torch.Tensor, torch.nn.Module, *(k for k in vars(torch.cuda).values() if isinstance(k, type))]
        before = [dict(vars(owner)) for owner in owners]
        with torchferry.activate("cpu", quiet=True), torch.cuda.device(0):
            torch.ones(1).cuda()
        assert [dict(vars(owner)) for owner in owners] == before
        torch.cuda.device(-1)
        """)
    )


def test_each_activation_reports_what_happened_while_it_was_open(capsys):
    def move():
        torch.ones(1).cuda()

    outer = ferry.activate("cpu")
    move()
    inner = ferry.activate("cpu", gpus=2)
    move()
    outer.undo()
    assert "Tensor.cuda" in (said := capsys.readouterr().err) and "(2x)" in said
    for _ in range(2):
        move()
    inner.undo()
    assert "(3x)" in capsys.readouterr().err


@mps
def test_fixes_warn_once_however_many_calls_applied_them(recwarn):
    with fixes.apply(), fixes.apply("float64"):
        torch.ones(1, device="mps").double()
    assert [warning.category for warning in recwarn] == [TorchferryWarning]


def test_a_part_that_fails_leaves_the_session_as_it_was():
    def install(patches, log):
        patches.set(torch, "zeros", None)
        raise KeyError

    class Failing(Scope):
        def parts(self):
            return [Part("failing", install)]

    with ferry.activate("cpu", quiet=True):
        with pytest.raises(KeyError):
            SESSION.open(Failing(Tally(strict=True)))
        assert torch.zeros(1, device="cuda").is_cuda and not any(tally.strict for tally in SESSION.log.tallies)


@mps
@pytest.mark.parametrize("call", [lambda: torch.zeros(-1, device="cuda"), lambda: torch.ones(1).to("cuda", bogus=1)])
def test_an_entry_point_has_one_wrapper_with_everything_on(call):
    with ferry.activate("mps", quiet=True), pytest.raises((RuntimeError, TypeError)) as caught:
        call()
    names = [frame.name for frame in traceback.extract_tb(caught.tb) if frame.filename != __file__]
    names = [name for name in names if name not in ("make", "take", "_in_turn")]  # only while there are threads
    assert names in (
        ["create", "call", "__torch_function__", "_follow_guarded", "call", "_follow", "<lambda>", "call", "call"],
        ["move_tensor", "run_handlers"],
    )
