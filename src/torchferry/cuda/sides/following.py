"""Following every operator: it runs with the generator and autocast of its operands' side, and its results go there.

The follower is a function mode, so it sees each call that Python makes. torch takes a mode off the stack while it
handles a call, and each thread has a stack of its own. So the follower is put back wherever Python code starts again:
in a new thread, in the backward pass, and in a custom operator's kernel.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch import c_types, call_hooks, factories, modes
from torchferry._patch.interceptor import Function, StandIn, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.memory.guard import Guard
from torchferry.cuda.sides import HOST, float64, running
from torchferry.tensors import nests

Arguments = Sequence[Any]
# Makes a call in some special way. It is given the function, its arguments and its keywords.
Handler = Callable[[Function, Arguments, dict[str, Any]], Any]
# The same for a call that may draw random numbers, or that autocast may cast. It is given the call's side first.
Lender = Callable[[torch.device, Function, Arguments, dict[str, Any]], Any]

# By name: every operator that can draw random numbers, and each of torch's Python functions that calls one.
DRAWS = frozenset(
    """bernoulli binomial cauchy exponential geometric log_normal multinomial normal poisson random uniform rand randn
    randint randperm rand_like randn_like randint_like normal_functional sample_dirichlet standard_gamma dropout
    dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout native_dropout fused_dropout rrelu
    rrelu_with_noise rrelu_with_noise_functional gumbel_softmax fractional_max_pool2d fractional_max_pool3d
    fractional_max_pool2d_with_indices fractional_max_pool3d_with_indices lstm gru rnn_tanh rnn_relu kaiming_uniform
    scaled_dot_product_attention scaled_dot_product_attention_math multi_head_attention_forward svd_lowrank pca_lowrank
    lobpcg scaled_dot_product_efficient_attention""".split()  # noqa: SIM905
)
# These make no new tensor on a GPU.
_PASSED_OVER = frozenset(
    """__get__ __set__ __delete__ __len__ __hash__ size dim ndimension numel stride element_size data_ptr is_contiguous
    is_floating_point is_complex untyped_storage _set_grad_enabled _shape_as_tensor""".split()  # noqa: SIM905
)
_SECOND_RESULT_IS_THE_HOSTS = ("_pack_padded_sequence", "_pad_packed_sequence")
_PLAIN_VALUES = frozenset({*nests.ATOMS, slice, type(...), torch.Size, torch.device})
_FROM_OPERANDS = ("_like", "normal", "nested_tensor", "_tensor")  # endings of the factories that take tensors

_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_storage_of: Any = getattr(_Tensor, "untyped_storage", None)
_has_storage, _is_wrapped = getattr(_torch.C, "_has_storage", lambda tensor: False), _torch.is_wrapped_by_func
_fall_through = getattr(torch.library, "fallthrough_kernel", None)
_is_autocast_on = getattr(
    _torch.C, "_is_any_autocast_enabled", lambda: _torch.C.is_autocast_enabled() or _torch.C.is_autocast_cpu_enabled()
)


def side_of_call(args: Arguments, kwargs: dict[str, Any]) -> torch.device:
    """Return the side that an operator runs on. CUDA takes the host's scalars beside a GPU's tensors."""
    if (named := sides.destination(kwargs.get("device"))) is not None:
        return named
    side, has_a_host_array = HOST, False
    for operand in nests.operands([*args, *kwargs.values()]):
        place = sides.of(operand)
        with _torch.C.DisableTorchFunction():
            is_an_array = operand.dim() > 0
        if not sides.is_gpu(place):
            has_a_host_array |= is_an_array
        elif is_an_array:
            return place
        elif side is HOST:
            side = place
    return HOST if has_a_host_array else side  # a GPU's scalar is then read as a size or an index


class Follower:
    """The mode. `handlers` takes calls by their function, `draw` the random ones, and `cast` those under autocast."""

    is_transparent = True  # see `modes.are_transparent`

    def __init__(self, kind: str, draw: Lender, guard: Guard) -> None:
        self.draw, self.guard = draw, guard
        self.handlers: dict[Any, Handler | None] = {}
        self.cast: Lender | None = None
        self.keeper: float64.Keeper | None = None  # on MPS
        self.is_on = True
        self._older_threads = {thread.ident for thread in threading.enumerate()} | {threading.get_ident()}
        # The side of memory without a mark, where that can be told without asking for its device.
        self._unmarked = HOST if kind == "cpu" and _release.KEEPS_STORAGE_OBJECTS else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, StandIn):  # torch looked the name up again, and its handlers have run
            func = func.unhandled
        try:
            handler = self.handlers[func]
        except KeyError:
            handler = self.handlers[func] = self._handler_for(func)
        if handler is _pass_over or not self.is_on:
            return func(*args, **kwargs) if kwargs else func(*args)
        run = self._follow_guarded if self.guard.must_watch(func, args, kwargs) else self._follow
        return run(func, args, kwargs) if call_hooks.around is None else call_hooks.make(func, args, kwargs, run)

    def _follow_guarded(self, func: Any, args: Any, kwargs: Any) -> Any:
        return self.guard.call(func, args, kwargs or {}, self._follow)

    def _follow(self, func: Any, args: Any, kwargs: Any) -> Any:
        if (handler := self.handlers[func]) is not None:
            return handler(func, args, kwargs or {})

        # Most calls take plain tensors of one side and give one tensor. This is `call` for those, in half the time.
        side = None
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind is _Tensor or kind is _Parameter:
                try:
                    place = value.untyped_storage()._torchferry_side or self._unmarked
                except (AttributeError, RuntimeError):
                    break
                if place is None or (side is not None and place is not side):
                    break
                side = place
            elif kind not in _PLAIN_VALUES and (kind is not torch.dtype or value in _torch.HELD_TYPES):
                break
        else:
            if side is not None and not (_is_autocast_on() or (kwargs and "device" in kwargs)):
                outer, running.side = running.side, side
                try:
                    result = func(*args, **kwargs) if kwargs else func(*args)
                except TypeError as error:
                    if not (self.keeper and float64.is_refusal(error)):
                        raise
                    return self.call(func, args, kwargs or {})
                finally:
                    running.side = outer
                if side is not HOST and result is not None:
                    if type(result) is not _Tensor or not _has_storage(result) or _is_wrapped(result):
                        if result is NotImplemented and self.keeper:
                            return self.call(func, args, kwargs or {})
                        _mark_results(side, result, ())
                    elif (storage := _storage_of(result))._torchferry_side is None:
                        storage._torchferry_side = side
                return result
        return self.call(func, args, kwargs or {})

    def call(
        self, func: Function, args: Arguments, kwargs: dict[str, Any], side: Any = None, draws: bool = False
    ) -> Any:
        """Make a call as one operator, on its operands' side unless `side` names it. The follower must be off."""
        side = side or side_of_call(args, kwargs)
        if call_hooks.operands and len(args) > 1:
            args = call_hooks.operands(getattr(func, "__name__", ""), args)
        outer = running.side, running.args
        running.side, running.args = side, args
        try:
            if self.keeper:
                func = functools.partial(self.keeper.call, side, func)
            if self.cast and _is_autocast_on():
                func = functools.partial(_call_through, self.cast, side, func)
            result = self.draw(side, func, args, kwargs) if draws else func(*args, **kwargs)
        finally:
            running.side, running.args = outer
        if side is not HOST:
            _mark_results(side, result, nests.operands([*args, *kwargs.values()]))
        return result

    def as_one_operator(self, function: Function, side_of: Callable[..., torch.device] = side_of_call) -> Function:
        """Wrap a function whose operators no mode can follow, such as one that is written in C++."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not modes.remove(self):
                return function(*args, **kwargs)
            try:
                follow = functools.partial(self.call, side=side_of(args, kwargs), draws=True)
                return call_hooks.make(
                    lambda *args, **kwargs: follow(function, args, kwargs), args, kwargs, self.guard.call
                )
            finally:
                modes.add_lowest(self)

        return call

    def resumed(self, function: Function) -> Function:
        """Wrap a function that torch may call while the follower is off, so that its operators are followed."""

        @functools.wraps(function, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if not (self.is_on and modes.add_lowest(self)):
                return function(*args, **kwargs)
            outer, running.side = running.side, None
            try:
                return function(*args, **kwargs)
            finally:
                running.side = outer
                modes.remove(self)

        return call

    def join_this_thread(self) -> None:
        """Start to follow this thread, if it was running before the follower was made and has not joined yet."""
        if self._older_threads and threading.get_ident() in self._older_threads:
            self._older_threads.remove(threading.get_ident())
            modes.add_lowest(self)

    def _handler_for(self, func: Any) -> Handler | None:
        name = str(getattr(func, "__name__", "")).partition(".")[0]
        draws = name.strip("_") in DRAWS
        if name in _PASSED_OVER:
            return _pass_over
        if name == "backward":
            return lambda func, args, kwargs: func(*args, **kwargs)
        if name in _SECOND_RESULT_IS_THE_HOSTS:
            return self._call_with_lengths
        if takes_no_operands(name) and any(func == getattr(*factory) for factory in factories.functions()):
            return lambda func, args, kwargs: self.call(func, args, kwargs, side_of_call((), kwargs), draws)
        if name.startswith("_foreach_"):
            return self._call_for_each
        return functools.partial(self.call, draws=True) if draws else None

    def _call_with_lengths(self, func: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
        data, lengths = self.call(func, args, kwargs)
        return data, sides.mark(HOST, lengths.cpu() if _torch.is_on_mps(lengths) else lengths)

    def _call_for_each(self, func: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
        """Make a call on lists of tensors, each of which may be on another side."""
        tensors = next((arg for arg in args if isinstance(arg, list | tuple)), ())
        if self.keeper and sides.held.is_used and any(map(sides.is_held, nests.operands([*args, *kwargs.values()]))):
            # One at a time, so that only those that meet float64 leave MPS.
            rows = ([[a[n]] if isinstance(a, list | tuple) else a for a in args] for n in range(len(tensors)))
            parts = [self.call(func, row, kwargs) for row in rows]
            return tensors if func.__name__.partition(".")[0].endswith("_") else tuple(part[0] for part in parts)
        results = func(*args, **kwargs)
        for tensor, result in zip(tensors, results or (), strict=False):
            sides.mark_if_new(sides.of(tensor), result)
        return results


def takes_no_operands(factory: str) -> bool:
    """Return whether a factory ignores its arguments' devices, as `torch.arange(count)` does."""
    return factory in ("as_tensor", "scalar_tensor") or not factory.endswith(_FROM_OPERANDS)


def _pass_over(func: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _call_through(lender: Lender, side: torch.device, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    return lender(side, func, args, kwargs)


def _mark_results(side: torch.device, result: Any, operands: Any) -> None:
    if isinstance(result, _Tensor):
        sides.mark_if_new(side, result, operands)
    elif isinstance(result, tuple | list | dict):
        for item in result.values() if isinstance(result, dict) else result:
            if type(item) in nests.ATOMS and type(result) is list:
                return  # as from `tolist`, which may be long
            _mark_results(side, item, operands)


def install(patches: Patches, kind: str, draw: Lender, guard: Guard) -> Follower:
    """Follow this thread, and each that starts from now on. `kind` is the type of the real device."""
    follower = Follower(kind, draw, guard)
    if _release.KEEPS_STORAGE_OBJECTS:
        patches.set(torch.UntypedStorage, "_torchferry_side", None)
    follower.join_this_thread()

    def stop() -> None:
        follower.is_on = False  # for the other threads
        modes.remove(follower)

    def make_thread_start(original: Function) -> Function:
        def start(thread: threading.Thread) -> None:
            modes.add_lowest(follower)
            try:
                original(thread)
            finally:
                modes.remove(follower)  # or torch would release it after Python has let go of the thread

        return start

    def make_impl(original: Function) -> Function:
        def impl(library: Any, op_name: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
            is_custom = library.ns not in ("aten", "prims", "c10d") and fn is not _fall_through
            return original(library, op_name, follower.resumed(fn) if is_custom else fn, *args, **kwargs)

        return impl

    def make_has_torch_function(original: Function) -> Function:
        """Hide the follower. Under any mode, transformer layers avoid their fast path, whose results differ."""

        def has_torch_function(values: Any) -> bool:
            was_on = modes.remove(follower)
            try:
                return original(values)
            finally:
                if was_on:
                    modes.add_lowest(follower)

        return has_torch_function

    patches.on_undo(stop)
    patches.wrap(threading.Thread, "_bootstrap_inner", make_thread_start)
    wrap_method(patches, torch.library.Library, "impl", make_impl)
    wrap_method(patches, torch.overrides, "has_torch_function", make_has_torch_function)
    if not modes.HAS_A_STACK:
        _close_the_gaps_of_torch_1_12(patches, follower)
    return follower


def _close_the_gaps_of_torch_1_12(patches: Patches, follower: Follower) -> None:
    """Follow indexing and the calls of `torch.ops`, which that release shows to no mode."""
    for kind in (torch.Tensor, torch.nn.Parameter):
        c_types.set_member(patches, kind, "__getitem__", follower.as_one_operator(_torch.C._TensorBase.__getitem__))
    for kind in (_torch.TORCH._ops.OpOverload, _torch.TORCH._ops.OpOverloadPacket):
        patches.wrap(kind, "__call__", follower.as_one_operator)
