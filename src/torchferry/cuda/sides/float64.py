"""float64, complex128 and float8 on a Mac, whose GPU lacks them.

Such a tensor is a plain CPU tensor whose memory is marked as held for a GPU. A call that takes or makes one runs on the
CPU, with copies of its other tensors, and its results of other types go to MPS. The copies are differentiable, so
autograd needs no help. No other call pays: the follower's short path takes only memory that is really on MPS.
"""

from __future__ import annotations

import numbers
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchferry import _torch, devices
from torchferry._patch import moves
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry._patch.moves import is_on_cpu
from torchferry._torch import HELD_TYPES, is_on_mps
from torchferry.cuda import sides
from torchferry.cuda.sides import HOST, running
from torchferry.cuda.sides.float64_cost import Cost
from torchferry.tensors import nests

Arguments = Sequence[Any]

_plain_to = _torch.C._TensorBase.to
# These read no values, or none from two tensors at once. Their results may be views, which a copy would spoil.
_TAKE_ANY_DEVICES = frozenset(
    """expand_as view_as reshape_as resize_as_ broadcast_tensors atleast_1d atleast_2d atleast_3d is_same_size is_set_to
    result_type _has_compatible_shallow_copy_type __repr__""".split()  # noqa: SIM905
)
# Beside a floating array, these round a tensor of no dimensions to the array's type.
_ARITHMETIC = frozenset(
    """add sub rsub mul div rdiv truediv true_divide pow rpow ipow lerp addcmul addcdiv clamp clip maximum minimum where
    lt le gt ge eq ne fill masked_fill foreach_mul foreach_div""".split()  # noqa: SIM905
)
_ASSIGNMENTS = ("copy_", "__setitem__")
_CASTS = ("float", "half", "bfloat16", "cfloat", "long", "int", "bool")
_LEAVES_VERSIONS_ALONE = "_amp_foreach_non_finite_check_and_unscale_"


def is_refusal(error: TypeError) -> bool:
    """Return whether MPS has refused a type that the call did not show: it came from data, a default or promotion."""
    return "MPS" in str(error) and "float64" in str(error)


def gpu_named_by(device: Any) -> torch.device | None:
    """Return the GPU's side that a device stands for, also where it is plainly "mps"."""
    side = sides.destination(device)
    if side is None and isinstance(device, str | torch.device) and str(device).startswith("mps"):
        return sides.gpu("mps", sides.current.index)
    return side if sides.is_gpu(side) else None


class Keeper:
    """Makes the calls and the moves that involve a GPU's float64."""

    def __init__(self, cost: Cost) -> None:
        self._cost = cost

    def call(self, side: torch.device, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Make a call of one side: on MPS if that can be done, and otherwise on the CPU."""
        if not sides.is_gpu(side):
            side = gpu_named_by(kwargs.get("device")) or HOST
        if side is HOST or running.is_staged or func is _plain_to:
            return func(*args, **kwargs)
        values = (*args, *kwargs.values())
        held = list(filter(sides.is_held, nests.operands(values))) if sides.held.is_used else []
        if not (held or any(type(value) in (torch.dtype, type) and value in HELD_TYPES for value in values)):
            try:
                result = func(*args, **kwargs)
                # torch's reflected operators turn any TypeError into this.
                if result is not NotImplemented or not all(isinstance(v, torch.Tensor | numbers.Number) for v in args):
                    return result
            except TypeError as error:
                if not is_refusal(error):
                    raise
        with _Mirrored(held):
            return self._call_with_float64(side, func, args, kwargs, held)

    def _call_with_float64(
        self, side: torch.device, func: Function, args: Arguments, kwargs: dict[str, Any], held: list[torch.Tensor]
    ) -> Any:
        name = str(getattr(func, "__name__", "")).partition(".")[0]
        if name in _TAKE_ANY_DEVICES:
            return func(*args, **kwargs)
        self._cost.begin(name)
        arrays = [t for t in nests.operands(args) if is_on_mps(t) and t.dim() and t.is_floating_point()]
        if name in _ASSIGNMENTS and is_on_mps(args[0]) and held:  # fetching all of the target could take long
            return func(*_each(args, lambda t: _sent(t, side, args[0].dtype if t.dtype in HELD_TYPES else t.dtype)))
        if arrays and held and name.strip("_") in _ARITHMETIC and not kwargs and all(map(_is_a_real_scalar, held)):
            with_scalars = _each(args, lambda tensor: _sent(tensor, side, torch.float32))
            if not (name.endswith("_") and with_scalars[0] is not args[0]):
                return func(*with_scalars)
        if name == "view" and not held:
            args = (_mirror_of(args[0], side), *args[1:])
        staging = _Staging(side)
        args, kwargs = (
            _each(args, staging.fetch),
            dict(zip(kwargs, _each([*kwargs.values()], staging.fetch), strict=True)),
        )
        if gpu_named_by(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if (generator := kwargs.get("generator")) is not None and generator.device.type == "mps":
            seed = torch.randint(2**31 - 1, (), generator=generator, device=generator.device)
            kwargs["generator"] = torch.Generator().manual_seed(int(seed))
        running.is_staged, started = True, time.perf_counter()
        try:
            result = func(*args, **kwargs)
        finally:
            running.is_staged = False
        if name not in _CASTS:
            self._cost.add(name, time.perf_counter() - started)
        staging.write_back(everything=name == _LEAVES_VERSIONS_ALONE)
        return staging.deliver(result, nests.operands([*args, *kwargs.values()]))

    def carry(self, move: moves.Move, source: torch.device, destination: torch.device | None) -> bool:
        """Do the part of a move that MPS cannot, and return whether that was all of it."""
        tensor, dtype = move.tensor, move.dtype or move.tensor.dtype
        is_held = sides.held.is_used and sides.is_held(tensor)
        if not (is_held or tensor.dtype in HELD_TYPES or dtype in HELD_TYPES):
            return False
        destination = destination or gpu_named_by(move.device)
        if not (sides.is_side(source) and sides.is_side(destination)) or source is destination is HOST:
            return False
        assert destination is not None
        is_kept = destination is not HOST and (dtype in HELD_TYPES or (is_held and dtype is tensor.dtype))
        if is_kept and not is_held:
            if sides.is_gpu(running.side) and not running.is_staged:
                return False  # inside a call, whose next steps nobody follows; MPS refuses, and `call` starts it again
            self._cost.begin(move.operator)
        options = {name: value for name, value in move.options.items() if name != "non_blocking"}
        with _Mirrored([tensor] * is_held):
            on_cpu = tensor if is_on_cpu(tensor) else tensor.cpu()  # MPS cannot convert on the way out either
            is_copied = options.pop("copy", False) or source is not destination
            move.tensor = _plain_to(on_cpu, dtype, copy=is_copied and on_cpu is tensor, **options)
        is_done = is_kept or destination is HOST
        move.device, move.dtype, move.options = None if is_done else destination, None, {}
        move.operator = "Tensor.to"  # which is what is left of it
        if move.tensor is not tensor:
            sides.mark(destination if is_done else HOST, move.tensor)
        return is_done


class _Staging:
    """The CPU's copies of one call's tensors, and the way back."""

    def __init__(self, side: torch.device) -> None:
        self._side = side
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor, int]] = {}

    def fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_on_mps(tensor):
            return tensor
        if id(tensor) not in self._copies:
            is_recorded = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(is_recorded):  # so that it counts its versions
                copy = tensor.cpu()
            self._copies[id(tensor)] = tensor, copy, copy._version
        return self._copies[id(tensor)][1]

    def write_back(self, everything: bool) -> None:
        for original, copy, version in self._copies.values():
            if everything or copy._version != version:
                (original if original.shape == copy.shape else original.resize_(copy.shape)).copy_(copy)

    def deliver(self, result: Any, operands: list[torch.Tensor]) -> Any:
        """Put a call's results on the GPU. An argument stays itself, and a view of one stays where that is."""
        originals = {id(copy): original for original, copy, _ in self._copies.values()}
        in_place = [tensor for tensor in operands if id(tensor) not in originals]

        def place(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in originals or not is_on_cpu(tensor) or sides.shares_memory(tensor, in_place):
                return originals.get(id(tensor), tensor)
            if tensor.dtype in HELD_TYPES:
                return sides.mark(self._side, tensor)
            if tensor.is_leaf and tensor.requires_grad:
                return tensor.detach().to(self._side).requires_grad_()
            return tensor.to(self._side)

        return _each([result], place)[0]


def _each(values: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    """Convert the tensors in nested tuples and lists. One that holds none is returned as it is."""
    if isinstance(values, torch.Tensor):
        return convert(values)
    if not isinstance(values, tuple | list):
        return values
    items = [value if type(value) in nests.ATOMS else _each(value, convert) for value in values]
    is_unchanged = all(new is old for new, old in zip(items, values, strict=True))
    return values if is_unchanged else getattr(values, "_make", type(values))(items)


def _is_a_real_scalar(tensor: torch.Tensor) -> bool:
    return tensor.dtype is torch.float64 and not tensor.dim()


def _sent(tensor: torch.Tensor, side: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Return a copy on MPS, in a type that it has, of a tensor that is held. Any other comes back as it is."""
    if not sides.is_held(tensor):
        return tensor
    return sides.mark(HOST, _plain_to(tensor, dtype, copy=True)).to(side)


def _mirror_of(tensor: torch.Tensor, side: torch.device) -> torch.Tensor:
    """Return an MPS tensor as a view of held memory, so that its bits can be read as float64."""
    source: Any = _torch.untyped_storage(tensor)
    if (mirror := getattr(source, "_torchferry_mirror", lambda: None)()) is None:
        mirror = sides.mark_storage(side, source.cpu())
        mirror._torchferry_source, source._torchferry_mirror = source, weakref.ref(mirror)
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(mirror, tensor.storage_offset(), tensor.shape, tensor.stride())


class _Mirrored:
    """Keeps the memory that `_mirror_of` made equal to its source, around each use."""

    def __init__(self, held: list[torch.Tensor]) -> None:
        self._mirrors = [holder for holder in map(sides.holder_of, held) if hasattr(holder, "_torchferry_source")]

    def __enter__(self) -> None:
        for mirror in self._mirrors:
            mirror.copy_(mirror._torchferry_source)

    def __exit__(self, *error: Any) -> None:
        for mirror in self._mirrors:
            mirror._torchferry_source.copy_(mirror)


def install(patches: Patches, cost: Cost) -> Keeper:
    def make_rebuild(original: Function) -> Function:
        """Fetch the memory that `torch.load` has put on MPS, before it knew that a tensor would read it as float64."""

        def rebuild_tensor(storage: Any, *args: Any) -> Any:
            raw = getattr(storage, "_untyped_storage", None)
            dtype = next((arg for arg in args if isinstance(arg, torch.dtype)), storage.dtype)
            if dtype in HELD_TYPES and raw is not None and raw.device.type == "mps":
                cost.begin("torch.load")
                # In place, since other tensors may share it, and the older format fills it later.
                storage._untyped_storage = sides.mark_storage(sides.of_storage(raw), raw.cpu())
            return original(storage, *args)

        return rebuild_tensor

    for name in ("_rebuild_tensor", "_rebuild_tensor_v3"):  # the second is for types that have no storage class
        wrap_method(patches, _torch.TORCH._utils, name, make_rebuild)
    patches.set(devices.pretended, "holds_float64", True)
    return Keeper(cost)
