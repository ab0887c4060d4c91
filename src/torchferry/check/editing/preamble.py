"""What a file's mends need at its top: imports, the device and helpers. Imports that they made needless go."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Sequence

from torchferry.check.editing.mend import Mend, styled
from torchferry.check.editing.source import Change, Source, changed, parse


def changes_by_file(mends: Sequence[Mend]) -> dict[Source, list[Change]]:
    sources = dict.fromkeys(mend.source for mend in mends)
    return {source: _changes_for(source, [mend for mend in mends if mend.source is source]) for source in sources}


def drafts_with(mends: Sequence[Mend]) -> list[Source]:
    """Return the files that some mends add or edit. Raise SyntaxError or ValueError if one cannot be written."""
    edited = (source.with_text(changed(source.text, changes)) for source, changes in changes_by_file(mends).items())
    return [*(source for mend in mends for source in mend.new_files), *edited]


def _changes_for(source: Source, mends: Sequence[Mend]) -> list[Change]:
    own = list(dict.fromkeys(change for mend in mends for change in mend.changes))
    return [*_additions(source, mends), *own, *_needless_imports(source, own)]


def _additions(source: Source, mends: Sequence[Mend]) -> list[Change]:
    imports = "".join(f"{line}\n" for line in sorted({line for mend in mends for line in mend.imports}))
    definitions = sorted({code for mend in mends for code in mend.definitions})
    if not (imports or definitions):
        return []
    first_use = min(mend.node.lineno for mend in mends if mend.imports or mend.definitions)
    line = _after_the_imports(source, first_use)
    code = "".join("\n" * (1 + each.startswith("def ")) + each for each in definitions)
    blank = len(list(itertools.takewhile(lambda text: not text.strip(), source.lines[line - 1 :])))
    wanted = 1 + definitions[-1].startswith("def ") if definitions else 0
    body = [each for each in source.tree.body if each.lineno < line]
    last = next((each for each in body[::-1] if not _is_a_choice(each)), None)
    starts = source.line_start((last.end_lineno or 0) + 1 if last else line), source.line_start(line)
    codes = imports, code + "\n" * (wanted - blank)
    return [Change(at, at, styled(source, new, source.quote)) for at, new in zip(starts, codes, strict=True) if new]


def _after_the_imports(source: Source, first_use: int) -> int:
    """Return the line after torch's import and those that follow it. Settings above may have to precede it."""
    body = [statement for statement in source.tree.body if (statement.end_lineno or 0) < first_use]
    positions = [n for n, each in enumerate(body) if isinstance(each, ast.Import | ast.ImportFrom)]
    of_torch = [n for n in positions if _binds_torch(body[n])]
    last = next(iter(of_torch + positions[-1:]), -1 + (ast.get_docstring(source.tree) is not None))
    while last + 1 < len(body) and _belongs_with_the_imports(body[last + 1], last < max(positions, default=0)):
        last += 1
    if last >= 0 and body:
        return (body[last].end_lineno or 0) + 1
    first = source.tree.body[0]
    return min(each.lineno for each in [first, *getattr(first, "decorator_list", [])])


def _binds_torch(statement: ast.stmt) -> bool:
    names = statement.names if isinstance(statement, ast.Import) else []
    return any(each.name == "torch" or (each.name.startswith("torch.") and not each.asname) for each in names)


def _is_a_choice(statement: ast.stmt) -> bool:
    """Return whether a statement chooses the device. That stays below the imports, and above the helpers."""
    return isinstance(statement, ast.Assign) and "backends.mps.is_available" in ast.unparse(statement)


def _belongs_with_the_imports(statement: ast.stmt, more_follow: bool) -> bool:
    if isinstance(statement, ast.Import | ast.ImportFrom) or _is_a_choice(statement):
        return True
    is_a_guarded_import = isinstance(statement, ast.Try) and isinstance(statement.body[0], ast.Import | ast.ImportFrom)
    return is_a_guarded_import or (more_follow and "sys.path" in ast.unparse(statement).partition("(")[0])


def _needless_imports(source: Source, changes: list[Change]) -> list[Change]:
    if source.path.endswith("__init__.py"):
        return []  # other files may import the names from here
    if not any(name.startswith("torch.cuda.") for name in source.imports.values()):
        return []
    still_used = {node.id for node in ast.walk(parse(changed(source.text, changes))) if isinstance(node, ast.Name)}
    gone = {node.id for node in source.all(ast.Name)} - still_used
    removals = []
    for statement in source.tree.body:
        if not (isinstance(statement, ast.ImportFrom) and (statement.module or "").startswith("torch.cuda")):
            continue
        kept = [source.text_of(alias) for alias in statement.names if (alias.asname or alias.name) not in gone]
        line = source.lines[statement.lineno - 1]
        if len(kept) < len(statement.names) and line.strip() == source.text_of(statement):
            start = source.line_start(statement.lineno)
            new = f"from {statement.module} import {', '.join(kept)}{source.newline}" * bool(kept)
            removals.append(Change(start, start + len(line), new))
    return removals
