"""Mends to calls and options that only CUDA has."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from torchferry.check.editing.calls import argument, has_unpacking, is_plain, method_of, receiver_of
from torchferry.check.editing.mend import Mend, Need, Stage
from torchferry.check.editing.menders.choosing import named_devices
from torchferry.check.editing.project import Project
from torchferry.check.editing.source import Source
from torchferry.findings.records import Finding

# Before this, torch's scaler fails on MPS, and float16 without one loses small gradients.
_SCALES_ON_MPS = (2, 8)
_WITHOUT_CUDA = {"get_device_capability": "(0, 0)", "is_bf16_supported": "False", "utilization": "0"}
_WITHOUT_CUDA |= {"memory_summary": '""', "get_arch_list": "[]"}
_PINNED = '''(tensor):
    """Pinned memory serves only CUDA."""
    return tensor.pin_memory() if torch.cuda.is_available() else tensor
'''


def cuda_call(project: Project, source: Source, call: ast.Call, finding: Finding) -> Iterator[list[Mend]]:
    if source.dotted(call.func) != finding.operator:
        return
    mend, name, holder = Mend(project, source, call), finding.operator.rpartition(".")[2], source.parent(call)
    if name == "synchronize" and not (call.args or call.keywords) and project.has_torch(2, 4):
        yield [mend.replace(call.func, f"{mend.torch}.get_device_module({mend.device}).synchronize")]
    elif isinstance(holder, ast.Expr):
        yield [mend.guard(call, mend.has_cuda)]
    elif isinstance(holder, ast.withitem) and name in ("device", "range"):
        yield [mend.only_if(call, mend.has_cuda, f"{mend.module('contextlib')}.nullcontext()")]
    elif name in ("get_device_name", "current_device"):
        yield [mend.only_if(call, mend.has_cuda, mend.device_type)]
    elif name in _WITHOUT_CUDA or re.fullmatch(r"(max_)?memory_(allocated|reserved|cached)", name):
        yield [mend.only_if(call, mend.has_cuda, _WITHOUT_CUDA.get(name, "0"))]


def mixed_precision(project: Project, source: Source, call: ast.Call, finding: Finding) -> Iterator[list[Mend]]:
    """Give autocast or a scaler the chosen device. It stays off on the CPU, where CUDA's switches itself off."""
    found = re.fullmatch(
        r"torch(\.cuda)?(\.amp)?(\.\w+_(mode|scaler))?\.(autocast|GradScaler)", source.dotted(call.func)
    )
    if not found or found[5] not in finding.operator or has_unpacking(call) or not project.has_torch(*_SCALES_ON_MPS):
        return
    mend, is_old, is_autocast = Mend(project, source, call), bool(found[1]), found[5] == "autocast"
    mend.needs = {Need.SCALER, Need.DEVICE} if is_autocast else {Need.DEVICE}
    enabled = argument(call, "enabled", (0 if is_old else 2) if is_autocast else (4 if is_old else 5))
    device = None if is_old else argument(call, "device_type" if is_autocast else "device", 0)
    if device is not None and not isinstance(device, ast.Constant):
        for mends in named_devices(project, source, [device]):
            for each in mends:
                each.stage = Stage.CALL  # the type is often worked out from the device, whose edit cures both
            yield mends
        return
    is_on = f'{mend.device_type} != "cpu"'
    if device is not None:
        mend.replace(device, mend.device_type)
    else:
        name = f"{mend.torch}.autocast" if is_autocast else f"{mend.torch}.amp.GradScaler"
        first = mend.device_type + ", " * bool(call.args or call.keywords)
        mend.put(source.start(call), source.text.index("(", source.end(call.func)) + 1, f"{name}({first}")
    if is_old and is_autocast:  # the new one takes its arguments in another order
        for name, value in zip(("enabled", "dtype", "cache_enabled"), call.args, strict=False):
            if _is_in_brackets(source, call, value):
                return
            mend.put(source.start(value), source.start(value), f"{name}=")
    if enabled is None:
        has_none = device is None and not (call.args or call.keywords)
        mend.add_argument(call, ", " * has_none + f"enabled={is_on}")
    elif getattr(enabled, "value", None) is True:
        mend.replace(enabled, is_on)
    elif getattr(enabled, "value", None) is not False:
        is_loose = isinstance(enabled, ast.IfExp | ast.BoolOp | ast.NamedExpr)
        mend.wrap(enabled, "(" * is_loose, ")" * is_loose + f" and {is_on}")
    yield [mend]


def _is_in_brackets(source: Source, call: ast.Call, value: ast.expr) -> bool:
    return source.text[source.end(call.func) : source.start(value)].count("(") > 1


def gpu_option(project: Project, source: Source, call: ast.Call, finding: Finding) -> Iterator[list[Mend]]:
    """Mend pinned memory, a non-blocking copy or an optimizer's CUDA flag, so that it depends on the device."""
    mend = Mend(project, source, call)
    if finding.operator == "Tensor.pin_memory":
        if method_of(call) == "pin_memory" and is_plain(tensor := receiver_of(call)):
            yield [mend.only_if(call, mend.has_cuda, "$tensor", tensor=source.text_of(tensor))]
        elif method_of(call) == "pin_memory" and not (call.args or call.keywords):
            yield [mend.as_function(call, f"{mend.helper('pinned', _PINNED)}(")]
        return
    named = re.search(r"(\w+)=True", finding.operator)
    name = named[1] if named else "pin_memory"
    if (value := argument(call, name)) is None or getattr(value, "value", None) is False:
        return
    # The CPU has kernels for these two, which round differently from the plain one.
    test = f'{mend.device_type} != "mps"' if name in ("fused", "foreach") else mend.has_cuda
    yield [mend.replace(value, test) if getattr(value, "value", None) is True else mend.only_if(value, test, "False")]
