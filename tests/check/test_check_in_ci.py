"""Settings, acceptances, the baseline, the action and the hook."""

import json
import linecache
import shlex

import pytest
import yaml
from host import ROOT

from torchferry.check import acceptance, baseline, settings
from torchferry.errors import TorchferryError
from torchferry.findings.records import Finding


def finding(file, line, end_line=None, rule="float64", operator="Tensor.double"):
    linecache.clearcache()
    return Finding(rule, "downcast", True, operator, "", "", "", str(file), line, end_line=end_line)


@pytest.mark.smoke
def test_settings_come_from_the_nearest_table_within_the_repository(shell):
    shell.write("[tool.torchferry]\nsteps = 9\n", "pyproject.toml")
    shell.write("", "repository/.git/HEAD")
    shell.write('[project]\nname = "part"\n', "repository/part/pyproject.toml")
    inside = str(shell.folder / "repository/part")
    assert settings.find(inside) == settings.Settings(str(shell.folder / "repository"))
    table = '[tool.torchferry]\r\naccept = ["é.py"]\r\nmacos = 14.5\r\n'
    (shell.folder / "repository/pyproject.toml").write_bytes(table.encode("utf-8-sig"))
    assert settings.find(inside)[1:4] == (["é.py"], (), "14.5")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("acept = []", "unknown key 'acept'"),
        ('accept = "a.py"', "accept .* must be a list"),
        ("steps = true", "steps .* must be a whole number"),
        ("steps = ", "must be valid TOML"),
    ],
)
def test_a_bad_setting_is_named(shell, line, message):
    shell.write(f"[tool.torchferry]\n{line}\n", "pyproject.toml")
    with pytest.raises(TorchferryError, match=message):
        settings.find(str(shell.folder))


@pytest.mark.parametrize(
    "text", ["src", "src/", "./src/a/b.py", "src/a/b.py:3", "**/b.py", "src/**/*.py", "b*.py", "float64", "downcast"]
)
def test_an_acceptance_covers(tmp_path, text):
    assert acceptance.Acceptance(text, str(tmp_path)).covers(finding(tmp_path / "src/a/b.py", 2, 4))


@pytest.mark.parametrize("text", ["sr", "src/a/b.py:5", "tests/*", "a/b.py", "float"])
def test_an_acceptance_that_matches_nothing_is_reported(tmp_path, text):
    found = [finding(tmp_path / "src/a/b.py", 2, 4)]
    assert acceptance.sift(found, [acceptance.Acceptance(text, str(tmp_path))], "") == (found, [text])


@pytest.mark.smoke
def test_a_comment_accepts_its_call_on_any_of_its_lines_and_a_string_does_not(shell):
    source = """
        f(
            x,  # torchferry: accept
        )
        f("# torchferry: accept")
        g()  # torchferry: accept
        """
    file = shell.folder / shell.write(source)
    counted, unused = acceptance.sift([finding(file, 1, 3), finding(file, 4)], [], str(file))
    assert [each.line for each in counted] == [4] and unused == [f"the comment at {file}:5"]


@pytest.mark.smoke
def test_a_baseline_survives_moves_and_reformatting_and_counts_copies(shell):
    file, root = shell.folder / shell.write("y = x.double('a')\n"), str(shell.folder)
    known = baseline.entries_of([finding(file, 1), finding(file, 1, rule="crash")], root, "mps")
    shell.write(
        '# moved\ndef f():\n    y = x.double(\n        "a",\n    )\n    y = x.double("a")\n    z = x.double()\n'
    )
    new, gone = baseline.sift([finding(file, line) for line in (3, 6, 7)], known, root, "mps")
    assert [each.line for each in new] == [6, 7] and gone == 0 and baseline.sift([], known, root, "mps") == ([], 1)


@pytest.mark.smoke
def test_version_1_of_the_baseline_opens(shell):
    file = shell.folder / shell.write("wide = x.double()\n", "train.py")
    known = baseline.read(str(ROOT / "tests/stored/v1-baseline.json"))
    assert baseline.sift([finding(file, 1)], known, str(shell.folder), "mps") == ([], 0)


@pytest.mark.simulator
def test_settings_and_a_baseline_may_name_a_rule_that_is_gone(shell):
    shell.write('[tool.torchferry]\naccept = ["assumed-transfer"]\nbaseline = "known.json"\n', "pyproject.toml")
    stored = json.loads((ROOT / "tests/stored/v1-baseline.json").read_text())
    stored["known"][0]["rule"] = "device-test"
    shell.write(json.dumps(stored), "known.json")
    done = shell.ferry("check", shell.write("import torch\ntorch.ones(1, device='mps')"))
    assert "matched nothing: assumed-transfer" in done.stdout


def test_a_file_that_is_no_baseline_is_not_overwritten(shell):
    shell.write("[1]", "data.json")
    done = shell.ferry("check", "--baseline", "data.json", "--update-baseline", shell.write(""), status=2)
    assert "cannot read the baseline" in done.stderr and (shell.folder / "data.json").read_text() == "[1]"


@pytest.mark.simulator
def test_a_projects_settings_and_baseline_apply_from_a_folder_below(shell):
    table = 'accept = ["to-numpy", "gone/"]\nbaseline = "known.json"\nsteps = 1\nmacos = "15.1"'
    shell.write(f"[tool.torchferry]\n{table}\n", "pyproject.toml")
    old = "import platform, torch\nassert platform.mac_ver()[0] == '15.1'\nx = torch.ones(1, device='mps')\n"
    old += "x.double(), x.numpy()\n"
    end = "torch.optim.SGD([x], lr=1).step()\nx.cuda()\n"
    root, shell.folder = shell.folder, shell.folder / "below"
    assert "1 in the baseline" in shell.ferry("check", "--update-baseline", shell.write(old + end)).stdout
    assert json.loads((root / "known.json").read_text())["known"][0]["file"] == "below/script.py"
    script = shell.write(f"# moved\n{old}x.to(torch.complex128)\n{end}")
    summary = shell.ferry("check", "--exit-zero", "--format", "json", "--output", "report.json", script).stdout
    assert [each["line"] for each in json.loads((shell.folder / "report.json").read_text())["findings"]] == [6]
    assert "1 finding on" in summary and "matched nothing: gone/" in summary


@pytest.mark.mps
def test_the_action_passes_its_inputs_as_words(shell):
    step = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"][-1]
    shell.write("import sys, torch\nassert sys.argv[1:] == ['$HOME;', '`id`']\ntorch.ones(1).cuda()", "my train.py")
    inputs = dict(zip(step["env"], ["'my train.py' $HOME; `id`", "--steps 1"], strict=True))
    shown = shell.python("-c", step["run"], env=inputs, status=1).stdout
    assert shown.startswith("::error file=my train.py,line=3,") and "${{" not in step["run"]


def test_the_hook_is_given_the_program_and_not_the_changed_files(shell):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert "usage: torchferry check" in shell.python("-m", *shlex.split(hook["entry"]), "--help").stdout
    assert hook["pass_filenames"] is False
