"""Rewrite the manual's generated tables from the data that the code runs on: `python docs/tables.py`."""

import re
from pathlib import Path

from torchferry import stand_ins
from torchferry.cuda.api import name_table
from torchferry.findings import examples
from torchferry.fixes import registry
from torchferry.launch import catalogue
from torchferry.stand_ins import definition

VERIFIED = {
    "simulator": "on the simulator",
    "cpu": "on the CPU",
    "old torch": "on a real old torch",
    "upstream": "on a model of the fault",
}


def table(*rows):
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def cuda_table():
    def row(group):
        names = ", ".join(f"`{name}`" for name in group.names.split())
        return group.verdict, f"{group.behaviour}. {group.way_round}".strip(), names

    return table(("Verdict", "What happens", "Names in `torch.cuda`"), *map(row, name_table.GROUPS))


def fixes_table():
    def row(fix):
        name = f"[`{fix.name}`]({fix.upstream})" if fix.upstream else f"`{fix.name}`"
        return name, fix.summary, str(fix.when), VERIFIED[fix.verified]

    return table(("Name", "What it does", "Where", "Verified"), *map(row, registry.all_fixes().values()))


def rules_sections():
    rules, all_examples, subjects = catalogue.all_rules(), examples.load(), {}
    for name in [*all_examples, *sorted(rules.keys() - all_examples.keys())]:
        subjects.setdefault(all_examples[name].title if name in all_examples else "Others", []).append(name)

    def block(text):
        language = "sh" if text.startswith(examples.PROMPT) else "py"
        return f"```{language}\n{text.removeprefix(examples.PROMPT)}\n```"

    def section(name):
        rule, fix = rules[name], catalogue.fix_of(rules[name])
        facts = [f"Kind `{rule.kind}`", "changes results" * rule.changes_results, fix and f"on {fix.when}"]
        text = f"### {name}\n\n*{'; '.join(filter(None, facts))}.* {rule.explanation}\n**Cure:** {rule.cure}"
        if example := all_examples.get(name):
            return f"{text}\n{block(example.example)}\nWrite instead:\n{block(example.instead)}"
        return text

    def row(title):
        links = ", ".join(f"[{name}](#{name})" for name in sorted(subjects[title]))
        return f"[{title}](#{title.lower().replace(',', '').replace(' ', '-')})", links

    parts = [table(("Subject", "Rules"), *map(row, subjects))]
    for title, names in subjects.items():
        parts += [f"## {title}", *map(section, names)]
    return "\n\n".join(parts)


def packages_sections():
    def listed(names):
        return ", ".join(f"`{name}`" for name in names)

    def section(name):
        package = definition.built_in(name)
        modules_with = {}
        for module, names in package.modules.items():
            modules_with.setdefault(tuple(names), []).append(module)
        rows = [(listed(modules), listed(names)) for names, modules in modules_with.items() if names]
        refused = f"Refused: {listed(package.refused.split())}, and any other name." if package.refused else ""
        parts = f"### {name}", table(("Module", "Supported"), *rows), refused, package.limits
        return "\n\n".join(filter(None, parts))

    one_name_each = {module: name for name, module in stand_ins.PACKAGES.items()}
    return "\n\n".join(map(section, one_name_each.values()))


def pages():
    """Each page that has a generated table, with the text that it should have."""
    makers = {
        "running.md": cuda_table,
        "fixes.md": fixes_table,
        "rules.md": rules_sections,
        "packages.md": packages_sections,
    }
    for name, make in makers.items():
        path = Path(__file__).parent / "reference" / name
        before, _, after = re.split(r"(?s)(?<=<!-- generated -->\n)(.*)(?=<!-- end -->)", path.read_text())
        yield path, f"{before}{make()}\n{after}"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
