"""Replacing torch's functions without confusing the parts of torch that recognise them."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from torchferry import _torch
from torchferry._patch.ledger import Patches
from torchferry.findings import callsite
from torchferry.tensors import nests

Function = Callable[..., Any]
Maker = Callable[[Function], Function]

_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_strided eye
    from_dlpack from_file full full_like hamming_window hann_window kaiser_window linspace logspace normal ones
    ones_like rand rand_like randint randint_like randn randn_like randperm range scalar_tensor sparse_bsc_tensor
    sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor tensor
    tril_indices triu_indices zeros zeros_like fft.fftfreq fft.rfftfreq nested.nested_tensor nested.as_nested_tensor
"""
FACTORY_METHODS = ("new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")


def factories() -> Iterator[tuple[Any, str]]:
    """The module and name of each function that makes a tensor on a `device=`."""
    for dotted in _FACTORIES.split():
        module, _, name = dotted.rpartition(".")
        owner = getattr(torch, module, None) if module else torch
        if hasattr(owner, name):
            yield owner, name


class StandIn:
    """A function's replacement that equals the original, so torch's tables find either under the other.

    Like a builtin, and unlike a Python function, it does not bind when it is stored on a class.
    """

    __wrapped__: Function
    __call__: Function
    __name__: str

    def __eq__(self, other: object) -> bool:
        return other is self or self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> str:
        return self.__name__

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)


def wrap_function(patches: Patches, owner: Any, name: str, make: Maker) -> None:
    """Replace a module's function by `make(original)`, in eager, scripted and compiled code alike."""

    def build(original: Function) -> StandIn:
        stand_in = type(name, (StandIn,), {"__call__": staticmethod(make(_overridable(original, owner, name)))})()
        vars(stand_in).update(__wrapped__=original, __name__=name, __module__=owner.__name__, __doc__=original.__doc__)
        builtins = _torch.TORCH.jit._builtins
        if operator := builtins._find_builtin(original):
            builtins._register_builtin(stand_in, operator)
            patches.on_undo(lambda: builtins._get_builtin_table().pop(id(stand_in), None))
        patches.when_imported("torch._dynamo", lambda dynamo: dynamo.allow_in_graph(stand_in))
        return stand_in

    patches.wrap(owner, name, build)


def _overridable(original: Function, owner: Any, name: str) -> Function:
    """Hand `__torch_function__` the public name's current value, so that `func is torch.zeros` holds."""
    if owner is not torch or not hasattr(torch._C._VariableFunctions, name) or isinstance(original, StandIn):
        return original

    def call(*args: Any, **kwargs: Any) -> Any:
        if has_torch_function(args):
            return handle_torch_function(getattr(torch, name), args, *args, **kwargs)
        return original(*args, **kwargs)

    return call


def wrap_method(patches: Patches, owner: Any, name: str, make: Maker) -> None:
    def build(original: Function) -> Function:
        method = functools.wraps(original)(make(original))
        # A lazy module's parameters allow only the methods in this list.
        allowed = _torch.TORCH.nn.parameter.UninitializedTensorMixin._allowed_methods
        if original in allowed:
            allowed.append(method)
            patches.on_undo(lambda: allowed.remove(method))
        return method

    patches.wrap(owner, name, build)


def hide_from_compiler(patches: Patches, package: str) -> None:
    """Keep torch.compile from tracing into a package of wrappers, whose effects it sees on fake tensors."""

    def hide(dynamo: Any) -> None:
        rules: Any = getattr(dynamo, "trace_rules", None)
        rules = rules if hasattr(rules, "SKIP_DIRS") else dynamo.skipfiles
        folder = callsite.PACKAGE_FOLDER
        helpers = ("findings", "_patch", "_substitutes", "launch", package)
        rules.SKIP_DIRS.extend(path for name in helpers if (path := folder + name) not in rules.SKIP_DIRS)
        rules._recompile_re()
        forget_compiled_code()

    def forget_compiled_code() -> None:
        # What was compiled has the other set of answers baked in.
        if "torch._dynamo.eval_frame" in sys.modules and any(_torch.TORCH._dynamo.convert_frame.input_codes.seen):
            _torch.TORCH._dynamo.reset()

    patches.on_undo(forget_compiled_code)
    patches.when_imported("torch._dynamo", hide)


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
            libraries[namespace].impl(name, kernel, key, **options)


def drop_optimizer_flags(patches: Patches, device: torch.device, report: Callable[[str, str], object]) -> None:
    """Clear `capturable`, and `fused` where the device has no such kernel, in torch's optimizers.

    `report` is told the optimizer's name and the flag.
    """

    def cleared(optimizer: Any, options: Any, parameters: Any) -> dict[str, bool]:
        if not any(getattr(parameter, "device", None) == device for parameter in parameters):
            return {}
        names = [kind.__name__ for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.optim.")]
        has_fused = _torch.has_kernel(f"aten::_fused_{names[0].lower()}_", device.type.upper())
        flags = [flag for flag in ("capturable", "fused")[: 1 if has_fused else 2] if options.get(flag)]
        for flag in flags:
            report(names[0], flag)
        return dict.fromkeys(flags, False)

    def make_init(original: Function) -> Function:
        def init(optimizer: Any, params: Any, *args: Any, **kwargs: Any) -> None:
            if (kwargs.get("fused") or kwargs.get("capturable")) and not isinstance(params, torch.Tensor):
                params = list(params)
                for group in (item for item in params if isinstance(item, dict)):
                    if isinstance(group["params"], Iterator):
                        group["params"] = list(group["params"])
                kwargs.update(cleared(optimizer, kwargs, (leaf for _, leaf in nests.leaves(params))))
            original(optimizer, params, *args, **kwargs)

        return init

    def make_regroup(original: Function) -> Function:
        def regroup(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            for group in optimizer.param_groups:
                group.update(cleared(optimizer, group, group["params"]))

        return regroup

    for name in ("Adam", "AdamW", "SGD", "Adagrad"):  # the constructors that act on the flags themselves
        wrap_method(patches, getattr(torch.optim, name), "__init__", make_init)
    for name in ("add_param_group", "load_state_dict"):
        wrap_method(patches, torch.optim.Optimizer, name, make_regroup)
