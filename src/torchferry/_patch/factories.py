"""The interceptor of the functions that make a tensor on a `device=`, such as `torch.zeros` and `Tensor.new_ones`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchferry._patch.interceptor import Function, Handlers, Stage, has_a_proxy, intercept
from torchferry._patch.ledger import Patches

_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_strided eye
    from_dlpack from_file full full_like hamming_window hann_window kaiser_window linspace logspace normal ones
    ones_like rand rand_like randint randint_like randn randn_like randperm range scalar_tensor sparse_bsc_tensor
    sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor tensor
    tril_indices triu_indices zeros zeros_like fft.fftfreq fft.rfftfreq nested.nested_tensor nested.as_nested_tensor
"""
_METHODS = ("new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")


def functions() -> Iterator[tuple[Any, str]]:
    """Yield the module and name of each function that makes a tensor on a `device=`."""
    for dotted in _FACTORIES.split():
        module, _, name = dotted.rpartition(".")
        owner = getattr(torch, module, None) if module else torch
        if hasattr(owner, name):
            yield owner, name


class Creation:
    """One call of a factory. Handlers edit it, and it then runs once."""

    __slots__ = ("afterwards", "args", "function", "kwargs", "operator", "recover", "source")

    def __init__(
        self, operator: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], copies: bool
    ) -> None:
        self.operator, self.function, self.args, self.kwargs = operator, function, args, kwargs
        # The tensor whose device and type the result takes, unless the call names others.
        self.source: torch.Tensor | None = args[0] if copies and args and isinstance(args[0], torch.Tensor) else None
        # Returns the result after all, or raises, when the function has refused a type.
        self.recover: Callable[[Creation, TypeError], Any] | None = None
        self.afterwards: tuple[Callable[[Any], Any], ...] = ()  # each is given the result, and returns it

    @property
    def name(self) -> str:
        """The factory's plain name: "zeros" for both `torch.zeros` and `Tensor.new_zeros`."""
        return self.operator.rpartition(".")[2].removeprefix("new_")


_handlers: Handlers[Callable[[Creation], object]] = Handlers()


def add_handler(patches: Patches, handler: Callable[[Creation], object], stage: Stage) -> None:
    _handlers.add(patches, handler, stage)
    for owner, name in functions():
        copies = name.endswith("_like") or name in ("as_tensor", "asarray", "tensor")
        intercept(patches, owner, name, False, functools.partial(_entry, f"{owner.__name__}.{name}", copies))
    for name in _METHODS:
        intercept(patches, torch.Tensor, name, True, functools.partial(_entry, f"Tensor.{name}", True))


def _entry(operator: str, copies: bool, original: Function) -> Function:
    def create(*args: Any, **kwargs: Any) -> Any:
        if "memory_format" in kwargs and len(kwargs) == 1 and operator == "torch.ones_like":
            return original(*args, **kwargs)  # as every `backward()` calls it; no handler has anything to change
        if has_a_proxy(*args, *kwargs.values()):
            return original(*args, **kwargs)
        call = Creation(operator, original, args, kwargs, copies)
        for handle in _handlers.ordered:
            handle(call)
        try:
            result = call.function(*call.args, **call.kwargs)
        except TypeError as error:
            if call.recover is None:
                raise
            result = call.recover(call, error)
        for step in call.afterwards:
            result = step(result)
        return result

    return create
