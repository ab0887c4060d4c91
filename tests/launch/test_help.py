"""Each `--help` ends with examples that the command line takes."""

import re
import shlex

import pytest

from torchferry.cli import arguments

COMMANDS = re.findall(r"(?m)^    ([a-z-]+)(?:  |$)", arguments._build()[0].format_help())


def test_every_command_is_found():
    assert {"run", "stand-in", "convert"} <= {*COMMANDS} and len(COMMANDS) == len(arguments._EXAMPLES) - 1


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_examples_that_parse(command, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "40")
    (tmp_path / "tinycudann_stand_in.py").touch()
    with pytest.raises(SystemExit):
        arguments.parse([*command.split(), "--help"])
    lines = capsys.readouterr().out.partition("\nexamples:\n")[2].splitlines()
    assert 1 <= len(lines) <= 3 and lines[0].startswith(f"  torchferry {command}")
    for line in lines:
        program, *words = shlex.split(line, comments=True)
        assert program == "torchferry" and arguments.parse(words).command == words[0]
