from __future__ import annotations

import argparse
import os
import sys

from torchferry._patch import children
from torchferry.cli.simulate import simulator_variables
from torchferry.errors import TorchferryError
from torchferry.launch import job as jobs
from torchferry.launch.program import Program


def main(options: argparse.Namespace) -> int:
    program = Program(options.program)
    program.validate()
    if options.simulate and options.device not in ("auto", "mps"):
        raise TorchferryError(f"--simulate runs on mps, so it cannot go with --device {options.device}")
    if not options.simulate and (options.macos or options.memory):
        raise TorchferryError("--macos and --memory describe the simulated Mac; add --simulate")
    report = options.report and os.path.abspath(options.report)
    if report and (os.path.isdir(report) or not os.access(os.path.dirname(report), os.W_OK)):
        raise TorchferryError(f"cannot write the report to {options.report}: name a file in a folder that exists")
    device = "mps" if options.simulate else options.device
    variables = simulator_variables(options) if options.simulate else {}
    if not options.simulate and not _may_be_here(device):
        from torchferry import devices

        devices.device(device)  # raises, listing what is here
    if options.gpus == 0:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    settings = {
        name: getattr(options, name) for name in ("precision", "gpus", "strict", "quiet", "own", "tensor_device")
    }
    job = jobs.Job.create(device=device, report=report, **settings)
    variables.update(jobs.as_variables([job]))
    if os.name != "nt":
        program.replace_this_process(variables)
    from torchferry.launch import summary

    status = program.run_as_child(variables)
    found, facts, is_complete = job.journal.collect()
    summary.conclude(job, found, facts.get("device"), is_complete)
    return status


def _may_be_here(device: str) -> bool:
    """A guess that needs no torch. A device that passes is still proved when the script imports torch."""
    if device == "auto":
        device = os.environ.get("TORCHFERRY_DEVICE", "").strip().lower() or "auto"
    kind = device.partition(":")[0]
    if kind == "mps":
        return sys.platform == "darwin" or children.SIMULATOR_VARIABLE in os.environ
    if kind in ("cuda", "xpu"):
        return os.name == "nt" or any(os.path.exists(f"/dev/{node}") for node in ("nvidiactl", "kfd", "dxg", "dri"))
    return kind in ("auto", "cpu")
