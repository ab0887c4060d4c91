"""The GPUs that are simulated."""

from __future__ import annotations

import os
from typing import NamedTuple

from torchferry._sizes import parse_size
from torchferry.errors import SimulatorError
from torchferry.simulator.options import MOST_GPUS

NAME = "NVIDIA GPU (simulated by torchferry)"
CAPABILITY = (8, 9)  # of an L4 or an RTX 4090


class Gpus(NamedTuple):
    number: int | None = None  # None leaves it to the launcher
    memory: int = 24 * 2**30

    @classmethod
    def parse(cls, number: str | int | None, memory: str | int | None) -> Gpus:
        if number is not None and not (str(number).isdecimal() and 1 <= int(number) <= MOST_GPUS):
            raise SimulatorError(f"{number!r} is not a number of GPUs; write a whole number from 1 to {MOST_GPUS}")
        gpus = cls(None if number is None else int(number))
        return gpus if memory is None else gpus._replace(memory=parse_size(memory, SimulatorError))

    def to_text(self) -> str:
        return f"cuda {self.number or 'auto'} {self.memory}B"

    @classmethod
    def from_text(cls, text: str) -> Gpus:
        _, number, memory = text.split()
        return cls.parse(None if number == "auto" else number, memory)

    @property
    def installed(self) -> int:
        """The number of GPUs that the machine has, whichever of them `CUDA_VISIBLE_DEVICES` shows."""
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        return self.number or min(max(int(ranks) if ranks.isdecimal() else 1, 1), MOST_GPUS)
