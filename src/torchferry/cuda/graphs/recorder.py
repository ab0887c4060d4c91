"""The dispatch mode that writes down the GPU's operators in a capture, and lets the host's run."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchferry import _torch
from torchferry.cuda import sides
from torchferry.cuda.api.answers import Answers
from torchferry.cuda.graphs import operators, rehearsal
from torchferry.cuda.graphs.memory import Memory
from torchferry.cuda.graphs.operators import Operator
from torchferry.cuda.graphs.rules import GRAPH_CAPTURE
from torchferry.cuda.graphs.steps import Step, dense_parts, leaves, map_tensors, tensors_in
from torchferry.cuda.sides import following
from torchferry.cuda.sides.generators import Generators
from torchferry.errors import UnsupportedError

BLOCKING_COPY = "a blocking copy between the host and the GPU waits for the device"
COPY_WITHOUT_BLOCKING = "Move it out of the capture, or copy with pinned memory and `non_blocking=True`."


class _Request(threading.local):
    """What the running call asked for, where its operators do not show it."""

    non_blocking = False  # of a copy, since a fix may have made it block


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True  # so that they can be refused by name

    def __init__(self, answers: Answers) -> None:
        super().__init__()
        self.target, self.memory = answers.target, Memory(answers.target.kind)
        self.steps: list[Step] = []
        self.streams = {answers.current_stream()}  # and those that have waited for one of these
        self.refusal: UnsupportedError | None = None
        self.request = _Request()
        self._answers, self._thread = answers, threading.current_thread()
        self._rehearsal = rehearsal.Rehearsal()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the compiler is off in a capture, and importing it takes seconds

    def is_recording(self) -> bool:
        """Return whether a call is recorded now: not in other threads or streams, nor in a kernel in Python."""
        modes = map(_torch.C._get_dispatch_stack_at, range(_torch.C._len_torch_dispatch_stack()))
        is_aside = _torch.C._dispatch_tls_is_dispatch_key_excluded(_torch.C.DispatchKey.Python)
        return self in modes and not is_aside and self._is_on_a_captured_stream()

    def refuse(self, operator: str, reason: str, cure: str | None = None) -> UnsupportedError:
        """Return the error for what cannot be captured. As on CUDA, it spoils the capture even if it is caught."""
        problem = f"A CUDA graph cannot capture this, since {reason}"
        error = self.target.log.refusal(GRAPH_CAPTURE, operator, problem, cure)
        self.refusal = self.refusal or UnsupportedError(str(error), **vars(error))  # without the frames' tensors
        return error

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Hide our own work on tensors from the recorder and from every other mode."""
        with _torch.C._DisableTorchDispatch(), _torch.C.DisableTorchFunction():
            yield

    def is_on_gpu(self, *values: Any) -> bool:
        """Return whether any tensor among the values is on the GPU."""
        with self.aside():
            return any(map(self.memory.is_on_gpu, tensors_in(values)))

    def defer(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Have each replay call a function, which may write to its tensors but makes none. It does not run now."""
        with self.aside():
            self.steps.append(Step(function, *map_tensors(self.memory.refer_to, (args, kwargs))))

    def record_whole(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Record a function as one kernel, so that it may read its tensors' values. It gives no gradients."""
        with self.aside():
            operands = tensors_in(args, list(kwargs.values()))
            with rehearsal.restoring([t for t in operands if not self.memory.is_new(t)], generator=None):
                result = self._rehearsal.call(function, args, kwargs)
            step = Step(function, *map_tensors(self.memory.refer_to, (args, kwargs)))
            step.has_certain_shapes = False
            for path, tensor in _new_parts(result, operands):
                step.results.append((path, self.memory.add_new(tensor)))
                self.memory.give_to_the_gpu(sides.mark(following.side_of_call(operands, {}), tensor))
            self.steps.append(step)
        return result

    def adopt_if_new(self, tensor: torch.Tensor) -> None:
        """Give the GPU a tensor that the host made in this capture. Each replay resets it before writing to it."""
        with self.aside():
            if self.memory.is_new(tensor) and not self.memory.is_on_gpu(tensor):
                whole = rehearsal.bytes_under(tensor)
                self.defer(_torch.C._TensorBase.copy_, whole, whole.clone())
                self.memory.give_to_the_gpu(tensor)

    def check_read(self, operator: str, tensors: list[torch.Tensor], reason: str = operators.READS_A_VALUE) -> None:
        """Refuse the host's read of the tensors if any is on the GPU, since no replay would repeat it."""
        if self.is_on_gpu(tensors):
            raise self.refuse(operator, reason)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "_schema"):
            raise self.refuse(func.name(), "torchferry cannot record a higher-order operator")
        if any(kind not in _torch.PLAIN_TENSORS for kind in types):
            return NotImplemented  # the subclass turns it into operators on plain tensors
        operator = operators.describe(func)
        if operator.is_composite_on(self.target.device):
            with self:
                return func._op_dk(_torch.C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        with _torch.C.DisableTorchFunction():
            if not (operator.computes and self._is_on_a_captured_stream()):
                return func(*args, **kwargs)
            given = operator.named(args, kwargs)
            operands = tensors_in(list(given.values()))
            if not self._runs_on_the_gpu(operator, given, operands):
                return self._run_on_the_host(operator, args, kwargs, operands)
            if reason := operator.why_forbidden(given, self.memory.is_on_gpu):
                self.check_read(f"aten::{operator.name}", operands, reason)
                if reason is operators.READS_A_VALUE:
                    return func(*args, **kwargs)
            return self._record(operator, args, kwargs, operands)

    def _is_on_a_captured_stream(self) -> bool:
        # Autograd's thread works for the stream that called it.
        return threading.current_thread() is not self._thread or self._answers.current_stream() in self.streams

    def _runs_on_the_gpu(self, operator: Operator, given: dict[str, Any], operands: list[torch.Tensor]) -> bool:
        running, is_on_gpu = sides.running.side, self.memory.is_on_gpu
        if self.target.kind != "cpu":
            return any(map(is_on_gpu, operands)) or self.memory.names_the_gpu(given.get("device"))
        # The dispatcher's devices do not tell sides, and what autograd makes for its own use has no mark.
        is_in_backward = running is None and _torch.C._current_graph_task_id() != -1
        for operand in operands if is_in_backward else ():
            if operand.dim() and "" in dense_parts(operand) and not sides.is_marked(operand):
                self.memory.give_to_the_gpu(operand)
        if not operands or operator.is_literal or (given.get("device") and running and not operator.is_transfer):
            return is_in_backward or sides.is_gpu(running)
        return any(map(is_on_gpu, operands)) or (operator.name == "_to_copy" and bool(given.get("non_blocking")))

    def _run_on_the_host(self, operator: Operator, args: Any, kwargs: Any, operands: list[torch.Tensor]) -> Any:
        result = operator.overload(*args, **kwargs)
        self._give_to_the_host([tensor for _, tensor in _new_parts(result, [] if operator.is_literal else operands)])
        return result

    def _give_to_the_host(self, new: list[torch.Tensor]) -> None:
        for tensor in new:
            self.memory.add_new(tensor).buffer.keep()

    def _record(self, operator: Operator, args: Any, kwargs: Any, operands: list[torch.Tensor]) -> Any:
        given = operator.named(args, kwargs)
        written = [tensor for tensor in operator.written(given) if operator.is_torchs or "" in dense_parts(tensor)]
        if operator.is_a_message:  # two ranks that each begin with a send would wait for each other
            raise self.refuse(operator.overload.name(), "torchferry cannot record a message between two ranks")
        if operator.is_transfer and written:
            self._check_copy(given, written)
        if any("" not in dense_parts(tensor) for tensor in written):
            reason = "torchferry cannot record a write to a tensor that is not dense"
            raise self.refuse(operator.overload.name(), reason)
        for tensor in written if operator.is_torchs else ():
            self.adopt_if_new(tensor)
        with rehearsal.restoring([t for t in written if not self.memory.is_new(t)], self._generator(operator, given)):
            result = self._rehearsal.run(operator, args, kwargs)
        self._check_results(operator, result)
        step = self._step(operator, args, kwargs, written)
        new = _new_parts(result, [] if operator.is_literal else operands)
        self._give_to_the_host([tensor for path, tensor in new if path == operator.host_result])
        new = [(path, tensor) for path, tensor in new if path != operator.host_result]
        step.results = [(path, self.memory.add_new(tensor)) for path, tensor in new]
        if new or written or operator.returns_nothing:
            self.steps.append(step)
        for _, tensor in new:
            self.memory.give_to_the_gpu(tensor)
        return result

    def _step(self, operator: Operator, args: Any, kwargs: Any, written: list[torch.Tensor]) -> Step:
        if operator.is_literal:
            return Step(_torch.C._TensorBase.clone, (args[0].clone(),))

        is_asynchronous = operator.name == "_to_copy" or self._is_non_blocking(operator.named(args, kwargs))

        def refer(tensor: torch.Tensor) -> Any:
            is_live = is_asynchronous or any(tensor is other for other in written)
            return self.memory.refer_to(tensor) if is_live else self.memory.refer_or_freeze(tensor)

        step = Step(operator.overload._op, *map_tensors(refer, operator.blocking(args, kwargs)))
        step.only_allocates = operator.only_allocates
        step.has_certain_shapes = operator.is_torchs and not any(t.is_sparse for t in tensors_in(args))
        step.with_out = operator.with_out if step.has_certain_shapes else None
        if operator.is_collective:
            step.function, step.args = rehearsal.call_and_wait, (step.function, *step.args)
        elif operator.is_random and (generators := self._answers.generators):
            own = generators.drawing or generators[None]
            step.function, step.args = _draw, (generators, own, step.function, *step.args)
        return step

    def _generator(self, operator: Operator, given: dict[str, Any]) -> torch.Generator | None:
        if operator.is_torchs and not operator.is_random:
            return None
        return given.get("generator") or self.target.backend.generator(self.target.device)

    def _is_non_blocking(self, given: dict[str, Any]) -> bool:
        return bool(given.get("non_blocking") or self.request.non_blocking)

    def _check_copy(self, given: dict[str, Any], written: list[torch.Tensor]) -> None:
        for destination, source in zip(written, tensors_in(given["src"]), strict=False):
            to_gpu, from_gpu = self.memory.is_on_gpu(destination), self.memory.is_on_gpu(source)
            is_a_fill = not from_gpu and not source.dim()  # as in `x[0] = 1`
            is_staged = self.target.kind != "cpu" and destination.is_cpu == source.is_cpu  # by a fix
            if to_gpu != from_gpu and not (is_staged or self._is_non_blocking(given) or is_a_fill):
                raise self.refuse("Tensor.copy_", BLOCKING_COPY, COPY_WITHOUT_BLOCKING)

    def _check_results(self, operator: Operator, result: Any) -> None:
        for tensor in tensors_in(result):
            if tensor.is_sparse and not operator.keeps_entries:
                raise self.refuse(operator.overload.name(), "the number of sparse entries depends on their values")
            if not (dense_parts(tensor) or tensor._is_zerotensor()):
                raise self.refuse(operator.overload.name(), "torchferry cannot record this kind of tensor")


def _draw(generators: Generators, own: torch.Generator, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return generators.draw(own.device, operator, args, {**kwargs, "generator": kwargs.get("generator") or own})


def _new_parts(result: Any, operands: list[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
    """Return the dense tensors in a result that share no operand's memory, each with its path."""
    old = [part.untyped_storage() for operand in operands for part in dense_parts(operand).values()]
    shared = set(map(id, old))
    return [
        (path + suffix, part)
        for path, tensor in leaves(result)
        if isinstance(tensor, torch.Tensor)
        for suffix, part in dense_parts(tensor).items()
        if id(part.untyped_storage()) not in shared
    ]
