"""transformers' Trainer takes the target for its GPU. Its ranks and its mixed precision come from Accelerate."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.cuda.integrations import hooks
from torchferry.cuda.target import Target
from torchferry.findings.rules import Rule

TRAINER_BATCH = Rule(
    "trainer-batch",
    "substitute",
    "Trainer in one process would multiply its batch by the number of GPUs, and uses the batch of one.",
    "Start one rank for each GPU, as with `-m torch.distributed.run`.",
    changes_results=True,
)

_MODULE = "transformers.training_args"


def install(patches: Patches, target: Target) -> None:
    arguments = f"{_MODULE}:TrainingArguments"
    hooks.wrap(patches, f"{arguments}.__post_init__", functools.partial(_make_post_init, target))
    hooks.wrap(patches, f"{arguments}.device", functools.partial(_make_device, target))
    hooks.wrap(patches, f"{arguments}.n_gpu", _make_gpu_count)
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
        is_mixed = arguments.fp16 or arguments.bf16
        if is_mixed and getattr(arguments, "half_precision_backend", None) == "auto":
            arguments.half_precision_backend = "cuda_amp"  # on a CPU, older releases would refuse float16
        if target.count() > 1 and arguments.world_size == 1:
            target.log.record(TRAINER_BATCH, "TrainingArguments", f"the batch of 1 GPU, not of {target.count()}")

    return post_init


def _make_device(target: Target, original: Function) -> Function:
    def device(arguments: Any) -> torch.device:
        chosen = original(arguments)  # which also sets up the ranks
        return chosen if _asks_for_cpu(arguments) else target.device

    return device


def _make_gpu_count(original: Function) -> Function:
    return lambda arguments: max(original(arguments), 0 if _asks_for_cpu(arguments) else 1)
