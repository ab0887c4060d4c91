"""The options that describe the simulated Mac, as `argparse` takes them. The commands and pytest share them."""

from __future__ import annotations

from typing import Any

OPTIONS: dict[str, dict[str, Any]] = {
    "--macos": {"metavar": "VERSION", "help": "the simulated Mac's system (default: 15.6)"},
    "--memory": {"metavar": "SIZE", "help": "the simulated Mac's memory (default: 16GB)"},
    "--keep-linux": {
        "action": "store_true",
        "help": "simulate only the device: workers fork, and the script sees Linux",
    },
}
