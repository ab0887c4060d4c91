"""Errors about a stored file that name it, and say what to do."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from torchferry.errors import CheckpointError, CheckpointIOError, CheckpointNotFoundError, DamagedCheckpointError


def name_of(path: Any) -> str:
    name = path if isinstance(path, str | bytes | os.PathLike) else getattr(path, "name", None)
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else "the file object"


@contextlib.contextmanager
def explaining(verb: str, path: Any) -> Iterator[None]:
    """Put the file's name on every error, and the cure on those that have one."""
    start = f"cannot {verb} {name_of(path)}"
    try:
        yield
    except CheckpointError as error:
        is_damage = isinstance(error, DamagedCheckpointError) and ". " not in str(error)
        cure = ". Copy or download it again, or use an earlier checkpoint" if is_damage else ""
        error.args = (f"{start}: {error}{cure}.",)
        raise
    except OSError as error:
        kind = CheckpointNotFoundError if isinstance(error, FileNotFoundError) else CheckpointIOError
        reason = error.strerror or str(error)
        if verb == "save":
            is_missing = isinstance(error, FileNotFoundError)
            reason = (
                "its folder does not exist. Create it first"
                if is_missing
                else f"{reason}. Any earlier file is unchanged"
            )
        failure = kind(f"{start}: {reason}.")
        failure.errno = error.errno
        raise failure from error
