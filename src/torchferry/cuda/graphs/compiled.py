"""Capturing kernels that the dispatcher does not see: torch.compile's, Triton's, and our cached attention."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from torchferry import devices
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

    def as_one_operator(function: Function, *args: Any) -> Any:
        return recorder.record_whole(function, *args) if recorder.is_recording() else function(*args)

    patches.set(devices.pretended, "as_one_operator", as_one_operator)
    patches.when_imported("torch._dynamo", run_eagerly)
    patches.when_imported(
        "torch._inductor.output_code", lambda code: patches.wrap(code.CompiledFxGraph, "__call__", make_inductor_call)
    )
    patches.when_imported("triton.runtime.autotuner", lambda tuning: _defer_triton_kernels(patches, recorder, tuning))


def _defer_triton_kernels(patches: Patches, recorder: Recorder, tuning: Any) -> None:
    def make_run(original: Function) -> Function:
        def run(kernel: Any, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
            if warmup or not recorder.is_recording():
                return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            if callable(grid):  # it may read variables that will have changed by the replay
                given = inspect.signature(kernel.fn).bind_partial(*args)
                given.apply_defaults()
                grid = grid({**given.arguments, **kwargs})
            return recorder.defer(original, kernel, *args, grid=tuple(grid), warmup=False, **kwargs)

        return run

    def make_bench(original: Function) -> Function:
        def bench(*args: Any, **kwargs: Any) -> Any:
            if recorder.is_recording():
                raise recorder.refuse("triton.autotune", "tuning waits for the device", "Run the kernel once before.")
            return original(*args, **kwargs)

        return bench

    if vars(tuning).get("__file__"):  # a stand-in for Triton refuses each launch itself
        patches.wrap(sys.modules["triton.runtime.jit"].JITFunction, "run", make_run)
        patches.wrap(tuning.Autotuner, "_bench", make_bench)
        patches.when_imported(
            "triton.runtime.interpreter", lambda module: patches.wrap(module.InterpretedFunction, "run", make_run)
        )
