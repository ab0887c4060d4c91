"""What the script gives to torch.compile runs eagerly.

Compiled code cannot tell sides, draws from the host's generator, and on MPS hands float16 buffers to float32 kernels
under autocast. Running it eagerly gives the results that it stands for, and spares minutes of compiling.
"""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.target import Target
from torchferry.findings import callsite
from torchferry.findings.rules import Rule

EAGER_COMPILE = Rule(
    "eager-compile",
    "substitute",
    "A function or module is given to `torch.compile`, and runs without it.",
    "Nothing needs to change. `torchferry check` and `simulate` do trace it.",
    "runs eagerly",
)


def install(patches: Patches, target: Target) -> None:
    def leave_eager(model: Any) -> Any:
        target.log.record(EAGER_COMPILE, "torch.compile")
        if isinstance(model, torch.nn.Module):
            return _torch.TORCH._dynamo.disable(model)  # also an OptimizedModule, whose keys begin with "_orig_mod."
        return model if inspect.isclass(model) else _eager(model)

    def make_compile(original: Function) -> Function:
        def compile(model: Any = None, **options: Any) -> Any:
            if _is_called_by_torch() or options.get("disable"):
                return original(model, **options)
            inspect.signature(original).bind(model, **options)
            return leave_eager if model is None else leave_eager(model)

        return compile

    def make_optimize(original: Function) -> Function:
        return lambda *args, **kwargs: original(*args, **kwargs) if _is_called_by_torch() else leave_eager

    def make_tracing(original: Function) -> Function:
        """Keep the follower off while torch itself traces, as for `torch.cond`, since it cannot be traced."""

        def trace(context: Any, function: Any) -> Any:
            traced = original(context, function)
            return target.follower.as_one_operator(traced) if target.follower and inspect.isfunction(traced) else traced

        return trace

    def patch_tracer(dynamo: Any) -> None:
        wrap_method(patches, dynamo, "optimize", make_optimize, Stage.REDIRECT)
        patches.wrap(dynamo.eval_frame.OptimizeContext, "__call__", make_tracing)

    def make_export(original: Function) -> Function:
        """Make every export non-strict. A strict one traces as torch.compile does, and shows the script no CUDA."""
        return lambda *args, **kwargs: original(*args, **{**kwargs, "strict": False})

    def make_fake(original: Function) -> Function:
        return lambda maker, mode, real, *args, **kwargs: sides.mark(
            sides.of(real), original(maker, mode, real, *args, **kwargs)
        )

    def patch_fakes(module: Any) -> None:
        wrap_method(patches, module.FakeTensorConverter, "from_real_tensor", make_fake)
        patches.wrap(module.FakeTensor, "device", lambda own: property(lambda fake: _shown(fake, own.fget(fake))))

    patches.when_imported("torch._subclasses.fake_tensor", patch_fakes)
    wrap_method(patches, getattr(torch, "export", None), "export", make_export)
    wrap_method(patches, torch, "compile", make_compile, Stage.REDIRECT)
    patches.when_imported("torch._dynamo", patch_tracer)


def _is_called_by_torch() -> bool:
    frame = callsite.caller()
    module = frame.f_globals.get("__name__", "") if frame else ""
    return module.startswith("torch.") and module not in ("torch.nn.modules.module", "torch.compiler")


def _shown(fake: torch.Tensor, device: torch.device) -> torch.device:
    """Return a tracer's tensor's side to the script. torch's tracers compare and store plain devices."""
    return sides.of(fake) if callsite.is_own(sys._getframe(2)) else device


def _eager(function: Function) -> Function:
    @functools.wraps(function)
    def run_eagerly(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    vars(run_eagerly)["_torchdynamo_orig_callable"] = function
    return run_eagerly


def is_running() -> bool:
    """Return whether the script is inside a function or module that it gave to torch.compile."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    wrappers = (frames.OptimizedModule, frames.OptimizeContext) if frames else ()  # the second is `check`'s
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "run_eagerly" or isinstance(frame.f_locals.get("self"), wrappers):
            return True
    return False
