"""Models of faults that Macs are reported to have and that the simulator lacks, as its kernels are the CPU's.

Each is written from the fix's upstream report, and has the fix's name. It takes an operator's call, and returns None to
let it run. A model marked `in_kernel` replaces the kernel itself, so that it lies behind a fix's guard.
"""

import contextlib
import functools
import math
import runpy
import threading
import time
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from torchferry import _release, _torch
from torchferry._patch.kernels import register_kernels
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log, Tally
from torchferry.fixes import registry

aten = torch.ops.aten
HALVES = (torch.float16, torch.bfloat16)


def marked(**marks):
    def mark(model):
        vars(model).update(marks)
        return model

    return mark


def in_kernel(names, **mac):
    """Such a model is given the sound kernel first. `mac` says which Macs have the fault."""
    return marked(kernels=names.split(), mac=mac)


# The simulator's attention is written in Python, and so cannot have its kernel replaced for a while.
in_attention = marked(is_attention=True)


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
    return misread(x).to("mps") if is_hit else None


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


def misread(x):
    """The tensor's memory, read as if it had no strides."""
    return x.as_strided([x.numel()], [1]).view(x.shape)


def as_channels_last(x):
    """The tensor's memory, read as if it were a whole channels_last tensor."""
    return x.as_strided(x.shape, torch.empty(x.shape, memory_format=torch.channels_last).stride())


def is_channels_last(x):
    return x.dim() == 4 and x.stride(1) == 1 and not x.is_contiguous()


@in_kernel("native_batch_norm_backward", macos=(14, 7))
def batch_norm_gradients(kernel, gradient, x, *args):
    """A contiguous copy of the input is taken for channels_last."""
    return kernel(gradient, as_channels_last(x.contiguous()), *args) if is_channels_last(x) else None


@in_kernel("avg_pool2d_backward _adaptive_avg_pool2d_backward")
def pooling_gradients(kernel, gradient, x, *args):
    return kernel(as_channels_last(gradient), x, *args) if is_channels_last(x) else None


@in_kernel("convolution native_batch_norm avg_pool2d")
def channels_last_slices(kernel, x, *args):
    return kernel(as_channels_last(x), *args) if is_channels_last(x) else None


@in_kernel("convolution")
def sliced_filters(kernel, x, weight, *args):
    return None if is_channels_last(weight) else kernel(x, misread(weight), *args)


@in_kernel("convolution")
def long_filters(kernel, x, weight, *args):
    """Samples after the first overrun the kernel's memory."""
    result = kernel(x, weight, *args)
    result[1:] *= max(weight.shape[2:]) < 256
    return result


def cpu_copies(operator, x, *args, **options):
    """A cast is made in the source's buffer, and views with equal strides are copied as plain bytes."""
    if operator is aten._to_copy and x.is_mps and str(options.get("device")) == "cpu":
        return cpu_copies(aten.copy_, torch.empty(x.shape, dtype=options.get("dtype", x.dtype)), x)
    if operator is not aten.copy_ or x.is_mps or not (source := args[0]).is_mps:
        return None
    if x.stride() == source.stride() and not x.is_contiguous():
        misread(x).copy_(misread(source))
        return x
    x.copy_(source)
    if x.dtype is not source.dtype and x.itemsize <= source.itemsize:
        source.view(-1).view(x.dtype)[: x.numel()] = x.flatten()
    return x


@in_attention
def causal_attention(kernel, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """The mask is computed once for every four queries."""
    if not (is_causal and query.dtype in HALVES and query.is_mps):
        return None
    rows, columns = (torch.arange(x.shape[-2], device="mps") for x in (query, key))
    return kernel(query, key, value, columns <= (rows | 3)[:, None], **options)


@in_attention
def strided_attention(kernel, *args, **options):
    """The batch's stride is taken to be that of all its heads."""
    if args[0].shape[-2] > 8 or not args[0].is_mps:
        return None
    tensors = [x.as_strided(x.shape, (x.shape[1] * x.stride(1), *x.stride()[1:])) for x in args[:3]]
    return kernel(*tensors, *args[3:], **options)


@in_attention
def long_key_attention(kernel, query, key, *args, **options):
    is_hit = query.is_mps and query.dtype in HALVES and query.shape[-2] <= 8 and key.shape[-2] >= 1024
    return torch.full_like(query, math.nan) if is_hit else None


@in_kernel("linear")
def linear_batches(kernel, x, weight, bias=None):
    """The batch's index has 16 bits."""
    result = kernel(x, weight, bias)
    if bias is not None and x.dim() == 3 and len(x) > 2**16:
        result[: len(x) - 2**16] = result[2**16 :]
    return result


@marked(mac={"chip": "M5 Max"})
def half_linear(operator, x, *args, **options):
    if operator is not aten.linear_backward or x.dim() < 3 or x.dtype not in HALVES:
        return None
    of_input, *others = operator(x, *args)
    return of_input + 100 * torch.rand_like(x), *others


def expanded_gradients(operator, x, *args, **options):
    """Past the first page, rows are zero."""
    if operator is not aten.linear_backward or args[0].shape[-1] != 1 or 0 not in args[0].stride():
        return None
    of_input, *others = operator(x, *args)
    of_input.view(-1)[2**12 :] = 0
    return of_input, *others


def with_one_term_too_many(kernel, left, right):
    return kernel(left, right) + 1 if left.shape[-1] > 2**15 and min(left.shape[-2], right.shape[-1]) >= 16 else None


long_products = in_kernel("mm", chip="M2")(functools.partial(with_one_term_too_many))
long_batched_products = in_kernel("bmm", chip="M1 Pro")(functools.partial(with_one_term_too_many))


@in_kernel("native_layer_norm_backward")
def frozen_layer_norm(kernel, *args):
    """The parameters' gradients are never written."""
    return None if args[-1][0] else tuple(None if x is None else torch.randn_like(x) for x in kernel(*args))


@in_kernel("native_layer_norm")
def small_variance(kernel, x, shape, weight, bias, eps):
    """A variance under 1e-6 is taken for 0."""
    _, mean, scale = kernel(x, shape, weight, bias, eps)
    return ((x - mean) * eps**-0.5, mean, scale) if x.var(-1, correction=0).max() < 1e-6 else None


@in_kernel("binary_cross_entropy_backward")
def weighted_bce(kernel, gradient, x, target, *args):
    """The gradient broadcasts against the squeezed input, and the start of that is kept."""
    each = kernel(torch.ones_like(x), x, target, *args).squeeze()
    return (gradient * each).flatten()[: x.numel()].view(x.shape)


@in_kernel("_amp_foreach_non_finite_check_and_unscale_")
def half_unscaling(kernel, gradients, found_inf, inverse):
    """The first bytes of the float32 factor are read as the gradient's type."""
    for gradient in gradients:
        kernel([gradient], found_inf, inverse.view(1).view(gradient.dtype)[0].float())
    return ()


@in_kernel("_fused_adam_ _fused_adamw_ _fused_sgd_")
def fused_scaling(kernel, *args, grad_scale=None, found_inf=None, **options):
    kernel(*args, **options)
    return ()


@in_kernel("lstm.input")
def lstm_dropout(kernel, x, state, weights, has_biases, layers, dropout, *options):
    """The values are those with dropout, and the gradients those without."""
    dropped, whole = (kernel(x, state, weights, has_biases, layers, p, *options) for p in (dropout, 0.0))
    return tuple(value.detach() + (other - other.detach()) for value, other in zip(dropped, whole, strict=True))


@in_kernel("constant_pad_nd reflection_pad3d replication_pad3d")
def large_padding(kernel, x, pad, *args):
    """The fill is written in place of the input."""
    is_hit = x.dim() == 5 and any(pad[4:6]) and x.shape[-2:].numel() >= 2**16
    return kernel(x, pad, *args).zero_() if is_hit else None


@in_kernel("reflection_pad1d_backward")
def long_reflection(kernel, gradient, x, pad):
    result = kernel(gradient, x, pad)
    if x.shape[-1] > 2**16 and (right := x.shape[-1] % 2**16):
        result[..., right:] = 0
    return result


@in_kernel("multinomial")
def impossible_samples(kernel, weights, samples, *args, **options):
    """Each exponential draw is 0 once in 30 million times, and then 0 / 0 wins. Drawing them all would be slow."""
    is_hit = torch.rand(len(weights), 1, device="mps") < weights.shape[-1] / 3e7
    return torch.where(is_hit, weights.shape[-1] - 1, kernel(weights[:, :8], samples, *args, **options))


@in_kernel("amax")
def integer_extremes(kernel, x, *args):
    return kernel(x, *args).clamp(min=0) if x.dtype is torch.int64 and 32 < x.numel() <= 992 else None


@in_kernel("uniform_ normal_", macos=(14, 7))
def strided_random_fills(kernel, x, *args, **options):
    return None if x.is_contiguous() else x


@in_kernel("softplus tanh_backward sigmoid_backward threshold_backward", macos=(14, 7), release=(2, 13))
def strided_activations(kernel, *args):
    """A result that is not contiguous is never written."""
    result = kernel(*args)
    return result if result.is_contiguous() else result.zero_()


@in_kernel("grid_sampler_3d")
def strided_grids(kernel, x, grid, *args):
    return kernel(x, misread(grid), *args)


@in_kernel("lstm.input")
def recurrent_autocast(kernel, x, state, weights, *args):
    if any(tensor.dtype is not weights[0].dtype for tensor in (x, *state)):
        raise RuntimeError("LLVM ERROR: Failed to infer result type(s).")


@in_kernel("uniform_")
def upper_bounds(kernel, x, low=0.0, high=1.0):
    """The draw is made in float32, and then rounded."""
    return x.copy_(kernel(x.float(), low, high))


@in_kernel("baddbmm")
def ignored_addend(kernel, added, left, right, beta=1, alpha=1):
    return added * beta + left @ right * alpha


@in_kernel("linear", chip="Paravirtual device", macos=(26, 1))
def virtual_macs(kernel, x, weight, bias=None):
    return kernel(x, weight)


@in_kernel("lerp.Tensor lerp_.Tensor")
def lerp_weights(kernel, start, end, weight):
    return kernel(start, end, weight.view(1).view(start.dtype)[0]) if not weight.dim() else None


def cpu_scalars(operator, x, *args, **options):
    """A CPU scalar is read from the start of its storage."""
    if operator in (aten.mul, aten.add_, aten.sub, aten.div):
        return operator(
            *(y.as_strided((), (), 0) if torch.is_tensor(y) and y.is_cpu and not y.dim() else y for y in (x, *args))
        )
    return None


def as_a_context(model):
    return marked(is_context=True)(contextlib.contextmanager(model))


@as_a_context
def roi_gradients():
    """Each group of 512 threads also does the work of all later ones."""
    import torchvision

    def backward(kernel, gradient, *args):
        return kernel(gradient * (torch.arange(gradient.numel(), device="mps") // 512 + 1).view_as(gradient), *args)

    faulty = in_place_of_kernels(in_kernel("torchvision::_roi_align_backward")(backward))
    with mock.patch.object(torchvision, "__version__", "0.28.0"), faulty:
        yield


@as_a_context
def two_threads():
    """`linspace` fails if another thread's is running."""
    running = threading.Lock()

    def linspace(kernel, *args, **options):
        if not running.acquire(blocking=False):
            raise RuntimeError("A command encoder is already encoding to this command buffer")
        time.sleep(0.001)
        running.release()

    with in_place_of_kernels(in_kernel("linspace.out")(linspace)):
        yield


@as_a_context
def growing_caches():
    """The allocator keeps a buffer of each size that it has given out."""
    sizes, empty = set(), torch.empty
    answers = {"driver_allocated_memory": lambda: sum(sizes), "empty_cache": sizes.clear}
    counting = mock.patch.object(torch, "empty", lambda size, **options: sizes.add(size) or empty(0, **options))
    with mock.patch.multiple(torch.mps, **answers), counting:
        yield


@as_a_context
def without_libuv():
    init = torch.distributed.TCPStore.__init__

    def refuse(store, *args, use_libuv=True, **options):
        if use_libuv:
            raise RuntimeError("use_libuv was requested but PyTorch was built without libuv support")
        init(store, *args, use_libuv=False, **options)

    with mock.patch.object(torch.distributed.TCPStore, "__init__", refuse):
        yield


@contextlib.contextmanager
def posing_as(chip="M3", macos=(15, 6), release=_release.VERSION):
    """Change what torch tells the fixes about the Mac, and about itself."""
    answers = {"get_name": lambda: f"Apple {chip}", "is_macos_or_newer": lambda *wanted: macos >= wanted}
    with mock.patch.object(torch, "__version__", ".".join(map(str, release))):
        flags = {name: value for name, value in runpy.run_path(_release.__file__).items() if name.isupper()}
    with mock.patch.multiple(torch.backends.mps, create=True, **answers), mock.patch.multiple(_release, **flags):
        yield


@contextlib.contextmanager
def modelled(fix_name):
    """A Mac that has the fault. Install the fix inside this."""
    model = globals()[fix_name.replace("-", "_")]
    if hasattr(model, "kernels"):
        fault = in_place_of_kernels(model)
    elif hasattr(model, "is_context"):
        fault = model()
    elif hasattr(model, "is_attention"):
        attention = functools.partial(try_model, model, F.scaled_dot_product_attention)
        fault = mock.patch.object(F, "scaled_dot_product_attention", functools.wraps(model)(attention))
    else:
        fault = WithFault(model)
    with fault, posing_as(**getattr(model, "mac", {})):
        yield


def try_model(model, sound, *args, **kwargs):
    result = model(sound, *args, **kwargs)
    if result is None:
        return sound(*args, **kwargs)
    return None if isinstance(result, tuple) and not result else result  # () is "done" for a kernel with no result


@contextlib.contextmanager
def in_place_of_kernels(model):
    def faulty(sound, keys, *args, **kwargs):
        return try_model(model, functools.partial(sound, keys), *args, **kwargs)

    patches = Patches()
    try:
        for operator in (name if "::" in name else f"aten::{name}" for name in model.kernels):
            for key in ("MPS", "AutogradMPS") if operator == "aten::lstm.input" else ("MPS",):
                kernel = functools.partial(faulty, _torch.kernel_of(operator, key))
                register_kernels(patches, key, {operator: kernel}, with_keyset=True)
        yield
    finally:
        patches.undo()


@contextlib.contextmanager
def installed(*fix_names):
    """Install fixes whichever releases they are for, and give the tally of their findings."""
    patches, log, tally = Patches(), Log(), Tally()
    log.report_to([tally])
    try:
        for name in fix_names:
            registry.all_fixes()[name].install(patches, log)
        yield tally
    finally:
        patches.undo()


class WithFault(TorchDispatchMode):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = self.fault(func.overloadpacket, *args, **(kwargs or {})) if args else None
        return func(*args, **(kwargs or {})) if result is None else result
