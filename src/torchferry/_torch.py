"""torch's private names that the library relies on, in one form for every release."""

from __future__ import annotations

import contextlib
import re
import sys
from typing import Any

import torch

from torchferry import _release

# Untyped on purpose: which private names exist depends on the release.
C: Any = torch._C
TORCH: Any = torch

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)  # neither has a `__torch_function__` of its own

WIDE_TYPES = frozenset({torch.float64, torch.complex128, float, complex})  # which MPS lacks, in each spelling
FLOAT8_TYPES = frozenset(
    dtype for name, dtype in vars(torch).items() if name.startswith("float8_") and isinstance(dtype, torch.dtype)
)
HELD_TYPES = WIDE_TYPES | FLOAT8_TYPES  # which `run` holds on the CPU for a GPU that MPS plays


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_held_for_mps(tensor: torch.Tensor) -> bool:
    """Return whether `run` holds this tensor on the CPU for a GPU, as it does float64."""
    with C.DisableTorchFunction():
        is_wide = tensor.dtype in HELD_TYPES and C._has_storage(tensor)
        return is_wide and getattr(tensor.untyped_storage(), "_torchferry_held", None) is not None


def is_on_mps(value: Any) -> bool:
    """Return whether a value is a tensor whose memory is really on MPS, whatever device it is shown to have."""
    return isinstance(value, torch.Tensor) and _is_mps(value)


_is_mps = C._TensorBase.is_mps.__get__


def untyped_storage(tensor: torch.Tensor) -> Any:
    if _release.HAS_UNTYPED_STORAGE:
        return tensor.untyped_storage()
    storage = C._TensorBase._storage(tensor)
    return getattr(storage, "_storage", storage)  # under a function mode, torch answers with a typed one


def has_kernel(operator: str, key: str) -> bool:
    """Whether an operator such as "aten::add.out" has a kernel of its own for a dispatch key."""
    try:
        return any(line.startswith(f"{key}:") for line in C._dispatch_dump(operator).splitlines())
    except RuntimeError:
        return False


def operators_with(key: str) -> set[str]:
    """Return every operator that has a kernel of its own for a dispatch key."""
    try:
        return set(C._dispatch_get_registrations_for_dispatch_key(key))
    except RuntimeError:  # this release has no such key
        return set()


def has_known_mps_kernels(operator: str) -> bool:
    """Whether it is known which operators of this one's package have MPS kernels on macOS."""
    return bool(re.match(r"_?(aten|prims|quantized|sparse|c10d\w*|torchvision|image|torchaudio)::", operator))


def overloads_of(names: str, operators: set[str]) -> list[str]:
    """Return those of the operators that have one of the names, such as "add mul", in any overload."""
    wanted = {f"aten::{name}" for name in names.split()}
    return sorted(operator for operator in operators if operator.partition(".")[0] in wanted)


def find_operator(name: str) -> Any:
    """Return the overload with a dispatcher's name, such as "aten::add.out"."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def kernel_of(operator: str, key: str) -> Any:
    """Return the present kernel, which stays callable once it is overridden. It takes the dispatch keys first."""
    return TORCH.library.get_kernel(operator, key).call_boxed


def autocast_state(device_type: str) -> tuple[bool, torch.dtype]:
    """Return whether autocast is on for a type of device, and its type. This asks torch itself, past any patch."""
    if _release.HAS_AUTOCAST_BY_DEVICE_NAME:
        return C.is_autocast_enabled(device_type), C.get_autocast_dtype(device_type)
    if device_type == "cpu":
        return C.is_autocast_cpu_enabled(), C.get_autocast_cpu_dtype()
    return C.is_autocast_enabled(), C.get_autocast_gpu_dtype()


def autocast_type(device_type: str) -> torch.dtype | None:
    """Return the type that autocast gives on a type of device, or None if it is off. This asks past any patch."""
    has_switch = device_type in ("cpu", "cuda") or (
        _release.HAS_AUTOCAST_BY_DEVICE_NAME and C._is_autocast_available(device_type)
    )
    is_on, dtype = autocast_state(device_type) if has_switch else (False, None)
    return dtype if is_on else None


def set_cpu_autocast_state(is_enabled: bool, dtype: torch.dtype) -> None:
    if _release.HAS_AUTOCAST_BY_DEVICE_NAME:
        C.set_autocast_enabled("cpu", is_enabled)
        C.set_autocast_dtype("cpu", dtype)
    else:
        C.set_autocast_cpu_enabled(is_enabled)
        if is_enabled or dtype is torch.bfloat16:  # the only type that the first releases accept
            C.set_autocast_cpu_dtype(dtype)


def default_device() -> torch.device | None:
    """Return the device of `set_default_device` or `with device`. Unlike torch's getter, this makes no tensor."""
    context = getattr(sys.modules.get("torch.utils._device"), "DeviceContext", None)
    for position in reversed(range(C._len_torch_function_stack())) if context else ():
        if type(mode := C._get_function_stack_at(position)) is context:
            return mode.device
    return None


is_wrapped_by_func = getattr(getattr(C, "_functorch", None), "is_functorch_wrapped_tensor", lambda tensor: False)


def without_dispatch_modes() -> Any:
    return C._DisableTorchDispatch() if _release.CAN_DISABLE_DISPATCH_MODES else contextlib.nullcontext()


def is_dtensor(value: object) -> bool:
    """Return whether a value is a DTensor, without importing its module, which is slow."""
    module = sys.modules.get("torch.distributed.tensor") or sys.modules.get("torch.distributed._tensor")
    return isinstance(value, getattr(module, "DTensor", ()))


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. CUDA has an error type for it; the CPU and MPS raise a RuntimeError."""
    if isinstance(error, (MemoryError, getattr(torch.cuda, "OutOfMemoryError", MemoryError))):
        return True
    return type(error) is RuntimeError and bool(re.search("DefaultCPUAllocator|out of memory|bad_alloc", str(error)))


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_compiling() -> bool:
    """Whether torch.compile or torch.export is tracing, so that tensors hold no values."""
    return _release.HAS_IS_COMPILING and (
        torch.compiler.is_compiling() or C._get_dispatch_mode(C._TorchDispatchModeKey.FAKE) is not None
    )
