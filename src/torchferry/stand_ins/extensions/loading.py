"""The table of known `.cu` files, and the `cpp_extension.load` that supplies their functions, or a user's own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torchferry._patch.interceptor import Function, Stage, wrap_function
from torchferry._patch.kernels import define_operators, fill_namespace, operators_declared_in, sources_of
from torchferry._patch.ledger import Patches
from torchferry.findings import callsite, enclosure
from torchferry.findings.log import Log
from torchferry.stand_ins import PACKAGES, offered, published
from torchferry.stand_ins.definition import CUDA_PACKAGE, Package, named
from torchferry.stand_ins.extensions import rwkv7, style_gan
from torchferry.stand_ins.importing.supplying import Tree


class Extension(NamedTuple):
    functions: Mapping[str, Function]  # by name for a Python module, and by schema for `torch.ops`
    namespace: str | None = None  # in `torch.ops`


# By the name of the `.cu` file, which only says whose published sources to compare with.
KERNELS = {
    "fused_bias_act_kernel": Extension(named(style_gan.fused_bias_act)),
    "upfirdn2d_kernel": Extension(named(style_gan.upfirdn2d)),
    "wkv7": Extension(rwkv7.INFERENCE, "wkv7"),
    "wkv7s": Extension(rwkv7.INFERENCE_WITH_A_STATE, "wkv7s"),
    "wkv7_cuda": Extension(rwkv7.BACKSTEPPING, "wind_backstepping"),
    "wkv7_cuda_fp32": Extension(rwkv7.BACKSTEPPING, "wind_backstepping"),
    "rwkv7_clampw": Extension(rwkv7.CLAMPED, "rwkv7_clampw"),
    "rwkv7_clampw128_v2": Extension(rwkv7.CLAMPED, "rwkv7_clampw128_v2"),
    "rwkv7_clampw_v3_for_h100": Extension(rwkv7.CLAMPED, "rwkv7_clampw_v3"),
    "rwkv7_clampw_v3_for_h100_alt": Extension(rwkv7.CLAMPED, "rwkv7_clampw_v3"),
    **{name: Extension(functions, name) for name, functions in rwkv7.FUSED_LAYERS.items()},
    "rwkv7_l2wrap_ce_bf16_v2": Extension(rwkv7.LOSS),
    "rwkv7_head_l2wrap_ce_bf16_v4": Extension(rwkv7.HEAD_AND_LOSS),
}


def install(patches: Patches, log: Log, tree_of: Callable[[str], Tree], requested: Mapping[str, str]) -> None:
    def make(signature: inspect.Signature, original: Function) -> Function:
        def load(*args: Any, **kwargs: Any) -> Any:
            build = signature.bind(*args, **kwargs).arguments
            name = build["name"]
            files = list(map(Path, sources_of(build, "sources")))
            kernels = [file.stem for file in files if file.suffix == ".cu"]
            has_a_package = name in offered() or requested.get(name) or (name in requested and name in PACKAGES)
            is_known = has_a_package or (kernels and all(kernel in KERNELS for kernel in kernels))
            is_requested = any(each in requested for each in (name, *kernels))
            if not is_known or (not is_requested and enclosure.is_caught_nearby(OSError, callsite.caller())):
                return original(*args, **kwargs)
            problem = "OSError: CUDA_HOME environment variable is not set."
            cure = "Build it only `if torch.cuda.is_available()`, and take the plain path on other devices."
            log.record(CUDA_PACKAGE, f"The CUDA extension {name!r}", problem=problem, cure=cure)
            declared = operators_declared_in(build)
            if has_a_package:
                tree = tree_of(name)
            elif not is_requested and (changed := published.first_changed(kernels, files)):
                tree = Tree(Package({}, published.way_round(changed, name, kernels[0])), log)
            else:
                return _known(patches, name, kernels, list(declared))
            for namespace, schemas in (declared or {name: []}).items():
                fill_namespace(patches, namespace, schemas, functools.partial(tree.look_up, name, is_needed=True))
            return tree.module(name)

        return load

    def patch(module: Any) -> None:
        for function in ("load", "load_inline"):
            signature = inspect.signature(getattr(module, function))
            wrap_function(patches, module, function, functools.partial(make, signature), Stage.REDIRECT)

    patches.when_imported("torch.utils.cpp_extension", patch)


def _known(patches: Patches, name: str, kernels: list[str], declared: list[str]) -> ModuleType:
    module = ModuleType(name)
    for functions, namespace in map(KERNELS.__getitem__, kernels):
        if namespace is None:
            vars(module).update(functions)
        else:  # a copy may have been given another namespace
            define_operators(patches, declared[0] if len(declared) == 1 else namespace, functions)
    return module
