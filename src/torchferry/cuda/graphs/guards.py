"""Watching, in a capture, the calls whose meaning the dispatcher does not show: reads, moves, factories and streams."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch import factories, moves
from torchferry._patch.interceptor import Function, Stage, wrap_function, wrap_method
from torchferry._patch.kernels import register_kernels
from torchferry._patch.ledger import Patches
from torchferry._substitutes.streams import Queue
from torchferry.cuda.api import compiler, extensions
from torchferry.cuda.graphs.recorder import BLOCKING_COPY, COPY_WITHOUT_BLOCKING, Recorder
from torchferry.findings import callsite

_READS = ("item", "tolist", "numpy", "__repr__", "__format__", "__bool__", "__int__", "__float__", "__reduce_ex__")
_FROM_DATA = ("tensor", "as_tensor", "asarray")


def install(patches: Patches, recorder: Recorder, queue: Queue) -> None:
    _guard_reads(patches, recorder)
    _guard_moves(patches, recorder)
    _guard_factories(patches, recorder)
    _guard_streams(patches, recorder, queue)
    _guard_extensions(patches, recorder)
    register_kernels(patches, "CompositeImplicitAutograd", {"aten::one_hot": _one_hot})


def _one_hot(classes: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """Compute `one_hot` without reading the classes to check them, as the CPU's does. The scatter checks them."""
    if classes.dtype is not torch.int64:
        raise RuntimeError(f"one_hot needs int64 classes, not {classes.dtype}")
    width = int(classes.max()) + 1 if num_classes == -1 else num_classes
    return classes.new_zeros((*classes.shape, width)).scatter_(-1, classes.unsqueeze(-1), 1)


def _guard_extensions(patches: Patches, recorder: Recorder) -> None:
    """Refuse a C++ function that is not an operator. It may write to memory itself, which no replay would repeat."""

    def on_event(frame: Any, event: Any, function: Any) -> None:
        if other:
            other(frame, event, function)
        if event == "c_call" and extensions.is_bound_to_tensors(function) and recorder.is_recording():
            reason = "torchferry cannot see what a C++ extension does outside torch.ops"
            cure = "Make it an operator with `torch.library.custom_op`, or move it out of the capture."
            raise recorder.refuse(f"{function.__module__}.{function.__name__}", reason, cure)

    # One that is not callable is a profiler in C, which could not be put back.
    if (other := sys.getprofile()) is None or callable(other):
        sys.setprofile(on_event)
        patches.on_undo(lambda: sys.setprofile(other))


def _guard_reads(patches: Patches, recorder: Recorder) -> None:
    def make(name: str, original: Function) -> Function:
        def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if recorder.is_recording():
                recorder.check_read(f"Tensor.{name}", [tensor])
            return original(tensor, *args, **kwargs)

        return read

    for name in _READS:
        wrap_method(patches, torch.Tensor, name, functools.partial(make, name), Stage.REDIRECT)


def _is_a_gpu_programs_call() -> bool:
    """Return whether a GPU would make this call too: it is not one of our fixes', nor in compiled code."""
    # Our fixes stage work through the CPU, and the compiler would have taken a copy out of its graph.
    frame = callsite.caller()
    is_ours = frame is not None and frame.f_code.co_filename.startswith(callsite.PACKAGE_FOLDER)
    return not (is_ours or compiler.is_running())


def _guard_moves(patches: Patches, recorder: Recorder) -> None:
    sources: dict[int, tuple[str, bool]] = {}  # by move, since other handlers replace its tensor

    def note_source(move: moves.Move) -> bool:
        if recorder.is_recording() and not move.options.get("non_blocking"):
            sources[id(move)] = move.operator, recorder.is_on_gpu(move.tensor)
        return False

    def check(move: moves.Move) -> bool:
        move.is_varying = True  # a repeat must come here too
        if id(move) in sources:
            operator, from_gpu = sources.pop(id(move))
            crosses = move.device is not None and from_gpu != recorder.memory.names_the_gpu(move.device)
            if crosses and _is_a_gpu_programs_call():
                raise recorder.refuse(operator, BLOCKING_COPY, COPY_WITHOUT_BLOCKING)
        return False

    def make_copy(original: Function) -> Function:
        def copy_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            recorder.request.non_blocking = kwargs.get("non_blocking") or any(args[1:])
            try:
                return original(tensor, *args, **kwargs)
            finally:
                recorder.request.non_blocking = False

        return copy_

    wrap_method(patches, torch.Tensor, "copy_", make_copy, Stage.REDIRECT)
    moves.add_handler(patches, note_source, Stage.REDIRECT, ["cpu"])
    moves.add_handler(patches, check, Stage.OBSERVE)


def _guard_factories(patches: Patches, recorder: Recorder) -> None:
    def on_creation(call: factories.Creation) -> None:
        if not (call.name in _FROM_DATA and call.args and recorder.is_recording()):
            return
        if (request := call.kwargs.get("device")) is None and call.source is not None:
            to_gpu = recorder.is_on_gpu(call.source)
        else:
            to_gpu = recorder.memory.names_the_gpu(_torch.default_device() if request is None else request)
        from_gpu = recorder.is_on_gpu(call.args[-1] if call.operator == "Tensor.new_tensor" else call.args[0])
        is_certain = not to_gpu or recorder.target.caller_sees_cuda()  # a library may have another way on CUDA
        if from_gpu != to_gpu and is_certain and _is_a_gpu_programs_call():
            raise recorder.refuse(call.operator, BLOCKING_COPY, "Create the tensor before the capture.")

    factories.add_handler(patches, on_creation, Stage.OBSERVE)


def _guard_streams(patches: Patches, recorder: Recorder, queue: Queue) -> None:
    """Refuse to synchronize, and let a stream join the capture by waiting for it. Until then its work runs at once."""
    events: set[Any] = set()

    def refuse_to_wait() -> None:
        if recorder.is_recording():
            raise recorder.refuse("torch.cuda.synchronize", "the host would wait for work that has not been launched")

    def join(stream: Any, awaited: Any) -> None:
        if awaited in events or awaited in recorder.streams:
            recorder.streams.add(stream or queue.current_stream())

    def make_record(original: Function) -> Function:
        def record(event: Any, stream: Any = None) -> None:
            if (stream or queue.current_stream()) not in recorder.streams:
                return original(event, stream)
            events.add(event)
            return recorder.defer(original, event)

        return record

    patches.set(queue, "before_waiting", refuse_to_wait)
    patches.set(queue.Stream, "wait_stream", lambda self, stream: join(self, stream))
    patches.set(queue.Stream, "wait_event", lambda self, event: join(self, event))
    patches.set(queue.Stream, "is_capturing", lambda self: self in recorder.streams)
    patches.set(queue.Event, "wait", lambda self, stream=None: join(stream, self))
    patches.wrap(queue.Event, "record", make_record)
    for owner in (torch.cuda, torch.cuda.graphs):  # libraries too must know, to keep from reading values
        wrap_function(patches, owner, "is_current_stream_capturing", lambda _: recorder.is_recording, Stage.REDIRECT)
