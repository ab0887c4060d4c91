"""Running an operator in a capture, to learn its results' shapes, while leaving no trace of the run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchferry import _torch
from torchferry.cuda.graphs.operators import Operator
from torchferry.cuda.graphs.steps import dense_parts, map_tensors, tensors_in

_functions = _torch.C._VariableFunctions


class Rehearsal:
    """Runs a call to learn its results' shapes. If it fails on its inputs, it is tried again on harmless values."""

    # CUDA runs nothing in a capture, so a script may leave its inputs unset.

    def __init__(self) -> None:
        self._has_met_garbage = False

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.is_collective:
            return call_and_wait(operator.overload, *args, **kwargs)
        if self._has_met_garbage and "backward" in operator.name:  # these trust indices that the forward pass checked
            return _run_on_fill(0, operator.overload, args, kwargs)
        return self.call(operator.overload, args, kwargs)

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return function(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError):
            for fill in (0, 1):  # a valid index, and a valid divisor or weight
                with contextlib.suppress(RuntimeError, IndexError, ValueError):
                    result = _run_on_fill(fill, function, args, kwargs)
                    self._has_met_garbage = True
                    return result
            raise


def _run_on_fill(fill: int, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    originals: dict[int, torch.Tensor] = {}

    def filled(tensor: torch.Tensor) -> torch.Tensor:
        if "" not in dense_parts(tensor):
            return tensor
        memory = _functions.full((_span(tensor),), fill, dtype=tensor.dtype, device=tensor.device)
        originals[id(substitute := memory.as_strided(tensor.shape, tensor.stride()))] = tensor
        return substitute

    def restored(tensor: torch.Tensor) -> torch.Tensor:
        original = originals.get(id(tensor), tensor)
        return original if original.shape == tensor.shape else original.resize_(tensor.shape)

    args, kwargs = map_tensors(filled, (args, kwargs))
    return map_tensors(restored, function(*args, **kwargs))


def call_and_wait(collective: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a collective to its end, since on a GPU the stream keeps later work behind it.

    The handles in its result are replaced by finished ones. gloo's would copy the capture's values again on each wait.
    """
    result = collective(*args, **kwargs)
    parts = list(result) if isinstance(result, tuple) else [result]
    if not any(isinstance(part, torch.ScriptObject) for part in parts):  # a functional collective
        return map_tensors(_torch.TORCH.ops._c10d_functional.wait_tensor, result)
    if (work := _torch.TORCH.distributed.Work.unbox(parts[-1])) is not None:
        work.wait()
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result(tensors_in(args[0]))
        parts[-1] = _torch.C._distributed_c10d._create_work_from_future(done).boxed()
    return tuple(parts) if isinstance(result, tuple) else parts[0]


@contextlib.contextmanager
def restoring(tensors: list[torch.Tensor], generator: torch.Generator | None) -> Iterator[None]:
    """Undo the block's writes to the tensors, and its draws from the generator."""
    saved = [(memory, memory.clone()) for memory in map(bytes_under, tensors)]
    # A device's kernel may take its seed from the CPU's generator.
    states = [(each, each.get_state()) for each in (generator, torch.default_generator) if generator and each]
    try:
        yield
    finally:
        for memory, before in saved:
            if not torch.equal(memory, before):  # it may be read-only
                memory.copy_(before)
        for each, state in states:
            each.set_state(state)


def _span(tensor: torch.Tensor) -> int:
    """Return how many elements of storage lie from the tensor's first to its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 if tensor.numel() else 0


def bytes_under(tensor: torch.Tensor) -> torch.Tensor:
    storage, width = tensor.untyped_storage(), tensor.element_size()
    window = _functions.empty(0, dtype=torch.uint8, device=storage.device)
    return window.set_(storage, tensor.storage_offset() * width, (_span(tensor) * width,), (1,))
