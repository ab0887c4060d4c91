"""Starts torchferry in a new Python process, then runs the `sitecustomize` that this one hides.

Any interpreter that the program starts reads this file, including those that do not have torchferry.
"""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        from torchferry.launch import boot
    except (ImportError, SyntaxError):
        pass
    else:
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
