"""Errors about a stored file that name it, and say what to do."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeVar

from torchferry import errors
from torchferry.errors import CheckpointError

E = TypeVar("E", bound=CheckpointError)

_CURE_FOR_DAMAGE = "Copy or download it again, or use an earlier checkpoint"


def name_of(path: Any) -> str:
    """Return the name of a path or an open file, or "" for a file object that has none."""
    name = path if isinstance(path, str | bytes | os.PathLike) else getattr(path, "name", None)
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""


def with_cure(kind: type[E], problem: str, cure: str, **facts: object) -> E:
    """Return an error whose message ends with the cure, and that has the cure as an attribute too."""
    return kind(f"{problem}. {cure}", cure=cure, **facts)


def left_to_torch(problem: str) -> errors.UnsupportedCheckpointError:
    """Return the error for a sound file that we refuse, and that `torch.load` can open."""
    return with_cure(errors.UnsupportedCheckpointError, problem, "If you trust the file, open it with torch.load")


@contextlib.contextmanager
def explaining(verb: str, path: Any) -> Iterator[None]:
    """Add the file's name to each error raised inside, and a general cure to damage that has none of its own."""
    name = name_of(path)
    start = f"cannot {verb} {name if name or isinstance(path, str | bytes) else 'the file object'}"
    try:
        yield
    except CheckpointError as error:
        message = f"{start}: {error}."
        if isinstance(error, errors.DamagedCheckpointError) and not error.cure:
            error.cure = _CURE_FOR_DAMAGE
            message += f" {error.cure}."
        error.args, error.path = (message,), error.path or name
        raise
    except OSError as error:
        kind = errors.CheckpointNotFoundError if isinstance(error, FileNotFoundError) else errors.CheckpointIOError
        reason, cure = error.strerror or str(error), ""
        if verb == "save" and isinstance(error, FileNotFoundError):
            cure = "Create it first"
            reason = f"its folder does not exist. {cure}"
        elif verb == "save":
            reason += ". Any earlier file is unchanged"
        raise kind(f"{start}: {reason}.", path=name, cure=cure, errno=error.errno) from error
