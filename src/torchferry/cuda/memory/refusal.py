"""The error for what does not fit the budget. It starts as CUDA's does, since batch-size finders read that."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._sizes import size_text
from torchferry.cuda.memory import saved
from torchferry.cuda.memory.budget import Budget

_OutOfMemoryError: Any = getattr(torch.cuda, "OutOfMemoryError", RuntimeError)
_OPENING = "CUDA out of memory. "
# oneDNN's and Metal's words for an allocation that failed.
_ALSO_MEMORY = re.compile("could not create a primitive$|could not execute a primitive$|Invalid buffer size")


def is_an_allocators(error: BaseException) -> bool:
    """Return whether an allocation failed, and the error is not yet ours."""
    text = str(error)
    return bool(_torch.is_out_of_memory(error) or _ALSO_MEMORY.match(text)) and not text.startswith(_OPENING)


def out_of_memory(budget: Budget, activations: saved.Activations, failure: str, disk: OSError | None) -> Exception:
    """Return the error. `failure` is what the allocator said, and `disk` what kept saved tensors from going there."""
    found = saved.live_objects((torch.Tensor, torch.optim.Optimizer))
    weights = [each for each in found if isinstance(each, torch.nn.Parameter)]
    optimizers = [each for each in found if isinstance(each, torch.optim.Optimizer)]
    states = [state for each in optimizers for state in getattr(each, "state", {}).values() if isinstance(state, dict)]
    activations.take_in_everything()
    blocks = list(activations.blocks)

    counted: set[int] = set()
    of_weights, of_gradients = _bytes_of(weights, counted), _bytes_of([each.grad for each in weights], counted)
    of_state = _bytes_of([value for state in states for value in state.values()], counted)
    of_activations = _bytes_of([each for each in found if getattr(each, "requires_grad", False)], counted)
    of_activations += sum(block.size for block in blocks if block.place or block.storage._cdata not in counted)
    on_disk = sum(block.size for block in blocks if block.place)
    of_the_model = of_weights + of_gradients + of_state
    of_the_rest = max(budget.used() - of_the_model - of_activations + on_disk, 0)

    asked = re.search(r"allocate (\d+) bytes", failure)
    text = _OPENING + (f"Tried to allocate {size_text(int(asked[1]))}. " if asked else "")
    text += (
        f"torchferry's budget on {budget.device.type} is {size_text(budget.limit())}. "
        f"The weights take {size_text(of_weights)}, their gradients {size_text(of_gradients)}, "
        f"the optimizer state {size_text(of_state)}{' so far' * any(not each.state for each in optimizers)}, "
        f"the activations {size_text(of_activations)}{f' ({size_text(on_disk)} of them on disk)' * bool(on_disk)}, "
        f"and other tensors, data and libraries {size_text(of_the_rest)}. "
    )
    if failure:
        text += f"One call then needed more than the {size_text(max(budget.limit() - budget.used(), 0))} that is left. "
    if disk:
        folder = f" in {activations.disk.folder}" if activations.disk.folder else ""
        text += f"No more activations can go to disk{folder}: {disk.strerror}. Free some space, or set TMPDIR. "
    elif not _release.SHOWS_SAVED_TENSORS:
        text += "With a newer torch, activations would go to disk. "
    if of_the_model > budget.limit() // 2:
        text += "Use a smaller model, train fewer of its weights, or choose an optimizer with less state. "
    else:
        text += "Use a smaller batch with gradient accumulation, shorter sequences, or smaller images. "
    text += "Or close other programs, or raise the budget with --memory."
    return _OutOfMemoryError(text + (f" The device said: {failure}" if failure and not asked else ""))


def _bytes_of(values: Iterable[Any], counted: set[int]) -> int:
    """Return the memory of the dense tensors among the values, without any that is in `counted`, and add it there."""
    size = 0
    for value in values:
        value = getattr(value, "_local_tensor", value)
        if type(value) in _torch.PLAIN_TENSORS and _torch.C._has_storage(value) and not value.is_meta:
            storage = _torch.untyped_storage(value) if not _torch.is_wrapped_by_func(value) else None
            if storage is not None and storage._cdata not in counted:
                counted.add(storage._cdata)
                size += storage.nbytes()
    return size
