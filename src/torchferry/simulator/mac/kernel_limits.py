"""Calls that fail on a Mac although the operator has an MPS kernel, and that work on the CPU.

Each `source` is a file in PyTorch's aten/src/ATen/native/mps/operations. A limit's torch versions are those
whose macOS wheels hold its check.
"""

from __future__ import annotations

from typing import Any

import torch

from torchferry._versions import Version
from torchferry.simulator.limit import COMPLEX, INTEGERS, SIXTEEN_BIT, Limit


def _pool_sides(call: Any) -> list[tuple[int, int]]:
    """Return the input's and the output's length along each pooled axis, or nothing for an invalid call."""
    output = call.output_size if hasattr(call, "output_size") else call.grad_output.shape[-2:]
    is_valid = call.self.dim() in (3, 4) and len(output) == 2 and all(output) and all(call.self.shape[-2:])
    return list(zip(call.self.shape[-2:], output, strict=True)) if is_valid else []


def _shrinks_and_grows(call: Any) -> bool:
    return any(a > b for a, b in _pool_sides(call)) and any(a < b for a, b in _pool_sides(call))


def _convolves_too_much(call: Any) -> bool:
    """Return whether any axis of the output, or of the input when transposed, is over 65,536: not only channels."""
    if hasattr(call, "grad_output"):
        return call.output_mask[0] and max((call.input if call.transposed else call.grad_output).shape) > 65536
    input, weight, axes = call.input, call.weight, call.weight.dim() - 2
    if not input.numel() or input.dim() != weight.dim():
        return False
    if call.transposed:
        return max(input.shape) > 65536
    settings = (given * axes if len(given) == 1 else given for given in (call.stride, call.padding, call.dilation))
    lengths = (
        (length + 2 * padding - dilation * (size - 1) - 1) // max(stride, 1) + 1
        for length, size, stride, padding, dilation in zip(input.shape[2:], weight.shape[2:], *settings, strict=False)
    )
    return max(len(input), len(weight), *lengths) > 65536


def _cannot_be_viewed_channels_last(call: Any) -> bool:
    """Return whether the input is channels_last with strides that forbid the kernel's view as (N, H, W, C)."""
    if call.input.dim() != 4 or call.input.is_contiguous():
        return False
    twin = torch.empty_strided(call.input.shape, call.input.stride(), device="meta")
    if not torch.ops.aten.is_strides_like_format(twin, torch.channels_last):
        return False
    try:
        twin.view(twin.permute(0, 2, 3, 1).shape)
    except RuntimeError:
        return True
    return False


def _scatters(call: Any, *reductions: str) -> bool:
    return call.reduce in reductions and call.index.numel() > 0 and call.self.numel() > 0


def _accumulates_floats(call: Any) -> bool:
    return (call.self.is_floating_point() or call.self.is_complex()) and call.index.numel() > 0


def _must_be_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


def _not_deterministic(
    name: str, operators: str, caller: str, source: str, call: str, since: Version, when: Any = lambda call: True
) -> Limit:
    return Limit(
        f"deterministic-{name}",
        operators,
        f"{caller} does not have a deterministic implementation, but you set "
        "'torch.use_deterministic_algorithms(True)'.",
        source,
        "x, index = torch.arange(3.0, device='mps'), torch.tensor([0, 0, 2], device='mps')\n"
        "torch.use_deterministic_algorithms(True)\n"
        f"try:\n    result = {call}\nfinally:\n    torch.use_deterministic_algorithms(False)\nresult",
        when=lambda call: _must_be_deterministic() and when(call),
        rest=lambda call: (
            " You can turn off determinism just for this operation, or you can use the 'warn_only=True' option, if "
            "that's acceptable for your application."
        ),
        since_torch=since,
    )


_SCATTER_REDUCE = "scatter_reduce.two scatter_reduce_.two scatter_reduce.two_out"
_INDEX_REDUCE = "index_reduce index_reduce_ index_reduce.out"
_WITH_INTEGERS = "x = torch.tensor([[1, 0], [1, 1]], device='mps')\n"
_AVERAGE_POOL = "_adaptive_avg_pool2d adaptive_avg_pool2d.out _adaptive_avg_pool2d_backward"
_NOT_DIVISIBLE = (
    "Adaptive pool MPS: {} sizes must be divisible by {} sizes. Non-divisible input sizes are not implemented on MPS "
    "device yet. For now, you can manually transfer tensor to cpu in this case. Please refer to "
    "[this issue](https://github.com/pytorch/pytorch/issues/96056)"
)
_ONE_DIRECTION = (
    "Adaptive pool MPS: Input height and width must both be greater than, or equal to, or lesser than output "
    "height and width"
)
_CONVOLUTION = "convolution _convolution"

LIMITS = (
    Limit(
        "average-pool-both-ways",
        _AVERAGE_POOL,
        _ONE_DIRECTION,
        "AdaptivePooling.mm",
        "F.adaptive_avg_pool2d(torch.ones(1, 4, 2, device='mps'), (2, 4))",
        when=_shrinks_and_grows,
        before_torch=(2, 16),
    ),
    Limit(
        "max-pool-both-ways",
        "adaptive_max_pool2d adaptive_max_pool2d.out",
        _ONE_DIRECTION,
        "AdaptivePooling.mm",
        "F.adaptive_max_pool2d(torch.ones(1, 4, 2, device='mps'), (2, 4))",
        when=_shrinks_and_grows,
        before_torch=(2, 14),
    ),
    Limit(
        "average-pool-uneven-input",
        _AVERAGE_POOL,
        _NOT_DIVISIBLE.format("input", "output"),
        "AdaptivePooling.mm",
        "F.adaptive_avg_pool2d(torch.ones(1, 5, 5, device='mps'), 3)",
        when=lambda call: any(a > b and a % b for a, b in _pool_sides(call)),
        before_torch=(2, 16),
    ),
    Limit(
        "average-pool-uneven-output",
        _AVERAGE_POOL,
        _NOT_DIVISIBLE.format("output", "input"),
        "AdaptivePooling.mm",
        "F.adaptive_avg_pool2d(torch.ones(1, 3, 3, device='mps'), 5)",
        when=lambda call: any(b > a and b % a for a, b in _pool_sides(call)),
        before_torch=(2, 16),
    ),
    Limit(
        "linear-integer-input",
        "linear",
        "MPS device does not support linear for non-float inputs",
        "Linear.mm",
        "F.linear(*[torch.ones(2, 2, dtype=torch.int64, device='mps')] * 2)",
        INTEGERS,
        "input",
    ),
    Limit(
        "linear-integer-weight",
        "linear",
        "MPS device does not support linear for non-float weights",
        "Linear.mm",
        "F.linear(torch.ones(2, device='mps'), torch.ones(2, 2, dtype=torch.int64, device='mps'))",
        INTEGERS,
        "weight",
    ),
    Limit(
        "convolution-integers",
        _CONVOLUTION,
        "Convolution is supported only for Floating types",
        "Convolution.mm",
        "F.conv1d(*[torch.ones(1, 1, 2, dtype=torch.int64, device='mps')] * 2)",
        INTEGERS,
        "input",
    ),
    Limit(
        "transposed-3d-16-bit",
        _CONVOLUTION,
        "ConvTranspose 3D with BF16 or FP16 types is not supported on MPS",
        "Convolution.mm",
        "F.conv_transpose3d(*[torch.ones(1, 1, 1, 1, 1, device='mps').half()] * 2)",
        SIXTEEN_BIT,
        "input",
        when=lambda call: call.transposed and call.input.dim() == 5,
    ),
    Limit(
        "convolution-65536",
        f"{_CONVOLUTION} convolution_backward",
        "Output channels > 65536 not supported at the MPS device. ",
        "Convolution.mm",
        "F.conv1d(torch.ones(1, 1, 65539, device='mps'), torch.ones(1, 1, 3, device='mps'))",
        when=_convolves_too_much,
        error=NotImplementedError,
        before_macos=(15, 1),
    ),
    Limit(
        "lstm-projections",
        "lstm.input",
        "LSTM with projections is not currently supported with MPS.",
        "RnnOps.mm",
        "torch.nn.LSTM(2, 3, proj_size=1).to('mps')(torch.ones(1, 2, device='mps'))",
        when=lambda call: call.hx[0].shape[-1] != call.hx[1].shape[-1],
    ),
    Limit(
        "attention-dropout",
        "scaled_dot_product_attention",
        "scaled_dot_product_attention for MPS does not support dropout.",
        "Attention.mm",
        "F.scaled_dot_product_attention(*[torch.ones(1, 1, 2, 8, device='mps')] * 3, dropout_p=1.0)",
        # With a gradient to compute, a Mac takes the plain implementation, which has dropout.
        when=lambda call: (
            call.dropout_p > 0
            and not (torch.is_grad_enabled() and any(t.requires_grad for t in (call.query, call.key, call.value)))
        ),
        error=NotImplementedError,
        since_torch=(2, 13),
        before_torch=(2, 16),
    ),
    Limit(
        "addr-integers",
        "addr addr.out",
        "MPS device does not support addr for non-float input",
        "LinearAlgebra.mm",
        "torch.addr(*[torch.ones(2, dtype=torch.int64, device='mps')] * 3)",
        INTEGERS,
        "vec1",
        before_torch=(2, 16),
    ),
    Limit(
        "lu-complex",
        "linalg_lu_factor_ex linalg_lu_factor_ex.out linalg_lu linalg_lu.out _linalg_solve_ex _linalg_solve_ex.result "
        "_linalg_det _linalg_det.result _linalg_slogdet _linalg_slogdet.sign",
        "linalg.lu_factor(): MPS doesn't support complex types.",
        "LinearAlgebra.mm",
        "torch.linalg.lu_factor(torch.eye(2, dtype=torch.complex64, device='mps'))",
        COMPLEX,
        "A",
        before_torch=(2, 15),
    ),
    Limit(
        "inverse-complex",
        "linalg_inv_ex linalg_inv_ex.inverse",
        "linalg_inv: not supported for complex types yet!",
        "LinearAlgebra.mm",
        "torch.linalg.inv(torch.eye(2, dtype=torch.complex64, device='mps'))",
        COMPLEX,
        "A",
    ),
    Limit(
        "triangular-solve-complex",
        "linalg_solve_triangular linalg_solve_triangular.out triangular_solve triangular_solve.X "
        "_cholesky_solve_helper",
        "linalg.solve.triangular(); Only float is supported!",
        "LinearAlgebra.mm",
        "torch.linalg.solve_triangular(*[torch.eye(2, dtype=torch.complex64, device='mps')] * 2, upper=True)",
        COMPLEX,
        since_torch=(2, 10),
        before_torch=(2, 15),
    ),
    Limit(
        "qr-complex",
        "linalg_qr linalg_qr.out",
        "linalg_qr: MPS currently supports float32 only",
        "LinearAlgebra.mm",
        "torch.linalg.qr(torch.eye(2, dtype=torch.complex64, device='mps'))",
        COMPLEX,
        "A",
        since_torch=(2, 12),
        before_torch=(2, 14),
    ),
    Limit(
        "cholesky-inverse-complex",
        "cholesky_inverse cholesky_inverse.out",
        "cholesky_inverse: MPS only supports float type!",
        "LinearAlgebra.mm",
        "torch.cholesky_inverse(torch.eye(2, dtype=torch.complex64, device='mps'))",
        COMPLEX,
        since_torch=(2, 11),
    ),
    Limit(
        "index-reduce-int64",
        _INDEX_REDUCE,
        "index_reduce for MPS does not support torch.long dtype",
        "Indexing.mm",
        "x = torch.zeros(2, dtype=torch.int64, device='mps')\nx.index_reduce(0, x, x, 'amax')",
        ("Long",),
        since_torch=(2, 12),
    ),
    Limit(
        "antialias-bilinear-integers",
        "_upsample_bilinear2d_aa _upsample_bilinear2d_aa.out",
        "_upsample_bilineard2d_aa_out_mps only supports floating-point dtypes",
        "UpSample.mm",
        "F.interpolate(torch.ones(1, 1, 4, 4, device='mps').byte(), 2, mode='bilinear', antialias=True)",
        INTEGERS,
        before_torch=(2, 16),
    ),
    Limit(
        "antialias-bicubic-integers",
        "_upsample_bicubic2d_aa _upsample_bicubic2d_aa.out",
        "_upsample_bicubic2d_aa_out_mps only supports floating-point dtypes",
        "UpSample.mm",
        "F.interpolate(torch.ones(1, 1, 4, 4, device='mps').byte(), 2, mode='bicubic', antialias=True)",
        INTEGERS,
        before_torch=(2, 16),
    ),
    Limit(
        "batch-norm-channels-last",
        "native_batch_norm_backward",
        "view size is not compatible with input tensor's size and stride (at least one dimension spans across two "
        "contiguous subspaces). Use .reshape(...) instead.",
        "Normalization.mm",
        "x = torch.rand(2, 3, 4, 4).to('mps', memory_format=torch.channels_last).requires_grad_()\n"
        "torch.autograd.grad(torch.nn.BatchNorm2d(3).to('mps')(x).exp().sum(), x)",
        when=_cannot_be_viewed_channels_last,
        since_torch=(2, 5),
        before_torch=(2, 14),  # pytorch/pytorch#188371
        since_macos=(15,),  # older systems copy the input instead, and the gradients are wrong
    ),
    Limit(
        "scatter-extremes-int64",
        _SCATTER_REDUCE,
        "scatter_reduce(amin/amax) on int64 requires macOS 15 or newer",
        "ScatterGather.mm",
        _WITH_INTEGERS + "x.scatter_reduce(0, x, x + 2, 'amax')",
        ("Long",),
        when=lambda call: _scatters(call, "amin", "amax", "min", "max"),
        since_torch=(2, 13),
        before_macos=(15,),
    ),
    Limit(
        "scatter-extremes-int64-strided",
        "scatter_reduce_.two",
        "scatter_reduce(amin/amax) on int64 currently requires contiguous self",
        "ScatterGather.mm",
        _WITH_INTEGERS + "x.clone().t().scatter_reduce_(0, x, x + 2, 'amax')",
        ("Long",),
        when=lambda call: _scatters(call, "amin", "amax", "min", "max") and not call.self.is_contiguous(),
        since_torch=(2, 13),
        since_macos=(15,),
    ),
    Limit(
        "scatter-product-int64",
        f"{_SCATTER_REDUCE} scatter.reduce scatter_.reduce scatter.value_reduce scatter_.value_reduce",
        "Failed to create function state object for: scatter_prod_",  # Metal has no such atomic operation
        "ScatterGather.mm",
        _WITH_INTEGERS + "x.scatter_reduce(0, x, x + 2, 'prod')",
        ("Long",),
        when=lambda call: _scatters(call, "prod", "multiply"),
        rest=lambda call: "dense_long_long",
        since_torch=(2, 13),
    ),
    Limit(
        "mse-integer-target",
        "mse_loss mse_loss.out",
        "mse_loss_out_mps: only defined for floating types",
        "LossOps.mm",
        "F.mse_loss(torch.ones(3, device='mps'), torch.arange(3, device='mps'))",
        INTEGERS,
        "target",
        when=lambda call: call.target.numel() > 0,
        before_torch=(2, 16),
    ),
    Limit(
        "fft-5-dimensions",
        "_fft_r2c _fft_c2r _fft_c2c",
        "MPS FFT only supports transforming up to 4 dimensions, but got ",
        "FastFourierTransform.mm",
        "torch.fft.fftn(torch.rand([2] * 5).to('mps'))",
        when=lambda call: len(call.dim) > 4,
        rest=lambda call: f"{len(call.dim)} dimensions",
        since_torch=(2, 14),
        before_torch=(2, 16),
    ),
    Limit(
        "matrix-exponential",
        "linalg_matrix_exp",
        "linalg.matrix_exp on MPS requires macOS 15.0 or newer",
        "../../LinearAlgebra.cpp",
        "torch.linalg.matrix_exp(torch.eye(2, device='mps'))",
        when=lambda call: call.self.dim() > 1 and call.self.shape[-1] > 1,
        since_torch=(2, 14),
        before_macos=(15,),
    ),
    Limit(
        "geqrf-complex",
        "geqrf geqrf.a linalg_qr linalg_qr.out",
        "geqrf: MPS currently supports float32 only",
        "LinearAlgebra.mm",
        "torch.geqrf(torch.eye(2, dtype=torch.complex64, device='mps'))",
        when=lambda call: (call.A if hasattr(call, "A") else call.self).is_complex(),
        since_torch=(2, 14),
    ),
    Limit(
        "lu-solve-complex",
        "linalg_lu_solve linalg_lu_solve.out",
        "linalg.lu_solve(): MPS only supports float32.",
        "LinearAlgebra.mm",
        "x = torch.eye(2, dtype=torch.complex64, device='mps')\n"
        "torch.linalg.lu_solve(x, torch.tensor([1, 2], dtype=torch.int32, device='mps'), x)",
        COMPLEX,
        "LU",
        since_torch=(2, 14),
        before_torch=(2, 15),
    ),
    Limit(
        "kaiser-window",
        "kaiser_window kaiser_window.periodic kaiser_window.beta",
        "DispatchStub: missing kernel for mps",
        "../../DispatchStub.cpp",
        "torch.kaiser_window(4, device='mps')",
        when=lambda call: call.window_length > 1,
    ),
    # The first is the backward pass of every `x[index]`.
    _not_deterministic(
        "index-put",
        "_index_put_impl_",
        "index_put_with_accumulate_mps",
        "Indexing.mm",
        "x.index_put((index,), x, accumulate=True)",
        (2, 13),
        lambda call: call.accumulate and (call.self.is_floating_point() or call.self.is_complex()),
    ),
    _not_deterministic(
        "index-reduce",
        _INDEX_REDUCE,
        "index_reduce_mps",
        "Indexing.mm",
        "x.index_reduce(0, index, x, 'mean')",
        (2, 12),
        lambda call: call.reduce in ("mean", "prod") and call.self.is_floating_point(),
    ),
    # These two are the backward passes of `gather` and of `index_select`.
    _not_deterministic(
        "scatter-add",
        f"scatter_add scatter_add_ scatter_add.out {_SCATTER_REDUCE} "
        "scatter.reduce scatter_.reduce scatter.value_reduce scatter_.value_reduce",
        "scatter_reduce_mps",
        "ScatterGather.mm",
        "x.scatter_add(0, index, x)",
        (2, 13),
        lambda call: _accumulates_floats(call) and getattr(call, "reduce", "sum") not in ("amin", "amax"),
    ),
    _not_deterministic(
        "index-add",
        "index_add index_add_ index_add.out",
        "index_put_with_accumulate_mps",
        "Indexing.mm",
        "x.index_add(0, index, x)",
        (2, 13),
        _accumulates_floats,
    ),
    _not_deterministic("kthvalue", "kthvalue.values", "kthvalue MPS", "Sort.mm", "x.kthvalue(2)", (2, 9)),
)
