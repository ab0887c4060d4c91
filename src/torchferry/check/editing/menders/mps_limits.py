"""Mends for what MPS lacks: float64 and some operators. Other devices compute as before."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchferry.check.editing import origins
from torchferry.check.editing.calls import argument, has_unpacking, is_plain, method_of, receiver_of
from torchferry.check.editing.mend import Mend
from torchferry.check.editing.project import Project
from torchferry.check.editing.source import Source
from torchferry.findings.records import Finding

_NARROWER = {"torch.float64": "float32", "torch.double": "float32", "torch.complex128": "complex64"}
_NARROWER |= {"torch.cdouble": "complex64"}
_NARROWED = '''(tensor, device):
    """MPS has no float64. Other types and other devices are left alone."""
    return tensor.float() if tensor.dtype == torch.float64 and str(device).startswith("mps") else tensor
'''
_NARROWED_MODULE = '''(module, device):
    """MPS has no float64, so such parameters and buffers become float32 there."""
    if str(device).startswith("mps"):
        module._apply(lambda tensor: tensor.float() if tensor.dtype == torch.float64 else tensor)
    return module
'''
_WIDEST = '''(tensor):
    """In float64, or in float32 on MPS, which has nothing wider."""
    return tensor.float() if tensor.is_mps else tensor.double()
'''
_THROUGH_CPU = '''(function, *args, **kwargs):
    """Call, on the CPU, an operator that MPS lacks. Other devices call it directly."""
    moved = []

    def move(value, old, new):
        if isinstance(value, (list, tuple)):
            return type(value)([move(each, old, new) for each in value])
        if torch.is_tensor(value) and value.device.type == old:
            moved.append(value)
            return value.to(new)
        return value

    result = function(*move(args, "mps", "cpu"), **{name: move(each, "mps", "cpu") for name, each in kwargs.items()})
    return move(result, "cpu", "mps") if moved else result
'''


def float64(project: Project, source: Source, call: ast.Call, finding: Finding) -> Iterator[list[Mend]]:
    name = finding.operator.rpartition(".")[2]
    if name not in (method_of(call), getattr(call.func, "id", None)) or has_unpacking(call):
        return
    given = [*call.args, *(each.value for each in call.keywords)]
    wide = next((each for each in given if _narrower(project, source, each)), None)
    after = _call_after(source, call)
    if name == "double" or wide:
        is_only_a_cast = name in ("double", "to", "type") and len(given) == (wide is not None)
        if is_only_a_cast and after and method_of(after) == "cpu" and not (after.args or after.keywords):
            yield [_before(Mend(project, source, call), call, after)]
        others = [each for each in call.args if each is not wide and name == "to"]
        yield from _narrow_type(project, source, call, wide, argument(call, "device") or next(iter(others), None))
    elif name in ("to", "cuda") and after and _is_narrowing(source, after):
        yield [_before(Mend(project, source, call), call, after)]
    elif name == "to" and (device := argument(call, "device", 0)) and is_plain(device):
        yield from _narrow_value(project, source, call, device)
    elif source.dotted(call.func) in ("torch.tensor", "torch.as_tensor"):
        yield from _narrow_data(project, source, call)


def _narrower(project: Project, source: Source, node: ast.expr) -> str | None:
    """Return the type that MPS has for a 64-bit one, which may be written out or be all that a variable can hold."""
    return origins.only_kind(
        project, origins.Place(source, node), lambda each, value: _NARROWER.get(each.dotted(value))
    )


def float64_copy(project: Project, source: Source, call: ast.Call, finding: Finding) -> Iterator[list[Mend]]:
    """Move the tensor to the CPU before it is converted, since the result is on the CPU in any case."""
    mend, method = Mend(project, source, call), method_of(call)
    if method in ("type", "to", "type_as"):
        yield [mend.rename_method(call, f"cpu().{method}(")]
    elif method == "copy_" and call.args:
        yield [mend.then(call.args[0], ".cpu()")]


def _call_after(source: Source, call: ast.Call) -> ast.Call | None:
    """Return the next call in a chain of methods, passing over `detach`."""
    attribute = source.parent(call)
    after = source.parent(attribute) if isinstance(attribute, ast.Attribute) else None
    if not (isinstance(after, ast.Call) and after.func is attribute):
        return None
    return _call_after(source, after) if method_of(after) == "detach" else after


def _is_narrowing(source: Source, call: ast.Call) -> bool:
    is_a_cast = method_of(call) in ("to", "type") and len(call.args) == 1 and not call.keywords
    return method_of(call) == "float" or (is_a_cast and source.dotted(call.args[0]) in ("torch.float32", "torch.float"))


def _before(mend: Mend, first: ast.Call, second: ast.Call) -> Mend:
    """Move the second method in front of the first."""
    source = mend.source
    here, start = (source.text.rindex(".", 0, source.end(each.func)) for each in (first, second))
    moved = source.text[start : source.end(second)]
    previous = source.end(receiver_of(second))
    start = previous if source.text[previous:start].isspace() else start  # it had a line of its own
    return mend.put(here, here, "$moved", moved=moved).put(start, source.end(second), "")


def _narrow_type(
    project: Project, source: Source, call: ast.Call, wide: ast.expr | None, device: ast.expr | None
) -> Iterator[list[Mend]]:
    """Yield mends that narrow a type: `wide` as written, or None for `.double()`. `device` is where it moves to."""

    def put(mend: Mend, test: str | None) -> Mend:
        narrow = f"{mend.torch}.{_narrower(project, source, wide) if wide else 'float32'}"
        if wide:
            return mend.wrap(wide, f"{narrow} if $test else ", "", test=test) if test else mend.replace(wide, narrow)
        choice = f"to({narrow} if $test else {mend.torch}.float64"
        return mend.rename_method(call, choice if test else "float(", test=test or "")

    yield [put(Mend(project, source, call), None).unsafe()]
    is_a_method = method_of(call) and not source.dotted(call.func)
    tensors = [receiver_of(call)] if is_a_method else call.args[:1]
    mps = f"{source.quote}mps{source.quote}"
    if device and is_plain(device):
        mend = Mend(project, source, call)
        yield [put(mend, mend.is_mps(device))]
    elif not device and tensors and (tensor := _first_plain(tensors[0], source)):
        yield [put(Mend(project, source, call), f"{ast.unparse(tensor)}.is_mps")]
    elif is_a_method and len(call.args) + len(call.keywords) == (wide is not None):
        mend = Mend(project, source, call)
        if not wide or _narrower(project, source, wide) == "float32":
            yield [mend.as_function(call, f"{mend.helper('widest', _WIDEST)}(", keeps_arguments=False)]
    mend = Mend(project, source, call)
    yield [put(mend, f"{mend.device_type} == {mps}").unsafe()]  # a Mac's CPU tensors would be narrowed too


def _first_plain(node: ast.expr, source: Source) -> ast.expr | None:
    """Return the variable that a chain of methods starts from, if none of them can move it."""
    while isinstance(node, ast.Call) and method_of(node) not in ("", "to", "cuda", "cpu", "type", "type_as"):
        node = receiver_of(node)
    return node if is_plain(node) and not isinstance(node, ast.Constant) and not source.dotted(node) else None


def _narrow_value(project: Project, source: Source, call: ast.Call, device: ast.expr) -> Iterator[list[Mend]]:
    """Yield mends that narrow a value before `.to(device)`."""
    # One line may move tensors of several types, so only what it makes on the spot is narrowed without a test.
    value = receiver_of(call)
    is_in_a_loop = any(isinstance(each, ast.comprehension) for each in ast.walk(source.statement_of(call)))
    if method_of(value) == "double" and isinstance(value, ast.Call):
        yield from _narrow_type(project, source, value, None, device)
    elif isinstance(value, ast.Call) and source.dotted(value.func).startswith("torch.") and not is_in_a_loop:
        yield [Mend(project, source, call).then(value, ".float()").unsafe()]
    for name, code in (("narrowed", _NARROWED), ("narrowed_module", _NARROWED_MODULE)):
        mend = Mend(project, source, call)
        yield [mend.wrap(value, f"{mend.helper(name, code)}(", ", $device)", device=source.text_of(device))]


def _narrow_data(project: Project, source: Source, call: ast.Call) -> Iterator[list[Mend]]:
    device, data = argument(call, "device"), argument(call, "data", 0)
    if device and data and is_plain(device) and not argument(call, "dtype", 1):
        mend = Mend(project, source, call)
        yield [mend.add_argument(call, f"dtype={mend.torch}.float32").unsafe()]
        if not argument(call, "requires_grad"):
            mend = Mend(project, source, call)
            name, kept = mend.helper("narrowed", _NARROWED), source.text_of(device)
            mend.wrap(call, f"{name}(", ", $device).to($device)", device=kept)
            if mend.drop_keyword(call, "device"):
                yield [mend]


def through_the_cpu(project: Project, source: Source, call: ast.Call, finding: Finding) -> Iterator[list[Mend]]:
    """Yield mends that make a call on the CPU, unless it writes to an argument, which would then be a copy."""
    name, imported = method_of(call) or getattr(call.func, "id", ""), source.dotted(call.func)
    writes = name.endswith("_") or argument(call, "out") or argument(call, "inplace")
    is_torchs = imported.startswith(("torch.", "torchvision.ops")) and not name[:1].isupper()
    is_a_method = not imported and method_of(call) and name.strip("_") in finding.operator
    is_a_layer = not (imported or is_a_method or finding.library)
    if writes or not (is_torchs or is_a_method or is_a_layer):
        return
    if not finding.column and not any(word in finding.operator for word in name.lower().split("_") if word):
        return  # the line's other calls are not it
    if len(call.args) == 1 and isinstance(call.args[0], ast.GeneratorExp):
        return
    if is_a_method:
        mend = Mend(project, source, call)
        yield [mend.as_function(call, f"{mend.helper('through_cpu', _THROUGH_CPU)}({mend.torch}.Tensor.{name}, ")]
    if call.args or call.keywords:
        mend = Mend(project, source, call)
        start, bracket = source.start(call), source.text.index("(", source.end(call.func))
        yield [mend.put(start, start, f"{mend.helper('through_cpu', _THROUGH_CPU)}(").put(bracket, bracket + 1, ", ")]


def to_numpy(project: Project, source: Source, call: ast.Call, finding: Finding) -> Iterator[list[Mend]]:
    mend = Mend(project, source, call)
    if method_of(call) == "numpy" and method_of(receiver_of(call)) != "cpu":
        yield [mend.rename_method(call, "cpu().numpy(")]
    elif source.dotted(call.func) in ("numpy.array", "numpy.asarray"):
        match call.args:
            case [ast.Name() | ast.Attribute() | ast.Call() | ast.Subscript() as tensor, *_]:
                yield [mend.then(tensor, ".cpu()")]
