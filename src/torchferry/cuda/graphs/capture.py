"""One capture, from its start to the program that it leaves. Its patches last only as long as it does."""

from __future__ import annotations

from torchferry._patch.ledger import Patches
from torchferry.cuda.api.answers import Answers
from torchferry.cuda.graphs import compiled, guards, optimizers, randomness
from torchferry.cuda.graphs.program import Program
from torchferry.cuda.graphs.recorder import Recorder


class Capture:
    def __init__(self, answers: Answers) -> None:
        self._patches, self._recorder = patches, recorder = Patches(), Recorder(answers)
        with patches.rollback_on_failure():
            guards.install(patches, recorder, answers.queue)
            for module in (compiled, optimizers, randomness):
                module.install(patches, recorder)
            recorder.__enter__()
            patches.on_undo(lambda: recorder.__exit__(None, None, None))

    def is_recording(self) -> bool:
        return self._recorder.is_recording()

    def abandon(self) -> None:
        self._patches.undo()

    def finish(self) -> Program:
        self._patches.undo()
        if self._recorder.refusal:
            raise self._recorder.refusal
        self._recorder.memory.keep_what_is_alive()
        return Program(self._recorder.steps)
