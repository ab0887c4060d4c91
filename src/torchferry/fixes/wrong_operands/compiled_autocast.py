"""Compiled graphs hold autocast's casts already. torch switches it off around them, except on MPS."""

from __future__ import annotations

import sys

from torchferry import _torch
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix

COMPILED_AUTOCAST = Rule(
    "compiled-autocast",
    "hazard",
    "Autocast is off while a compiled graph runs, since the graph holds its casts already.",
    "Enter `torch.autocast` inside the compiled function, or compile only on CUDA.",
    "switched autocast off around the graph",
    "Autocast applies twice, so what the graph keeps in float32 is computed in 16 bits, or read as the wrong type.",
)


@fix(
    COMPILED_AUTOCAST,
    when=When("mps", torch=Releases("2.5")),
    issue=None,
    verified="simulator",
    reproducer="""
    def square(x):
        with torch.autocast('mps', enabled=False):
            return x @ x
    torch.compiler.reset()
    with torch.autocast('mps'):
        result = torch.compile(square, backend='aot_eager')(torch.ones(2, 2, device='mps'))
    assert result.dtype is torch.float32
    """,
)
def install(patches: Patches, log: Log) -> None:
    def make(original: Function) -> Function:
        def is_any_autocast_enabled() -> bool:
            is_the_compilers = (
                sys._getframe(1).f_globals["__name__"].startswith(("torch._functorch", "torch._inductor"))
            )
            if (is_on := original()) or not (is_the_compilers and _torch.autocast_type("mps")):
                return is_on
            log.record(COMPILED_AUTOCAST, "torch.compile")
            return True

        return is_any_autocast_enabled

    # Dynamo knows torch's own function by its identity, so it is given that first.
    patches.when_imported("torch._dynamo", lambda _: patches.wrap(_torch.C, "_is_any_autocast_enabled", make))
