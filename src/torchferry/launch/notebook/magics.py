"""What `get_ipython()` gives a notebook here: the magics that change what its code does."""

from __future__ import annotations

import contextlib
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from types import SimpleNamespace
from typing import Any

import torchferry

# They concern only what is shown, or an interactive session.
_WITHOUT_EFFECT = frozenset(
    """%matplotlib %config %autoreload %aimport %tensorboard %watermark %who %whos %who_ls %pinfo %pinfo2 %psource
    %precision %pprint %xmode %pdb %colors %autosave %history %lsmagic %unload_ext %tensorflow_version %%html %%HTML
    %%markdown %%latex %%javascript %%js %%svg""".split()  # noqa: SIM905
)
_COMMANDS = ("ls", "mkdir", "cat", "cp", "mv", "rm", "rmdir", "conda", "mamba", "uv")
_WITH_EFFECT = frozenset(
    """%pip %cd %pwd %env %set_env %run %load_ext %reload_ext %reset %sx %system %%bash %%sh %%script %%writefile %%file
    %%capture""".split()  # noqa: SIM905
)


def require(magic: str) -> None:
    if magic not in _WITHOUT_EFFECT | _WITH_EFFECT and magic[1:] not in _COMMANDS:
        raise LookupError(magic)


def display(*values: Any, **options: Any) -> None:
    for value in values:
        print(repr(value))


class Shell:
    def __init__(self, names: dict[str, Any]) -> None:
        self.user_ns = names
        self._for_this_cell = contextlib.ExitStack()

    def system(self, command: str) -> None:
        sys.stdout.flush()
        self.user_ns["_exit_code"] = subprocess.run(self._expanded(command), shell=True).returncode

    def getoutput(self, command: str) -> list[str]:
        return subprocess.getoutput(self._expanded(command)).splitlines()

    def capture(self, line: str) -> None:
        out = self._for_this_cell.enter_context(contextlib.redirect_stdout(io.StringIO()))
        err = self._for_this_cell.enter_context(contextlib.redirect_stderr(io.StringIO()))

        def keep(name: str) -> None:
            said = out.getvalue()
            self.user_ns[name] = SimpleNamespace(stdout=said, stderr=err.getvalue(), show=lambda: print(said, end=""))

        for name in filter(str.isidentifier, line.split()):
            self._for_this_cell.callback(keep, name)

    def end_cell(self) -> None:
        self._for_this_cell.close()

    def run_line_magic(self, name: str, line: str) -> Any:
        require(f"%{name}")
        if name in ("pip", *_COMMANDS):
            return self.system(f"{shlex.quote(sys.executable)} -m " * (name == "pip") + f"{name} {line}")
        if name in ("sx", "system"):
            return self.getoutput(line)
        line = self._expanded(line).strip()
        if name == "cd":
            os.chdir(os.path.expanduser(line.removeprefix("-q ").strip("'\"") or "~"))
            sys.path.insert(0, os.getcwd())
        elif name in ("env", "set_env"):
            key, *value = re.split(r"\s*=\s*|\s+", line, maxsplit=1)
            os.environ.update({key: value[0]} if value else {})
            return os.environ.get(key) if key else dict(os.environ)
        elif name == "run":
            self._run(shlex.split(line))
        elif name == "reset":
            for key in [key for key in self.user_ns if not key.startswith("_")]:
                del self.user_ns[key]
        elif name in ("load_ext", "reload_ext") and line == "torchferry" and "_torchferry_activation" not in vars(self):
            torchferry.load_ipython_extension(self)
        return os.getcwd() if name == "pwd" else None

    def run_cell_magic(self, name: str, line: str, body: str) -> None:
        require(f"%%{name}")
        words = shlex.split(self._expanded(line))
        if name in ("writefile", "file"):
            with open(words[-1], "a" if {"-a", "--append"} & set(words) else "w", encoding="utf-8") as file:
                file.write(body.removesuffix("\n") + "\n")
        elif name in ("bash", "sh", "script"):
            sys.stdout.flush()
            command = [name] * (name != "script") + [word for word in words if word != "--no-raise-error"]
            subprocess.run(command, input=body, text=True, check="--no-raise-error" not in words)

    def _run(self, words: list[str]) -> None:
        shared, words = self.user_ns if "-i" in words[:1] else None, words["-i" in words[:1] :]
        before, sys.argv = sys.argv, words[words[0] == "-m" :]
        try:
            if words[0].endswith(".ipynb"):
                raise NotImplementedError("torchferry cannot %run another notebook. Copy its cells into this one.")
            run: Any = runpy.run_module if words[0] == "-m" else runpy.run_path
            names = run(sys.argv[0], shared, "__main__")
            self.user_ns.update({name: value for name, value in names.items() if not name.startswith("__")})
        except SystemExit as end:
            if end.code:
                raise
        finally:
            sys.argv = before

    def _expanded(self, command: str) -> str:
        """`{expression}` and `$name` take their values from the notebook. What is not its own is the shell's."""

        def value_of(field: re.Match[str]) -> str:
            try:
                return str(eval(field[1] or field[2], self.user_ns))
            except Exception:
                return field[0]

        return re.sub(r"(?<![${])\{([^{}]+)\}|\$([A-Za-z_]\w*)", value_of, command)
