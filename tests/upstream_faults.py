"""Models of faults that Macs are reported to have and that the simulator lacks, as its kernels are the CPU's.

Each is written from the fix's upstream report. It takes an operator's call, and returns None to let it run.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def divides(x, size):
    return all(length % wanted == 0 for length, wanted in zip(x.shape[-2:], size, strict=True))


def is_upload(operator, x, options):
    return operator is aten._to_copy and not x.is_mps and str(options.get("device")).startswith("mps")


def adaptive_avg_pool(operator, x, *args, **options):
    if operator is aten._adaptive_avg_pool2d and x.is_mps and not divides(x, args[0]):
        raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes.")


def adaptive_max_pool(operator, x, *args, **options):
    """One window size for the whole image."""
    if operator is aten.adaptive_max_pool2d and x.is_mps:
        strides = [length // wanted for length, wanted in zip(x.shape[-2:], args[0], strict=True)]
        window = [n - (wanted - 1) * step for n, wanted, step in zip(x.shape[-2:], args[0], strides, strict=True)]
        return aten.max_pool2d_with_indices(x, window, strides)
    return None


def non_blocking(operator, x, *args, **options):
    """The source's memory has been used again by the time of the copy."""
    return torch.full_like(x, -1).to("mps") if is_upload(operator, x, options) and options.get("non_blocking") else None


def strided_copies(operator, x, *args, **options):
    """The strides are ignored."""
    is_hit = is_upload(operator, x, options) and not x.is_contiguous()
    return x.as_strided([x.numel()], [1]).view(x.shape).to("mps") if is_hit else None


def float64_copy(operator, x, *args, **options):
    """Nothing is written."""
    return x if operator is aten.copy_ and x.dtype is torch.float64 and args[0].is_mps else None


def strided_updates(operator, x, *args, **options):
    """A temporary copy is updated."""
    return x if operator in (aten.addcmul_, aten.addcdiv_) and x.is_mps and not x.is_contiguous() else None


def strided_layer_norm(operator, x, *args, **options):
    if operator is aten.native_layer_norm and x.is_mps:
        x.view(-1, x.shape[-1])


def half_layer_norm(operator, x, *args, **options):
    if operator is aten.native_layer_norm and x.is_mps and x.dtype is torch.float16:
        raise RuntimeError("LLVM ERROR: Failed to infer result type(s).")


def mixed_layer_norm(operator, x, *args, **options):
    """The weight's bytes are read as the input's type."""
    if operator is aten.native_layer_norm and x.is_mps and args[1].dtype is not x.dtype:
        return operator(x, args[0], args[1].view(x.dtype)[: len(args[1])], *args[2:])
    return None


def integer_cumsum(operator, x, *args, **options):
    """It accumulates in the input's width."""
    is_hit = operator is aten.cumsum and x.is_mps and x.dtype is torch.bool
    return x.cumsum(*args).to(torch.int8).long() if is_hit else None


class WithFault(TorchDispatchMode):
    def __init__(self, fix_name):
        super().__init__()
        self.fault = globals()[fix_name.replace("-", "_")]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = self.fault(func.overloadpacket, *args, **(kwargs or {})) if args else None
        return func(*args, **(kwargs or {})) if result is None else result
