"""Clearing the optimizer options that exist for CUDA's sake."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.tensors import nests

CAPTURABLE_OPTIMIZERS = ("Adadelta", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
# False to torch, while a graph's capture can tell that it was asked for, also in a copied or reloaded optimizer.
_CLEARED_CAPTURABLE = 0


def is_capturable(group: dict[str, Any]) -> bool:
    """Return whether the script asked for `capturable` in a group of parameters, even if it was then cleared."""
    return bool(flag := group.get("capturable")) or type(flag) is type(_CLEARED_CAPTURABLE)


def drop_optimizer_flags(patches: Patches, device: torch.device, report: Callable[[str, str], object]) -> None:
    """Clear `capturable`, and `fused` where the device has no such kernel, in torch's optimizers.

    `report` is told the optimizer's name and the flag.
    """

    def cleared(optimizer: Any, options: Any, parameters: Any) -> dict[str, Any]:
        if not any(getattr(parameter, "device", None) == device for parameter in parameters):
            return {}
        names = [kind.__name__ for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.optim.")]
        has_fused = _torch.has_kernel(f"aten::_fused_{names[0].lower()}_", device.type.upper())
        flags = [flag for flag in ("capturable", "fused")[: 1 if has_fused else 2] if options.get(flag)]
        for flag in flags:
            report(names[0], flag)
        if "capturable" in flags and options.get("foreach") and nests.operands(map(options.get, ("lr", "betas"))):
            flags.append("foreach")  # it takes tensors for these only when capturable
        return {flag: _CLEARED_CAPTURABLE if flag == "capturable" else False for flag in flags}

    def make_init(original: Function) -> Function:
        def init(optimizer: Any, params: Any, *args: Any, **kwargs: Any) -> None:
            if (kwargs.get("fused") or kwargs.get("capturable")) and not isinstance(params, torch.Tensor):
                params = list(params)
                for group in (item for item in params if isinstance(item, dict)):
                    if isinstance(group["params"], Iterator):
                        group["params"] = list(group["params"])
                options = {**dict(zip(("lr", "betas"), args, strict=False)), **kwargs}
                kwargs.update(cleared(optimizer, options, (leaf for _, leaf in nests.leaves(params))))
            original(optimizer, params, *args, **kwargs)

        return init

    def make_regroup(original: Function) -> Function:
        def regroup(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            for group in optimizer.param_groups:
                group.update(cleared(optimizer, group, group["params"]))

        return regroup

    def make_supported(name: str, original: Function) -> Function:
        """Let the device pass as capturable, so torch's own arithmetic runs for a flag set in `param_groups`."""

        def supported_devices(*args: Any, **kwargs: Any) -> list[str]:
            report(name, "capturable")
            return [*original(*args, **kwargs), device.type]

        vars(supported_devices)["__prepare_scriptable__"] = lambda: original
        return supported_devices

    for name in CAPTURABLE_OPTIMIZERS:
        module = import_module(f"torch.optim.{name.lower()}")
        patches.wrap(module, "_get_capturable_supported_devices", functools.partial(make_supported, name))
    for name in ("Adam", "AdamW", "SGD", "Adagrad"):  # the constructors that act on the flags themselves
        wrap_method(patches, getattr(torch.optim, name), "__init__", make_init)
    for name in ("add_param_group", "load_state_dict"):
        wrap_method(patches, torch.optim.Optimizer, name, make_regroup)
