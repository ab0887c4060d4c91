"""The old style, `if cuda: x = x.cuda()`, which leaves a Mac's GPU idle. A flag and all it guards change at once."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torchferry.check import cuda_lines
from torchferry.check.editing import origins
from torchferry.check.editing.calls import is_plain, method_of
from torchferry.check.editing.mend import Mend, Stage
from torchferry.check.editing.menders import cuda_calls, placing
from torchferry.check.editing.origins import Place
from torchferry.check.editing.project import Project
from torchferry.check.editing.source import Source
from torchferry.findings.records import Finding
from torchferry.launch.checking import choices


class Guard(NamedTuple):
    """An `if` whose test comes from asking for CUDA."""

    source: Source
    node: ast.If | ast.IfExp
    taken: list[ast.AST]  # the branch that CUDA takes
    questions: list[Place]
    has_wishes: bool  # something else may turn it off, such as `--no-cuda`
    kind: str | None  # `Float` for `torch.cuda.FloatTensor if cuda else ...`, and so on
    uses: list[Place]  # the calls that make a tensor of that type, and do not move it

    @property
    def moves(self) -> bool:
        """Whether it puts something on the GPU, and neither it nor an `if` beside it does so for other devices."""
        if self.kind:
            return bool(self.uses)
        parts = [part for each in self.taken for part in ast.walk(each)]
        if not any(method_of(part) == "cuda" or placing.cuda_type(self.source, part) for part in parts):
            return False
        branches = [each for each in ast.iter_child_nodes(self.node) if each not in (self.node.test, *self.taken)]
        if any(re.search(r"\.to\((?!'cpu')|DEVICE|'mps", ast.unparse(each)) for each in branches):
            return False
        holder = self.source.parent(self.node) or self.node
        tests = (getattr(each, "test", None) for each in (holder, *ast.iter_child_nodes(holder), *branches))
        return not any(re.search(r"(?i)(?<![a-z])mps", ast.unparse(test)) for test in tests if test)


def guards_in(project: Project) -> list[Guard]:
    found = []
    for source in (each for each in project if "cuda" in each.text):
        nodes: list[ast.If | ast.IfExp] = [*source.all(ast.If), *source.all(ast.IfExp)]
        for node in (each for each in nodes if "cuda" in source.text_of(each)):
            test, taken = node.test, node.body
            if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
                test, taken = test.operand, node.orelse
            places = origins.of(project, Place(source, test))
            if questions := [place for place in places if choices.asks_for_cuda(place.node)]:
                wishes = (isinstance(place.node, ast.BoolOp) or _is_an_option(place) for place in places)
                branch: list[ast.AST] = [*taken] if isinstance(taken, list) else [taken]
                kind = None if isinstance(taken, list) else placing.cuda_type(source, taken)
                uses = list(_uses_of(project, node)) if kind else []
                found.append(Guard(source, node, branch, questions, any(wishes), kind, uses))
    return found


def _uses_of(project: Project, choice: ast.If | ast.IfExp) -> Iterator[Place]:
    """Yield the calls that are given a choice of tensor type, and never any other type."""
    own = {*ast.walk(choice)}
    for source in project:
        for call in source.all(ast.Call):
            if getattr(source.parent(call), "attr", "") in ("to", "cpu") or isinstance(
                named := _type_in(call), ast.Call
            ):
                continue
            values = [node for _, node in origins.of(project, Place(source, named))]
            if choice in values and all(node in own or _only_hands_on(node) for node in values):
                yield Place(source, call)


def _type_in(call: ast.Call) -> ast.expr:
    return call.args[0] if method_of(call) == "type" and len(call.args) == 1 and not call.keywords else call.func


def _only_hands_on(node: ast.expr) -> bool:
    """Return whether a value is a variable, which has origins of its own, or the None that one starts as."""
    is_a_type = isinstance(node, ast.Attribute) and ast.unparse(node).startswith("torch.")
    return (isinstance(node, ast.Name | ast.Attribute) and not is_a_type) or ast.unparse(node) == "None"


def exported_by(source: Source) -> set[str]:
    """Return the names at a file's top that hold a flag or a choice of tensor type, which other files may import."""
    settings = (each for each in source.all(ast.Assign) if source.scope_of(each) is source.tree)
    return {
        ast.unparse(each.targets[0])
        for each in settings
        if re.search(r"cuda\.(is_available|\w+Tensor)", source.text_of(each.value))
    }


def _is_an_option(place: Place) -> bool:
    return isinstance(place.node, ast.Attribute | ast.Subscript)


def is_at(question: Place, project: Project, finding: Finding) -> bool:
    source, node = question
    line = source.located(finding).line if project.source_of(finding.file) is source else 0
    return node.lineno <= line <= (node.end_lineno or 0)


def idle_flag(project: Project, source: Source, finding: Finding) -> Iterator[list[Mend]]:
    """Mend every guarded move of the project at once, since a model on MPS fails on a batch that was left behind."""
    moving = [guard for guard in project.once(guards_in) if guard.moves]
    if not any(is_at(question, project, finding) for guard in moving for question in guard.questions):
        return
    unwrapped = {guard.node: mend for guard in moving if (mend := _unwrapped(project, guard))}
    staying = (guard for guard in moving if not guard.kind and guard.node not in unwrapped)
    widened = dict.fromkeys(question for guard in staying for question in guard.questions)
    mends: list[Mend] = []
    for guard in project.once(guards_in):
        is_widened = not widened.keys().isdisjoint(guard.questions)
        if guard.kind:
            mends += _typed(project, guard, guard.kind, is_widened)
        elif guard.moves or is_widened:
            mends += [*_of_the_branch(project, guard, finding), *filter(None, [unwrapped.get(guard.node)])]
    for asker, question in widened:
        holder = asker.parent(question)
        whole = holder if isinstance(holder, ast.IfExp) and origins.is_its_test(holder) else question
        mend = Mend(project, asker, whole)
        is_loose = isinstance(asker.parent(whole), ast.BoolOp | ast.If)
        mends.append((mend.replace if is_loose else mend.loosely)(whole, f'{mend.device_type} != "cpu"'))
    for mend in mends:
        mend.stage = Stage.FLAG
    yield from [mends] * bool(mends)


def _of_the_branch(project: Project, guard: Guard, sample: Finding) -> Iterator[Mend]:
    """Mend each of a branch's CUDA calls. Once the flag is true on a Mac, even one that did not run would fail."""
    source = guard.source
    for use in (use for part in guard.taken for use in cuda_lines.uses_in(part) if not use.guard):
        finding = replace(sample, operator=use.operator, library="")
        if isinstance(use.node, ast.Call) and use.fails_here:
            mender = placing.cuda_device if use.operator.startswith("Tensor.") else cuda_calls.cuda_call
            yield from next(
                (each for each in mender(project, source, use.node, finding) if not each[0].must_reduce), []
            )


def _unwrapped(project: Project, guard: Guard) -> Mend | None:
    """Return a mend that drops an `if` of nothing but moves, each of which now does nothing on a CPU."""
    source, node = guard.source, guard.node
    if (
        guard.has_wishes
        or not isinstance(node, ast.If)
        or node.orelse
        or not source.lines[node.lineno - 1].lstrip().startswith("if")
    ):
        return None
    outer, inner = source.indent_of(node), source.indent_of(node.body[0])
    are_moves = all(
        method_of(getattr(each, "value", None)) == "cuda" and each.lineno == each.end_lineno for each in node.body
    )
    if (
        outer is None
        or inner is None
        or not are_moves
        or "#" in source.lines[node.lineno - 1]
        or node.test.end_lineno != node.lineno
    ):
        return None
    mend = Mend(project, source, node).put(source.line_start(node.lineno), source.line_start(node.lineno + 1), "")
    for line in range(node.lineno + 1, (node.end_lineno or 0) + 1):
        if source.lines[line - 1].startswith(inner):
            mend.put(source.line_start(line) + len(outer), source.line_start(line) + len(inner), "")
    return mend


def _typed(project: Project, guard: Guard, kind: str, is_widened: bool) -> Iterator[Mend]:
    """Move what `Tensor = torch.cuda.FloatTensor if cuda else ...` makes. The type stays, for uses that are missed."""
    test = guard.node.test
    flag = test.operand if isinstance(test, ast.UnaryOp) else test
    if is_widened:
        mend = Mend(project, guard.source, flag)
        needs_brackets = flag is not test or not is_plain(flag)
        code = f'{"$flag and " * guard.has_wishes}{mend.device_type} == "cuda"'
        text = f"({guard.source.text_of(flag)})" if isinstance(flag, ast.BoolOp) else guard.source.text_of(flag)
        yield mend.replace(flag, f"({code})" if needs_brackets else code, flag=text)
    for source, call in guard.uses:
        assert isinstance(call, ast.Call)
        if guard.has_wishes and not _sees(guard, flag, source, call):
            continue
        mend, kept = Mend(project, source, call), {"flag": guard.source.text_of(flag)}
        device = f'{mend.device} if $flag else "cpu"' if guard.has_wishes else mend.device
        if (named := _type_in(call)) is call.func:
            yield mend.then(call, f".to({device})", **kept)
        else:
            yield mend.rename_method(call, "to(").replace(
                named, f"{device}, {mend.torch}.{placing.TYPES[kind]}", **kept
            )


def _sees(guard: Guard, flag: ast.expr, source: Source, call: ast.Call) -> bool:
    """Return whether a guard's flag means the same at a call."""
    if ast.unparse(flag).startswith("self.") and is_plain(flag):
        return ast.unparse(_type_in(call)).startswith("self.")
    if source is not guard.source:
        return False
    scopes = list(itertools.takewhile(lambda each: each is not source.scope_of(guard.node), source.around(call)))
    names = {node.id for node in ast.walk(flag) if isinstance(node, ast.Name)}
    functions = (each for each in scopes if isinstance(each, ast.FunctionDef | ast.Lambda))
    bound = (node for each in functions for node in ast.walk(each) if not isinstance(getattr(node, "ctx", 0), ast.Load))
    is_hidden = any(
        getattr(node, "id", getattr(node, "arg", None)) in names for node in bound if not isinstance(node, ast.keyword)
    )
    return source.tree not in scopes and not is_hidden
