"""On macOS 14, some kernels write into a temporary copy of a result that is not contiguous."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torchferry import _release
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes import this_mac
from torchferry.fixes.definition import fix
from torchferry.fixes.kernel_guards import guard_alike, until

_FILLS = "normal_ uniform_ exponential_ bernoulli_.float bernoulli_.Tensor random_ random_.from random_.to"

STRIDED_RANDOM_FILLS = Rule(
    "strided-random-fills",
    "hazard",
    "On macOS 14, `normal_` and the other random fills reach tensors that are not contiguous.",
    "Fill a contiguous tensor, or upgrade to torch 2.10 or macOS 15.",
    "filled a contiguous copy, and copied it back",
    "On macOS 14 the tensor silently keeps its old values.",
)


@fix(
    STRIDED_RANDOM_FILLS,
    when=until("2.10"),
    issue=165257,
    verified="upstream",
    reproducer="assert torch.zeros(8, 4, device='mps').t().uniform_(1, 2).min() >= 1",
)
def install_random_fills(patches: Patches, log: Log) -> None:
    def fill(name: str, native: Function, tensor: Tensor, *args: Any, **options: Any) -> Any:
        if tensor.is_contiguous():
            return native(tensor, *args, **options)
        log.record(STRIDED_RANDOM_FILLS, f"aten::{name}")
        return tensor.copy_(native(tensor.contiguous(), *args, **options))

    if not this_mac.has_macos_15():
        guard_alike(patches, _FILLS.split(), fill)


# The release in which each became a Metal kernel, which honours strides.
_ACTIVATIONS = {
    "silu_backward": (2, 12),
    "mish_backward": (2, 14),
    "sigmoid_backward": (2, 14),
    "softplus": (2, 15),
    "softplus_backward": (2, 15),
    "tanh_backward": (2, 15),
    "threshold_backward": (2, 16),
}

STRIDED_ACTIVATIONS = Rule(
    "strided-activations",
    "hazard",
    "On macOS 14, `softplus` and the backward passes of ReLU, tanh, sigmoid, SiLU and Mish get contiguous tensors.",
    "Call `.contiguous()` before and after the activation, or upgrade to macOS 15.",
    "made the tensors contiguous first",
    "On macOS 14, wrong values or gradients, silently, for a transposed, permuted or channels_last tensor.",
)


@fix(
    STRIDED_ACTIVATIONS,
    when=until("2.16"),
    issue=175188,
    verified="upstream",
    reproducer="""
    base = torch.randn(1, 7, 4, 3)
    def results(activation, device):
        x = base.to(device).permute(0, 3, 1, 2).requires_grad_()
        return torch.cat([y := activation(x), *torch.autograd.grad(y.sum(), x)]).cpu()
    for activation in (F.softplus, torch.tanh, torch.sigmoid, F.relu):
        assert torch.allclose(results(activation, 'mps'), results(activation, 'cpu'), atol=1e-4)
    """,
)
def install_activations(patches: Patches, log: Log) -> None:
    def activate(name: str, native: Function, *args: Any) -> Any:
        if any(isinstance(arg, Tensor) and _is_permuted(arg) for arg in args):
            log.record(STRIDED_ACTIVATIONS, f"aten::{name}")
            args = tuple(arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args)
        return native(*args)

    if not this_mac.has_macos_15():
        guard_alike(patches, [name for name, mended in _ACTIVATIONS.items() if mended > _release.VERSION], activate)


def _is_permuted(tensor: Tensor) -> bool:
    """Return whether the axes are out of order in memory, as a result's then are. A slice's or expansion's are not."""
    if tensor.is_contiguous():
        return False
    steps = [step for length, step in zip(tensor.shape, tensor.stride(), strict=True) if length > 1 and step]
    return steps != sorted(steps, reverse=True)
