"""What a capture writes down: calls, whose tensors are named by their place in memory, as a GPU's kernels see them."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchferry import _torch

_empty = _torch.C._VariableFunctions.empty


class Buffer:
    """One storage. It is held only if it outlasts the capture; each replay allocates the others afresh."""

    def __init__(self, storage: Any, is_new: bool) -> None:
        self.find = weakref.ref(storage)
        self.kept = None if is_new else storage
        self.nbytes = storage.nbytes()

    def keep(self) -> None:
        self.kept = self.find()


@dataclasses.dataclass(frozen=True)
class View:
    """A dense tensor's layout when it was recorded. Reshaping or rebinding the script's tensor does not change it."""

    buffer: Buffer
    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, tensor: torch.Tensor, buffer: Buffer) -> View:
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return cls(buffer, tensor.dtype, *layout, tensor.is_conj(), tensor.is_neg())

    def on(self, storage: Any) -> torch.Tensor:
        tensor = _empty(0, dtype=self.dtype, device=storage.device).set_(storage, self.offset, self.size, self.stride)
        _torch.C._set_conj(tensor, self.is_conj)
        _torch.C._set_neg(tensor, self.is_neg)
        return tensor


@dataclasses.dataclass
class Step:
    """A call. Among its arguments, a `View` stands for a tensor, and a `Step` for its own result."""

    function: Callable[..., Any]
    args: Any = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Each new tensor, with the Python that picks it out of the result, such as "[0]".
    results: list[tuple[str, View]] = dataclasses.field(default_factory=list)
    with_out: Callable[..., Any] | None = None  # the same function with `out=`, which saves a copy
    only_allocates: bool = False
    has_certain_shapes: bool = True
    is_grad_enabled: bool = dataclasses.field(default_factory=torch.is_grad_enabled)  # some kernels ask

    def operands(self) -> Iterator[View]:
        for _, leaf in leaves([self.args, list(self.kwargs.values())]):
            if isinstance(leaf, Step):
                yield from leaf.operands()
            elif isinstance(leaf, View):
                yield leaf


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from leaves(item, f"{path}[{position}]")
    else:
        yield path, value


def tensors_in(*values: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(values) if isinstance(leaf, torch.Tensor)]


def map_tensors(convert: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map_tensors(convert, item) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map_tensors(convert, item) for item in value)
    if type(value) is dict:
        return {name: map_tensors(convert, item) for name, item in value.items()}
    return convert(value) if isinstance(value, torch.Tensor) else value


def dense_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the tensors that hold its data, by the Python that picks each out ("" for itself), or else {}."""
    if tensor.is_sparse:
        return {"._indices()": tensor._indices(), "._values()": tensor._values()}
    is_special = tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor()
    return {"": tensor} if tensor.layout is torch.strided and not is_special else {}
