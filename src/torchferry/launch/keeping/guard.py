"""Noting each path before the program changes it: by an audit hook for Python's calls, and a table for native ones."""

from __future__ import annotations

import _thread
import contextlib
import errno
import functools
import os
import stat
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torchferry._patch.ledger import Patches
from torchferry.launch.keeping.ledger import FOLLOWED, Entry, Ledger

LARGEST_COPY = 2**28  # bytes
_EMPTIES, _UPDATES = os.O_WRONLY | os.O_TRUNC, os.O_RDWR
# Writers that open their file in native code: the module, the function, and its path's position and name.
_NATIVE_WRITERS = (
    ("torch", "_C.PyTorchFileWriter.__init__", 1, ""),
    ("torch", "_C.ScriptModule.save", 1, "filename"),
    ("torch", "_C.ScriptModule._save_for_mobile", 1, "filename"),
    ("torch", "_C.ScriptFunction.save", 1, "filename"),
    ("safetensors", "serialize_file", 1, "filename"),
    ("tokenizers", "Tokenizer.save", 1, "path"),
    ("cv2", "imwrite", 0, "filename"),
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where"),
)
_H5PY_MODES = {"w": _EMPTIES, "a": _UPDATES, "r+": _UPDATES, "x": os.O_EXCL | _UPDATES, "w-": os.O_EXCL | _UPDATES}


def install(patches: Patches, folder: str, ours: list[str]) -> None:
    """Guard every path from now on, but for the folders that are `ours`."""
    guard = Guard(Ledger(folder), ours)
    events: dict[str, Callable[..., object]] = {
        "open": lambda path, mode, flags: guard.before_opening(path, flags),
        "os.truncate": lambda path, size: guard.before_opening(path, _UPDATES if size else _EMPTIES),
        "sqlite3.connect": lambda path: guard.before_opening(None if path == ":memory:" else path, _UPDATES),
        "os.rename": guard.before_renaming,
        **dict.fromkeys(("os.remove", "os.rmdir"), guard.before_changing),
        "os.mkdir": lambda path, mode, folder: guard.before_changing(path, folder, only_if_absent=True),
        **dict.fromkeys(("os.link", "os.symlink"), lambda old, new, *at: guard.before_changing(new, at[-1])),
        **dict.fromkeys(("os.chmod", "os.utime"), lambda path, *rest: guard.before_changing(path, rest[-1], True)),
    }

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in events:
            events[event](*args)

    sys.addaudithook(hook)
    if hasattr(os, "fork"):
        os.register_at_fork(after_in_child=guard.after_fork)
    for module, dotted, position, name in _NATIVE_WRITERS:
        before = functools.partial(_before_writing, guard, position, name)
        patches.when_imported(module, functools.partial(_precede, patches, dotted, before))

    def before_h5py(file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        guard.before_opening(name, _H5PY_MODES.get(mode, os.O_RDONLY))

    patches.when_imported("h5py", functools.partial(_precede, patches, "File.__init__", before_h5py))

    def before_mapping(filename: Any = None, shared: bool = False, *args: Any, **kwargs: Any) -> None:
        guard.before_opening(filename, _UPDATES if shared else os.O_RDONLY)

    for dotted in ("from_file", "UntypedStorage.from_file"):
        patches.when_imported("torch", functools.partial(_precede, patches, dotted, before_mapping))
    patches.when_imported("pyarrow", lambda pyarrow: patches.wrap(pyarrow, "OSFile", guard.make_arrow_file))
    patches.when_imported("numpy", lambda numpy: patches.wrap(numpy.memmap, "__new__", guard.make_memmap))
    patches.wrap(os, "open", _make_open_by_full_path)


def _before_writing(guard: Guard, position: int, name: str, /, *args: Any, **kwargs: Any) -> None:
    guard.before_opening(args[position] if len(args) > position else kwargs.get(name), _EMPTIES)


def _precede(patches: Patches, dotted: str, before: Callable[..., object], module: ModuleType) -> None:
    def make(original: Any) -> Any:
        @functools.wraps(original)
        def write(*args: Any, **kwargs: Any) -> Any:
            before(*args, **kwargs)
            return original(*args, **kwargs)

        return write

    *parts, name = dotted.split(".")
    owner: Any = module
    for part in parts:
        owner = getattr(owner, part, None)
    patches.wrap(owner, name, make)


def _make_open_by_full_path(original: Any) -> Any:
    """Spell out the path of a write that is relative to an open folder, which the audit event leaves out."""

    def open(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        is_relative_write = dir_fd is not None and flags & (os.O_WRONLY | os.O_RDWR)
        return original(_full(path, dir_fd) if is_relative_write else path, flags, mode, dir_fd=dir_fd)

    if original in os.supports_dir_fd:
        os.supports_dir_fd.add(replacement := staticmethod(open))
        return replacement
    return original


def _full(path: Any, folder: int | None = None) -> str:
    """Return an absolute path, given one that may be relative to an open folder."""
    if folder is None or folder < 0:
        return os.fsdecode(path) if os.path.isabs(path) else os.path.join(os.getcwd(), os.fsdecode(path))
    if os.path.isdir("/proc/self/fd"):
        return os.path.join(os.readlink(f"/proc/self/fd/{folder}"), os.fsdecode(path))
    import fcntl

    start = fcntl.fcntl(folder, vars(fcntl)["F_GETPATH"], bytes(1024)).rstrip(b"\0")
    return os.path.join(os.fsdecode(start), os.fsdecode(path))


class Guard:
    def __init__(self, ledger: Ledger, ours: list[str]) -> None:
        self._ledger, self._ours = ledger, tuple(os.path.realpath(each) + os.sep for each in ours if each)
        self.after_fork()

    def after_fork(self) -> None:
        self._lock, self._holder = _thread.allocate_lock(), 0

    def before_opening(self, given: Any, flags: int) -> None:
        """Give the path a file of its own to write to, so that the one that is kept stays as it is."""
        if not (flags & (os.O_WRONLY | os.O_RDWR) and (path := self._resolved(given, None, follow=True))):
            return
        if os.path.exists(path) and not (os.path.isfile(path) and os.access(path, os.W_OK) and not flags & os.O_EXCL):
            return
        if flags & os.O_APPEND and os.path.exists(path) and self._began_empty(path):
            return
        with self._noting() as ledger:
            entry = ledger.note(path)
            if not os.path.exists(path) or (found := os.stat(path)).st_nlink == 1:
                return
            if flags & os.O_TRUNC or (found.st_size <= LARGEST_COPY and entry.grown_from is None):
                _detach(path, entry.kept, keeps_content=not flags & os.O_TRUNC)
            elif flags & os.O_APPEND and entry.kept and os.path.samefile(entry.kept, path):
                ledger.write(entry._replace(grown_from=entry.grown_from or found.st_size))
            else:
                cure = "torchferry check cannot keep a file this large: open it read-only, or pass --keep-writes"
                raise PermissionError(errno.EACCES, cure, path)

    def _began_empty(self, path: str) -> bool:
        """Return whether a log was empty at the start. It holds nothing to lose, and someone may be following it."""
        with self._noting() as ledger:
            if path not in ledger.entries and not os.path.getsize(path):
                ledger.write(Entry(path, mode=FOLLOWED))
            return path in ledger.entries and ledger.entries[path].mode == FOLLOWED

    def before_changing(self, given: Any, folder: int, follow: bool = False, only_if_absent: bool = False) -> None:
        if (path := self._resolved(given, folder, follow)) and not (only_if_absent and os.path.lexists(path)):
            with self._noting() as ledger:
                ledger.note(path)

    def before_renaming(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        old, new = self._resolved(source, source_folder), self._resolved(target, target_folder)
        if not (old or new):
            return
        with self._noting() as ledger:
            below = os.walk(old) if old and not os.path.islink(old) else ()
            inside = [os.path.join(at, name)[len(old) :] for at, folders, files in below for name in folders + files]
            for path in (top + rest for top in (old, new) if top for rest in ("", *inside)):
                ledger.note(path)

    def make_memmap(self, original: Any) -> Any:
        """Map a large file privately. numpy opens it for writing by default, though most data sets are only read."""

        def __new__(cls: type, filename: Any, dtype: Any = "uint8", mode: str = "r+", *args: Any, **kwargs: Any) -> Any:
            path = self._resolved(filename, None, follow=True) if mode in ("r+", "readwrite") else ""
            if os.path.isfile(path) and os.path.getsize(path) > LARGEST_COPY:
                with self._noting() as ledger:
                    is_the_users = ledger.note(path).mode and os.stat(path).st_nlink > 1
                if is_the_users:
                    with contextlib.suppress(OSError):  # the system may not promise that much memory
                        return original(cls, filename, dtype, "c", *args, **kwargs)
                    mode = "r"
            return original(cls, filename, dtype, mode, *args, **kwargs)

        return staticmethod(__new__)

    def make_arrow_file(self, original: Any) -> type:
        def __new__(cls: type, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            self.before_opening(path, {"w": _EMPTIES, "a": os.O_WRONLY | os.O_APPEND}.get(mode[:1], os.O_RDONLY))
            return original.__new__(cls, path, mode, *args, **kwargs)

        return type(original.__name__, (original,), {"__new__": __new__})  # the class itself cannot be changed

    def _resolved(self, given: Any, folder: int | None, follow: bool = False) -> str:
        """Return the real path, or "" for what is no file of the user's."""
        if self._holder == _thread.get_ident() or not isinstance(given, str | bytes | os.PathLike):
            return ""
        path = _full(given, folder)
        if (path.startswith(("/dev/", "/proc/", "/sys/")) and not path.startswith("/dev/shm/")) or "\0" in path:
            return ""
        above, name = os.path.split(path.rstrip(os.sep))
        path = os.path.realpath(path) if follow else os.path.normpath(os.path.join(os.path.realpath(above), name))
        parts = path.split(os.sep)
        if self._ledger.annex in parts or self._ledger.annex[1:] in parts:
            raise PermissionError(errno.EACCES, "torchferry check keeps your files here", path)
        return "" if "__pycache__" in parts or (path + os.sep).startswith(self._ours) else path

    @contextlib.contextmanager
    def _noting(self) -> Iterator[Ledger]:
        with self._lock:
            self._holder = _thread.get_ident()
            try:
                with self._ledger.locked():
                    yield self._ledger
            finally:
                self._holder = 0


def _detach(path: str, kept: str, keeps_content: bool) -> None:
    """Put a new file at a path. In a folder that cannot be written, the kept link becomes a copy instead."""
    import shutil

    is_in_place = not os.access(os.path.dirname(path), os.W_OK)
    replaced = kept if is_in_place else path
    new = os.path.join(os.path.dirname(replaced), f".{os.urandom(6).hex()}")
    try:
        if keeps_content or is_in_place:
            shutil.copy2(path, new)
        else:
            open(new, "x").close()
            os.chmod(new, stat.S_IMODE(os.stat(path).st_mode))
        os.replace(new, replaced)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(new)
