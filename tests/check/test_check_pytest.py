"""A project's own suite, on the simulator and under `check`."""

import json

import pytest

pytestmark = pytest.mark.simulator

SUITE = """
    import pytest, torch
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def widen(x):
        return x.double()

    @pytest.mark.parametrize("size", [1, 2])
    def test_widen(size):
        widen(torch.ones(size, device="mps"))

    def test_raises():
        with pytest.raises(TypeError):
            torch.ones(1, device="mps").double()

    @pytest.mark.xfail(strict=True, raises=NotImplementedError)
    def test_xfail():
        torch.pdist(torch.eye(2, device="mps"))

    def test_wrong():
        assert torch.ones(1, device=device).item() == 2
    """


@pytest.fixture
def suite(shell):
    shell.write("[pytest]\nfilterwarnings = error\n", "pytest.ini")
    return shell.write(SUITE, "test_suite.py")


def test_a_failure_shows_the_users_line_and_the_cure(shell, suite):
    shown = shell.python("-m", "pytest", "--simulate-mps", "-k", "widen", status=1).stdout
    assert "test_suite.py:5: TypeError" in shown and "Use float32 on MPS" in shown and "2 failed" in shown
    assert "src/torchferry" not in shown and "site-packages/torchferry" not in shown


@pytest.mark.smoke
@pytest.mark.parametrize("workers", ["0", "1"])
def test_findings_name_their_tests_and_expected_errors_are_none(shell, suite, workers):
    done = shell.ferry("check", "--format", "json", "-m", "pytest", "-n", workers, status=1)
    report = json.loads(done.stdout)
    assert {(finding["line"], finding["rule"]): finding["tests"] for finding in report["findings"]} == {
        (2, "idle-gpu"): [],
        (5, "float64"): ["test_suite.py::test_widen[1]", "test_suite.py::test_widen[2]"],
        (20, "failed-test"): ["test_suite.py::test_wrong"],
    }
    assert not report["cut_short"] and "1 failed, 3 passed, 1 xfailed" in done.stderr and "1.0 == 2" in done.stderr
