from __future__ import annotations

import argparse

from torchferry._patch import children
from torchferry.launch.program import Program


def main(options: argparse.Namespace) -> int:
    program = Program(options.program)
    program.validate()
    program.replace_this_process(simulator_variables(options))
    return 0


def simulator_variables(options: argparse.Namespace) -> dict[str, str]:
    """Build the simulator now, so that a failure is reported before the program starts."""
    from torchferry.simulator import startup

    return {children.SIMULATOR_VARIABLE: startup.prepare(options.macos, options.memory)}
