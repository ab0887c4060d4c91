"""The base classes of `torch.cuda.Stream` and `torch.cuda.Event`, on top of torch's generic ones."""

from __future__ import annotations

from typing import Any

import torch

_C: Any = torch._C
_CUDA = 1  # c10::DeviceType


class StreamBase(_C.Stream):  # type: ignore[misc]
    priority = 0

    def __new__(
        cls,
        priority: int = 0,
        stream_id: int | None = None,
        device_index: int | None = None,
        device_type: int = _CUDA,
        stream_ptr: int | None = None,
    ) -> Any:
        index = torch.cuda.current_device() if device_index is None else device_index
        if (number := stream_ptr if stream_id is None else stream_id) is None:
            number = _C.Stream(torch.device("cuda", index)).stream_id
        stream = super().__new__(cls, stream_id=number, device_index=index, device_type=device_type)
        stream.priority = priority
        return stream

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


class EventBase(_C.Event):  # type: ignore[misc]
    def __new__(cls, enable_timing: bool = False, blocking: bool = False, **ignored: bool) -> Any:
        event = super().__new__(cls, "cuda", blocking=blocking)
        event._timer = _C.Event("cuda", enable_timing=enable_timing)  # `elapsed_time` takes no subclass
        return event

    def record(self, stream: Any = None) -> None:
        super().record(stream)
        self._timer.record(stream)

    def elapsed_time(self, end: Any) -> float:
        return self._timer.elapsed_time(getattr(end, "_timer", end))

    @property
    def cuda_event(self) -> int:
        return self.event_id or 0


def bindings() -> dict[str, Any]:
    def current(index: int) -> int:
        return _C._accelerator_getStream(_C._accelerator_getDeviceIndex() if index < 0 else index).stream_id

    return {
        "_CudaStreamBase": StreamBase,
        "_CudaEventBase": EventBase,
        "_cuda_getCurrentStream": lambda index: (current(index), index, _CUDA),
        "_cuda_getCurrentRawStream": current,
        "_cuda_getDefaultStream": lambda index: (0, index, _CUDA),
        "_cuda_getStreamFromExternal": lambda pointer, index: (pointer, index, _CUDA),
        "_cuda_setStream": lambda **stream: _C._accelerator_setStream(_C.Stream(**stream)),
        "_cuda_isCurrentStreamCapturing": lambda: False,
    }
