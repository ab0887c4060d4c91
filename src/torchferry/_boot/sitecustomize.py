"""Starts torchferry in a new Python process, then runs the `sitecustomize` that this one hides.

Any Python 3 that the program starts reads this file, including old ones and those that do not have torchferry.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _sign_in(suffix: str = "") -> None:
    """Tell each command that is watching that this process was reached."""
    for folder in filter(None, os.environ.get("TORCHFERRY_ROLL", "").split(os.pathsep)):
        try:  # noqa: SIM105
            os.mkdir(os.path.join(folder, str(os.getpid()) + suffix))
        except OSError:
            pass


def _import_torchferry() -> None:
    """The copy that this file belongs to. Its neighbours stay off the path, as they may be another environment's."""
    from importlib.machinery import PathFinder

    class Finder:
        @staticmethod
        def find_spec(name: str, path: object = None, target: object = None) -> object:
            folder = os.path.dirname(os.path.dirname(_HERE))
            return PathFinder.find_spec(name, [folder]) if name == "torchferry" else None

    sys.meta_path.insert(0, Finder)  # type: ignore[arg-type]
    try:
        __import__("torchferry")
    finally:
        sys.meta_path.remove(Finder)  # type: ignore[arg-type]


class _SaysTooOld:
    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> None:
        if name == "torch":
            _sign_in(".too-old")
            message = "torchferry: could not reach %s, which runs as plain Python: it is older than 3.10.\n"
            sys.stderr.write(message % sys.executable)


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    _sign_in()
    if sys.version_info[:2] < (3, 10):  # noqa: UP036
        sys.meta_path.insert(0, _SaysTooOld)
    else:
        _import_torchferry()
        from torchferry.launch.child import boot

        boot.start()
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_start()
