"""Mends to calls that put a tensor or a module on CUDA."""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Iterator

from torchferry.check.editing import origins
from torchferry.check.editing.calls import argument, has_unpacking, is_plain, method_of, receiver_of
from torchferry.check.editing.mend import Mend
from torchferry.check.editing.menders.choosing import named_devices
from torchferry.check.editing.origins import Place
from torchferry.check.editing.project import Project
from torchferry.check.editing.source import Source
from torchferry.findings.records import Finding

TYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Long": "int64"}
TYPES |= {"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool"}
_TO_GPU = '''(value, *args, **kwargs):
    """As `value.cuda(...)`, on the device that this machine has."""
    return value.cuda(*args, **kwargs) if {type} == "cuda" else value.to({device})
'''


def cuda_device(project: Project, source: Source, call: ast.Call, finding: Finding) -> Iterator[list[Mend]]:
    if finding.operator == "Storage.cuda":
        keyword = next((each for each in source.around(call) if getattr(each, "arg", "") == "map_location"), None)
        if isinstance(keyword, ast.keyword):
            mend = Mend(project, source, keyword.value)
            yield [mend.only_if(keyword.value, mend.has_cuda, mend.device)]
    elif method_of(call) == "cuda":
        if finding.operator.endswith(".cuda"):
            yield from _moves(project, source, call)
    elif source.dotted(call.func) == "torch.set_default_tensor_type":
        yield from _default_type(project, source, call)
    elif typed := _typed(project, source, call):
        yield [typed]
    else:
        named = [each.value for each in call.keywords if each.arg and re.search("device|map_location", each.arg)]
        takes_one_first = method_of(call) == "to" or re.search("Generator|device|load", ast.unparse(call.func))
        yield from named_devices(project, source, named or (call.args if takes_one_first or finding.library else []))


def _moves(project: Project, source: Source, call: ast.Call) -> Iterator[list[Mend]]:
    index = argument(call, "device", 0)
    if index is None and not has_unpacking(call):
        if neighbour := _tensor_argument(source, call):
            mend = Mend(project, source, call)
            mend.must_reduce = "mixed-devices"
            yield [mend.rename_method(call, f"to({neighbour}.device{', ' * bool(call.keywords)}")]
        mend = Mend(project, source, call)
        yield [mend.rename_method(call, f"to({mend.device}{', ' * bool(call.keywords)}")]
        return
    mend = Mend(project, source, call)
    if isinstance(index, ast.Constant) and type(index.value) is int and len(call.args) + len(call.keywords) == 1:
        device = f'"cuda:{index.value}" if {mend.device_type} == "cuda" else {mend.device}'
        yield [mend.rename_method(call, "to(").replace(index, device)]
    elif index is not None and is_plain(index) and not has_unpacking(call) and _is_never_none(source, index):
        yield [mend.rename_method(call, "to(").only_if(index, f'{mend.device_type} == "cuda"', mend.device)]
    elif not ast.unparse(receiver_of(call)).startswith("super("):
        name = mend.helper("to_gpu", _TO_GPU.format(type=mend.device_type, device=mend.device))
        yield [mend.as_function(call, f"{name}(")]


def _is_never_none(source: Source, index: ast.expr) -> bool:
    """Return whether an index is surely given. `.cuda(None)` moves to the current GPU, and `.to(None)` to nowhere."""
    tests = (
        ast.unparse(each.test)
        for each in source.around(index)
        if isinstance(each, ast.If) and any(part in each.body for part in source.around(index))
    )
    return f"{ast.unparse(index)} is not None" in tests


def _tensor_argument(source: Source, call: ast.Call) -> str | None:
    """For a tensor made on the spot, return a parameter whose shape the function reads and that it never moves."""
    function, made = source.scope_of(call), receiver_of(call)
    while isinstance(made, ast.Call) and method_of(made) and not source.dotted(made.func):
        made = receiver_of(made)
    if not (isinstance(function, ast.FunctionDef) and source.dotted(getattr(made, "func", made)).startswith("torch.")):
        return None
    code = ast.unparse(function)
    names = (each.arg for each in function.args.args if re.search(rf"(?<![\w.]){each.arg}\.(shape|size\()", code))
    return next((name for name in names if not re.search(rf"\b{name}\.(cuda|cpu|to)\(", code)), None)


def cuda_type(source: Source, node: ast.AST) -> str | None:
    """Return `Float` for `torch.cuda.FloatTensor` or its name, and so on. None for anything else."""
    name = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else source.dotted(node)
    found = re.fullmatch(r"torch\.cuda\.(\w+)Tensor", name)
    return found[1] if found and found[1] in TYPES else None


def _only_type(project: Project, source: Source, node: ast.expr) -> str | None:
    """Return what `cuda_type` does, but also through variables that can hold nothing else."""
    return origins.only_kind(project, Place(source, node), cuda_type)


def _typed(project: Project, source: Source, call: ast.Call) -> Mend | None:
    mend = Mend(project, source, call)
    if method_of(call) == "type" and len(call.args) == 1 and not call.keywords:
        if kind := _only_type(project, source, call.args[0]):
            return mend.rename_method(call, "to(").replace(call.args[0], f"{mend.device}, {mend.torch}.{TYPES[kind]}")
    elif not call.keywords and (kind := _only_type(project, source, call.func)):
        return mend.replace(call.func, f"{mend.torch}.{kind}Tensor").then(call, f".to({mend.device})")
    return None


def _default_type(project: Project, source: Source, call: ast.Call) -> Iterator[list[Mend]]:
    """Add `set_default_device` for other devices. It passes `torch.Tensor(...)` by, so CUDA keeps the old call."""
    statement = source.statement_of(call)
    indent = source.indent_of(statement)
    is_float32 = len(call.args) == 1 and _only_type(project, source, call.args[0]) == "Float"
    if is_float32 and indent is not None and source.lines[call.lineno - 1].strip() == source.text_of(call):
        mend, end = Mend(project, source, call), source.end(call)
        mend.guard(call, f'{mend.device_type} == "cuda"')
        code = f"\n${{indent}}else:\n${{inner}}{mend.torch}.set_default_device({mend.device})"
        yield [mend.put(end, end, code, indent=indent, inner=indent + source.indent_step)]
        # On CUDA these moves do nothing, once the default has been set.
        moves, may_be_too_early = [], _runs_own_code_before(project, source, call)
        for place in _untyped_constructors(project):
            move = Mend(project, *place)
            move.is_unsafe = may_be_too_early
            moves.append(move.then(place.node, f".to({move.device})"))
        yield [mend, *moves]


def _untyped_constructors(project: Project) -> Iterator[Place]:
    """Yield the unmoved `torch.Tensor(...)` calls in functions, other than those that a loader's worker runs."""
    for source in project:
        for call in source.all(ast.Call):
            is_moved = getattr(source.parent(call), "attr", "") in ("to", "cuda", "cpu", "type_as")
            is_in_a_worker = getattr(source.scope_of(call), "name", "") in ("__getitem__", "__iter__")
            is_it = source.dotted(call.func) == "torch.Tensor" and not (call.keywords or is_moved or is_in_a_worker)
            if is_it and _is_in_a_function(source, call):
                yield Place(source, call)


def _is_in_a_function(source: Source, node: ast.AST) -> bool:
    return any(isinstance(each, ast.FunctionDef | ast.Lambda) for each in source.around(node))


def _runs_own_code_before(project: Project, source: Source, call: ast.Call) -> bool:
    """Whether a function of the project's may have run by the time of this call."""
    for each in project:
        for other in each.all(ast.Call):
            is_early = not _is_in_a_function(each, other) and (each is not source or other.lineno < call.lineno)
            package = each.dotted(other.func).partition(".")[0]
            is_a_librarys = package and not any(package in re.split(r"\W", own.path) for own in project)
            if is_early and not is_a_librarys and not hasattr(builtins, ast.unparse(other.func)):
                return True
    return _is_in_a_function(source, call)


def checkpoint(project: Project, source: Source, call: ast.Call, finding: Finding) -> Iterator[list[Mend]]:
    if source.dotted(call.func) not in ("torch.load", "torch.jit.load") or has_unpacking(call):
        return
    if location := argument(call, "map_location", 1):
        yield from named_devices(project, source, [location])
        return
    for is_for_the_cpu in (False, True):  # a generator's state must stay on the CPU
        mend = Mend(project, source, call)
        target = '"cpu"' if is_for_the_cpu else mend.device
        yield [mend.add_argument(call, f"map_location=None if {mend.has_cuda} else {target}")]
