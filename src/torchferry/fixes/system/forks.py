"""Refuses MPS in a forked process, where Metal would hang or abort without a word."""

from __future__ import annotations

import os
from typing import Any

import torch

from torchferry._patch import factories, moves
from torchferry._patch.interceptor import Stage
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.on_cpu import names_mps

FORKED_DEVICE = Rule(
    "forked-device",
    "refused",
    "A forked process uses MPS, which does not survive a fork.",
    "Start the process with 'spawn', from under `if __name__ == '__main__':`, or keep it to the CPU.",
)


def refuse_mps_in_children(patches: Patches, log: Log) -> None:
    is_installed = [True]

    def judge(device: Any) -> bool:
        if names_mps(device):
            raise log.refusal(FORKED_DEVICE, "os.fork", "MPS cannot be used in a forked process")
        return False

    def after_fork() -> None:
        if is_installed and torch.mps._is_in_bad_fork():
            moves.add_handler(patches, lambda move: judge(move.device), Stage.OBSERVE)
            factories.add_handler(patches, lambda call: judge(call.kwargs.get("device")), Stage.OBSERVE)

    patches.on_undo(is_installed.clear)
    if hasattr(os, "register_at_fork") and hasattr(getattr(torch, "mps", None), "_is_in_bad_fork"):
        os.register_at_fork(after_in_child=after_fork)
