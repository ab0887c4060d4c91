"""NVIDIA's management library, as far as scripts log with it. Every GPU is the real device."""

from __future__ import annotations

import os
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from torchferry import _machine, devices
from torchferry._patch.session import SESSION
from torchferry.errors import UnsupportedError
from torchferry.stand_ins.definition import STAND_IN, Package, named
from torchferry.stand_ins.nvidia import gpu_identity

_UNINITIALIZED, _INVALID_ARGUMENT, _NOT_SUPPORTED, _NOT_FOUND = 1, 2, 3, 6
_ERROR_NAMES = {
    _UNINITIALIZED: "Uninitialized",
    _INVALID_ARGUMENT: "InvalidArgument",
    _NOT_SUPPORTED: "NotSupported",
    _NOT_FOUND: "NotFound",
}


class NVMLError(Exception):
    def __init__(self, value: int) -> None:
        super().__init__(_ERROR_NAMES.get(value, value))
        self.value = value


_ERRORS = {code: type(f"NVMLError_{name}", (NVMLError,), {}) for code, name in _ERROR_NAMES.items()}


class _Refusal(UnsupportedError, _ERRORS[_NOT_SUPPORTED]):  # type: ignore[misc, valid-type]
    """A refusal that is also NVML's NotSupported, which scripts catch because many GPUs raise it too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.value = _NOT_SUPPORTED


class _Handle(NamedTuple):
    gpu: int


_library = SimpleNamespace(users=0)  # each nvmlInit has its own nvmlShutdown


def _require(condition: object, code: int) -> None:
    """Raise NVML's error unless the condition holds. An installed package's class is used, as scripts catch that."""
    if not condition:
        raise getattr(sys.modules.get("pynvml"), "NVMLError", _ERRORS[code])(code)


def _device_of(handle: Any) -> torch.device:
    nvmlDeviceGetIndex(handle)
    return torch.device(_machine.requested_device().replace("auto", "cpu"))


def nvmlInit() -> None:
    _library.users += 1


def nvmlShutdown() -> None:
    _require(_library.users, _UNINITIALIZED)
    _library.users -= 1


def nvmlSystemGetDriverVersion() -> str:
    return gpu_identity.DRIVER_VERSION


def nvmlDeviceGetCount() -> int:
    _require(_library.users, _UNINITIALIZED)
    return gpu_identity.count()


def nvmlDeviceGetHandleByIndex(index: int) -> _Handle:
    """Return a GPU's handle. As in torch.cuda, any index that the script's GPUs go by is the one device."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
    _require(int(index) in range(nvmlDeviceGetCount()) or str(index) in listed, _INVALID_ARGUMENT)
    return _Handle(int(index))


def nvmlDeviceGetHandleByUUID(uuid: str | bytes) -> _Handle:
    uuids = [gpu_identity.uuid(index) for index in range(nvmlDeviceGetCount())]
    _require(os.fsdecode(uuid) in uuids, _NOT_FOUND)
    return _Handle(uuids.index(os.fsdecode(uuid)))


def nvmlDeviceGetIndex(handle: Any) -> int:
    _require(_library.users, _UNINITIALIZED)
    _require(isinstance(handle, _Handle), _INVALID_ARGUMENT)
    return handle.gpu


def nvmlDeviceGetUUID(handle: Any) -> str:
    return gpu_identity.uuid(nvmlDeviceGetIndex(handle))


def nvmlDeviceGetName(handle: Any) -> str:
    device = _device_of(handle)
    return gpu_identity.marked(devices.backend_of(device).name(device))


def nvmlDeviceGetCudaComputeCapability(handle: Any) -> tuple[int, int]:
    nvmlDeviceGetIndex(handle)
    return gpu_identity.CAPABILITY


def nvmlDeviceGetMemoryInfo(handle: Any, version: int | None = None) -> SimpleNamespace:
    backend = devices.backend_of(device := _device_of(handle))
    total, used = backend.total_memory(device), backend.used_memory(device)
    later_fields = {"version": version, "reserved": 0} if version else {}
    return SimpleNamespace(total=total, free=max(total - used, 0), used=used, **later_fields)


def nvmlDeviceGetComputeRunningProcesses(handle: Any) -> list[SimpleNamespace]:
    return [SimpleNamespace(pid=os.getpid(), usedGpuMemory=nvmlDeviceGetMemoryInfo(handle).used)]


def _unmeasured(handle: Any, function: str) -> int:
    SESSION.log.record(STAND_IN, f"pynvml.{function}", f"{_device_of(handle).type} has no such figure; gave 0")
    return 0


def nvmlDeviceGetUtilizationRates(handle: Any) -> SimpleNamespace:
    load = _unmeasured(handle, "nvmlDeviceGetUtilizationRates")
    return SimpleNamespace(gpu=load, memory=load)


def nvmlDeviceGetTemperature(handle: Any, sensor: int) -> int:
    return _unmeasured(handle, "nvmlDeviceGetTemperature")


def nvmlDeviceGetPowerUsage(handle: Any) -> int:
    return _unmeasured(handle, "nvmlDeviceGetPowerUsage")


def nvmlDeviceGetFanSpeed(handle: Any) -> int:
    return _unmeasured(handle, "nvmlDeviceGetFanSpeed")


PACKAGE = Package(
    {
        "pynvml": named(
            nvmlInit,
            nvmlShutdown,
            nvmlSystemGetDriverVersion,
            nvmlDeviceGetCount,
            nvmlDeviceGetHandleByIndex,
            nvmlDeviceGetHandleByUUID,
            nvmlDeviceGetIndex,
            nvmlDeviceGetUUID,
            nvmlDeviceGetName,
            nvmlDeviceGetCudaComputeCapability,
            nvmlDeviceGetMemoryInfo,
            nvmlDeviceGetComputeRunningProcesses,
            nvmlDeviceGetUtilizationRates,
            nvmlDeviceGetTemperature,
            nvmlDeviceGetPowerUsage,
            nvmlDeviceGetFanSpeed,
            NVMLError,
            *_ERRORS.values(),
            NVML_ERROR_UNINITIALIZED=_UNINITIALIZED,
            NVML_ERROR_INVALID_ARGUMENT=_INVALID_ARGUMENT,
            NVML_ERROR_NOT_SUPPORTED=_NOT_SUPPORTED,
            NVML_ERROR_NOT_FOUND=_NOT_FOUND,
            NVML_TEMPERATURE_GPU=0,
            nvmlMemory_v2=0x02000028,
        )
    },
    "Read the device's name and memory from torch.cuda, or leave the figure out.",
    refused="pynvml.nvmlDeviceGetClockInfo pynvml.nvmlDeviceGetCpuAffinity pynvml.nvmlDeviceGetPciInfo "
    "pynvml.nvmlDeviceGetTotalEnergyConsumption pynvml.smi",
    limits="The memory in use is this process's, as `torch.cuda.memory_allocated` gives it. Load, temperature, power "
    "and fan speed are 0, and the driver's version is 0.0. A refusal is also an `NVMLError_NotSupported`. If the "
    "real package is installed, libraries still get that.",
    if_installed="replace for the script",
    refusal_type=_Refusal,
)
