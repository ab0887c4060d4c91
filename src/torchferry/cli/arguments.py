"""The command line's grammar."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from torchferry import __version__
from torchferry.check import settings
from torchferry.cli import output
from torchferry.errors import TorchferryError
from torchferry.launch.job import FLOAT64, LEGACY, PRECISIONS, TENSOR_DEVICES
from torchferry.simulator import options as simulator_options
from torchferry.stand_ins import options as stand_in_options

_PROGRAM_USAGE = "%(prog)s [options] (SCRIPT | NOTEBOOK | -m MODULE | COMMAND) [ARGS...]"
_FOLDER_USAGE = "\n       %(prog)s FOLDER    (read the source, and run nothing)"
_EXAMPLES = {
    "torchferry": (
        "run python train.py                    # run a CUDA script on a Mac or a CPU",
        "check python train.py                  # list what would break on a Mac",
        "estimate --card h100 python train.py   # tell whether it fits that card",
    ),
    "run": (
        "run python train.py --epochs 3",
        "run --device cpu --memory 12GB scripts/train.sh",
        "run --gpus 2 torchrun --nproc_per_node=2 train.py",
    ),
    "check": (
        "check --steps 5 python train.py",
        "check --fix --steps 5 python train.py",
        "check --device cuda --gpus 2 torchrun --nproc_per_node=2 train.py",
    ),
    "simulate": (
        "simulate --macos 14.5 --memory 8GB python train.py",
        "simulate --device cuda --gpus 2 python train.py",
    ),
    "estimate": (
        "estimate --card h100 python train.py",
        "estimate --memory 24GB python train.py --batch_size {}",
        "estimate --card h100 --gpus 64 torchrun --nproc_per_node=8 train.py",
    ),
    "stand-in": (
        "stand-in tinycudann python train.py   # writes tinycudann_stand_in.py",
        "run --stand-in tinycudann=tinycudann_stand_in.py python train.py",
    ),
    "doctor": ("doctor", "doctor --verify   # on a Mac"),
    "rule": ("rule", "rule float64"),
    "inspect": ("inspect model.pt", "inspect --verify --json model.safetensors"),
    "convert": ("convert saved_on_a_gpu.pt model.pt", "convert --dtype bf16 model.pt model.safetensors"),
}


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        """Return the help, and then the examples, which argparse would wrap."""
        lines = (f"  torchferry {example}\n" for example in _EXAMPLES[self.prog.rpartition(" ")[2]])
        return f"{super().format_help()}\nexamples:\n{''.join(lines)}"

    def error(self, message: str) -> NoReturn:
        raise TorchferryError(f"{message} (see `{self.prog} --help`)")


def _at_least(lowest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"expected a whole number, {lowest} or more, not {text!r}")
        return int(text)

    return parse


def _add_choice(parser: argparse.ArgumentParser, flag: str, choices: tuple[str, ...], summary: str) -> None:
    parser.add_argument(flag, choices=choices, default=choices[0], help=summary)


def _dotted(text: str) -> str:
    if any(part in ("", "*") or "/" in part for part in text.split(".")):
        raise argparse.ArgumentTypeError(
            f"expected a name as it is imported, such as models or models.Net, not {text!r}"
        )
    return text


def _add_list(parser: argparse.ArgumentParser, flag: str, metavar: str, summary: str, **options: Any) -> None:
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=summary, **options)


def _build() -> tuple[_Parser, dict[str, argparse.ArgumentParser]]:
    parser = _Parser(prog="torchferry", description="PyTorch training on whatever device you have.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"torchferry {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str, usage: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)

    run = add("run", "run a CUDA script, or any command that starts one, on the best device here", _PROGRAM_USAGE)
    _add_choice(run, "--device", ("auto", "cpu", "mps", "xpu", "cuda"), "default: auto")
    summary = "the type of autocast regions: keep the script's, or (auto) replace one that the hardware emulates"
    _add_choice(run, "--precision", PRECISIONS, summary)
    summary = "on a Mac: keep float64, on the CPU (default), or narrow it to float32, which changes results"
    _add_choice(run, "--float64", FLOAT64, summary)
    summary = "how many GPUs the script sees; 0 leaves CUDA absent"
    run.add_argument("--gpus", type=_at_least(0), metavar="N", help=summary)
    summary = "the memory budget, such as 12GB (default: what is free); with --simulate, also the Mac's size"
    run.add_argument("--memory", metavar="SIZE", help=summary)
    summary = "what tensor.device and tensor.type() tell the script's own code (default: cuda)"
    _add_choice(run, "--tensor-device", TENSOR_DEVICES, summary)
    summary = "make every change of results, and every CPU fallback, an error"
    run.add_argument("--strict", action="store_true", help=summary)
    summary = "restore what newer releases of torch and numpy removed (default: auto, which is on except on real CUDA)"
    _add_choice(run, "--legacy", LEGACY, summary)
    run.add_argument("--quiet", action="store_true", help="print neither the opening line nor the summary")
    run.add_argument("--report", metavar="FILE.json", help="write everything that was changed to a file")
    run.add_argument("--simulate", action="store_true", help="run on the simulated Mac")

    check = add("check", "list every line that would break on a Mac, or on a GPU", _PROGRAM_USAGE + _FOLDER_USAGE)
    check.add_argument("--steps", type=_at_least(1), metavar="N", help="stop after N optimizer steps")
    _add_choice(check, "--format", ("text", "json", "github", "sarif"), "default: text")
    check.add_argument("--output", metavar="FILE", help="write the report to a file")
    check.add_argument("--baseline", metavar="FILE", help="count only findings that are not in this file")
    switches = {
        "--update-baseline": "write this run's findings to the baseline",
        "--require-device": "exit with 2 if the program never used the device",
        "--exit-zero": "exit with 0 even if there are findings",
        "--keep-writes": "do not put back the files that the program overwrites, renames or deletes",
        "--fix": "edit the project's source so that it runs on a Mac, a CPU and CUDA, and check again",
        "--diff": "print the edits that --fix would make, and change nothing",
        "--unsafe-fixes": "include edits that could change results on CUDA or the CPU",
    }
    for flag, summary in switches.items():
        check.add_argument(flag, action="store_true", help=summary)
    summary = (
        "do not count findings at a FILE, FILE:LINE, folder or glob, or of a rule, kind or operator (repeatable); "
        "a `# torchferry: accept` comment does the same for its call"
    )
    _add_list(check, "--accept", "WHAT", summary)

    simulate = add(
        "simulate", "plain Python on a simulated Mac or GPU, which fails as the real one does", _PROGRAM_USAGE
    )
    estimate = add("estimate", "tell whether a program fits a card, from a dry run of a few steps", _PROGRAM_USAGE)
    estimate.epilog = "With {} in place of a number, as in `--batch_size {}`, it finds the largest value that fits."
    estimate.set_defaults(dry_run=True, keep_linux=False)
    _add_choice(estimate, "--device", ("cuda", "mps"), "cuda for NVIDIA GPUs (the default), or mps for a Mac")
    for flag in ("--card", "--macos"):
        estimate.add_argument(flag, **simulator_options.OPTIONS[flag])
    estimate.add_argument("--memory", metavar="SIZE", help="the GPU's or the Mac's memory, such as 48GB")
    summary = "estimate one of N ranks (default: as many as the launcher starts)"
    estimate.add_argument("--gpus", type=_at_least(1), metavar="N", help=summary)
    summary = "stop after N optimizer steps (default: 3)"
    estimate.add_argument("--steps", type=_at_least(1), default=3, metavar="N", help=summary)
    _add_choice(estimate, "--format", ("text", "json"), "default: text")
    estimate.add_argument("--output", metavar="FILE", help="write the report to a file")
    estimate.add_argument(
        "--plot", metavar="FILE", help="draw memory over a step, by kind; this needs torchferry[plot]"
    )
    for command in (run, check, estimate):
        _add_list(command, "--own", "PACKAGE", "count an installed package as the script's own code (repeatable)")
    usage = _PROGRAM_USAGE.replace("[options]", "NAME [options]")
    starter = add("stand-in", "write a starter file with what a program calls in the CUDA-only package NAME", usage)
    starter.add_argument("--output", metavar="FILE", help="the file to write or add to (default: NAME_stand_in.py)")
    summary = "stop after N optimizer steps (default: 1)"
    starter.add_argument("--steps", type=_at_least(1), default=1, metavar="N", help=summary)
    for command in (run, check, starter):
        summary = (
            "supply a CUDA-only package even where the script has a fallback, and from your own FILE if one "
            "is given (repeatable)"
        )
        _add_list(command, "--stand-in", "PACKAGE[=FILE]", summary, dest="stand_ins")
    for flag, details in simulator_options.MAC_OPTIONS.items():
        if flag != "--memory":
            run.add_argument(flag, **details)
    for command in (check, simulate):
        summary = "mps for a Mac (the default), or cuda for NVIDIA GPUs"
        command.add_argument("--device", choices=simulator_options.DEVICES, help=summary)
        for flag, details in simulator_options.OPTIONS.items():
            command.add_argument(flag, **details)
        summary = "run at full size in little memory, with no values in large float tensors; losses mean nothing"
        command.add_argument("--dry-run", action="store_true", help=summary)

    doctor = add("doctor", "show versions, devices, capabilities and fixes")
    doctor.add_argument(
        "--verify",
        nargs="*",
        metavar="NAME",
        help="on a Mac, try every fix and every limit of the simulator, or the named ones, and print what disagrees",
    )
    rule = add("rule", "list the rules that findings belong to, or explain one")
    rule.add_argument("name", nargs="?", metavar="NAME")
    model = "a checkpoint, or a sharded model's index or folder"
    inspect = add("inspect", "show what a checkpoint holds, and what would stop it loading on a Mac")
    inspect.add_argument("file", metavar="FILE", help=model)
    inspect.add_argument("--verify", action="store_true", help="check every checksum")
    for command in (doctor, rule, inspect):
        command.add_argument("--json", action="store_true", help="print JSON")
    convert = add("convert", "rewrite a checkpoint as one that opens on any machine")
    convert.add_argument("source", metavar="IN", help=model)
    convert.add_argument("destination", metavar="OUT", help="a name that ends in .safetensors selects that format")
    convert.add_argument(
        "--dtype",
        choices=("float32", "float16", "bfloat16", "float64", "fp32", "fp16", "bf16"),
        help="convert floating-point tensors to this type; optimizer state is never narrowed to 16 bits",
    )
    for command in (run, convert):
        summary = "let a checkpoint build this class, or any of this package; only for trusted files (repeatable)"
        _add_list(command, "--allow", "MODULE.CLASS|PACKAGE", summary, type=_dotted)
    return parser, {"run": run, "check": check, "simulate": simulate, "estimate": estimate, "stand-in": starter}


def _apply_settings(options: argparse.Namespace) -> None:
    """Merge in the project's settings. An option on the command line replaces a setting, or adds to a list."""
    found = options.settings = settings.find()
    if options.command != "run":
        options.device = options.device or "mps"
    if options.command != "run" or options.simulate:
        device = "mps" if options.command == "run" else options.device
        for name, value in found.simulator_options(device, getattr(options, "card", None)).items():
            setattr(options, name, getattr(options, name) or value)
    if options.command != "simulate":
        options.own = [*found.own, *options.own]
    if options.command == "check":
        options.steps = options.steps or found.steps
        options.baseline = options.baseline or (found.baseline and os.path.join(found.root, found.baseline))


def _hint_at_late_options(program: list[str], launcher: argparse.ArgumentParser) -> None:
    """Say so if an option of ours follows the script, whose source does not seem to take it."""
    at = next((n for n, word in enumerate(program) if word.lower().endswith((".py", ".ipynb"))), len(program))
    ours = {flag for action in launcher._actions for flag in action.option_strings} - {"-h", "--help"}
    late = [flag for word in program[at + 1 :] if (flag := word.partition("=")[0]) in ours]
    if not (late and os.path.isfile(program[at]) and os.access(program[at], os.R_OK)) or "pytest" in program[:at]:
        return
    with open(program[at], errors="replace") as script:
        source = script.read()
    for flag in late:
        if (flag if "add_argument" in source else flag[2:].replace("-", "_")) not in source:
            words = (
                f"{flag} follows {program[at]}, so it goes to the script. If it is meant for torchferry, put it first"
            )
            output.show(f"torchferry: {words}: {launcher.prog} {flag} ...", sys.stderr)


def parse(argv: list[str]) -> argparse.Namespace:
    """Parse the command line. As with Python, all from the script's name or `-m` onwards belongs to the program."""
    parser, launchers = _build()
    if not argv or argv[0] not in launchers:
        return parser.parse_args(argv)
    launcher = launchers[argv[0]]
    options = argparse.Namespace(command=argv[0])
    if argv[0] == "stand-in" and argv[1:2] not in (["-h"], ["--help"]):
        if len(argv) < 2 or argv[1].startswith("-"):
            launcher.error("name the package first, as it is imported")
        options.package, argv = argv[1], [argv[0], *argv[2:]]
    takes_value = {flag for action in launcher._actions if action.nargs != 0 for flag in action.option_strings}
    end = 1
    while end < len(argv) and argv[end].startswith("-") and argv[end] not in ("-", "--") and argv[end][:2] != "-m":
        end += 2 if argv[end] in takes_value else 1
    options = launcher.parse_args(argv[1:end], options)
    program = argv[end + 1 :] if argv[end : end + 1] == ["--"] else argv[end:]
    if program and program[0].startswith("-m") and program[0] != "-m":
        program = ["-m", program[0][2:], *program[1:]]
    if program in ([], ["-m"]):
        launcher.error("name a script, a module after -m, or a command")
    options.program = program
    _hint_at_late_options(program, launcher)
    if options.command != "stand-in":
        _apply_settings(options)
    if getattr(options, "fix", False) and options.diff:
        launcher.error("--diff changes nothing, so it cannot go with --fix")
    if options.command == "check" and options.device == "cuda" and options.stand_ins:
        launcher.error("--stand-in is for code that has to leave CUDA; drop it, or --device cuda")
    if getattr(options, "keep_writes", False) and (options.fix or options.diff):
        launcher.error("--fix and --diff start each trial from the same files, so they cannot go with --keep-writes")
    if options.command == "check" and options.dry_run and (options.fix or options.diff or options.keep_writes):
        launcher.error("a dry run's losses and files mean nothing, so it cannot go with --fix, --diff or --keep-writes")
    if getattr(options, "unsafe_fixes", False) and not (options.fix or options.diff):
        launcher.error("--unsafe-fixes needs --fix or --diff")
    if getattr(options, "stand_ins", None):
        try:
            options.stand_ins = stand_in_options.checked(options.stand_ins)
        except ValueError as error:
            launcher.error(f"argument --stand-in: {error}")
    return options
