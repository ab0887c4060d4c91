"""Replacing a file so that, whatever happens, its name holds either the old contents or the new."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from typing import BinaryIO

from torchferry._files import scratch

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Write a private temporary file on the same file system, flush it to the disk, rename it, and flush the folder."""
    target = os.path.realpath(path)
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = None
    if mode is not None and not stat.S_ISREG(mode):
        with open(path, "wb") as stream:  # a pipe or a device cannot be replaced
            yield stream
        return
    if mode is not None and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), target)
    folder, name = os.path.split(target)
    with scratch.folder_in(folder) as private:
        with open(partial := os.path.join(private, name), "xb") as file:
            yield file
            file.flush()
            _flush_to_disk(file.fileno())
        _take_access(partial, target)
        os.replace(partial, target)
    sync_folder(folder)


@contextlib.contextmanager
def replacing_by_name(path: str) -> Iterator[str]:
    """Yield a temporary path that then replaces `path`. It has the same file name, which torch stores in the file.

    What cannot be replaced, such as a pipe or a file in a folder that is missing or read-only, is yielded as it is.
    A file whose owner a rename would change is overwritten once the new contents are complete.
    """
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    can_replace = os.access(target, os.W_OK) and _may_be_renamed_over(target) if os.path.exists(path) else True
    if not (can_replace and os.path.basename(path) and os.path.isdir(folder) and os.access(folder, os.W_OK)):
        yield path
        return
    with scratch.folder_in(folder) as private:
        yield (partial := os.path.join(private, os.path.basename(path)))
        with open(partial, "r+b") as file:
            _flush_to_disk(file.fileno())
        if not (_take_access(partial, target) and _rename(partial, target)):
            shutil.copyfile(partial, target)
    sync_folder(folder)


def _take_access(partial: str, target: str) -> bool:
    """Give a new file the owner, group, permissions and access list of the old. Return whether it got all of them."""
    try:
        old, new = os.stat(target), os.stat(partial)
    except FileNotFoundError:
        return True
    if sys.platform != "win32" and (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        for owner in (-1, old.st_uid):  # only root may give a file away, but any member may choose its group
            with contextlib.suppress(OSError):
                os.chown(partial, owner, old.st_gid)
    with contextlib.suppress(PermissionError):  # some file systems have no permissions to set
        shutil.copystat(target, partial)
        os.utime(partial)
    if (new := os.stat(partial)).st_gid != old.st_gid:
        os.chmod(partial, stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG)  # those rights were another group's
    return (old.st_uid, old.st_gid) == (new.st_uid, new.st_gid)


def _rename(partial: str, target: str) -> bool:
    """Rename a file over another. Return False if that is mounted into a container, which forbids it."""
    try:
        os.replace(partial, target)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.EXDEV):
            raise
        return False
    return True


def _may_be_renamed_over(path: str) -> bool:
    """Return whether `path` is a regular file that this process does not have open for writing."""
    # An open handle, such as a NamedTemporaryFile's, would go stale.
    found = os.stat(path)
    for descriptor in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), found) and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE:
                return False
    return stat.S_ISREG(found.st_mode)


def sync_folder(folder: str) -> None:
    """Make a rename durable. Errors are ignored, since some file systems cannot sync a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _flush_to_disk(descriptor: int) -> None:
    if sys.platform == "darwin":
        with contextlib.suppress(OSError):  # plain fsync stops at the drive's cache there
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)
