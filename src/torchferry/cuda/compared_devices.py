"""Answering a test of a tensor's device: in a guard as on CUDA, and elsewhere truly, with a finding if that differs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchferry.cuda import sides
from torchferry.cuda.device_tests import Read
from torchferry.cuda.target import Target
from torchferry.findings.rules import Rule

DEVICE_TEST = Rule(
    "device-test",
    "branch",
    "The script tests a tensor's `.device` or `.is_cpu`, which tell of the real device, and gets another answer than "
    "on CUDA. It may then skip mixed precision, a copy or a seed. Many such branches are harmless, so `--strict` "
    "goes on.",
    "`--tensor-device cuda` gives CUDA's answer.",
    "this test is not answered as on CUDA; `--tensor-device cuda` would do that",
)


def device_for(target: Target, read: Read, tensor: torch.Tensor, real: torch.device) -> Any:
    def report() -> None:
        target.log.record(DEVICE_TEST, "Tensor.device")

    if read.is_only_compared:
        is_on_gpu = is_taken_for_the_gpus(target, read, tensor)
        return _ComparedDevice(real, is_on_gpu, target.current.index, None if read.is_in_a_guard else report)
    is_meant_for_this_device = real.type != "cpu" and real.type in read.names
    if ("cuda" in read.names) != (real.type in read.names) and not is_meant_for_this_device and target.holds(tensor):
        report()
    return real


def is_cpu_for(target: Target, read: Read, tensor: torch.Tensor) -> bool:
    """For a tensor that is really on the CPU."""
    if read.is_in_a_guard:
        return not is_taken_for_the_gpus(target, read, tensor)
    if read.names and target.holds(tensor):
        target.log.record(DEVICE_TEST, "Tensor.is_cpu")
    return True


def is_taken_for_the_gpus(target: Target, read: Read | None, tensor: torch.Tensor) -> bool:
    """Where the side is unknown, the guess that leads to a guard's move, since only a move can be doubted later."""
    return target.holds(tensor, if_unknown=not (read and read.is_then_uploaded))


class _HostType(str):
    """Differs from a "cpu" that was read from another device, which may stand for the GPU."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other is self or sides.is_literally_cpu(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


_HOST_TYPE = _HostType("cpu")


class _ComparedDevice:
    """A tensor's device inside a comparison. With `report`, it tells the truth and reports if CUDA would not."""

    def __init__(self, real: torch.device, is_on_gpu: bool, index: int, report: Callable[[], None] | None) -> None:
        self._real, self._is_on_gpu, self._report = real, is_on_gpu, report
        self._shown = torch.device("cuda", index) if is_on_gpu else real
        self.type = _HOST_TYPE if sides.is_side(self._shown) else self._shown.type

    def __str__(self) -> str:
        return str(self._shown)

    def __eq__(self, other: object) -> bool:
        on_cuda = self._equals_on_cuda(other)
        if self._report is None:
            return on_cuda
        truth = self._real == getattr(other, "_real", other)
        if truth != on_cuda:
            self._report()
        return truth

    def _equals_on_cuda(self, other: object) -> bool:
        if isinstance(other, _ComparedDevice):
            return self._shown == other._shown
        if sides.is_side(other):
            return self._real == other and self._is_on_gpu != (other is sides.HOST)
        return other in (self._shown, self._real)  # a library knows the GPU by the real device's name
