"""Add every version of some files in a clone to `digests.json`. Check first that the stand-in computes what they do.

python -m torchferry.stand_ins.published mamba_ssm state-spaces/mamba CLONE 'mamba_ssm/*.py'
"""

from __future__ import annotations

import json
import os
import subprocess
import sys

from torchferry.stand_ins import published


def add(name: str, repository: str, clone: str, *patterns: str) -> None:
    def git(*arguments: str) -> bytes:
        return subprocess.check_output(["git", "-C", clone, *arguments])

    changes = git("log", "-m", "--format=", "--raw", "--no-abbrev", "--no-renames", "--diff-filter=AM", "--", *patterns)
    blobs = {(line.split()[3], os.path.splitext(line)[1]) for line in changes.decode().splitlines() if line}
    digests = {published.digest(git("cat-file", "blob", blob), suffix) for blob, suffix in blobs}
    entry = published.table().setdefault(name, {})
    for key, new in {"from": {repository}, "digests": digests}.items():
        entry[key] = " ".join(sorted({*entry.get(key, "").split(), *new}))
    published.TABLE.write_text(json.dumps(dict(sorted(published.table().items())), indent=1) + "\n")


if __name__ == "__main__":
    add(*sys.argv[1:])
