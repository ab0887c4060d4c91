"""Lets recurrent layers take 16-bit input under autocast on MPS, as torch does on other devices."""

from __future__ import annotations

import functools
from types import FunctionType
from typing import Any

import torch

from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.on_cpu import is_on_mps, map_items

_MIXED_STATE = "The process aborts: the LSTM's kernel takes no state of another type than its weights."

RECURRENT_AUTOCAST = Rule(
    "recurrent-autocast",
    "unsupported",
    "Recurrent layers take 16-bit input and state under autocast.",
    "Call `.float()` on the input and the state.",
    "cast the input and the state to the weights' type",
    "ValueError: RNN input dtype (torch.float16) does not match weight dtype (torch.float32).",
)


@fix(
    RECURRENT_AUTOCAST,
    when=When("mps", torch=Releases("2.5", before="2.16")),
    issue=88415,
    verified="simulator",
    reproducer="""
    with torch.autocast('mps'):
        torch.nn.GRU(2, 2).to('mps')(torch.ones(1, 2, device='mps').half())
    """,
)
def install(patches: Patches, log: Log) -> None:
    def make(original: Function) -> Function:
        def forward(layer: Any, input: Any, hx: Any = None) -> Any:
            weight = layer._flat_weights[0]
            if not (torch.is_autocast_enabled("mps") and is_on_mps(weight)):
                return original(layer, input, hx)
            if input.data.dtype is not weight.dtype:
                log.record(RECURRENT_AUTOCAST, "nn.RNNBase")
            elif _runs_in_one_kernel(layer, input) and any(state.dtype is not weight.dtype for state in hx or ()):
                log.record(RECURRENT_AUTOCAST, "nn.LSTM", "cast the state to the weights' type", _MIXED_STATE)
            else:
                return original(layer, input, hx)
            hx = map_items(hx, lambda state: None if state is None else state.to(weight.dtype))
            return original(layer, input.to(weight.dtype), hx)

        return _scriptable(forward, original)

    for kind in (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU):
        patches.wrap(kind, "forward", make)


def _scriptable(wrapper: Function, original: Function) -> Function:
    """Return `wrapper` with the original's globals, where `torch.jit.script` looks up the names in its source."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return wrapper(*args, **kwargs)

    rehomed = FunctionType(forward.__code__, original.__globals__, closure=forward.__closure__)
    return functools.wraps(original)(rehomed)


def _runs_in_one_kernel(layer: Any, input: Any) -> bool:
    """Return whether this is MPS's fused LSTM. Other calls are made of operators that autocast or promotion covers."""
    return isinstance(layer, torch.nn.LSTM) and isinstance(input, torch.Tensor) and not layer.proj_size
