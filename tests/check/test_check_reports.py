"""The text, GitHub and SARIF forms of a report."""

import json
import subprocess
from dataclasses import replace

import pytest

from torchferry.check import github, sarif, text
from torchferry.check.verdict import Verdict
from torchferry.findings.records import Finding

HOSTILE = Finding("crash", "crash", False, "a,b::c", "", "50%\n::add-mask::x \x1b[2J {0} [a](1)", "", "a,b\n.py", 1)


@pytest.fixture
def findings(shell, monkeypatch):
    monkeypatch.chdir(shell.folder)
    (shell.folder / "my é.py").write_text("名 = x.double()\ny = x.double()\nf(x)\n", encoding="utf-8")
    file = str(shell.folder / "my é.py")
    first = Finding("float64", "downcast", True, "double", "", "TypeError: no", "Narrow it.", file, 1, "", 5, 1, 15)
    silent = Finding("lstm-dropout", "hazard", False, "lstm", "", "Wrong gradients.", "Stack layers.", file, 3)
    return [first, replace(first, line=2, end_line=2, tests=["test_a"]), silent]


@pytest.mark.smoke
def test_text_puts_the_worst_first_underlines_the_call_and_says_a_cure_once(findings):
    assert text.as_text(findings).splitlines() == [
        "my é.py:3: lstm-dropout: lstm (1x)",
        "  3 | f(x)",
        "    = on a Mac: Wrong gradients.",
        "    = cure: Stack layers.",
        "",
        "my é.py:1:5: float64: double (1x)",
        "  1 | 名 = x.double()",
        "    |      ^^^^^^^^^^",
        "    = on a Mac: TypeError: no",
        "    = cure: Narrow it.",
        "",
        "my é.py:2:5: float64: double (1x)",
        "  2 | y = x.double()",
        "    |     ^^^^^^^^^^",
        "    = on a Mac: TypeError: no",
        "    = in tests: test_a",
    ]
    assert "\x1b[1;31mfloat64\x1b[0m" in text.as_text(findings, colour=True)


def test_a_users_text_stays_text():
    (annotation,) = github.as_annotations([HOSTILE]).splitlines()
    assert annotation.startswith("::error file=a%2Cb%0A.py,line=1,title=torchferry crash%3A a%2Cb%3A%3Ac::50%25%0A::")
    assert "\x1b" not in annotation + text.as_text([HOSTILE]) and "\n::" not in text.as_text([HOSTILE])


@pytest.mark.smoke
def test_sarif_follows_its_schema(shell, findings):
    model = pytest.importorskip("pydantic_sarif.model").StaticAnalysisResultsFormatSarifVersion210JsonSchema
    odd = [replace(HOSTILE, line=0), replace(findings[0], file="/elsewhere/a.ipynb", cell=2)]
    for found in ([], [*findings, *odd]):
        model.model_validate_json(report := sarif.as_sarif(Verdict(found, {}, "", None), "summary", str(shell.folder)))
    results = json.loads(report)["runs"][0]["results"]
    assert results[0]["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "my%20%C3%A9.py", "uriBaseId": "SRCROOT"},
        "region": {"startLine": 1, "startColumn": 5, "endLine": 1, "endColumn": 15},
    }
    assert results[3]["message"]["text"].endswith(r"{{0}} \[a\](1)")


@pytest.mark.mps
def test_an_ascii_terminal_and_a_closed_pipe_change_no_verdict(shell):
    (shell.folder / "é.py").write_text("import torch\né = torch.ones(1).cuda()\n", encoding="utf-8")
    shown = shell.ferry("check", "é.py", env={"PYTHONIOENCODING": "ascii"}, status=1).stdout
    assert "\\xe9 = torch" in shown and "\x1b" not in shown
    with shell.start("-m", "torchferry", "check", "é.py", stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == "" and process.wait() == 1
