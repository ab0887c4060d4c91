"""What the constructs and calls in a rewritten kernel do, during one launch."""

from __future__ import annotations

import builtins
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import triton.language as tl
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.language.extra.cuda import libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.stand_ins.triton.interpreter import reductions, source
from torchferry.stand_ins.triton.interpreter.operators import Operators, numbers_in

_KERNELS = (JITFunction, InterpretedFunction)
_HINTS = ("multiple_of", "max_contiguous", "max_constancy")
_TAKE_A_FUNCTION = ("reduce", "associative_scan", "map_elementwise")


class Language:
    def __init__(self, operators: Operators) -> None:
        self.semantic = TritonSemantic(operators)
        self._rewritten: dict[Function, Function] = {}
        replacements: dict[Any, Function] = {
            builtins.range: self._range,
            builtins.min: functools.partial(self._extreme, min, tl.minimum),
            builtins.max: functools.partial(self._extreme, max, tl.maximum),
            builtins.print: self._with_semantic(tl.device_print),
            tl.range: self._range,
            tl.static_range: self._static_range,
            tl.static_assert: self._static_assert,
            tl.static_print: lambda *args, **kwargs: None,  # it would print for each program
            **{getattr(tl, name): lambda input, values: input for name in _HINTS},
            **{getattr(tl, name): getattr(reductions, name) for name in _TAKE_A_FUNCTION if hasattr(tl, name)},
        }
        self._replacements = {id(original): function for original, function in replacements.items()}

    def install(self, patches: Patches) -> None:
        """Patch what the rewritten source does not reach, such as a tensor's operators, which Python calls itself."""
        for name, member in list(vars(tl.tensor).items()):
            if name.startswith("__") and tl.core.is_builtin(member):
                patches.set(tl.tensor, name, self._with_semantic(member))
        patches.set(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
        patches.set(tl.tensor, "T", property(lambda tensor: self.semantic.permute(tensor, (1, 0))))
        patches.set(tl.tensor, "reduce", reductions.reduce)
        patches.set(tl.tensor, "associative_scan", reductions.associative_scan)
        patches.set(tl.core, "reduce", reductions.reduce)
        patches.set(tl.dtype, "to_ir", lambda dtype, builder: dtype)
        for kind in _KERNELS:
            patches.set(kind, "__call__", lambda kernel, *args, **kwargs: self.rewritten(kernel)(*args, **kwargs))

    def rewritten(self, kernel: Any) -> Function:
        if kernel.fn not in self._rewritten:
            self._rewritten[kernel.fn] = source.factory(kernel.fn, getattr(kernel, "src", None))(self)
        return self._rewritten[kernel.fn]

    def function(self, function: Any) -> Function:
        function = self.plain(function)
        if replacement := self._replacements.get(id(function)):
            return replacement
        if getattr(function, "__module__", None) == "triton.language.extra.libdevice":
            function = getattr(libdevice, function.__name__)  # those are empty, and a backend supplies its own
        return self._with_semantic(function) if tl.core.is_builtin(function) else function

    def member(self, owner: Any, name: str) -> Function:
        owner = owner if hasattr(owner, name) else self.variable(owner)
        function = getattr(owner, name)
        if isinstance(owner, tl.core.base_value) and hasattr(type(owner), name):
            if isinstance(function, _KERNELS):
                return functools.partial(function, owner)
            if inspect.ismethod(function) and "_semantic" in function.__code__.co_varnames:
                return self._with_semantic(function)
        return self.function(function)

    @staticmethod
    def plain(value: Any) -> Any:
        return value.value if isinstance(value, tl.constexpr) else value

    @staticmethod
    def value_of(constant: Any) -> Any:
        return getattr(constant, "value", constant)

    def variable(self, value: Any) -> Any:
        """Turn a number that is assigned into a tensor, which has a GPU's rules for division and promotion."""
        value = self.plain(value)
        return self.semantic.to_tensor(value) if isinstance(value, int | float) else value

    def variables(self, values: Any) -> list[Any]:
        return [self.variable(value) for value in values]

    def truth(self, condition: Any) -> bool:
        if not isinstance(condition := self.plain(condition), tl.tensor):
            return bool(condition)
        if condition.handle.data.size != 1:
            raise reductions.BranchOnBlock("Boolean value of Tensor with more than one value is ambiguous")
        return bool(numbers_in(condition.handle).item())

    def negation(self, value: Any) -> Any:
        return ~self._as_flags(value) if isinstance(value, tl.tensor) else not value

    def connect(self, is_or: bool, *operands: Function) -> Any:
        """Evaluate `and` or `or`. A constant can cut it short, while tensors are joined element by element."""
        flags = []
        for operand in operands:
            if isinstance(value := self.plain(operand()), tl.tensor):
                flags.append(self._as_flags(value))
            elif bool(value) == is_or:
                return value
        return functools.reduce(self.semantic.or_ if is_or else self.semantic.and_, flags) if flags else value

    def check(self, condition: Any, message: str) -> None:
        self.function(tl.device_assert)(condition, message)

    def _as_flags(self, tensor: Any) -> Any:
        return self.semantic.cast(tensor, tl.int1)

    def _with_semantic(self, builtin: Function) -> Function:
        return lambda *args, **kwargs: builtin(*args, **{**kwargs, "_semantic": self.semantic})

    def _extreme(self, of_constants: Function, of_tensors: Function, *values: Any, **options: Any) -> Any:
        if not any(isinstance(value, tl.tensor) for value in values):
            return of_constants(*map(self.plain, values))
        return functools.reduce(functools.partial(self._with_semantic(of_tensors), **options), values)

    def _range(self, arg1: Any, arg2: Any = None, step: Any = None, *tuning: Any, **options: Any) -> Iterator[Any]:
        bounds = [self.variable(bound) for bound in self._bounds(arg1, arg2, step)]
        dtype = functools.reduce(self.semantic.integer_promote_impl, (bound.dtype for bound in bounds))
        return (self.semantic.scalar_constant(count, dtype) for count in range(*bounds))

    def _static_range(self, arg1: Any, arg2: Any = None, step: Any = None) -> range:
        return range(*self._bounds(arg1, arg2, step))

    def _bounds(self, *given: Any) -> tuple[Any, Any, Any]:
        first, second, step = map(self.plain, given)
        return 0 if second is None else first, first if second is None else second, 1 if step is None else step

    def _static_assert(self, cond: Any, msg: Any = "") -> None:
        if not self.truth(cond):
            raise CompileTimeAssertionFailure(None, None, self.plain(msg))
