"""Refusing, by name, to build an extension that exists only for CUDA."""

from __future__ import annotations

import inspect
from typing import Any

from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry.cuda.target import Target

_PLAIN_PATH = "Switch the script to its plain PyTorch implementation."


def install(patches: Patches, target: Target) -> None:
    def make(original: Function) -> Function:
        def build(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            sources = given.get("sources") or []
            has_cu_file = any(
                str(name).endswith(".cu") for name in ([sources] if isinstance(sources, str) else sources)
            )
            if has_cu_file or given.get("cuda_sources") or given.get("with_cuda"):
                raise target.refuse("torch.utils.cpp_extension", f"The CUDA extension {given['name']!r}", _PLAIN_PATH)
            return original(*args, **kwargs)

        return build

    def patch(module: Any) -> None:
        for name in ("load", "load_inline", "CUDAExtension"):
            wrap_function(patches, module, name, make)

    patches.when_imported("torch.utils.cpp_extension", patch)
