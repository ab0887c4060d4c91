"""Streams and events for a device that runs everything in order, on one queue."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from torchferry import devices


def new_instance(cls: type) -> Any:
    """Return an instance with no constructor run, since the C base of torch's own classes would ask for CUDA."""

    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_ssize_t)
    return signature(("PyType_GenericAlloc", ctypes.pythonapi))(cls, 0)


class Queue:
    """A device's one queue, with `torch.cuda`'s names for its streams. Each thread has its own current stream.

    `Stream` and `Event` also derive from the given classes, so that they pass for them.
    """

    def __init__(self, device: torch.device, stream_base: type = object, event_base: type = object) -> None:
        self.device = device
        shared = {"_queue": self, "device": device, "__module__": "torch.cuda"}
        self.Stream: Any = type("Stream", (_Stream, stream_base), shared)
        self.Event: Any = type("Event", (_Event, event_base), shared)
        self._default = self.Stream()
        self._of_thread = threading.local()
        self.before_waiting: Callable[[], None] = lambda: None  # a graph's capture refuses it

    def synchronize(self, device: Any = None) -> None:
        self.before_waiting()
        devices.backend_of(self.device).synchronize(self.device)

    def default_stream(self, device: Any = None) -> Any:
        return self._default

    def current_stream(self, device: Any = None) -> Any:
        return getattr(self._of_thread, "stream", self._default)

    def set_stream(self, stream: Any) -> None:
        if stream is not None:
            self._of_thread.stream = stream

    def stream(self, stream: Any) -> Any:
        return stream if isinstance(stream, _Stream) else contextlib.nullcontext()


class _InOrder:
    _queue: Queue

    __hash__ = object.__hash__

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing. As in torch, `__new__` takes the arguments, so a subclass need not call this."""

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self._queue.device}, through torchferry>"

    def synchronize(self) -> None:
        self._queue.synchronize()

    def query(self) -> bool:
        self.synchronize()
        return True


class _Event(_InOrder):
    """An event with real timing: recording a timed one waits for the device, then reads the clock."""

    enable_timing = False
    _recorded_at: float | None = None

    def __new__(cls, enable_timing: bool = False, *flags: bool, **named_flags: bool) -> Any:
        event = new_instance(cls)
        event.enable_timing = enable_timing
        return event

    def record(self, stream: Any = None) -> None:
        if self.enable_timing:
            self.synchronize()
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: _Event) -> float:
        if not (self.enable_timing and end_event.enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1000

    def wait(self, stream: Any = None) -> None:
        """Nothing to do: later work already follows earlier work."""


class _Stream(_InOrder):
    cuda_stream = stream_id = device_index = device_type = priority = 0
    _entered_from: dict[int, list[Any]]

    def __new__(cls, device: Any = None, priority: int = 0, **kwargs: Any) -> Any:
        stream = new_instance(cls)
        stream.priority, stream._entered_from = priority, {}
        return stream

    def __enter__(self) -> _Stream:
        self._entered_from.setdefault(threading.get_ident(), []).append(self._queue.current_stream())
        self._queue.set_stream(self)
        return self

    def __exit__(self, *error: Any) -> None:
        self._queue.set_stream(self._entered_from[threading.get_ident()].pop())

    def is_capturing(self) -> bool:
        return False

    def record_event(self, event: Any = None) -> Any:
        event = event or self._queue.Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        """Nothing to do: later work already follows earlier work."""

    wait_stream = wait_event
