"""The installed package that this process was started to run, which counts as the script's own code."""

from __future__ import annotations

import os
import re
import sys

# These start other people's code, or are led to the device in their own way.
NOT_PROJECTS = frozenset(
    """torch torchferry torchx accelerate transformers diffusers lightning lightning_fabric pytorch_lightning deepspeed
    pytest _pytest coverage debugpy ipdb IPython ipykernel ipykernel_launcher jupyter_core papermill pip wandb mlflow
    ray submitit tensorboard""".split()  # noqa: SIM905
)
_ENTRY_POINT = re.compile(rb"(?m)^from (\w+)[\w.]* import (\w+)$(?=[\s\S]*sys\.exit\(\2\b)")


def packages() -> list[str]:
    """Return the package of `python -m package.module` or of a console script, if it counts as a project."""
    if sys.argv[:1] == ["-m"]:
        name = sys.orig_argv[-len(sys.argv)].removeprefix("-m").partition(".")[0]
    else:
        name = _of_console_script(sys.argv[0]) if sys.argv else ""
    return [name] if name and name not in NOT_PROJECTS and name not in sys.stdlib_module_names else []


def _of_console_script(path: str) -> str:
    if path.endswith(".py") or not os.path.isfile(path):
        return ""
    with open(path, "rb") as script:
        found = _ENTRY_POINT.search(script.read(2048))
    return found[1].decode() if found else ""
