"""Small commands at the front of a shell script's PATH, for another environment's Python."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from torchferry._patch import children
from torchferry.launch.parent.program import scripts_folder

_LAUNCHERS = ("python", "python3", "torchrun", "accelerate", "deepspeed")

# `PYTHONPATH=. python` drops the boot folder. Only in torchferry's own environment does a .pth file put it back.
_RESTORING = f"""#!/bin/sh
shims=${{0%/*}} rest=$PATH: PATH=
while [ -n "$rest" ]; do
    entry=${{rest%%:*}} rest=${{rest#*:}}
    [ "$entry" = "$shims" ] || PATH=${{PATH:+$PATH:}}$entry
done
export PYTHONPATH="${children.BOOT_VARIABLE}${{PYTHONPATH:+:$PYTHONPATH}}"
exec "${{0##*/}}" "$@"
"""


def on_path(folder: str, path: str) -> str:
    """Write the shims that are needed, and return the new PATH. Our own environment's commands come last."""
    found = {name: shutil.which(name, path=path) for name in _LAUNCHERS}
    scripts = {name: _RESTORING for name, file in found.items() if file and os.path.dirname(file) != scripts_folder()}
    entries = path.split(os.pathsep)
    if scripts and os.name != "nt":
        os.mkdir(folder)
        for name, text in scripts.items():
            Path(folder, name).write_text(text)
            Path(folder, name).chmod(0o700)
        entries.insert(0, folder)
    return os.pathsep.join(entries + [scripts_folder()] * (scripts_folder() not in entries))
