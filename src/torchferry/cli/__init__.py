"""The `torchferry` command. Nothing here imports torch until a command needs it.
Read `arguments.py` first. Each command is the `main` of the module with its name.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

from torchferry.cli import arguments
from torchferry.errors import TorchferryError


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = arguments.parse(sys.argv[1:] if argv is None else list(argv))
        return importlib.import_module(f"{__name__}.{options.command}").main(options)
    except TorchferryError as error:
        print(f"torchferry: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
