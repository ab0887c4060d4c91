"""What a stand-in's module declares, and how it refuses what it cannot do."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from torchferry._patch.session import SESSION
from torchferry.errors import UnsupportedError
from torchferry.findings.rules import CUDA_ONLY, TAKE_THE_OTHER_BRANCH, Rule
from torchferry.stand_ins import PACKAGES

CUDA_PACKAGE = Rule(
    "cuda-package",
    "substitute",
    "A package that needs an NVIDIA GPU is imported, or asked of a library, with no fallback. A stand-in is supplied.",
    "Import it inside `try`, and fall back to torch's own operators on `ImportError`.",
    "supplied a stand-in",
)
STAND_IN = Rule(
    "stand-in",
    "substitute",
    "A name of a CUDA-only package is used. Its stand-in gives the same values, without the kernel's speed.",
    "Nothing needs to change for the results. See `cuda-package` for the import.",
    "computed by a stand-in",
)
PARTLY_SUPPLIED = Rule(
    "partly-supplied",
    "branch",
    "One of the script's imports of a CUDA-only package gets a stand-in, while another takes its fallback. On a GPU "
    "both would have the package, and the two parts may not work together.",
    "`--stand-in PACKAGE` supplies both.",
)


class Package(NamedTuple):
    """A stand-in's contents, as the import hook and the manual read them. Any name not in `modules` is refused."""

    modules: Mapping[str, Mapping[str, Any]]  # the names in each dotted module; "*" stands for every module
    way_round: str  # the advice that goes with a refusal
    refused: str = ""  # the well-known dotted names that are not supplied, for the manual
    limits: str = ""  # the arguments that are refused, and other differences, for the manual
    # What becomes of the names of a real package that imports, and would fail only when it is called.
    if_installed: Literal["replace", "replace for the script", "keep"] = "replace"
    refusal_type: type[UnsupportedError] = UnsupportedError  # for a package that has its own error for this


def built_in(package: str) -> Package:
    return importlib.import_module(f"torchferry.stand_ins.{PACKAGES[package]}").PACKAGE


def named(*objects: Any, **others: Any) -> dict[str, Any]:
    return {**{obj.__name__: obj for obj in objects}, **others}


def refusal(operator: str, what: str, way_round: str) -> UnsupportedError:
    """Record that `what` is not supported, and return the error to raise."""
    problem = f"{what} has no stand-in"
    return SESSION.log.refusal(CUDA_ONLY, operator, problem, f"{way_round} {TAKE_THE_OTHER_BRANCH}")


def refuse_arguments(operator: str, **is_used: object) -> None:
    """Refuse the first argument whose flag is true."""
    for argument, flag in is_used.items():
        if flag:
            raise refusal(operator, f"The argument {argument!r}", "Leave it at its default.")
