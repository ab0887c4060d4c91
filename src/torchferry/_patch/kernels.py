"""Giving the dispatcher's operators kernels that are written in Python."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from torchferry._patch.ledger import Patches


def register_kernels(patches: Patches, key: str, kernels: dict[str, Any], **options: Any) -> None:
    """Give operators such as "aten::cat" a Python kernel for one dispatch key, in place of any that they have."""
    libraries: dict[str, Any] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns about every override
        for name, kernel in kernels.items():
            namespace = name.partition("::")[0]
            if namespace not in libraries:
                libraries[namespace] = library = torch.library.Library(namespace, "IMPL")
                patches.on_undo(library._destroy)
            # Older releases refuse to override a kernel that is listed as coming from Python.
            torch.library._impls.discard(f"{name.replace('::', '/')}/{key}")
            libraries[namespace].impl(name, kernel, key, **options)
