"""Compiled kernels bypass the dispatcher, so a capture must keep them from running unseen."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.cuda.graphs.recorder import Recorder


def install(patches: Patches, recorder: Recorder) -> None:
    def run_eagerly(dynamo: Any) -> None:
        patches.set(dynamo.eval_frame, "_stance", dynamo.eval_frame.DynamoStance("force_eager"))

    def make_inductor_call(original: Function) -> Function:
        def call(graph: Any, *args: Any, **kwargs: Any) -> Any:
            if recorder.is_recording():
                cure = "Run the forward pass in a capture too, or leave it uncompiled."
                raise recorder.refuse("torch.compile", "torchferry cannot record Inductor's kernels", cure)
            return original(graph, *args, **kwargs)

        return call

    def make_triton_run(original: Function) -> Function:
        def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if recorder.is_recording():
                return recorder.defer(original, kernel, *args, **kwargs)
            return original(kernel, *args, **kwargs)

        return run

    patches.when_imported("torch._dynamo", run_eagerly)
    patches.when_imported(
        "torch._inductor.output_code", lambda code: patches.wrap(code.CompiledFxGraph, "__call__", make_inductor_call)
    )
    patches.when_imported(
        "triton.runtime.interpreter", lambda module: patches.wrap(module.InterpretedFunction, "run", make_triton_run)
    )


def is_running() -> bool:
    """Whether the script is inside a function that torch.compile would have compiled."""
    eval_frame: Any = sys.modules.get("torch._dynamo.eval_frame")
    frame: FrameType | None = sys._getframe() if eval_frame else None
    while frame is not None:
        if frame.f_globals is vars(eval_frame) and isinstance(frame.f_locals.get("self"), eval_frame.OptimizeContext):
            return True
        frame = frame.f_back
    return False
