"""Each guide works as typed.

A block that starts with `# NAME` is a file. In a `console` block each `$` line is a command, which must succeed unless
its comment gives another status. The lines below it must be in its output, where `[...]` is any text.
`make guides` sets GUIDES_ENVIRONMENT to a new environment, and the guides' own `pip install` then runs too.
"""

import os
import re
import subprocess

import pytest
from host import ROOT

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
ENVIRONMENT = os.environ.get("GUIDES_ENVIRONMENT")


def type_in(shell, command, shown):
    if command.startswith("pip install") and not ENVIRONMENT:
        for package in command.split()[2:]:
            pytest.importorskip(package)
        return
    done = subprocess.run(
        ["bash", "-c", command],
        cwd=shell.folder,
        env=shell.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    status = re.search(r"# exits with (\d+)$", command)
    assert done.returncode == (int(status[1]) if status else 0), f"{command}\n{done.stdout}"
    for line in shown:
        assert re.search(".*".join(map(re.escape, line.split("[...]"))), done.stdout), f"{line}\n{done.stdout}"


@pytest.mark.simulator
@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_works_as_typed(shell, guide):
    if ENVIRONMENT:
        shell.env.update(PATH=os.pathsep.join([f"{ENVIRONMENT}/bin", os.defpath]), PYTHONPATH="")
    for language, block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", guide.read_text()):
        if language == "console":
            for command, *shown in map(str.splitlines, re.split(r"(?m)^\$ ", block)[1:]):
                type_in(shell, command, shown)
        else:
            (shell.folder / re.fullmatch(r"# ([\w.]+)", block.splitlines()[0])[1]).write_text(block)
