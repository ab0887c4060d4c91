"""Streams and events for a device that runs everything in order, on one queue."""

from __future__ import annotations

import time
from typing import Any

import torch

from torchferry.cuda.target import Target
from torchferry.findings import callsite


def _class_to_show(instance: object, cuda_class: type) -> type:
    """For `isinstance`. torch itself must not be fooled: it would go on to read the real class's C fields."""
    frame = callsite.outside_caller()
    if frame is not None and frame.f_code.co_name == "__instancecheck__":  # an abstract class asks on their behalf
        frame = frame.f_back
    is_torch = frame is not None and callsite.author_of(frame.f_code.co_filename) in (
        callsite.TORCH,
        callsite.PLUMBING,
    )
    return type(instance) if is_torch else cuda_class


class Event:
    """Timing is real: recording a timed event waits for the device, then reads the clock."""

    def __init__(self, target: Target, enable_timing: bool = False, *flags: bool, **named_flags: bool) -> None:
        self._target, self.enable_timing = target, enable_timing
        self._recorded_at: float | None = None
        self.device = target.device

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _class_to_show(self, torch.cuda.Event)

    def record(self, stream: Any = None) -> None:
        if self.enable_timing:
            self.synchronize()
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        if not (self.enable_timing and end_event.enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1000

    def synchronize(self) -> None:
        self._target.backend.synchronize(self.device)

    def query(self) -> bool:
        self.synchronize()
        return True

    def wait(self, stream: Any = None) -> None:
        """Later work already follows earlier work."""

    def ipc_handle(self) -> None:
        raise self._target.refuse("torch.cuda.Event.ipc_handle", "CUDA IPC", "Use a multiprocessing.Event.")


class Stream:
    cuda_stream = stream_id = device_index = 0

    def __init__(self, target: Target, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self._target, self.priority = target, priority
        self._previous: list[Stream] = []
        self.device = target.device

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _class_to_show(self, torch.cuda.Stream)

    def __enter__(self) -> Stream:
        self._previous.append(self._target.current_stream)
        self._target.current_stream = self
        return self

    def __exit__(self, *error: Any) -> None:
        self._target.current_stream = self._previous.pop()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event(self._target)
        event.record(self)
        return event

    def synchronize(self) -> None:
        self._target.backend.synchronize(self.device)

    def query(self) -> bool:
        self.synchronize()
        return True

    def wait_event(self, event: Event) -> None:
        """Later work already follows earlier work."""

    def wait_stream(self, stream: Stream) -> None:
        """Later work already follows earlier work."""
