"""Types that MPS lacks: float64 and complex128 are narrowed, and float8 is widened, on every route to the device."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from torchferry import _torch, devices, tensors
from torchferry._patch import interceptor
from torchferry._patch.interceptor import Function, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.records import Change, Log
from torchferry.fixes.on_cpu import MPS, is_on_mps, names_mps
from torchferry.tensors import aliasing

_NO_FLOAT64 = (
    "TypeError: Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
    "Please use float32 instead."
)
_NO_SUCH_TYPE = "TypeError: Trying to convert {} to the MPS backend but it does not have support for that dtype."
_PYTHON_TYPES: dict[Any, torch.dtype] = {float: torch.float64, complex: torch.complex128}
_TAKE_A_DTYPE = ("sum", "nansum", "mean", "nanmean", "prod", "cumsum", "cumprod", "softmax", "log_softmax", "norm")
# Their values are not given, so there is nothing to compute exactly on the CPU first.
_WITHOUT_VALUES = ("empty", "zeros", "ones", "rand", "normal")


def install_narrowing(patches: Patches, log: Log) -> None:
    _Retyping(log, tensors.NARROWED).install(patches)


def install_widening(patches: Patches, log: Log) -> None:
    held = devices.BACKENDS["mps"].float8_types()
    _Retyping(log, {old: new for old, new in tensors.WIDENED.items() if old not in held}).install(patches)


class _Retyping:
    def __init__(self, log: Log, retype: tensors.Retype) -> None:
        self._log, self._retype = log, retype
        self._is_narrowing = torch.float64 in retype
        self._spellings = {name: dtype for name, dtype in _PYTHON_TYPES.items() if dtype in retype}
        self._spellings.update({dtype: dtype for dtype in retype})

    def install(self, patches: Patches) -> None:
        def function(owner: Any, name: str, make: Any) -> None:
            wrap_function(patches, owner, name, functools.partial(make, f"{owner.__name__}.{name}"))

        def method(name: str, make: Any) -> None:
            wrap_method(patches, torch.Tensor, name, functools.partial(make, f"Tensor.{name}"))

        for owner, name in interceptor.factories():
            function(owner, name, self._make_factory)
        for name in interceptor.FACTORY_METHODS:
            method(name, self._make_factory)
        method("to", self._make_to)
        method("type", self._make_type)
        self._patch_loading(patches)
        if not self._is_narrowing:
            return
        method("double", functools.partial(self._make_cast, torch.float64))
        method("cdouble", functools.partial(self._make_cast, torch.complex128))
        method("float_power", self._make_float_power)
        function(torch, "float_power", self._make_float_power)
        for name in _TAKE_A_DTYPE:
            method(name, self._make_reduction)
            function(torch, name, self._make_reduction)
        for name in ("norm", "vector_norm", "matrix_norm"):
            function(torch.linalg, name, self._make_reduction)
        for name in ("softmax", "log_softmax"):
            function(torch.special, name, self._make_reduction)

    def _lacking(self, values: Iterable[Any]) -> torch.dtype | None:
        for value in values:
            if type(value) in (torch.dtype, type) and value in self._spellings:
                return self._spellings[value]
        return None

    def _replacement(self, operator: str, dtype: torch.dtype) -> torch.dtype:
        old, new = _torch.dtype_name(dtype), _torch.dtype_name(self._retype[dtype])
        if self._is_narrowing:
            advice = f"Use {new} on MPS (`.float()` before the move, or `dtype=torch.{new}`), or compute on the CPU."
            self._log.note(Change("downcast", operator, f"{old} -> {new}", _NO_FLOAT64, advice))
        else:
            problem = _NO_SUCH_TYPE.format(old.capitalize())
            self._log.note(
                Change("precision", operator, f"{old} -> {new}", problem, f"Convert to {new} on the CPU first.")
            )
        return self._retype[dtype]

    def _converted(self, operator: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The tensor, where it is, in the type that stands in for `dtype`. It is new, as a real conversion's is."""
        new = self._replacement(operator, dtype)
        if not self._is_narrowing and tensor.dtype is not dtype:
            return tensor.cpu().to(dtype).to(new)  # rounded as float8 would
        if tensors.overflows(tensor):
            action = f"values beyond {_torch.dtype_name(new)}'s range overflow to infinity"
            self._log.note(
                Change("overflow", operator, action, _NO_FLOAT64, "Rescale the values, or keep them on the CPU.")
            )
        return tensor.to(new, copy=True)

    def _make_to(self, operator: str, original: Function) -> Function:
        def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            asked = self._lacking(args) or (kwargs and self._lacking(kwargs.values()))
            if not asked and tensor.dtype not in self._retype:
                return original(tensor, *args, **kwargs)
            device, dtype, layout = _destination(tensor, args, kwargs)
            if not names_mps(device):
                if is_on_mps(tensor):  # MPS cannot convert on the way out either
                    return original(tensor.cpu(), device, dtype, **layout)
                return original(tensor, *args, **kwargs)
            ready = self._converted(operator, tensor, dtype) if dtype in self._retype else original(tensor, dtype)
            return original(ready, device, **layout)

        return to

    def _make_cast(self, dtype: torch.dtype, operator: str, original: Function) -> Function:
        def cast(tensor: torch.Tensor, **kwargs: Any) -> Any:
            return self._converted(operator, tensor, dtype) if is_on_mps(tensor) else original(tensor, **kwargs)

        return cast

    def _make_type(self, operator: str, original: Function) -> Function:
        def type_(tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
            if is_on_mps(tensor):
                if lacking := self._lacking([dtype]):
                    return self._converted(operator, tensor, lacking).to(tensor.device)
                if dtype in (torch.DoubleTensor, "torch.DoubleTensor"):
                    tensor = tensor.cpu()
            return original(tensor, dtype, *args, **kwargs)

        return type_

    def _make_reduction(self, operator: str, original: Function) -> Function:
        def reduce(*args: Any, **kwargs: Any) -> Any:
            if "dtype" in kwargs or len(args) > 2:
                dtype = self._lacking([kwargs.get("dtype"), *args[2:]])
                if dtype and is_on_mps(args[0] if args else kwargs.get("input")):
                    args, kwargs = self._with_dtype(args, kwargs, self._replacement(operator, dtype))
            return original(*args, **kwargs)

        return reduce

    def _make_float_power(self, operator: str, original: Function) -> Function:
        def float_power(input: Any, exponent: Any, **kwargs: Any) -> Any:
            if not (is_on_mps(input) or is_on_mps(exponent)):
                return original(input, exponent, **kwargs)
            self._replacement(operator, torch.float64)
            base, power = (
                x.to(torch.promote_types(x.dtype, torch.float32)) if isinstance(x, torch.Tensor) else x
                for x in (input, exponent)
            )
            return torch.pow(base, power, **kwargs)

        return float_power

    def _with_dtype(self, args: tuple[Any, ...], kwargs: dict[str, Any], new: torch.dtype) -> tuple[Any, Any]:
        if self._lacking(args):
            return tuple(new if self._lacking([arg]) else arg for arg in args), kwargs
        return args, {**kwargs, "dtype": new}

    def _make_factory(self, operator: str, original: Function) -> Function:
        name = operator.rpartition(".")[2].removeprefix("new_")
        follows_first = operator.startswith("Tensor.") or name.endswith("_like") or name in ("as_tensor", "asarray")

        def factory(*args: Any, **kwargs: Any) -> Any:
            source = (
                args[0] if args and isinstance(args[0], torch.Tensor) and (follows_first or name == "tensor") else None
            )
            dtype = kwargs.get("dtype") or (None if source is None else source.dtype)
            if dtype is not None and (dtype := self._lacking([dtype])):
                device = kwargs.get("device")
                if is_on_mps(source) if device is None else names_mps(device):
                    return remake(args, kwargs, dtype)
            try:
                return original(*args, **kwargs)
            except TypeError as error:
                # The type came from the data or the default type, or the device from the default device.
                if not self._is_narrowing or "MPS" not in str(error) or "float64" not in str(error):
                    raise
            return remake(args, kwargs, dtype or torch.float64)

        def remake(args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
            if name.startswith(_WITHOUT_VALUES):
                return original(*args, **{**kwargs, "dtype": self._replacement(operator, dtype)})
            needs_grad = kwargs.pop("requires_grad", False)
            on_cpu = [arg.cpu() if is_on_mps(arg) else arg for arg in args]
            exact = original(*on_cpu, **{**kwargs, "device": "cpu"})
            result = (self._converted(operator, exact, exact.dtype) if exact.dtype in self._retype else exact).to(MPS)
            return result.requires_grad_() if needs_grad else result

        return factory

    def _patch_loading(self, patches: Patches) -> None:
        """`torch.load` moves raw storages, and only then makes tensors of them. Views of one must stay so."""
        converted: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

        def rebuild(storage: Any, dtype: torch.dtype, offset: int, size: Any, stride: Any) -> torch.Tensor:
            if storage not in converted:
                raw = getattr(storage, "_untyped_storage", None)
                data = aliasing.storage_bytes(storage._untyped() if raw is None else raw).cpu()
                converted[storage] = self._converted("torch.load", aliasing.reinterpret(data, dtype), dtype).to(MPS)
            return converted[storage].as_strided(size, stride, offset).detach()

        def make(original: Function) -> Function:
            def rebuild_tensor(storage: Any, offset: int, size: Any, stride: Any) -> Any:
                if storage.dtype in self._retype and _device_of(storage).type == "mps":
                    return rebuild(storage, storage.dtype, offset, size, stride)
                return original(storage, offset, size, stride)

            return rebuild_tensor

        def make_v3(original: Function) -> Function:
            def rebuild_tensor(storage: Any, offset: int, size: Any, stride: Any, *rest: Any) -> Any:
                requires_grad, _, dtype = rest[:3]
                if dtype in self._retype and _device_of(storage).type == "mps":
                    return rebuild(storage, dtype, offset, size, stride).requires_grad_(requires_grad)
                return original(storage, offset, size, stride, *rest)

            return rebuild_tensor

        wrap_method(patches, _torch.TORCH._utils, "_rebuild_tensor", make)
        if not self._is_narrowing:
            wrap_method(patches, _torch.TORCH._utils, "_rebuild_tensor_v3", make_v3)
            allowed = getattr(_torch.TORCH, "_weights_only_unpickler", None)
            if allowed is not None:  # it caches the functions that it allows
                allowed._get_allowed_globals.cache_clear()
                patches.on_undo(allowed._get_allowed_globals.cache_clear)


def _device_of(storage: Any) -> torch.device:
    """Asked of the untyped storage, since the typed one warns that it is deprecated."""
    return getattr(storage, "_untyped_storage", storage).device


def _destination(
    tensor: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """The device, type and memory format that the arguments of `Tensor.to` ask for."""
    device, dtype = kwargs.get("device"), kwargs.get("dtype")
    for value in (*args, kwargs.get("other"), kwargs.get("tensor")):
        if isinstance(value, torch.Tensor):
            device, dtype = value.device, value.dtype
        elif isinstance(value, torch.dtype | type):
            dtype = value
        elif value is not None and not isinstance(value, bool):
            device = value
    layout = {"memory_format": kwargs["memory_format"]} if "memory_format" in kwargs else {}
    return tensor.device if device is None else device, _PYTHON_TYPES.get(dtype, dtype) or tensor.dtype, layout
