"""Features that old releases have for other devices and not for MPS: saving, autocast and the gradient scaler."""

from __future__ import annotations

from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry._substitutes import scaler
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix

SAVE_REQUIRES_GRAD = Rule(
    "save-requires-grad",
    "unsupported",
    "`torch.save` takes MPS tensors that require grad.",
    "Save `tensor.detach().cpu()`.",
    "saved a detached copy",
    "RuntimeError: Can't call numpy() on Tensor that requires grad.",
)


@fix(
    SAVE_REQUIRES_GRAD,
    when=When("mps", torch=Releases("1.12", before="1.13")),
    issue=90532,
    verified="old torch",
    reproducer="torch.save(torch.ones(2, device='mps', requires_grad=True), io.BytesIO())",
)
def install_saving(patches: Patches, log: Log) -> None:
    # torch pickles an MPS tensor through numpy, and forgets to detach it.
    def make(original: Function) -> Function:
        def reduce(tensor: torch.Tensor, protocol: int) -> Any:
            if tensor.device.type != "mps" or not tensor.requires_grad:
                return original(tensor, protocol)
            log.record(SAVE_REQUIRES_GRAD, "torch.save")
            arguments = tensor.detach().cpu().numpy(), tensor.dtype, str(tensor.device), True
            return _torch.TORCH._utils._rebuild_device_tensor_from_numpy, arguments

        return reduce

    wrap_method(patches, torch.Tensor, "_reduce_ex_internal", make)


AUTOCAST = Rule(
    "autocast",
    "precision",
    "`torch.autocast('mps')` runs in float32 rather than failing.",
    "Upgrade to torch 2.5.",
    "ran in float32: this torch has no autocast for MPS",
    "RuntimeError: User specified an unsupported autocast device_type 'mps'",
    changes_results=True,
)


@fix(
    AUTOCAST,
    when=When("mps", torch=Releases("1.12", before="2.5")),
    issue=88415,
    verified="old torch",
    reproducer="torch.autocast('mps', dtype=torch.float16)",
)
def install_autocast(patches: Patches, log: Log) -> None:
    def make(original: Function) -> Function:
        def init(
            region: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
        ) -> None:
            if device_type != "mps":
                return original(region, device_type, dtype, enabled, cache_enabled)
            if enabled:
                log.record(AUTOCAST, "torch.autocast")
            # A region that changes nothing: the CPU's present settings, entered again.
            return original(region, "cpu", None, torch.is_autocast_cpu_enabled(), cache_enabled)

        return init

    wrap_method(patches, torch.autocast, "__init__", make)


GRAD_SCALER = Rule(
    "grad-scaler",
    "unsupported",
    "`torch.amp.GradScaler('mps')` is replaced by torchferry's. Before torch 2.8 it casts its scale to float64, and "
    "before 2.13 it leaves unscaling to fused optimizers that do not unscale.",
    "Use torchferry.GradScaler, or upgrade to torch 2.13.",
    "torchferry's scaler ran",
    "TypeError: Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.",
)


@fix(
    GRAD_SCALER,
    when=When("mps", torch=Releases("2.3", before="2.13")),
    issue=142397,
    verified="old torch",
    reproducer="""
    weight = torch.ones(2, device='mps', requires_grad=True)
    scaler = torch.amp.GradScaler('mps')
    scaler.scale(weight.sum()).backward()
    scaler.step(torch.optim.SGD([weight], lr=0.1, fused=torch.__version__ >= '2.8'))
    assert weight.min() > 0.8
    """,
)
def install_scaler(patches: Patches, log: Log) -> None:
    scaler.replace_torch_scaler(patches, ["mps"], "mps", lambda: log.record(GRAD_SCALER, "GradScaler"), Stage.REPAIR)
