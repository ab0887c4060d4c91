"""Keeping a run within its memory budget. Read `guard.py` first. The design holds to this:

- What is in use is measured. `budget.py` knows what the process has taken, and what it may still take.
- A run that fits is left alone. Saved tensors get their hooks only once memory is short (`saved.py`), so autograd's own
  checks, the script's hooks and `torch.func` work as ever.
- Only memory that nothing but the backward pass can reach goes to disk (`disk.py`), so no result can change.
- An allocation that is too large fails before it is touched (`data_limit.py`), with the error that CUDA raises.
"""

from __future__ import annotations

import os
from typing import Any

import torch

from torchferry._patch import modes, moves
from torchferry._patch.interceptor import Stage
from torchferry._patch.ledger import Patches
from torchferry.cuda.memory import data_limit, saved
from torchferry.cuda.memory.guard import Guard


def install(patches: Patches, guard: Guard) -> None:
    """Guard what no function mode sees: moves, and the tensors that the script's own hooks keep."""

    def on_move(move: moves.Move) -> bool:
        if guard.must_watch(torch.Tensor.clone, [move.tensor], None):
            move.through = guard.call
        return False

    moves.add_handler(patches, on_move, Stage.OBSERVE)
    data_limit.keep_from_children(patches)
    saved.box_what_hooks_keep(patches)
    patches.on_undo(guard.budget.release_the_device)


class _GuardedCalls:
    """A function mode that only guards."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = getattr(func, "unhandled", func)
        is_watched = self._guard.must_watch(func, args, kwargs)
        return self._guard.call(func, args, kwargs or {}) if is_watched else func(*args, **kwargs or {})


def guard_this_thread(patches: Patches, guard: Guard) -> None:
    """Guard each call where there is no follower to do so, as under `--gpus 0`."""
    modes.add_lowest(mode := _GuardedCalls(guard))
    patches.on_undo(lambda: modes.remove(mode))


def cap_cuda(patches: Patches, size: int) -> None:
    """Hold each real GPU to a size with CUDA's own allocator, from when the script starts CUDA."""
    capped: list[int] = []
    is_undone: list[bool] = []

    def cap() -> None:
        # Asking about a GPU starts a context on it, so a rank keeps to its own.
        count, rank = torch.cuda.device_count(), os.environ.get("LOCAL_RANK")
        capped.extend([] if is_undone else [int(rank) % count] if rank else range(count))
        for index in capped:
            total = torch.cuda.get_device_properties(index).total_memory
            torch.cuda.set_per_process_memory_fraction(min(size / total, 1.0), index)

    def lift() -> None:
        is_undone.append(True)
        for index in capped:
            torch.cuda.set_per_process_memory_fraction(1.0, index)

    torch.cuda._lazy_call(cap)
    patches.on_undo(lift)
