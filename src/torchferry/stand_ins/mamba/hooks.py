"""Supplying the kernels of a real mamba_ssm or causal_conv1d, which may be a project's own copy."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.stand_ins.definition import STAND_IN, refusal
from torchferry.stand_ins.importing import finder
from torchferry.stand_ins.importing.supplying import Tree

_OF_TRITON = ("layer_norm", "layernorm", "layernorm_gated", "selective_state_update", "ssd_combined")
_IMPORTERS = ("mamba_ssm", "causal_conv1d")
_KERNELS = ("causal_conv1d", "causal_conv1d_cuda", "selective_scan_cuda", "triton")
_WAY_ROUND = "Write it in plain PyTorch, under another name."


class _KernelFinder(finder.Finder):
    """Supplies the guarded imports of Mamba's own modules. Their `except` leaves a None, which the layers then call."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return super().find_spec(name, path, target) if name in _KERNELS else None

    def _is_needed(self, package: str, is_probe: bool) -> bool:
        importer = finder.importer_of(sys._getframe())
        is_mambas = importer is not None and str(importer.f_globals.get("__name__")).partition(".")[0] in _IMPORTERS
        return is_mambas and not is_probe and finder.has_a_fallback(importer)

    def _find_real(self, name: str, path: Any, target: Any) -> ModuleSpec | None:
        others = [each for each in sys.meta_path if hasattr(each, "find_spec") and not isinstance(each, finder.Finder)]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        return None if spec is None or finder._is_an_unbuilt_clone(spec) else spec


def _called_like(real: Any, stand_in: Callable[..., Any]) -> Callable[..., Any]:
    """Give a stand-in the real function's order of parameters and its defaults, which differ between copies."""
    if not inspect.isfunction(real):
        return stand_in
    theirs, ours = inspect.signature(real), inspect.signature(stand_in).parameters
    kinds = {each.kind for each in (*theirs.parameters.values(), *ours.values())}
    if kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}:
        return stand_in

    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = theirs.bind(*args, **kwargs)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            if name not in ours and value is not theirs.parameters[name].default:
                raise refusal(f"{real.__module__}.{real.__name__}", f"This copy's argument {name!r}", _WAY_ROUND)
        return stand_in(**{name: value for name, value in bound.arguments.items() if name in ours})

    return call


def install(
    patches: Patches, log: Log, tree_of: Callable[[str], Tree], names_for: Callable[[ModuleType], dict[str, Any]]
) -> None:
    _KernelFinder((), lambda dotted, error: tree_of(dotted).module(dotted)).install(patches)

    def replace(module: ModuleType, by_name: bool = True) -> None:
        """Replace a module's functions as it loads, before its neighbours import them. Its classes call those."""
        for name, stand_in in names_for(module).items():
            if not isinstance(module, finder.StandInModule) and not inspect.isclass(stand_in) and name in vars(module):
                patches.set(module, name, _called_like(vars(module)[name], stand_in) if by_name else stand_in)
                log.record(STAND_IN, module.__name__)

    hooks: dict[str, Any] = {
        **{f"mamba_ssm.ops.triton.{name}": replace for name in _OF_TRITON},
        "causal_conv1d.causal_conv1d_interface": replace,
        "causal_conv1d.causal_conv1d_varlen": replace,
        "causal_conv1d.cpp_functions": functools.partial(replace, by_name=False),
    }
    for name, hook in hooks.items():
        patches.when_imported(name, hook)
