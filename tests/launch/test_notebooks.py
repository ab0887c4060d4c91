import json

import pytest

from torchferry.errors import TorchferryError
from torchferry.findings import cells
from torchferry.launch.notebook import translation

pytest.importorskip("IPython")


def notebook(shell, *sources, name="folder/demo.ipynb"):
    code = [{"cell_type": "code", "source": source.splitlines(keepends=True)} for source in sources]
    return shell.write(json.dumps({"cells": [{"cell_type": "markdown", "source": "# Title"}, *code]}), name)


TRAINING = (
    "%matplotlib inline\n%env SIZE=2\n!echo from the shell\nimport os, torch",
    "%%writefile helper.py\nsize = 3",
    "%%time\nimport helper\nx = torch.ones(int(os.environ['SIZE']) * helper.size).cuda()",
    "words = !echo a\n%time total = x.double().sum()\nprint(words, total.item(), '''\n%not a magic''')",
)


@pytest.mark.smoke
def test_run_takes_a_notebook_in_its_folder(shell):
    done = shell.ferry("run", "--device", "cpu", notebook(shell, *TRAINING))
    assert done.stdout == "env: SIZE=2\nfrom the shell\nWriting helper.py\n['a'] 6.0 \n%not a magic\n"
    assert "demo.ipynb:cell 4:3" in done.stderr
    assert (shell.folder / "folder/helper.py").exists()


@pytest.mark.simulator
def test_check_and_simulate_give_cell_and_line(shell):
    name = notebook(shell, *TRAINING)
    done = shell.ferry("check", "--format", "json", name, status=1)
    places = [(f["cell"], f["line"], f["rule"], f["source"][:9]) for f in json.loads(done.stdout)["findings"]]
    assert places == [(4, 3, "cuda-device", "x = torch"), (5, 2, "float64", "%time tot")]
    assert 'demo.ipynb:cell 4", line 3' in shell.ferry("simulate", name, status=1).stderr
    left = json.loads(shell.ferry("check", "--fix", "--format", "json", name, status=1).stdout)["findings"]
    assert [finding["source"][:9] for finding in left] == ["%time tot"]  # a line with a magic is not edited


def test_the_extension_redirects_in_ipython_until_it_is_unloaded(shell):
    script = "%load_ext torchferry\nimport torch\nprint(torch.ones(1).cuda().item())\n%unload_ext torchferry\n"
    script = shell.write(script + "print(torch.cuda.is_available())\n", "cells.ipy")
    done = shell.python("-m", "IPython", "--no-banner", script, env={"IPYTHONDIR": str(shell.folder)})
    assert done.stdout.split() == ["1.0", "False"]


@pytest.mark.parametrize(
    "cell", ["!ls \\\n -l", "if True:\n    %cd .", "torch.ones?", "pip install x", "\n%%capture\n!ls", "x = (1\n% 2)"]
)
def test_magics_become_python_and_lines_keep_their_numbers(cell):
    python = translation.as_python(f"{cell}\nlast = 1")
    compile(python, "cell", "exec")
    assert python.split("\n").index("last = 1") == cell.count("\n") + 1


def test_magics_change_what_the_code_does_and_a_failed_run_ends_the_notebook(shell):
    shell.write("import sys\nfound = sys.argv[1:]", "folder/sub/good.py")
    shell.write("raise KeyError('in the script')", "folder/sub/bad.py")
    name = notebook(
        shell,
        "%load_ext absent\n%tensorboard --logdir .\nplace = 'sub'\n%cd -q {place}\n%run good.py $place",
        "%%capture said\nprint('hidden')",
        "%%bash\necho by bash",
        "def inner(word):\n    !echo {word}\ninner('local')\nprint(found, said.stdout, end='')\n%reset",
        "print('place' in dir())\n%run bad.py",
        "print('never')",
    )
    done = shell.ferry("run", "--device", "cpu", name, status=1, env={"PYTHONUNBUFFERED": "1"})
    assert done.stdout == "by bash\nlocal\n['sub'] hidden\nFalse\n" and "KeyError: 'in the script'" in done.stderr


def test_the_folder_the_event_loop_and_future_imports_carry_over_to_later_cells(shell):
    shell.write("size = 3", "folder/sub/model.py")
    name = notebook(
        shell,
        "from __future__ import annotations\nimport asyncio",
        "%cd -q sub\ntask = asyncio.create_task(asyncio.sleep(0.05, 'done'))\nawait asyncio.sleep(0)",
        "import model\ndef later(x: Undefined): pass\nprint(model.size, await task)",
    )
    assert shell.ferry("run", "--device", "cpu", name).stdout == "3 done\n"


def test_only_magics_need_ipython(shell):
    shell.write("import sys\nsys.modules['IPython'] = None", "hidden/sitecustomize.py")
    without = {"PYTHONPATH": str(shell.folder / "hidden")}
    assert shell.ferry("run", notebook(shell, "display('plain')"), env=without).stdout == "'plain'\n"
    done = shell.ferry("run", notebook(shell, "print('started')", "%cd ."), env=without, status=1)
    assert "pip install ipython" in done.stderr and not done.stdout


def test_what_cannot_run_is_refused_by_name(shell):
    said = shell.ferry("run", "--device", "cpu", notebook(shell, "1", "%%cython\ncdef int a"), status=1).stderr
    assert "cell 3" in said and "`%%cython` not found" in said
    with pytest.raises(TorchferryError, match="cannot read .* as a notebook"):
        cells.code_of(str(shell.folder / shell.write("{", "broken.ipynb")))
