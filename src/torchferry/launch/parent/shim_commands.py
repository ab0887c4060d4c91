"""The commands that `shims.py` puts on PATH. This runs alone, as `python -IS`, with the command's name as its own."""

from __future__ import annotations

import os
import signal
import sys


def nproc(words: list[str]) -> None:
    count, threads = os.cpu_count() or 1, os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if threads.isdecimal() and int(threads) and "--all" not in words:
        count = int(threads)
    ignored = " ".join(words).replace("=", " ").partition("--ignore")[2].split()[:1]
    print(max(count - sum(map(int, ignored)), 1))


def taskset(words: list[str]) -> None:
    """Run the command on any core, since macOS cannot pin a process."""
    start = next((at for at, word in enumerate(words) if not word.startswith("-")), len(words))
    if any(word == "--pid" or (word[1:2] != "-" and "p" in word) for word in words[:start]):
        return
    if not words[start + 1 :]:
        sys.exit("taskset: name the cores, and then a command")
    _replace_this_process(words[start + 1 :])


def launcher(name: str, words: list[str], shims: str, boot_variable: str) -> None:
    """Run the real command, with the boot folder that `PYTHONPATH=. python` would drop."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, map(os.environ.get, (boot_variable, "PYTHONPATH"))))
    os.environ["PATH"] = os.pathsep.join(entry for entry in os.get_exec_path() if entry != shims)
    _replace_this_process([name, *words])


def _replace_this_process(command: list[str]) -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


def main(boot_variable: str) -> None:
    (folder, name), words = os.path.split(sys.argv[0]), sys.argv[1:]
    if name in ("nproc", "taskset"):
        globals()[name](words)
    else:
        launcher(name, words, folder, boot_variable)
