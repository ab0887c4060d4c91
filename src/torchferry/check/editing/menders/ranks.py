"""Mends for scripts that give each process a GPU by its number."""

from __future__ import annotations

import ast
import importlib.resources
import os
from collections.abc import Iterator

from torchferry.check.editing import origins
from torchferry.check.editing.calls import argument, method_of
from torchferry.check.editing.mend import Mend, Stage
from torchferry.check.editing.origins import Place
from torchferry.check.editing.project import Project
from torchferry.check.editing.source import Source
from torchferry.findings.records import Finding

_BACKEND = "gloo_mps"
# Calls whose arguments name GPUs, and what each takes where there are none.
_GPU_ARGUMENTS = {
    "DataParallel": (("device_ids", 1), ("output_device", 2)),
    "DistributedDataParallel": (("device_ids", 1), ("output_device", 2)),
    "barrier": (("device_ids", None),),
    "init_process_group": (("device_id", None),),
}


def nccl(project: Project, source: Source, call: ast.Call, finding: Finding) -> Iterator[list[Mend]]:
    def is_nccl(source: Source, node: ast.expr) -> bool:
        return getattr(node, "value", None) == "nccl" or source.dotted(node).endswith("Backend.NCCL")

    backend = argument(call, "backend", 0)
    if backend is None or not source.dotted(call.func).startswith("torch.distributed"):
        yield from gpu_arguments(project, source, call, finding)
        return
    for places in (origins.matching(project, Place(source, backend), is_nccl), [Place(source, backend)]):
        if mends := [Mend(project, *place) for place in places]:
            yield [
                *(
                    mend.only_if(place.node, mend.has_cuda, _other_backend(mend))
                    for mend, place in zip(mends, places, strict=True)
                ),
                *_plain_batch_norm(project),
            ]
    yield from gpu_arguments(project, source, call, finding)


def gloo(project: Project, source: Source, call: ast.Call, finding: Finding) -> Iterator[list[Mend]]:
    """Mend a collective on MPS in a script that asks for gloo itself, at the place where it does."""
    yield from gpu_arguments(project, source, call, finding)
    places = [
        place
        for each in project
        for start in each.all(ast.Call)
        if each.dotted(start.func).endswith(".init_process_group") and (backend := argument(start, "backend", 0))
        for place in origins.matching(project, Place(each, backend), lambda _, node: ast.unparse(node) == "'gloo'")
    ]
    if places and not project.facts.ranks_keep_the_cpu:
        mends = [Mend(project, *place, Stage.STRAY) for place in dict.fromkeys(places)]  # nccl's edit goes first
        yield [
            *(mend.replace(mend.node, _other_backend(mend)) for mend in mends),
            *_plain_batch_norm(project, Stage.STRAY),
        ]


def _other_backend(mend: Mend) -> str:
    """Return code for the backend where there is no CUDA. MPS needs one of ours, which goes beside the mend's file."""
    if mend.project.facts.ranks_keep_the_cpu:
        return '"gloo"'
    path, package = mend.project.beside(mend.source, _BACKEND)
    if not os.path.lexists(path):
        mend.new_files.append(
            Source(path, importlib.resources.files(__package__).joinpath(f"{_BACKEND}.py").read_bytes())
        )
    if _BACKEND not in mend.source.imports:
        mend.imports.append(f"from {package} " * bool(package) + f"import {_BACKEND}")
    return f"{_BACKEND}.BACKEND"


def gpu_arguments(project: Project, source: Source, call: ast.Call, finding: Finding) -> Iterator[list[Mend]]:
    mend = Mend(project, source, call)
    for name, position in _GPU_ARGUMENTS.get(source.dotted(call.func).rpartition(".")[2], ()):
        if (value := argument(call, name, position)) and not origins.is_guarded(source, getattr(value, "body", value)):
            mend.only_if(value, mend.has_cuda, "None")
    yield from [[mend]] * bool(mend.changes)


def numbered_device(project: Project, source: Source, call: ast.Call, finding: Finding) -> Iterator[list[Mend]]:
    """Mend a device that is given as a number, which means a GPU. A Mac takes it for MPS, and a CPU refuses it."""
    yield from gpu_arguments(project, source, call, finding)
    number = argument(call, "device", 0 if method_of(call) == "to" else None)
    if number is None or isinstance(getattr(number, "value", None), str) or isinstance(number, ast.IfExp):
        return
    is_made_here = isinstance(number, ast.Call) and source.dotted(number.func) == "torch.device"
    made = origins.matching(
        project, Place(source, number), lambda each, node: each.dotted(getattr(node, "func", node)) == "torch.device"
    )
    for place in [] if is_made_here else made[:1]:
        mend = Mend(project, *place)
        yield [mend.only_if(place.node, f'{mend.device_type} == "cuda"', f"{mend.torch}.device({mend.device_type})")]
    mend = Mend(project, source, call)
    yield [mend.only_if(number, f'{mend.device_type} == "cuda"', mend.device)]


def gpu_count(project: Project, source: Source, call: ast.Call, finding: Finding) -> Iterator[list[Mend]]:
    if source.dotted(call.func) == finding.operator:
        yield [Mend(project, source, call, Stage.DEMAND).wrap(call, "max(", ", 1)")]


def _plain_batch_norm(project: Project, stage: Stage = Stage.CALL) -> list[Mend]:
    """Keep plain batch norm where there is no CUDA, which alone has kernels for the synchronised one."""
    mends = []
    for each in project:
        for conversion in each.all(ast.Call):
            is_it = method_of(conversion) == "convert_sync_batchnorm" and not origins.is_guarded(each, conversion)
            if is_it and conversion.args and not isinstance(each.parent(conversion), ast.Expr):
                mend = Mend(project, each, conversion, stage)
                mends.append(mend.only_if(conversion, mend.has_cuda, "$model", model=each.text_of(conversion.args[0])))
    return mends
