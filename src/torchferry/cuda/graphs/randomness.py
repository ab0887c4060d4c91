"""Saving and restoring the GPU's random state in a capture, as activation checkpointing does to repeat its dropout."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda.graphs.recorder import Recorder


class _SavedState:
    """A random state that each replay saves and restores anew."""

    # Under `run`, the host's functions act on the GPUs' streams too when they are called from here.

    def __init__(self, module: Any, captured: torch.Tensor) -> None:
        self._module, self._state = module, captured
        self.captured = captured  # holding it keeps its id unique

    def save(self) -> None:
        self._state = self._module.get_rng_state()

    def restore(self) -> None:
        self._module.set_rng_state(self._state)


def install(patches: Patches, recorder: Recorder) -> None:
    target = recorder.target
    real: Any = torch if target.pretend else target.backend.module
    saved: dict[int, _SavedState] = {}

    def is_for_the_gpu(owner: Any) -> bool:
        return recorder.is_recording() and not (owner in (torch, torch.random) and target.caller_sees_cuda())

    def make_get(owner: Any, original: Function) -> Function:
        def get_rng_state(*args: Any, **kwargs: Any) -> torch.Tensor:
            with recorder.aside():
                state = original(*args, **kwargs)
            if is_for_the_gpu(owner):
                saved[id(state)] = _SavedState(real, state)
                recorder.defer(saved[id(state)].save)
            return state

        return get_rng_state

    def make_set(owner: Any, original: Function) -> Function:
        def set_rng_state(new_state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            if is_for_the_gpu(owner):
                if id(new_state) not in saved:
                    raise recorder.refuse("set_rng_state", "this state was not saved in the capture")
                recorder.defer(saved[id(new_state)].restore)
            with recorder.aside():
                original(new_state, *args, **kwargs)

        return set_rng_state

    def make_seed(name: str, original: Function) -> Function:
        def seed(*args: Any, **kwargs: Any) -> Any:
            if recorder.is_recording():
                raise recorder.refuse(name, "a replay would not seed the generator again")
            return original(*args, **kwargs)

        return seed

    for owner in (torch.cuda, real):
        wrap_method(patches, owner, "get_rng_state", functools.partial(make_get, owner), Stage.REDIRECT)
        wrap_method(patches, owner, "set_rng_state", functools.partial(make_set, owner), Stage.REDIRECT)
    for owner, name in ((torch, "manual_seed"), (torch.cuda, "manual_seed"), (torch.cuda, "manual_seed_all")):
        wrap_method(patches, owner, name, functools.partial(make_seed, f"{owner.__name__}.{name}"), Stage.REDIRECT)
