"""The whole of `--fix`'s work before a file is written: try edits, make them one change, and run that everywhere."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from torchferry.check.editing import reading
from torchferry.check.editing.project import Facts, Project
from torchferry.check.editing.trials import polishing, rehearsing
from torchferry.check.editing.trials.rehearsing import Result
from torchferry.check.editing.trials.rounds import Rounds, Say, show
from torchferry.check.running import Check
from torchferry.check.verdict import Verdict

_QUIET = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)


class Search(NamedTuple):
    check: Check
    original: Project  # it grows as trials reach more files
    simulate: Callable[[str], dict[str, str]]
    unsafe: bool
    say: Say

    def run(self, judged: Verdict, counted: Callable[[Verdict], Verdict]) -> tuple[Rounds, list[str]]:
        """Return the edits to keep, and what holds of the result on each device."""
        rounds = self._improved(self.original.facts, judged, counted)
        if rounds.project.facts.ranks and rounds.fails_only_on_mps:
            self.say("starting again: the ranks still fail on MPS, so they are given the CPU")
            others = self._improved(rounds.project.facts._replace(ranks_keep_the_cpu=True), judged, counted)
            rounds = min(rounds, others, key=lambda each: len(each.errors))
            show(rounds.project, rounds.verdict)
        if not rounds.project.differs_from(self.original):
            return rounds, []
        for step in polishing.steps(self.original):
            with contextlib.suppress(SyntaxError, ValueError):  # as for a notebook's line that has a magic
                rounds.adopt(step(rounds.project))
        self.say("running the result on each device")
        on_the_cpu = self._rehearse("cpu", open_to_all := polishing.without_demands(self.original, rounds.project))
        if open_to_all.differs_from(rounds.project) and (on_the_cpu.failure or not rounds.adopt(open_to_all)):
            on_the_cpu = self._rehearse("cpu", rounds.project)
        is_safe, on_a_gpu = self._compare_on_a_gpu(rounds)
        if is_safe:
            return rounds, [self._rehearse("mps", rounds.project).in_words(), on_the_cpu.in_words(), on_a_gpu]
        self.say(f"dropped all edits, since {on_a_gpu}")
        rounds.project, rounds.verdict = self.original, judged
        show(self.original, judged)
        return rounds, []

    def _improved(self, facts: Facts, judged: Verdict, counted: Callable[[Verdict], Verdict]) -> Rounds:
        show(start := Project(self.original, facts), judged)
        rounds = Rounds(start, judged, self._verdict_on, self._learn, counted, self.unsafe, self.say)
        rounds.improve()
        return rounds

    def _compare_on_a_gpu(self, rounds: Rounds) -> tuple[bool, str]:
        """Return whether the edits do a GPU's run no harm, and what is known of that run."""
        is_outdated = any(finding.kind == "legacy" for finding in rounds.verdict.findings)
        after = self._rehearse("cuda", rounds.project, "on" if is_outdated else "off")
        words = after.in_words() + " once what torch has removed is restored" * (is_outdated and not after.failure)
        if not after.was_tried:
            return True, words
        before = self._rehearse("cuda", self.original, "on")
        if rehearsing.is_unchanged(before, after):
            count = sum(map(len, before.losses.values()))
            words += f", and its {count} seeded losses are unchanged" * bool(count)
            return True, words + "; it failed there before" * bool(before.failure)
        if after.failure:
            return False, words
        if self._rehearse("cuda", self.original, "on") != before:
            return True, f"{words}, but its losses cannot be compared: they differ from run to run, even with seeds"
        return (True, f"{words}, with other losses") if self.unsafe else (False, "they change the losses on a GPU")

    def _verdict_on(self, drafted: Project) -> Verdict:
        with self._reading(drafted) as trial:
            return reading.with_idle_guards(trial, trial.run(**_QUIET), drafted)

    def _rehearse(self, device: str, drafted: Project, legacy: str = "off") -> Result:
        with self._reading(drafted) as trial:
            return rehearsing.rehearse(trial, device, self.simulate, legacy, **_QUIET)

    def _learn(self, drafted: Project, shown: Verdict) -> Project:
        reached = reading.project_of(self.check, shown, known=drafted)[0]
        self.original.sources.update(reached.sources)
        facts = reached.facts._replace(ranks_keep_the_cpu=drafted.facts.ranks_keep_the_cpu)
        return Project([*drafted, *reached], facts)

    @contextlib.contextmanager
    def _reading(self, drafted: Project) -> Iterator[Check]:
        """Yield a check whose program reads a project's drafts in place of its files."""
        with tempfile.TemporaryDirectory(prefix="torchferry-drafts-") as folder:
            drafts = []
            for number, source in enumerate(drafted.differs_from(self.original)):
                Path(draft := os.path.join(folder, str(number))).write_bytes(source.content)
                drafts.append((source.path, draft))
            yield self.check._replace(drafts=drafts, on_restoring=lambda changes: None)
