"""A job is a program with all of its child processes. These are the settings that they share."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torchferry._patch.children import JOB_VARIABLE
from torchferry.launch.journal import Journal

PRECISIONS = ("auto", "keep", "fp32", "bf16", "fp16")
LEGACY = ("auto", "on", "off")
FLOAT64 = ("keep", "narrow")
TENSOR_DEVICES = ("cuda", "real")


# The launcher builds one of these before the program starts, so this file imports nothing slow.
class Job(NamedTuple):
    journal: Journal
    owner: int  # the process that collects the journal
    visible_gpus: str | None = None  # CUDA_VISIBLE_DEVICES as the job found it
    device: str = "auto"
    precision: str = "auto"
    gpus: int | None = None
    memory: int | None = None  # in bytes
    tensor_device: str = "cuda"
    float64: str = "keep"
    strict: bool = False
    quiet: bool = False
    own: Sequence[str] = ()
    allow: Sequence[str] = ()
    legacy: str = "auto"
    stand_ins: Sequence[str] = ()
    report: str | None = None
    checking: bool = False
    steps: int | None = None
    is_fixing: bool = False  # the check is one of `--fix`'s, which need to know more
    is_rehearsal: bool = False  # it only watches, and repairs nothing
    is_estimating: bool = False
    ranks: int | None = None  # that an estimate is for, whatever the launcher is told
    announced: bool = False
    drafts: Sequence[Sequence[str]] = ()  # each file that `check --fix` would edit, with its draft

    @classmethod
    def create(cls, **settings: Any) -> Job:
        return cls(Journal.create(), os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), **settings)


def inherited(variables: Mapping[str, str] = os.environ) -> list[Job]:
    """Return the jobs that a process with these variables is started in, outermost first."""
    settings = map(json.loads, variables.get(JOB_VARIABLE, "").splitlines())
    return [Job(**{**fields, "journal": Journal(*fields["journal"])}) for fields in settings]


def as_variables(jobs: Sequence[Job]) -> dict[str, str]:
    return {JOB_VARIABLE: "\n".join(json.dumps(job._asdict()) for job in jobs)}
