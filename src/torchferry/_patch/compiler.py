"""Keeping torch.compile out of our patches. It sees their effects when it runs the code on fake tensors."""

from __future__ import annotations

import os
import sys
from typing import Any

from torchferry._patch.ledger import Patches
from torchferry.findings.callsite import PACKAGE_FOLDER

# The library proper is left to be traced, so that `torchferry.autocast` and the scaler work in compiled code.
_TRACED = ("amp", "checkpoint", "devices", "export", "simulator", "stand_ins", "tensors")


def hide_our_patches(patches: Patches) -> None:
    def hide(dynamo: Any) -> None:
        rules: Any = getattr(dynamo, "trace_rules", None)
        rules = rules if hasattr(rules, "SKIP_DIRS") else dynamo.skipfiles
        hidden = [e.path + os.sep for e in os.scandir(PACKAGE_FOLDER) if e.is_dir() and e.name not in _TRACED]

        def skip(folders: list[str]) -> None:
            rules.SKIP_DIRS[:] = folders
            rules._recompile_re()

        skip([*rules.SKIP_DIRS, *hidden])
        patches.on_undo(lambda: skip([folder for folder in rules.SKIP_DIRS if folder not in hidden]))
        patches.wrap(rules, "get_tensor_method", _with_our_methods)

    patches.when_imported("torch._dynamo", hide)


def _with_our_methods(known_methods: Any) -> Any:
    """Add our wrappers to the compiler's list of tensor methods, since a function mode is handed the wrapper."""
    on_tensor = vars(sys.modules["torch"].Tensor)

    def methods() -> frozenset[Any]:
        return known_methods().union(method for method in on_tensor.values() if hasattr(method, "unhandled"))

    vars(methods)["cache_clear"] = known_methods.cache_clear
    return methods


def forget_compiled_code() -> None:
    """Reset torch.compile, whose code has the answers of the patches that were in place built into it."""
    dynamo: Any = sys.modules.get("torch._dynamo")
    if hasattr(dynamo, "reset") and any(dynamo.convert_frame.input_codes.seen):
        dynamo.reset()
