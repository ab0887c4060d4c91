"""torch's scaler becomes torchferry's as it is built, so it does not matter how the script imported it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.amp.scaler import GradScaler, TorchScaler

_CudaScaler: Any = torch.cuda.amp.GradScaler
_TAKES_DEVICE = _CudaScaler is not TorchScaler


class ReplacedScaler(GradScaler, _CudaScaler):  # type: ignore[misc]
    def __reduce_ex__(self, protocol: Any) -> Any:
        # A checkpoint that holds the whole scaler must open without torchferry.
        state = {**self.__getstate__(), "_per_optimizer_states": self._per_optimizer_states.copy()}
        del state["_skips"]
        return TorchScaler, (), state


def replace_torch_scaler(
    patches: Patches, asked_for: Collection[str], real_type: str, record: Callable[[], object], stage: Stage
) -> None:
    def make(original: Function) -> Function:
        def init(scaler: Any, *args: Any, **kwargs: Any) -> None:
            if _TAKES_DEVICE and args:
                device, args = args[0], args[1:]
            else:
                device = kwargs.pop("device", "cuda")
            if str(device).partition(":")[0] in asked_for:
                device = real_type
                if kwargs.get("enabled", args[4] if len(args) > 4 else True):
                    record()
                # A subclass builds on torch's private methods, so it keeps torch's implementation.
                if type(scaler) in (TorchScaler, _CudaScaler):
                    scaler.__class__ = ReplacedScaler
                    return GradScaler.__init__(scaler, device, *args, **kwargs)
            return original(scaler, *[device] * _TAKES_DEVICE, *args, **kwargs)

        return init

    wrap_method(patches, TorchScaler, "__init__", make, stage)
