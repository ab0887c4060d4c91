"""A script that chooses between CUDA and the CPU is told so, and given MPS, so that what follows is checked."""

from __future__ import annotations

import builtins
import os
from typing import TYPE_CHECKING

from torchferry._patch.ledger import Patches
from torchferry._patch.session import SESSION
from torchferry.findings.rules import Rule
from torchferry.launch.checking import choices

if TYPE_CHECKING:
    import ast

IDLE_GPU = Rule(
    "idle-gpu",
    "fallback",
    "The script chooses CUDA or else the CPU, and never MPS. `check` gives it MPS there, to check what follows.",
    "Write `'cuda' if torch.cuda.is_available() else 'mps' if torch.backends.mps.is_available() else 'cpu'`.",
    "chose mps",
    "The CPU is chosen, so the Mac's GPU stays idle.",
)
SPAWNED_VARIABLE = "TORCHFERRY_SPAWNS_RANKS"
_CHOOSE = "__torchferry_choose__"


def install(patches: Patches) -> None:
    patches.set(builtins, _CHOOSE, _choose)


def rewrite(tree: ast.Module) -> bool:
    """Make each choice call `_choose` for its "cpu". Returns whether there was one, and `check` is running."""
    import ast

    found = {id(choice.cpu): choice for choice in choices.find(tree)} if hasattr(builtins, _CHOOSE) else {}

    class Rewriter(ast.NodeTransformer):
        def visit_Constant(self, node: ast.Constant) -> ast.expr:
            if (choice := found.get(id(node))) is None:
                return node
            call = ast.Call(ast.Name(_CHOOSE, ast.Load()), [choice.would_take_gpu], [])
            for part in ast.walk(call):
                ast.copy_location(part, choice.node if isinstance(choice.node, ast.IfExp) else choice.node.test)
            return call

    Rewriter().visit(tree)
    return bool(found)


def _choose(would_take_gpu: object) -> str:
    if not would_take_gpu or _is_a_rank():  # the CPU was asked for, or is the only device that has collectives
        return "cpu"
    SESSION.log.record(IDLE_GPU, "torch.cuda.is_available")
    return "mps"


def _is_a_rank() -> bool:
    from torchferry import _torch  # this file is loaded before torch is

    return bool({"TORCHELASTIC_RUN_ID", SPAWNED_VARIABLE} & os.environ.keys()) or _torch.is_distributed()
