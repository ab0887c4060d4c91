"""Making the edits one change: the device is chosen in one place, by the project's own option if it has one."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Iterator

from torchferry.check.editing import preamble
from torchferry.check.editing.calls import argument, method_of
from torchferry.check.editing.mend import Mend, styled
from torchferry.check.editing.names import DEVICE_NAME, is_the_choice
from torchferry.check.editing.project import Project
from torchferry.check.editing.source import Change, Source, changed

_MODULE = "default_device"
_HOLDERS = ast.FunctionDef | ast.Lambda | ast.Module


def steps(original: Project) -> list[Callable[[Project], Project]]:
    """Return the steps in their order. Each returns the project as it is where it has nothing to do."""

    def tidied(step: Callable[[Project], Project]) -> Callable[[Project], Project]:
        return lambda project: _without_leftovers(original, step(project))

    return [
        tidied(step)
        for step in (
            lambda project: project,
            _with_its_own_option,
            _with_one_choice,
            _following_the_option,
            _offering_mps,
        )
    ]


def _edited(project: Project, mends: list[Mend]) -> Project:
    return project.with_drafts(preamble.drafts_with(mends))


def _definition(source: Source) -> ast.Assign | None:
    """Return the statement with which an edit chose the device at a file's top."""
    assignments = (each for each in source.tree.body if isinstance(each, ast.Assign) and is_the_choice(each.value))
    return next((each for each in assignments if DEVICE_NAME.fullmatch(ast.unparse(each.targets[0]))), None)


def _uses(source: Source) -> list[ast.Name]:
    name = (definition := _definition(source)) and ast.unparse(definition.targets[0])
    return [node for node in source.all(ast.Name) if node.id == name and isinstance(node.ctx, ast.Load)]


def _deleted(source: Source, statement: ast.stmt) -> Change:
    """Return the change that removes a statement's lines, and one blank line if it stood between two."""
    first, after = statement.lineno, (statement.end_lineno or 0) + 1
    is_apart = (
        first > 1 and not source.lines[first - 2].strip() and not "".join(source.lines[after - 1 : after]).strip()
    )
    return Change(source.line_start(first - is_apart), source.line_start(after), "")


def _without_leftovers(original: Project, project: Project) -> Project:
    """Remove the flags, devices and imports that only the edits have left unused."""
    for source in (
        each for each in project if (old := original.sources.get(each.path)) and old.content != each.content
    ):
        old = original.sources[source.path]
        was_read = {node.id for node in old.all(ast.Name) if isinstance(node.ctx, ast.Load)}
        candidates: list[ast.stmt] = [*source.all(ast.Assign), *source.all(ast.Import)]
        for statement in candidates:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    is_ours = is_the_choice(value) or ast.unparse(value).endswith(" != 'cpu'")
                case ast.Import(names=[ast.alias(name=name, asname=None)]):
                    is_ours = name not in old.words and "." not in name
                case _:
                    continue
            has_its_lines = (
                source.indent_of(statement) is not None and len(getattr(source.parent(statement), "body", ())) > 1
            )
            if not (is_ours and has_its_lines and (name in was_read or name not in old.words)):
                continue
            is_read = any(node.id == name and isinstance(node.ctx, ast.Load) for node in source.all(ast.Name))
            is_shared = name in old.words and any(
                re.search(rf"(?<!torch)\.{name}\b|import .*(\b{name}\b|\*)", each.text)
                for each in project
                if each is not source and _stem(source) in each.text
            )
            if not (is_read or is_shared):
                draft = source.with_text(changed(source.text, [_deleted(source, statement)]))
                return _without_leftovers(original, project.with_drafts([draft]))
    return project


def _stem(source: Source) -> str:
    return os.path.splitext(os.path.basename(source.path))[0]


def _parsings(project: Project) -> Iterator[tuple[Source, ast.Assign, str]]:
    """Yield each statement that parses a command line with a `--device` option, and the name that holds the result."""
    options = (call for source in project for call in source.all(ast.Call) if method_of(call) == "add_argument")
    ours = [call for call in options if any(getattr(flag, "value", "") == "--device" for flag in call.args)]
    if not any(re.search("cuda|DEVICE", ast.unparse(argument(call, "default") or ast.Pass())) for call in ours):
        return
    for source in project:
        for statement in source.all(ast.Assign):
            if method_of(statement.value) == "parse_args" and isinstance(statement.targets[0], ast.Name):
                yield source, statement, statement.targets[0].id


def _sees(source: Source, node: ast.Name, name: str, parsings: list[ast.Assign]) -> bool:
    """Return whether the parsed options are at hand, under their name, where a node runs."""
    scopes = [each for each in source.around(node) if isinstance(each, _HOLDERS)]
    for scope in scopes:
        if any(each.arg == name for each in ast.walk(getattr(scope, "args", ast.Pass())) if isinstance(each, ast.arg)):
            return True
        if here := [each for each in parsings if source.parent(each) and source.scope_of(each) is scope]:
            is_guarded = source.parent(here[0]) is not scope and scope is not scopes[0]  # a spawned process lacks it
            return not is_guarded and (
                here[0].lineno < node.lineno or (scope is not scopes[0] and not _is_in_an_option(source, node))
            )
    return False


def _is_in_an_option(source: Source, node: ast.AST) -> bool:
    return any(method_of(each) == "add_argument" for each in source.around(node))


def _with_its_own_option(project: Project) -> Project:
    parsings, mends = list(_parsings(project)), []
    for source in project if parsings else ():
        name = parsings[0][2]
        for use in (each for each in _uses(source) if _sees(source, each, name, [found[1] for found in parsings])):
            holder = source.parent(use)
            if method_of(holder) == "to" or getattr(holder, "arg", "") in ("device", "map_location"):
                mends.append(Mend(project, source, use).replace(use, f"{name}.device"))
    project = _edited(project, mends)
    for source in project if parsings else ():
        if (
            len(uses := _uses(source)) == 1
            and _is_in_an_option(source, uses[0])
            and (definition := _definition(source))
        ):
            mend = Mend(project, source, uses[0]).loosely(uses[0], "$choice", choice=source.text_of(definition.value))
            project = _edited(project, [mend])
    return project


def _with_one_choice(project: Project) -> Project:
    """Replace the copies of the choice by one name: at the top of their file, or in a new module if they span files."""
    found = [(source, node) for source in project for node in source.all(ast.IfExp) if is_the_choice(node)]
    if len(found) < 2:
        return project
    extra = [(source, node) for source, node in found if source.parent(node) is not _definition(source)]
    mends = [Mend(project, source, node) for source, node in extra]
    project = _edited(project, [mend.replace(mend.node, mend.own_definition()) for mend in mends])
    definers = {source: definition for source in project if (definition := _definition(source))}
    if len(definers) < 2 or not (home := _home_of(project, list(definers))):
        return project
    path, module = home
    first, definition = next(iter(definers.items()))
    choice = re.sub(r"\b\w+(?=\.(cuda|backends)\.)", "torch", first.text_of(definition.value))
    imports = "import os\n\n" * ("os.environ" in choice) + "import torch\n"
    text = styled(first, f'"""The device that this project runs on."""\n\n{imports}\n', first.quote)
    drafts = [Source(path, f"{text}DEVICE = {choice}{first.newline}".encode())]
    for source, definition in definers.items():
        name = ast.unparse(definition.targets[0])
        line = f"from {module} import DEVICE" + f" as {name}" * (name != "DEVICE")
        drafts.append(
            source.with_text(changed(source.text, [Change(source.start(definition), source.end(definition), line)]))
        )
    return project.with_drafts(drafts)


def _home_of(project: Project, users: list[Source]) -> tuple[str, str] | None:
    """Return the path and the name of a new module that all of some files can import."""
    names = {source: project.facts.modules.get(source.path) or "__main__" for source in users}
    imported = [source for source, name in names.items() if name not in ("__main__", "__mp_main__")]
    if not imported:
        return None
    path, package = project.beside(min(imported, key=lambda source: source.path.count(os.sep)), _MODULE)
    is_free = not os.path.lexists(path) and os.access(os.path.dirname(path), os.W_OK)
    return (path, f"{package}.{_MODULE}".lstrip(".")) if is_free else None


def _following_the_option(project: Project) -> Project:
    """Make code that cannot see the parsed options follow `--device` too, by setting the device once it is parsed."""
    parsing = next(_parsings(project), None)
    if parsing is None or (indent := parsing[0].indent_of(parsing[1])) is None:
        return project
    script, statement, options = parsing
    users = {s: node for s in project for node in s.all(ast.ImportFrom) if (node.module or "").endswith(_MODULE)}
    definers = [source for source in project if any(not _is_in_an_option(source, use) for use in _uses(source))]
    if not users and definers and definers != [script]:
        return project
    mend, mends = Mend(project, script, statement), []
    value, after = f"{mend.torch}.device({options}.device).type", script.line_start((statement.end_lineno or 0) + 1)
    if users:
        package = (next(iter(users.values())).module or "").rpartition(".")[0]
        line = f"from {package} import {_MODULE}" if package else f"import {_MODULE}"
        mend.imports += [line] * (script not in users)
        mends.append(mend.put(after, after, f"${{indent}}{_MODULE}.DEVICE = {value}\n", indent=indent))
        for source, node in users.items():
            name = node.names[0].asname or "DEVICE"
            mends.append(Mend(project, source, node).replace(node, line))
            mends += [
                Mend(project, source, use).replace(use, f"{_MODULE}.DEVICE")
                for use in source.all(ast.Name)
                if use.id == name
            ]
    elif definers:
        name, scope = _uses(script)[0].id, script.scope_of(statement)
        mends.append(mend.put(after, after, f"${{indent}}{name} = {value}\n", indent=indent))
        if isinstance(scope, ast.FunctionDef):
            first = scope.body[ast.get_docstring(scope) is not None]
            top = script.line_start(first.lineno)
            mend.put(top, top, f"${{indent}}global {name}\n", indent=script.indent_of(first) or "")
    return _edited(project, mends)


def _offering_mps(project: Project) -> Project:
    """Add MPS to the choices of an option that an edit has made default to it."""
    mends = []
    for source in project:
        for call in (each for each in source.all(ast.Call) if method_of(each) == "add_argument"):
            offered = {ast.unparse(each): each for each in getattr(argument(call, "choices"), "elts", ())}
            default = ast.unparse(argument(call, "default") or ast.Pass())
            if "'cuda'" in offered and "'mps'" not in offered and re.search("'mps'|DEVICE", default):
                mends.append(Mend(project, source, call).wrap(offered["'cuda'"], "", ', "mps"'))
    return _edited(project, mends)


def without_demands(original: Project, project: Project) -> Project:
    """Remove each test for a GPU that an edit has widened to MPS, for a script that turns out to run on a CPU too."""
    drafts = []
    for source in (each for each in project if each.path in original.sources):
        guards: list[ast.Assert | ast.If] = [*source.all(ast.Assert), *source.all(ast.If)]
        widened = [
            each
            for each in guards
            if re.fullmatch(
                r"(not \()?\w+\.cuda\.is_available\(\) or \w+\.backends\.mps\.is_available\(\)\)?",
                ast.unparse(each.test),
            )
            and source.text_of(each.test) not in original.sources[source.path].text
            and source.indent_of(each) is not None
            and not getattr(each, "orelse", None)
            and len(getattr(source.parent(each), "body", ())) > 1
        ]
        drafts += (
            [source.with_text(changed(source.text, [_deleted(source, each) for each in widened]))] if widened else []
        )
    return project.with_drafts(drafts)
