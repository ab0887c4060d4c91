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
from torchferry.cuda.answers import Answers
from torchferry.cuda.graphs import operators, rehearsal
from torchferry.cuda.graphs.memory import Memory, Place
from torchferry.cuda.graphs.operators import Operator
from torchferry.cuda.graphs.rules import ASSUMED_GRAPH_SIDE, GRAPH_CAPTURE
from torchferry.cuda.graphs.steps import Buffer, Step, dense_parts, leaves, map_tensors, tensors_in
from torchferry.errors import UnsupportedError

BLOCKING_COPY = "a blocking copy between the host and the GPU waits for the device"
COPY_WITHOUT_BLOCKING = "Move it out of the capture, or copy with pinned memory and `non_blocking=True`."


class _Request(threading.local):
    """What the running call asked for, where its operators do not show it."""

    place: Place | None = None  # of a factory, since the dispatcher's devices do not tell sides
    non_blocking = False  # of a copy, since a fix may have made it block


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True  # so that they can be refused by name

    def __init__(self, answers: Answers) -> None:
        super().__init__()
        self.target, self.memory = answers.target, Memory(answers.target.device)
        self.steps: list[Step] = []
        self.streams = {answers.current_stream()}  # and those that have waited for one of these
        self.refusal: UnsupportedError | None = None
        self.request = _Request()
        self._answers, self._thread = answers, threading.current_thread()
        self._rehearsal = rehearsal.Rehearsal()
        self._guessed: set[Buffer] = set()  # written to, with no sign that it is the GPU's
        self._beside_the_gpus: set[Buffer] = set()
        self._from_a_guess: set[Buffer] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the compiler is off in a capture, and importing it takes seconds

    def is_recording(self) -> bool:
        """Not in other threads, on other streams, or inside a kernel that is written in Python."""
        modes = map(_torch.C._get_dispatch_stack_at, range(_torch.C._len_torch_dispatch_stack()))
        is_aside = _torch.C._dispatch_tls_is_dispatch_key_excluded(_torch.C.DispatchKey.Python)
        return self in modes and not is_aside and self._is_on_a_captured_stream()

    def refuse(self, operator: str, reason: str, cure: str | None = None) -> UnsupportedError:
        """As on CUDA, the capture is spoilt even if the script catches the error."""
        problem = f"A CUDA graph cannot capture this, since {reason}"
        error = self.target.log.refusal(GRAPH_CAPTURE, operator, problem, cure)
        self.refusal = self.refusal or UnsupportedError(str(error), **vars(error))  # without the frames' tensors
        return error

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For our own work on tensors."""
        with _torch.C._DisableTorchDispatch(), _torch.C.DisableTorchFunction():
            yield

    def place_of(self, *values: Any) -> Place:
        with self.aside():
            return self.memory.highest_place(tensors_in(values))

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
                self.memory.give_to_the_gpu(tensor)
            self.steps.append(step)
        return result

    def adopt_if_new(self, tensor: torch.Tensor) -> None:
        """Replays will write to it. If the host made it in this capture, each must start from its present value."""
        with self.aside():
            if self.memory.is_new(tensor) and self.memory.place_of(tensor) is Place.HOST:
                whole = rehearsal.bytes_under(tensor)
                self.defer(_torch.C._TensorBase.copy_, whole, whole.clone())
                self.memory.give_to_the_gpu(tensor)

    def check_read(self, operator: str, tensors: list[torch.Tensor], reason: str = operators.READS_A_VALUE) -> None:
        """The host is about to depend on these tensors' values, which it would do only once."""
        place = self.place_of(tensors)
        if place is Place.GPU or (place is Place.UNSURE and any(map(self._is_computed_from_a_guess, tensors))):
            raise self.refuse(operator, reason)

    def announce_guesses(self) -> None:
        if self._guessed - self._beside_the_gpus:
            self.guess("torch.cuda.graph", "took a tensor for the GPU's, so each replay writes to it")

    def guess(self, operator: str, action: str) -> None:
        self.target.log.record(ASSUMED_GRAPH_SIDE, operator, action)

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
            place = self._place_of_call(operator, given, operands)
            if place is Place.HOST:
                return self._run_on_the_host(operator, args, kwargs, operands)
            if reason := operator.why_forbidden(given, lambda t: self.memory.place_of(t) is not Place.HOST):
                self.check_read(f"aten::{operator.name}", operands, reason)
                if reason is operators.READS_A_VALUE:
                    return func(*args, **kwargs)
            return self._record(operator, args, kwargs, operands, place)

    def _is_on_a_captured_stream(self) -> bool:
        """Autograd's thread works for the stream that called it."""
        return threading.current_thread() is not self._thread or self._answers.current_stream() in self.streams

    def _place_of_call(self, operator: Operator, given: dict[str, Any], operands: list[torch.Tensor]) -> Place:
        if self.request.place is not None:
            return self.request.place
        place = self.memory.highest_place(operands)
        named = self.memory.place_named(given.get("device") or "cpu")
        if operator.is_transfer and given.get("non_blocking") and self.target.device is sides.GPU:
            return max(place, Place.UNSURE)
        if operands and named is Place.UNSURE:  # on the CPU that is the operand's own device
            return place
        return max(place, named)

    def _run_on_the_host(self, operator: Operator, args: Any, kwargs: Any, operands: list[torch.Tensor]) -> Any:
        result = operator.overload(*args, **kwargs)
        self._give_to_the_host([tensor for _, tensor in _new_parts(result, [] if operator.is_literal else operands)])
        return result

    def _give_to_the_host(self, new: list[torch.Tensor]) -> None:
        for tensor in new:
            self.memory.add_new(tensor).buffer.keep()
            if self.target.device is sides.GPU:
                sides.inherit(tensor, [])

    def _record(self, operator: Operator, args: Any, kwargs: Any, operands: list[torch.Tensor], place: Place) -> Any:
        given = operator.named(args, kwargs)
        written = [tensor for tensor in operator.written(given) if operator.is_torchs or "" in dense_parts(tensor)]
        if operator.is_transfer and written:
            self._check_copy(given, written)
        if any("" not in dense_parts(tensor) for tensor in written):
            raise self.refuse(
                operator.overload.name(), "torchferry cannot record a write to a tensor that is not dense"
            )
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
        self._follow_places(operator, operands, written, [tensor for _, tensor in new], place)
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
        elif operator.is_random and (shared := self._answers.shared_generator):
            step.function, step.args = shared.draw_for_a_replay, (step.function, *step.args)
        return step

    def _generator(self, operator: Operator, given: dict[str, Any]) -> torch.Generator | None:
        if operator.is_torchs and not operator.is_random:
            return None
        return given.get("generator") or self.target.backend.generator(self.target.device)

    def _is_non_blocking(self, given: dict[str, Any]) -> bool:
        return bool(given.get("non_blocking") or self.request.non_blocking)

    def _check_copy(self, given: dict[str, Any], written: list[torch.Tensor]) -> None:
        for destination, source in zip(written, tensors_in(given["src"]), strict=False):
            places = self.memory.place_of(destination), self.memory.place_of(source)
            is_a_fill = places[1] is Place.HOST and not source.dim()  # as in `x[0] = 1`
            is_staged = self.target.device is not sides.GPU and destination.device == source.device  # by a fix
            if set(places) == {Place.HOST, Place.GPU} and not (is_staged or self._is_non_blocking(given) or is_a_fill):
                raise self.refuse("Tensor.copy_", BLOCKING_COPY, COPY_WITHOUT_BLOCKING)

    def _check_results(self, operator: Operator, result: Any) -> None:
        for tensor in tensors_in(result):
            if tensor.is_sparse and not operator.keeps_entries:
                raise self.refuse(operator.overload.name(), "the number of sparse entries depends on their values")
            if not (dense_parts(tensor) or tensor._is_zerotensor()):
                raise self.refuse(operator.overload.name(), "torchferry cannot record this kind of tensor")

    def _follow_places(
        self, operator: Operator, operands: list[Any], written: list[Any], new: list[Any], place: Place
    ) -> None:
        memory = self.memory
        unsure = [t for t in operands if "" in dense_parts(t) and memory.place_of(t) is Place.UNSURE]
        if place is Place.GPU:
            proven = [
                t for t in unsure if t.dim() or any(t is other for other in written)
            ]  # a scalar may be the host's
            self._beside_the_gpus.update(memory.view_of(tensor).buffer for tensor in proven)
            for tensor in [*new, *(t for t in written if operator.is_torchs and memory.place_of(t) is Place.UNSURE)]:
                memory.give_to_the_gpu(tensor)
        elif any(not memory.is_new(tensor) or self._is_computed_from_a_guess(tensor) for tensor in unsure):
            self._from_a_guess.update(memory.view_of(tensor).buffer for tensor in [*new, *written])
            self._guessed.update(memory.view_of(t).buffer for t in written if not memory.is_new(t))

    def _is_computed_from_a_guess(self, tensor: torch.Tensor) -> bool:
        return "" in dense_parts(tensor) and self.memory.view_of(tensor).buffer in self._from_a_guess


def _new_parts(result: Any, operands: list[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
    """The dense tensors in a result that share no operand's memory."""
    old = [part.untyped_storage() for operand in operands for part in dense_parts(operand).values()]
    shared = set(map(id, old))
    return [
        (path + suffix, part)
        for path, tensor in leaves(result)
        if isinstance(tensor, torch.Tensor)
        for suffix, part in dense_parts(tensor).items()
        if id(part.untyped_storage()) not in shared
    ]
