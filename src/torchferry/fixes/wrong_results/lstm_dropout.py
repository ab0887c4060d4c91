"""Runs an LSTM one layer at a time, since MPS's kernel for all of them gets the dropout between layers wrong."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchferry import _release
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.kernel_guards import guard_kernels, until
from torchferry.fixes.on_cpu import needs_gradient

LSTM_DROPOUT = Rule(
    "lstm-dropout",
    "hazard",
    "An LSTM with dropout between its layers, whose gradients are silently wrong, runs one layer at a time.",
    "Stack single-layer LSTMs with `nn.Dropout` between them, or upgrade to torch 2.14.",
    "ran one layer at a time",
    "Wrong gradients, silently: the backward pass ignores the dropout between layers.",
)


@fix(
    LSTM_DROPOUT,
    when=until("2.14"),
    issue=190056,
    verified="upstream",
    reproducer="""
    net, x = torch.nn.LSTM(4, 4, num_layers=2, dropout=1.0), torch.randn(3, 2, 4)  # no mask is random at 1.0
    def gradient(device):
        return torch.autograd.grad(net.to(device)(x.to(device))[0].sum(), net.weight_ih_l0)[0].cpu()
    assert torch.allclose(gradient('mps'), gradient('cpu'), atol=1e-4)
    """,
)
def install(patches: Patches, log: Log) -> None:
    # Packed sequences never reach that kernel, and it refuses projections.
    def lstm(native: Function, input: Tensor, state: list[Tensor], weights: list[Tensor], *options: Any) -> Any:
        has_biases, layers, dropout, is_training, *layout = options
        if not (dropout and is_training and layers > 1) or state[0].shape != state[1].shape:
            return native(input, state, weights, *options)
        if needs_gradient(input, *state, *weights):
            log.record(LSTM_DROPOUT, "aten::lstm")
        elif dropout == 1:
            log.record(LSTM_DROPOUT, "aten::lstm", problem="The output is NaN when the dropout is 1.")
        elif not _release.MPS_LSTM_DRAWS_NEW_MASKS:
            log.record(LSTM_DROPOUT, "aten::lstm", problem="Every call silently repeats one dropout mask.")
        else:
            return native(input, state, weights, *options)
        each, finals = len(weights) // layers, []
        for n, initial in enumerate(zip(*(tensor.chunk(layers) for tensor in state), strict=True)):
            input = torch.dropout(input, dropout, n > 0)
            own_weights = weights[n * each : (n + 1) * each]
            initial_state = [tensor.clone() for tensor in initial]  # views at an offset are a risk of their own
            input, *final = native(input, initial_state, own_weights, has_biases, 1, 0.0, is_training, *layout)
            finals.append(final)
        return input, *map(torch.cat, zip(*finals, strict=True))

    for key in ("MPS", "AutogradMPS"):  # it decomposes before any backend sees it
        guard_kernels(patches, {"lstm.input": lstm}, key)
