"""transformers' Trainer takes the target for its GPU. Its ranks and its mixed precision come from Accelerate."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.integrations import hooks
from torchferry.cuda.target import Target

_MODULE = "transformers.training_args"


def install(patches: Patches, target: Target) -> None:
    arguments = f"{_MODULE}:TrainingArguments"
    hooks.wrap(patches, f"{arguments}.__post_init__", functools.partial(_make_post_init, target))
    hooks.wrap(patches, f"{arguments}.device", functools.partial(_make_device, target))
    # Both are asked only to decide whether 16-bit types are allowed. The second is older releases' way.
    hooks.set_global(patches, _MODULE, "is_torch_bf16_gpu_available", lambda: True)
    hooks.set_global(patches, _MODULE, "get_xla_device_type", lambda device: "GPU")


def _asks_for_cpu(arguments: Any) -> bool:
    by_launcher = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")
    return by_launcher or getattr(arguments, "use_cpu", False) or getattr(arguments, "no_cuda", False)


def _make_post_init(target: Target, original: Function) -> Function:
    def post_init(arguments: Any) -> None:
        if arguments.tf32:
            target.log.record(hooks.LIBRARY_OPTION, "TrainingArguments(tf32)", "float32 runs at full precision")
            arguments.tf32 = None
        original(arguments)
        if _asks_for_cpu(arguments):
            return
        # One process uses every GPU, through DataParallel, and multiplies its batch by their number.
        arguments._n_gpu = 1 if "LOCAL_RANK" in os.environ else target.count()
        is_mixed = arguments.fp16 or arguments.bf16
        if is_mixed and getattr(arguments, "half_precision_backend", None) == "auto":
            arguments.half_precision_backend = "cuda_amp"  # on a CPU, older releases would refuse float16

    return post_init


def _make_device(target: Target, original: Function) -> Function:
    def device(arguments: Any) -> torch.device:
        chosen = original(arguments)  # which also sets up the ranks
        return chosen if _asks_for_cpu(arguments) else target.gpu(sides.current.index)

    return device
