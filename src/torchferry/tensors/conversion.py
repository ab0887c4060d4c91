"""Converting nests of tensors while identity and shared storage stay as they were."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from torchferry import _torch, devices
from torchferry.errors import TorchferryWarning
from torchferry.findings import callsite
from torchferry.tensors import aliasing, nests

T = TypeVar("T")
Retype = dict[torch.dtype, torch.dtype]

NARROWED: Retype = {torch.float64: torch.float32, torch.complex128: torch.complex64}
# float16 holds every value of each float8 type except e8m0, whose range needs float32.
WIDENED: Retype = {dtype: torch.float32 if "e8m0" in str(dtype) else torch.float16 for dtype in _torch.FLOAT8_TYPES}

_MODULE_STORES = ("_parameters", "_buffers", "_modules")


def detach(obj: T) -> T:
    """Detach every tensor in a nest from autograd.

    Args:
        obj: A tensor, or any nest of containers and dataclasses. Other values, modules included, pass through.

    Returns:
        The same structure. Its tensors share memory with the originals, and one that appeared twice is still one.

    Examples:
        >>> import torch, torchferry as ferry
        >>> weight = torch.ones(2, requires_grad=True)
        >>> first, second = ferry.detach([weight, weight])
        >>> first is second, first.requires_grad
        (True, False)
    """
    return map_tensors(obj, torch.Tensor.detach)


def to_numpy(obj: Any) -> Any:
    """Convert every tensor in a nest to a numpy array, from any device.

    Args:
        obj: A tensor, or any nest of containers and dataclasses. Other values, modules included, pass through.

    Returns:
        The same structure, holding arrays. bfloat16 and float8 become float32, complex32 becomes complex64, and
        sparse tensors become dense. A CPU tensor that needs no conversion shares its memory with its array.

    Examples:
        >>> import torch, torchferry as ferry
        >>> ferry.to_numpy({"loss": torch.ones(2, dtype=torch.bfloat16, requires_grad=True), "step": 7})
        {'loss': array([1., 1.], dtype=float32), 'step': 7}
    """
    retype: Retype = dict.fromkeys([torch.bfloat16, *WIDENED], torch.float32) | {torch.complex32: torch.complex64}
    plain = detach(obj)
    on_cpu = convert((tensor for _, tensor in named_tensors(plain)), devices.resolve("cpu"), retype)

    def as_array(tensor: torch.Tensor) -> Any:
        tensor = on_cpu.get(id(tensor), tensor)
        dense = tensor if tensor.layout is torch.strided else tensor.to_dense()
        return dense.resolve_conj().resolve_neg().numpy()

    return map_tensors(plain, as_array)


def map_tensors(obj: Any, replace: Callable[[torch.Tensor], Any]) -> Any:
    return nests.Rebuilder(lambda leaf: replace(leaf) if isinstance(leaf, torch.Tensor) else leaf)(obj)


def named_tensors(obj: Any) -> Iterator[tuple[nests.Path, torch.Tensor]]:
    """Yield each tensor in a nest under each of its paths, with modules' plain attributes and optimizers' state."""
    return ((path, leaf) for path, leaf in nests.leaves(obj, contents) if isinstance(leaf, torch.Tensor))


def contents(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return what is inside a node as `nests.children` does, but enter modules and optimizers too."""
    if isinstance(node, torch.nn.Module):
        registered = [item for store in _MODULE_STORES for item in getattr(node, store).items()]
        return [*registered, *(item for item in vars(node).items() if item[0] not in _MODULE_STORES)]
    if isinstance(node, torch.optim.Optimizer):
        return [("param_groups", node.param_groups), ("state", list(node.state.values()))]
    return nests.children(node)


def retype_for(device: torch.device) -> Retype:
    """Map each type that a device lacks to the one that stands in for it."""
    if device.type in ("cpu", "cuda") or device.type not in devices.BACKENDS:
        return {}
    held = devices.backend_of(device).float8_types()
    widened = {old: new for old, new in WIDENED.items() if old not in held}
    has_float64 = devices.pretended.holds_float64 or devices.backend_of(device).capabilities(device).float64
    return widened if has_float64 else NARROWED | widened


def warn_of_retyping(named: Iterable[tuple[nests.Path, torch.dtype, bool]], device: torch.device) -> None:
    """Warn once for each replaced type. `named` has each tensor's path, its old type, and whether it overflows."""
    retype = retype_for(device)
    by_type: dict[torch.dtype, list[str]] = {}
    for path, dtype, overflowed in named:
        if dtype in retype:
            note = " (some values overflow to infinity)" if overflowed else ""
            by_type.setdefault(dtype, []).append(nests.path_text(path) + note)
    for dtype, names in by_type.items():
        old, new = _torch.dtype_name(dtype), _torch.dtype_name(retype[dtype])
        callsite.warn(f"{device.type} has no {old}, so these became {new}: {nests.name_some(names)}", TorchferryWarning)


def overflows(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> bool:
    """Return whether narrowing to `dtype`, by default single precision, would turn a finite value into infinity."""
    dtype = dtype or NARROWED.get(tensor.dtype)
    if dtype is None or tensor.dtype in WIDENED or not aliasing.is_dense(tensor) or _torch.is_compiling():
        return False
    values = tensor.detach()
    return bool((values.to(dtype).isinf() & values.isfinite()).any())


def convert(
    tensors: Iterable[torch.Tensor],
    device: torch.device | None,
    retype: Retype,
    copy: bool = False,
    whole: bool = False,
) -> dict[int, torch.Tensor]:
    """Return detached copies (twins) of the tensors that must change, by the original's id. `device=None` moves none.

    With `whole`, a view's entire storage is copied, so it keeps its offset and strides.
    """
    twins: dict[int, torch.Tensor] = {}
    for group in aliasing.alias_groups(tensors):
        target = device or group[0].device
        for views in _convertible_together(group, retype):
            first = views[0]
            if not (copy or first.dtype in retype or first.device != target):
                continue
            if (len(views) > 1 or (whole and aliasing.is_dense(first))) and target.type != "meta":
                twins.update(zip(map(id, views), aliasing.copy_group(views, target, retype, whole), strict=True))
                continue
            for view in views:
                lazy = aliasing.is_lazy(view)
                source = (view.data if lazy else view.detach()).to(retype.get(view.dtype, view.dtype))
                twins[id(view)] = source.to(target, copy=copy and source.dtype == view.dtype)
    return twins


def _convertible_together(group: Sequence[torch.Tensor], retype: Retype) -> Iterable[list[torch.Tensor]]:
    """Split views by type: one that reads a retyped tensor's bits as another type cannot share them any longer."""
    parts: dict[Any, list[torch.Tensor]] = {}
    for view in group:
        family = str(view.dtype).replace("complex128", "float64").replace("complex64", "float32")
        parts.setdefault(family if view.dtype in retype else None, []).append(view)
    return parts.values()


def restore_role(original: torch.Tensor, twin: torch.Tensor) -> torch.Tensor:
    """Make a detached twin a leaf of the original's class, with its attributes and `requires_grad`."""
    requires_grad = original.requires_grad and (twin.is_floating_point() or twin.is_complex())
    if aliasing.is_lazy(original):
        lazy: Any = type(original)
        return lazy(requires_grad, device=twin.device, dtype=twin.dtype)
    if type(twin) is not type(original):
        twin = torch.Tensor._make_subclass(type(original), twin, requires_grad)
    if aliasing.is_dense(original):
        vars(twin).update(vars(original))
    return twin.requires_grad_(requires_grad)


def substitute(obj: Any, twins: dict[int, torch.Tensor]) -> Any:
    """Replace tensors with their twins, through `restore_role`. Modules change in place; containers are rebuilt."""

    def replace(leaf: Any) -> Any:
        if isinstance(leaf, torch.nn.Module):
            for module in leaf.modules():
                replace_attributes(module, rebuild)
        return restore_role(leaf, twins[id(leaf)]) if id(leaf) in twins else leaf

    rebuild = nests.Rebuilder(replace)
    return rebuild(obj)


def replace_attributes(module: torch.nn.Module, rebuild: Callable[[Any], Any]) -> None:
    """Pass a module's own parameters, buffers and plain attributes through `rebuild`."""
    stores: list[Any] = [module._parameters, module._buffers, vars(module)]
    for store in stores:
        for name, value in list(store.items()):
            if name not in _MODULE_STORES and (new := rebuild(value)) is not value:
                store[name] = new
