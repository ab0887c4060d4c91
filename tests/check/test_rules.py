"""The catalogue of rules, and what a finding carries."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from host import ROOT

import torchferry as ferry
from torchferry.errors import StrictError, UnsupportedError
from torchferry.findings.records import Edit, Finding
from torchferry.launch import catalogue

needs_redirect = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is not redirected where it works")
PACKAGE = Path(ferry.__path__[0])


def test_the_catalogue_has_every_rule_that_is_declared_and_each_is_explained():
    rules = catalogue.all_rules()
    declared = [name for file in PACKAGE.rglob("*.py") for name in re.findall(r'= Rule\(\s*"(.+?)"', file.read_text())]
    assert sorted(declared) == list(rules)
    for name, rule in rules.items():
        assert (
            re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name) and rule.explanation.endswith(".") and rule.cure.endswith(".")
        )


@pytest.mark.smoke
def test_the_rule_command_lists_and_explains(shell):
    assert re.search(r"(?m)^float64 +downcast +changes results$", shell.ferry("rule").stdout)
    page = " ".join(shell.ferry("rule", "float64").stdout.split())
    assert "Cure: Use float32" in page and "`--strict` refuses it" in page and "mps, with torch 1.12 and newer" in page
    assert [rule["name"] for rule in json.loads(shell.ferry("rule", "--json").stdout)] == list(catalogue.all_rules())
    assert "Did you mean 'float64'?" in shell.ferry("rule", "flaot64", status=2).stderr


@needs_redirect
def test_a_finding_has_its_rule_and_the_columns_of_its_call(shell):
    source = 'import torch\nx = torch.ones(1)\nü = "é€", x.cuda(), x.cuda()\ntorch.zeros(\n    1, device="cuda"\n)\n'
    (shell.folder / "script.py").write_text(source, encoding="utf-8")
    said = shell.ferry("run", "--device", "cpu", "--report", "report.json", "script.py").stderr
    found = json.loads((shell.folder / "report.json").read_text())["findings"]
    spans = [(f["line"], f["column"], f["end_line"], f["end_column"]) for f in found]
    if sys.version_info >= (3, 11):
        assert spans == [(3, 11, 3, 19), (3, 21, 3, 29), (4, 1, 6, 2)]
    else:
        assert spans == [(3, None, None, None), (4, None, None, None)]
    assert {(f["rule"], f["kind"], f["changes_results"], f["edit"]) for f in found} == {
        ("cuda-device", "redirect", False, None)
    }
    assert "put on cpu at script.py:3, script.py:4 (3x)" in said


def test_an_edit_survives_the_journal():
    finding = Finding(
        "float64", "downcast", True, "Tensor.double", "", "", "", "a.py", 1, edit=Edit(1, 3, 1, 9, "float")
    )
    assert Finding.from_fields(json.loads(json.dumps(finding.fields()))) == finding


@needs_redirect
def test_errors_name_their_rule_operator_and_cure():
    with ferry.activate("cpu", precision="fp32", strict=True, quiet=True):
        with pytest.raises(StrictError) as strict:
            torch.autocast("cuda")
        with pytest.raises(UnsupportedError) as refusal:
            torch.cuda.ExternalStream(0)
    assert (strict.value.rule, strict.value.operator) == ("autocast-type", "torch.autocast")
    assert (refusal.value.rule, refusal.value.operator) == ("cuda-only", "torch.cuda.ExternalStream")
    assert "--precision keep" in strict.value.cure and "--gpus 0" in refusal.value.cure


@needs_redirect
def test_the_manuals_example_adds_a_rule_in_one_file(shell):
    page = (ROOT / "docs/architecture.md").read_text()
    shutil.copytree(PACKAGE, shell.folder / "copy/torchferry")
    (shell.folder / "copy/torchferry/fixes/example.py").write_text(re.search(r"(?s)```py\n(.*?)```", page)[1])
    shell.env["PYTHONPATH"] = "copy"
    assert "Cure: Write `p=2`." in shell.ferry("rule", "norm-by-name").stdout
    said = shell.run("import torch\nassert torch.dist(torch.ones(4), torch.zeros(4), p='euclidean') == 2").stderr
    assert "script.py:2  torch.dist: read 'euclidean' as 2 (1x)" in said
