"""`torchferry simulate`: start a program on a simulated Mac or GPU."""

from __future__ import annotations

import argparse
import os

from torchferry._patch import children
from torchferry.launch.child import nvidia_smi_path
from torchferry.launch.parent.program import Program


def main(options: argparse.Namespace) -> int:
    program, variables = Program.parse(options.program), simulator_variables(options)
    if program.can_replace_this_process:
        program.replace_this_process(variables)
    from torchferry.launch.parent import supervisor

    return supervisor.end_as(supervisor.run(program, variables).status)


def simulator_variables(options: argparse.Namespace, device: str = "") -> dict[str, str]:
    """Build the simulator, so that a failure shows before the program starts. Return the variables that turn it on.

    For a `device` other than the one that the options describe, the project's settings describe it.
    """
    from torchferry.simulator import startup

    if device and device != options.device:
        described = {"macos": None, "keep_linux": False, "gpus": None, **options.settings.simulator_options(device)}
        options = argparse.Namespace(**{**vars(options), **described, "device": device})
    device, gpus = ("mps", None) if options.command == "run" else (options.device, options.gpus)
    wanted = startup.describe(device, options.macos, options.memory, options.keep_linux, gpus)
    variables = {children.SIMULATOR_VARIABLE: startup.prepare(wanted)}
    if device == "cuda" and variables[children.SIMULATOR_VARIABLE] != children.REAL_GPU:
        path = Program.parse(options.program).assignments.get("PATH", os.environ.get("PATH", os.defpath))
        variables["PATH"] = nvidia_smi_path.for_simulated_gpus(path)
    return variables
