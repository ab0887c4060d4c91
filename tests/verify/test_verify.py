"""`doctor --verify`."""

import dataclasses
import json
import os

import pytest
import torch

from torchferry.fixes import registry
from torchferry.simulator.limit import Limit
from torchferry.verify import report, trials


@pytest.mark.smoke
@pytest.mark.simulator
def test_the_simulator_agrees_with_itself_and_says_that_it_is_simulated(shell):
    done = shell.ferry("simulate", "-m", "torchferry", "doctor", "--json", "--verify", "float64")
    found = json.loads(done.stdout)
    rows = [(row["kind"], row["present"], row["cured"], row["disagreement"]) for row in found.pop("results")]
    assert rows == [("fix", True, True, ""), ("limit", True, None, "")]
    assert found["macos"] == "15.6" and "is simulated" in report.as_text(found, [])
    assert "simulated" not in report.as_text({**found, "simulated": False, "device": "M2"}, [])


@pytest.mark.simulator
def test_it_shows_its_progress_and_ends_with_training(shell):
    done = shell.ferry("simulate", "-m", "torchferry", "doctor", "--verify", "training", "two-threads", "cpu-scalars")
    assert "[1/3] fix cpu-scalars: agrees" in done.stderr and "[3/3] training training: agrees" in done.stderr
    assert "its losses are those of the CPU" in done.stdout


@pytest.mark.parametrize(
    ("on_mps", "said"), [(("[2, 1.1]", ""), "differ"), (("[2, NaN]", ""), "differ"), (("", "Boom"), "on mps")]
)
def test_training_that_strays_from_the_cpus_is_a_disagreement(monkeypatch, on_mps, said):
    monkeypatch.setattr(trials, "_outcome", lambda source, *words: on_mps if "mps" in words else ("[2, 1]", ""))
    assert said in trials.try_training().disagreement


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="there is a Mac")
def test_it_needs_a_mac_and_known_names(shell):
    assert "needs a Mac" in shell.ferry("doctor", "--verify", status=2).stderr
    assert "float64" in shell.ferry("doctor", "--verify", "f64", status=2).stderr


def test_an_abort_a_hang_and_a_chained_error_are_each_told(monkeypatch):
    assert trials._error_of("pass") == ""
    assert "SIGKILL" in trials._error_of("import os; os.kill(os.getpid(), 9)")
    chained = "import os\ntry: {}[1]\nexcept KeyError: raise ValueError(os.path.expanduser('~/data') + '\\nmore')"
    assert trials._error_of(chained) == f"ValueError: ~{os.sep}data\nmore".replace(os.sep, "/")
    monkeypatch.setattr(trials, "SECONDS", 0.1)
    assert "no end" in trials._error_of("import time; time.sleep(60)")


@pytest.mark.parametrize(
    ("before_macos", "error", "disagreement"),
    [
        ((99,), "RuntimeError: too wide by 3", ""),
        ((99,), "", "the simulator refuses it"),
        ((99,), "killed by SIGABRT", "another way"),
        ((15,), "RuntimeError: too wide by 3", "this Mac refuses it"),
        ((15,), "", ""),
    ],
)
def test_a_limit_is_judged_in_both_directions(monkeypatch, before_macos, error, disagreement):
    monkeypatch.setattr(trials, "_error_of", lambda program: error)
    result = trials.try_limit(Limit("wide", "", "too wide", "", "", before_macos=before_macos), (15, 6))
    assert disagreement in result.disagreement and bool(disagreement) == bool(result.disagreement)
    assert (f"- limit wide: {result.disagreement}" in report.as_text({"simulated": False}, [result])) == bool(
        disagreement
    )


@pytest.mark.parametrize(
    ("verified", "without", "with_fix", "disagreement"),
    [
        ("simulator", "TypeError", "", ""),
        ("simulator", "TypeError", "TypeError", "not cured"),
        ("simulator", "", "", "this Mac does not"),
        ("upstream", "", "", ""),
        ("upstream", "", "TypeError", "the fix breaks"),
    ],
)
def test_a_fix_is_judged_with_and_without_it(monkeypatch, verified, without, with_fix, disagreement):
    monkeypatch.setattr(trials, "_error_of", lambda program: with_fix if "fixes.apply" in program else without)
    result = trials.try_fix(dataclasses.replace(registry.all_fixes()["float64"], verified=verified), (15, 6))
    assert disagreement in result.disagreement and bool(disagreement) == bool(result.disagreement)


def test_an_older_system_is_not_expected_to_have_a_newer_ones_fault(monkeypatch):
    monkeypatch.setattr(trials, "_error_of", lambda program: "")
    fix = dataclasses.replace(registry.all_fixes()["float64"], since_macos=15)
    assert trials.try_fix(fix, (15, 0)).disagreement and not trials.try_fix(fix, (14, 7)).disagreement
