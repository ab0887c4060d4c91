"""Calls outside an MPS kernel's limits run on the CPU. What a kernel refuses is learned by calling it."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.errors import TorchferryError
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes import on_cpu
from torchferry.fixes.definition import fix
from torchferry.fixes.kernel_guards import guard_alike, guard_kernels
from torchferry.tensors import nests

# In some release, an overload of each refuses shapes, types or settings that the CPU's accepts.
_LIMITED = """
    _adaptive_avg_pool2d adaptive_avg_pool2d _adaptive_avg_pool2d_backward adaptive_max_pool2d linear addr mse_loss
    index_reduce index_reduce_ scatter_reduce scatter_reduce_ _index_put_impl_ kthvalue histc histogram
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa grid_sampler_2d grid_sampler_3d grid_sampler_3d_backward
    _fft_r2c _fft_c2r _fft_c2c linalg_lu_factor_ex linalg_lu linalg_lu_solve _linalg_solve_ex _linalg_det
    _linalg_slogdet linalg_inv_ex linalg_solve_triangular triangular_solve linalg_qr geqrf linalg_cholesky_ex
    cholesky_inverse _cholesky_solve_helper linalg_matrix_exp scatter_add scatter_add_ index_add index_add_
"""
# The other overloads of these have no limit, and are too common to slow down.
_LIMITED_OVERLOADS = "scatter.reduce scatter_.reduce scatter.value_reduce scatter_.value_reduce"
# These have one kernel for all devices, which leads to the limited one.
_SHARED = "convolution convolution_backward kaiser_window kaiser_window.periodic kaiser_window.beta"
# These decompose before any backend sees them, so they are caught above autograd too.
_COMPOSITES = "lstm.input"

OPERATOR_LIMITS = Rule(
    "operator-limits",
    "fallback",
    "Calls that an MPS kernel refuses, such as integer `linear` or uneven average pooling, run on the CPU.",
    f"{on_cpu.ADVICE}, or use shapes and types that MPS accepts.",
    "ran on the CPU: outside the MPS kernel's limits",
)


@fix(
    OPERATOR_LIMITS,
    when=When("mps", torch=Releases("2.9")),
    issue=96056,
    verified="simulator",
    reproducer="""
    ones = torch.ones(2, 2, dtype=torch.int64, device='mps')
    assert F.linear(ones, ones).sum() == 8
    """,
)
def install(patches: Patches, log: Log) -> None:
    if not torch.backends.mps.is_available():
        return

    def guard_aten(names: list[str], key: str) -> None:
        guard_kernels(patches, {name: functools.partial(_guard, log, f"aten::{name}") for name in names}, key)

    limited = [name.removeprefix("aten::") for name in _torch.overloads_of(_LIMITED, _torch.operators_with("MPS"))]
    guard_aten([*limited, *f"{_LIMITED_OVERLOADS} {_SHARED} {_COMPOSITES}".split()], "MPS")
    guard_aten(_COMPOSITES.split(), "AutogradMPS")
    guard = functools.partial(_guard, log)
    patches.when_imported("torchvision", lambda _: guard_alike(patches, on_cpu.roi_backward_operators(), guard))


def _guard(log: Log, name: str, native: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call the MPS kernel, and if it refuses a call that the CPU's takes, return the CPU's result."""
    try:
        return native(*args, **kwargs)
    except (RuntimeError, TypeError) as refusal:
        if _is_no_limit(refusal) or not _is_on_one_device(name, args, kwargs):
            raise
        try:
            fetch = on_cpu.try_on_cpu(_torch.find_operator(name), args, kwargs)
        except (RuntimeError, TypeError, IndexError):
            raise refusal from None  # wrong on any device
        problem = f"{type(refusal).__name__}: {refusal}"
    log.record(OPERATOR_LIMITS, name, problem=problem)
    return fetch()


def _is_no_limit(error: Exception) -> bool:
    """Return whether an error must stand: another fix's refusal, or a lack of the memory that the CPU shares."""
    return isinstance(error, TorchferryError) or _torch.is_out_of_memory(error) or "Invalid buffer size" in str(error)


def _is_on_one_device(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == "aten::_index_put_impl_":
        args = args[0], *args[2:]  # its indices may be on the CPU
    given = [leaf for _, leaf in nests.leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    return all(tensor.is_mps or tensor.dim() == 0 for tensor in given)
