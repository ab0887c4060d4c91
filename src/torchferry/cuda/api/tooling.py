"""The profilers, and the choice of attention kernel."""

from __future__ import annotations

from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda.target import Target
from torchferry.findings.rules import Rule

CUDA_PROFILER = Rule(
    "cuda-profiler",
    "substitute",
    "The profiler is asked for CUDA's activity, and records the CPU's.",
    "Ask for `ProfilerActivity.CUDA` only `if torch.cuda.is_available()`.",
    "records the CPU's activity in place of CUDA's",
)
ATTENTION_KERNEL = Rule(
    "attention-kernel",
    "substitute",
    "Attention is limited to kernels that only CUDA has, so the math kernel is kept on.",
    "Allow `SDPBackend.MATH` too.",
    "the math kernel stays on, since CUDA's are not here",
)


def install(patches: Patches, target: Target) -> None:
    activity = torch.profiler.ProfilerActivity

    def make_profile(original: Function) -> Function:
        def init(profile: Any, **kwargs: Any) -> None:
            wanted = list(kwargs.get("activities") or ())
            if activity.CUDA in wanted:
                target.log.record(CUDA_PROFILER, "torch.profiler.profile")
                kwargs["activities"] = list(dict.fromkeys(activity.CPU if a == activity.CUDA else a for a in wanted))
            original(profile, **kwargs)

        return init

    def make_nvtx(original: Function) -> Function:
        return lambda region, enabled=True, *args, **kwargs: original(region, False, *args, **kwargs)

    def make_set_math(original: Function) -> Function:
        def set_math(enabled: bool) -> None:
            if not enabled:
                target.log.record(ATTENTION_KERNEL, "scaled_dot_product_attention")
            original(True)

        return set_math

    wrap_method(patches, torch.profiler.profile, "__init__", make_profile)
    wrap_method(patches, torch.autograd.profiler.emit_nvtx, "__init__", make_nvtx)
    if target.pretend:
        wrap_function(patches, _torch.C, "_set_sdp_use_math", make_set_math)
