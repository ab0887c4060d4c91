import doctest
import importlib
import inspect
import re
import runpy

import pytest
from host import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PUBLIC_MODULES = ["torchferry", "torchferry.amp", "torchferry.export", "torchferry.fixes", "torchferry.simulator"]


def examples(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text())


def simulates_a_gpu(page):
    return 'device="cuda", gpus' in "\n".join(examples(page))


@pytest.mark.torch_from(2, 13)
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.simulator] * simulates_a_gpu(page))
        for page in filter(examples, PAGES)
    ],
)
def test_a_pages_examples_run(shell, page):
    source = "\n".join(examples(page))
    if "thinc" in source:
        pytest.importorskip("thinc")
    script = shell.write(source, "test_page.py")
    if "def test_" in source:
        shell.python("-m", "pytest", script)
    elif simulates_a_gpu(page):
        shell.python(script)
    else:
        shell.ferry("simulate", script)


def public_objects():
    """Each name in an `__all__`, and each public method and property that such a class defines, with its module."""
    found = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            obj = getattr(module, name)
            found.setdefault(obj, (f"{module.__name__}.{name}", module))
            for attribute, member in vars(obj).items() if inspect.isclass(obj) else ():
                if not attribute.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
                    found.setdefault(member, (f"{module.__name__}.{name}.{attribute}", module))
    return {name: (obj, module) for obj, (name, module) in found.items()}


PUBLIC = public_objects()
NEEDS = {"torchferry.export": pytest.mark.torch_from(2, 9), "torchferry.simulator": pytest.mark.simulator}


@pytest.mark.smoke
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=NEEDS.get(module.__name__, ())) for name, (_, module) in PUBLIC.items()]
)
def test_docstring_examples_run(name, shell, monkeypatch):
    obj, module = PUBLIC[name]
    if module.__name__ == "torchferry.simulator":  # it must start before torch is imported
        shell.python("-m", "doctest", shell.write(inspect.getdoc(obj), "example.txt"))
        return
    monkeypatch.chdir(shell.folder)
    names = {public: getattr(module, public) for public in module.__all__}
    test = doctest.DocTestParser().get_doctest(obj.__doc__, names, name, None, None)
    assert not doctest.DocTestRunner(verbose=False).run(test).failed


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_an_example_and_explains_every_parameter(name):
    obj, _ = PUBLIC[name]
    text = inspect.cleandoc(obj.__doc__ or "")  # not getdoc, which would inherit torch's
    assert doctest.DocTestParser().get_examples(text)
    if inspect.isfunction(obj) or (inspect.isclass(obj) and not issubclass(obj, Exception)):
        section = text.partition("\nArgs:\n")[2].partition("\n\n")[0]
        explained = re.findall(r"(?m)^    \**(\w+): \S", section)
        assert explained == [parameter for parameter in inspect.signature(obj).parameters if parameter != "self"]


def test_generated_tables_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/tables.py"))["pages"]():
        assert path.read_text() == text, "run: python docs/tables.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
