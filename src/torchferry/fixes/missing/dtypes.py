"""Types that MPS lacks: float64 and complex128 are narrowed, and float8 is widened, on every route to the device."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from torchferry import _torch, devices, tensors
from torchferry._patch import factories, moves
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, Stage, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.on_cpu import MPS, is_on_mps, names_mps
from torchferry.tensors import aliasing

_NO_FLOAT64 = (
    "TypeError: Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
    "Please use float32 instead."
)
_NO_SUCH_TYPE = "TypeError: Trying to convert {} to the MPS backend but it does not have support for that dtype."
_TAKE_A_DTYPE = ("sum", "nansum", "mean", "nanmean", "prod", "cumsum", "cumprod", "softmax", "log_softmax", "norm")
# Their values are not given, so there is nothing to compute exactly on the CPU first.
_WITHOUT_VALUES = ("empty", "zeros", "ones", "rand", "normal")

FLOAT64 = Rule(
    "float64",
    "downcast",
    "float64 and complex128 bound for MPS become float32 and complex64. `run` keeps them, unless it is told to narrow.",
    "Use float32 on MPS (`.float()` before the move, or `dtype=torch.float32`), or compute on the CPU.",
    problem=_NO_FLOAT64,
    changes_results=True,
)
FLOAT64_OVERFLOW = Rule(
    "float64-overflow",
    "overflow",
    "Narrowing float64 for MPS turns values beyond float32's range into infinity.",
    "Rescale the values, or keep them on the CPU.",
    problem=_NO_FLOAT64,
    changes_results=True,
)


@fix(
    FLOAT64,
    FLOAT64_OVERFLOW,
    when=When("mps", torch=Releases("1.12")),
    issue=122602,
    verified="simulator",
    reproducer="assert torch.ones(2, dtype=torch.float64).to('mps').sum() == 2",
)
def install_narrowing(patches: Patches, log: Log) -> None:
    _Retyping(log, tensors.NARROWED).install(patches)


FLOAT8 = Rule(
    "float8",
    "precision",
    "float8 types that MPS lacks are widened to float16. The values stay, but the tensor's bytes and `finfo` are then "
    "float16's. `run` keeps float8, unless it is told to narrow float64.",
    "Convert to float16 on the CPU first.",
    changes_results=True,
)


@fix(
    FLOAT8,
    when=When("mps", torch=Releases("2.1")),
    issue=132624,
    verified="simulator",
    reproducer="assert torch.ones(2).to(torch.float8_e5m2).to('mps').half().sum() == 2",
)
def install_widening(patches: Patches, log: Log) -> None:
    held = devices.BACKENDS["mps"].float8_types()
    _Retyping(log, {old: new for old, new in tensors.WIDENED.items() if old not in held}).install(patches)


class _Retyping:
    def __init__(self, log: Log, retype: tensors.Retype) -> None:
        self._log, self._types = log, retype
        self._is_narrowing = torch.float64 in retype
        self._spellings = {name: dtype for name, dtype in moves.PYTHON_TYPES.items() if dtype in retype}
        self._spellings.update({dtype: dtype for dtype in retype})

    @property
    def _retype(self) -> tensors.Retype:
        return {} if devices.pretended.holds_float64 else self._types

    def install(self, patches: Patches) -> None:
        def function(owner: Any, name: str, make: Any) -> None:
            wrap_function(patches, owner, name, functools.partial(make, f"{owner.__name__}.{name}"))

        def method(name: str, make: Any) -> None:
            wrap_method(patches, torch.Tensor, name, functools.partial(make, f"Tensor.{name}"))

        factories.add_handler(patches, self._retype_creation, Stage.RETYPE)
        casts = ["double", "cdouble"] if self._is_narrowing else []
        moves.add_handler(patches, self._retype_move, Stage.RETYPE, ["type", "type_as", *casts])
        self._patch_loading(patches)
        if not self._is_narrowing:
            return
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
            if type(value) in (torch.dtype, type) and self._spellings.get(value) in self._retype:
                return self._spellings[value]
        return None

    def _replacement(self, operator: str, dtype: torch.dtype) -> torch.dtype:
        old, new = _torch.dtype_name(dtype), _torch.dtype_name(self._retype[dtype])
        if self._is_narrowing:
            advice = f"Use {new} on MPS (`.float()` before the move, or `dtype=torch.{new}`), or compute on the CPU."
            self._log.record(FLOAT64, operator, f"{old} -> {new}", cure=advice)
        else:
            problem = _NO_SUCH_TYPE.format(old.capitalize())
            self._log.record(FLOAT8, operator, f"{old} -> {new}", problem, f"Convert to {new} on the CPU first.")
        return self._retype[dtype]

    def _converted(self, operator: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Return a copy, as a real conversion does, in the type that stands in for `dtype`, and not yet moved."""
        new = self._replacement(operator, dtype)
        if not self._is_narrowing and tensor.dtype is not dtype:
            return tensor.cpu().to(dtype).to(new)  # rounded as float8 would
        if tensors.overflows(tensor):
            action = f"values beyond {_torch.dtype_name(new)}'s range overflow to infinity"
            self._log.record(FLOAT64_OVERFLOW, operator, action)
        return tensor.to(new, copy=True)

    def _retype_move(self, move: moves.Move) -> bool:
        tensor = move.tensor
        if move.dtype not in self._retype and tensor.dtype not in self._retype:
            return False
        dtype = move.dtype or tensor.dtype
        device = tensor.device if move.device is None else move.device
        if names_mps(device):
            move.tensor = self._converted(move.operator, tensor, dtype) if dtype in self._retype else tensor.to(dtype)
            move.dtype = None
        elif is_on_mps(tensor):  # MPS cannot convert on the way out either
            move.tensor = tensor.cpu()
        else:
            return False
        move.device = device
        move.options.pop("non_blocking", None)  # the converted tensor would be freed before the copy had run
        return True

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
            if not (self._retype and (is_on_mps(input) or is_on_mps(exponent))):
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

    def _retype_creation(self, call: factories.Creation) -> None:
        source, device = call.source, call.kwargs.get("device")
        dtype = call.kwargs.get("dtype") or (None if source is None else source.dtype)
        lacking = dtype and self._lacking([dtype])
        if lacking and (is_on_mps(source) if device is None else names_mps(device)):
            call.function = functools.partial(self._create_retyped, call, call.function, lacking)
        elif torch.float64 in self._retype:
            call.recover = self._recover

    def _recover(self, call: factories.Creation, error: TypeError) -> Any:
        """Make a tensor again, narrowed, if MPS refused it as float64."""
        # The call did not show it: the type came from the data or a default, or the device from a default.
        if "MPS" not in str(error) or "float64" not in str(error):
            raise error
        dtype = self._lacking([call.kwargs.get("dtype")]) or torch.float64
        return self._create_retyped(call, call.function, dtype, *call.args, **call.kwargs)

    def _create_retyped(
        self, call: factories.Creation, create: Function, lacking: torch.dtype, /, *args: Any, **kwargs: Any
    ) -> Any:
        if call.name.startswith(_WITHOUT_VALUES):
            return create(*args, **{**kwargs, "dtype": self._replacement(call.operator, lacking)})
        needs_grad = kwargs.pop("requires_grad", False)
        exact = create(*(arg.cpu() if is_on_mps(arg) else arg for arg in args), **{**kwargs, "device": "cpu"})
        result = (self._converted(call.operator, exact, exact.dtype) if exact.dtype in self._retype else exact).to(MPS)
        return result.requires_grad_() if needs_grad else result

    def _patch_loading(self, patches: Patches) -> None:
        """Retype what `torch.load` puts on MPS as raw storages. Tensors that share one storage still do afterwards."""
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
    """Return a storage's device by asking the untyped storage, since the typed one warns that it is deprecated."""
    return getattr(storage, "_untyped_storage", storage).device
