"""`torch.cuda.FloatTensor` and its kin, wherever a tensor type can be named."""

from __future__ import annotations

from typing import Any

import torch

from torchferry import _release
from torchferry._patch import moves
from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.target import Target
from torchferry.findings import callsite

TYPE_NAMES = tuple(
    f"{name}Tensor" for name in ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
)


def install(patches: Patches, target: Target) -> None:
    class TensorType(type):
        dtype: torch.dtype

        @callsite.entry_point
        def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
            real = target.redirect(moves.cuda_request(device), f"torch.cuda.{cls.__name__}")
            if args and isinstance(args[0], torch.Tensor):
                return args[0].to(real, cls.dtype)
            return getattr(torch, cls.__name__)(*args, **kwargs).to(real)

        @callsite.entry_point
        def __instancecheck__(cls, value: Any) -> bool:
            is_match = isinstance(value, torch.Tensor) and value.dtype is cls.dtype and not value.is_sparse
            return is_match and target.caller_sees_cuda() and sides.is_gpu(sides.of(value))

    dtypes: dict[Any, torch.dtype] = {}
    for name in TYPE_NAMES:
        real_type = getattr(torch.cuda, name)
        members = {"dtype": real_type.dtype, "is_cuda": True, "is_sparse": False, "layout": torch.strided}
        stand_in = TensorType(name, (), {**members, "__module__": "torch.cuda"})
        patches.set(torch.cuda, name, stand_in)
        dtypes.update(dict.fromkeys([real_type, stand_in, f"torch.cuda.{name}"], real_type.dtype))

    def make_sparse(name: str) -> Function:
        @callsite.entry_point
        def sparse(*args: Any, device: Any = None) -> torch.Tensor:
            on_cpu = (arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args)
            return getattr(torch.sparse, name)(*on_cpu).to(target.redirect("cuda", f"torch.cuda.sparse.{name}"))

        return sparse

    for name in TYPE_NAMES:
        if hasattr(torch.cuda.sparse, name):
            patches.set(torch.cuda.sparse, name, make_sparse(name))

    default = _DefaultOnTarget(patches, target)

    def make_set_default(original: Function) -> Function:
        def set_default_tensor_type(kind: Any) -> None:
            if kind in dtypes:
                target.redirect("cuda", "torch.set_default_tensor_type")
                torch.set_default_dtype(dtypes[kind])
            else:
                original(kind)
            default.switch(kind in dtypes)

        return set_default_tensor_type

    wrap_function(patches, torch, "set_default_tensor_type", make_set_default)


class _DefaultOnTarget:
    """Imitates a CUDA default type, which places `torch.Tensor(...)` too, and not only factories' results."""

    def __init__(self, patches: Patches, target: Target) -> None:
        self._target = target
        self._while_on: Patches | None = None
        patches.on_undo(lambda: self.switch(False))

    def switch(self, on: bool) -> None:
        if self._while_on and not on:
            self._while_on.undo()
            self._while_on = None
        elif on and not self._while_on:
            if not _release.HAS_DEFAULT_DEVICE_FOR_TYPES:
                raise self._target.refuse(
                    "torch.set_default_tensor_type", "A CUDA default type", "Upgrade to torch 2.1."
                )
            self._while_on = Patches()
            torch.set_default_device(self._target.device)
            self._while_on.on_undo(lambda: torch.set_default_device(None))
            self._while_on.wrap(torch.Tensor, "__init__", self._make_init)

    def _make_init(self, original: Function) -> Function:
        def init(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            if type(tensor) is torch.Tensor and not (args and isinstance(args[0], torch.Tensor)):
                tensor.data = tensor.to(self._target.device)

        return init
