"""Optimizers and the gradient scaler in a capture.

Here an optimizer runs without `capturable`, and reads its step count and learning rate on the host. So its update is
recorded as one call, which each replay makes anew. Plain numbers stay as they were in the capture, as on CUDA.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch

from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry._substitutes.optimizer_flags import CAPTURABLE_OPTIMIZERS, is_capturable
from torchferry.amp.skips import Skips
from torchferry.cuda.api import compiler
from torchferry.cuda.graphs.recorder import Recorder
from torchferry.cuda.graphs.steps import map_tensors, tensors_in


def install(patches: Patches, recorder: Recorder) -> None:
    updates = _Updates(recorder)
    for name in map(str.lower, CAPTURABLE_OPTIMIZERS):
        patches.wrap(import_module(f"torch.optim.{name}"), name, updates.make_update)
    patches.wrap(import_module("torch.optim.sgd"), "sgd", updates.make_sgd)
    for name in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"):
        patches.wrap(torch.optim.Optimizer, name, lambda _: lambda optimizer: updates.check_capturable(optimizer))

    def make_record(original: Function) -> Function:
        return lambda *args: recorder.defer(original, *args) if recorder.is_recording() else original(*args)

    patches.wrap(Skips, "record", make_record)
    _repeat_our_step_hooks(patches, recorder)


def _repeat_our_step_hooks(patches: Patches, recorder: Recorder) -> None:
    """Have each replay call our step hooks, for `check --steps`. The script's run only in the capture, as on CUDA."""
    module: Any = import_module("torch.optim.optimizer")
    hooks = module._global_optimizer_post_hooks.values()
    ours = [hook for hook in hooks if str(getattr(hook, "__module__", "")).startswith("torchferry.")]

    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        for hook in ours if recorder.is_recording() else ():
            recorder.defer(hook, optimizer, (), {})

    patches.on_undo(module.register_optimizer_step_post_hook(after_step).remove)


class _Updates:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def check_capturable(self, optimizer: Any) -> None:
        """Refuse to record an optimizer that is not capturable, unless torch.compile will make it so."""
        is_allowed = all(map(is_capturable, optimizer.param_groups)) or compiler.is_running()
        if self._recorder.is_recording() and not is_allowed:
            reason = "its param_groups' capturable is False"
            raise self._recorder.refuse(f"{type(optimizer).__name__}.step", reason, "Pass `capturable=True`.")

    def make_update(self, original: Function) -> Function:
        def update(params: list[torch.Tensor], *args: Any, **kwargs: Any) -> None:
            if not (self._recorder.is_recording() and self._recorder.is_on_gpu(params)):
                return original(params, *args, **kwargs)
            if any(type(t).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for t in params):
                reason = "torchferry cannot record the update of a tensor subclass"
                raise self._recorder.refuse(original.__name__, reason)
            for tensor in tensors_in(args):  # on CUDA, a step count that is made in a capture restarts at each replay
                self._recorder.adopt_if_new(tensor)
            with self._recorder.aside():
                options = {name: self._option(name, value) for name, value in kwargs.items()}
            return self._recorder.defer(original, params, *args, **options)

        return update

    def make_sgd(self, original: Function) -> Function:
        """Record SGD's operators one by one, or as one call if they would read a tensor's learning rate."""
        as_one_call = self.make_update(original)

        def sgd(params: Any, gradients: Any, buffers: Any, **options: Any) -> None:
            is_whole = isinstance(options["lr"], torch.Tensor) and all(buffer is not None for buffer in buffers)
            return (as_one_call if is_whole else original)(params, gradients, buffers, **options)

        return sgd

    def _option(self, name: str, value: Any) -> Any:
        if name == "capturable":
            return False
        return value if isinstance(value, list) else map_tensors(self._recorder.memory.refer_or_freeze, value)
