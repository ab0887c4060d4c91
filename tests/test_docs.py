import doctest
import importlib
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text())


@pytest.mark.torch_from(2, 13)
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run(shell, page):
    source = "\n".join(examples(page))
    if "thinc" in source:
        pytest.importorskip("thinc")
    script = shell.write(source, "test_page.py")
    if "def test_" in source:
        shell.python("-m", "pytest", script)
    else:
        shell.ferry("simulate", script)


@pytest.mark.parametrize(
    "name",
    [
        "export.moving",
        "tensors.conversion",
        "devices",
        "amp.region",
        "amp.scaler",
        "checkpoint.files",
        "launch.activation",
    ],
)
def test_docstring_examples_run(name):
    outcome = doctest.testmod(importlib.import_module(f"torchferry.{name}"))
    assert outcome.attempted and not outcome.failed


def test_generated_tables_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/tables.py"))["pages"]():
        assert path.read_text() == text, "run: python docs/tables.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
