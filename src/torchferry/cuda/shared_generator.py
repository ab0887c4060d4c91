"""The pretended GPU's random numbers, on the CPU.

While the script gives the host and the GPU one seed, both draw from the CPU's generator, as in a port by hand. Once it
seeds or restores one of them alone, the GPU gets a generator of its own, so that neither disturbs the other.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torchferry import _torch
from torchferry._patch import factories
from torchferry._patch.interceptor import Function, Stage, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides, transfers
from torchferry.cuda.target import Target
from torchferry.findings.rules import Rule
from torchferry.tensors import nests

COMPILED_DRAW = Rule(
    "compiled-draw",
    "guess",
    "On the CPU, compiled code draws from the host's random stream, which a seed for the GPU alone does not reach.",
    "Give `torch.manual_seed` that seed too.",
    "compiled code draws from the host's stream, and the GPU has a seed of its own",
)

_METHODS = "bernoulli bernoulli_ cauchy_ exponential_ geometric_ log_normal_ multinomial normal_ random_ uniform_"
_FUNCTIONS = "bernoulli binomial multinomial poisson native_dropout rrelu rrelu_ _sample_dirichlet _standard_gamma"
_DROPOUTS = [
    f"{kind}dropout{in_place}" for kind in ("", "alpha_", "feature_", "feature_alpha_") for in_place in ("", "_")
]
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_MOSTLY_IDLE = (*_RECURRENT, "scaled_dot_product_attention")  # they draw only for an option that is off by default
_MOST_REMEMBERED = 256  # draws, at 5 kB each
_MOST_SAVED_STATES = 8
_SEED_BYTES = 8  # at the start of a state


class _Draw(NamedTuple):
    call: tuple[Any, ...]
    state: torch.Tensor  # before it
    is_continued: bool = False  # whether the GPU's stream goes on from here when the draw is repeated


class SharedGenerator:
    """Has the methods of a `torch.Generator` that `torch.cuda` uses."""

    def __init__(self, patches: Patches, target: Target) -> None:
        self._target, self._host = target, torch.default_generator
        self._own: torch.Generator | None = None
        self._own_seed = 0
        # The GPU's first draws from the shared generator. Giving the GPU that seed again must repeat them.
        self._first_draws: tuple[_Draw, ...] = ()
        self._to_repeat: tuple[_Draw, ...] = ()
        # The same since each of its latest saved states, as the host may have drawn in between.
        self._saved: deque[tuple[torch.Tensor, list[_Draw]]] = deque(maxlen=_MOST_SAVED_STATES)
        self._forks_of_the_host = self._shared_draws = 0
        self._lock, self._is_drawing = threading.RLock(), False
        self._is_seeded_alone = False
        self._patch_draws(patches)
        self._patch_host_state(patches)
        patches.when_imported("torch.utils.checkpoint", functools.partial(self._patch_device_states, patches))

    def manual_seed(self, seed: int) -> None:
        is_shared_seed = seed % 2**64 == self._host.initial_seed()
        if self._own is None and is_shared_seed and not self._first_draws:
            return
        if self._is_seeded_alone and self._target.has_compiled_draws:  # the first time, the host's seed may be next
            self._target.log.record(COMPILED_DRAW, "torch.cuda.manual_seed")
        self._is_seeded_alone = not is_shared_seed
        # Not the seed itself, with which the GPU would repeat what the host has drawn.
        self._own, self._own_seed = _generator_from(str(seed).encode()), seed
        self._to_repeat = self._first_draws if is_shared_seed else ()

    def initial_seed(self) -> int:
        return self._host.initial_seed() if self._own is None else self._own_seed

    def get_state(self) -> torch.Tensor:
        if self._own is None:
            self._saved.append((self._host.get_state(), []))
        return self._state()

    def set_state(self, state: torch.Tensor) -> None:
        host = self._host.get_state()
        self._to_repeat = ()
        if torch.equal(state, host):
            self._own = None
            return
        if self._own is None:  # the GPU goes back along the shared stream, and would soon reach the host's numbers
            self._own_seed, branch = self._host.initial_seed(), _generator_from(_bytes_of(host)).get_state()
            branch[:_SEED_BYTES] = host[:_SEED_BYTES]
            self._host.set_state(branch)
        self._own = torch.Generator()
        self._own.set_state(state)
        self._to_repeat = next((tuple(draws) for saved, draws in self._saved if torch.equal(saved, state)), ())

    def draw_for_a_replay(self, operator: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A graph knows its operators, and not the script's calls, so any draw that is due is repeated."""
        if self._to_repeat and kwargs.get("generator") is None:
            with self._lock:
                return self._draw(self._to_repeat[0].call, functools.partial(operator, *args, **kwargs))
        return self._draw_on_gpu("replay", operator, *args, **kwargs)

    def _state(self) -> torch.Tensor:
        self._to_repeat = ()
        return (self._own or self._host).get_state()

    def _patch_draws(self, patches: Patches) -> None:
        def make(name: str, original: Function) -> Function:
            def draw(*args: Any, **kwargs: Any) -> Any:
                first = args[0] if args else next(iter(kwargs.values()), None)
                if self._target.was_used and isinstance(first, torch.Tensor) and sides.of(first) is not sides.HOST:
                    return self._draw_on_gpu(name, original, *args, **kwargs)
                return original(*args, **kwargs)

            return draw

        def on_creation(call: factories.Creation) -> None:
            is_random = self._target.was_used and call.name.startswith(("rand", "normal"))
            if is_random and transfers.side_of_creation(self._target, call) is not sides.HOST:
                call.function = functools.partial(self._draw_on_gpu, call.name, call.function)

        factories.add_handler(patches, on_creation, Stage.OBSERVE)
        for name in _METHODS.split():
            wrap_method(patches, torch.Tensor, name, functools.partial(make, name))
        for owner, names in [
            (torch, [*_FUNCTIONS.split(), *_DROPOUTS]),
            (_torch.TORCH._VF, [*_DROPOUTS, *_RECURRENT]),
            (torch.nn.functional, ["scaled_dot_product_attention"]),
        ]:
            for name in names:
                wrap_function(patches, owner, name, functools.partial(make, name))

    def _draw_on_gpu(self, name: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Few operators take a generator, so the GPU's state is lent to the default one for the call."""
        remembered = len(self._saved[-1][1] if self._saved else self._first_draws)
        is_routine = self._own is None and remembered >= _MOST_REMEMBERED and not self._forks_of_the_host
        if is_routine or kwargs.get("generator") is not None:
            return function(*args, **kwargs)
        if _torch.is_compiling() or torch._C._get_tracing_state():
            self._notice_a_compiled_draw(name, args)
            return function(*args, **kwargs)
        with self._lock:
            if self._is_drawing:  # a function mode has sent the call through here again
                return function(*args, **kwargs)
            self._is_drawing = True
            try:
                call = name, *(arg.shape if isinstance(arg, torch.Tensor) else arg for arg in args[:2])
                return self._draw(call, functools.partial(function, *args, **kwargs))
            finally:
                self._is_drawing = False

    def _notice_a_compiled_draw(self, name: str, args: tuple[Any, ...]) -> None:
        is_idle_dropout = "dropout" in name and not all(args[1:3])
        if not is_idle_dropout and name not in _MOSTLY_IDLE:
            self._target.has_compiled_draws = True
            if self._is_seeded_alone and self._own:
                self._target.log.record(COMPILED_DRAW, "torch.compile")

    def _draw(self, call: tuple[Any, ...], draw: Callable[[], Any]) -> Any:
        host = self._host.get_state()
        if self._own is None:
            result = draw()
            if not torch.equal(host, self._host.get_state()):
                self._shared_draws += 1
                if len(self._first_draws) < _MOST_REMEMBERED:
                    self._first_draws += (_Draw(call, host),)
                for _, draws in self._saved:
                    draws += [_Draw(call, host, is_continued=True)] * (len(draws) < _MOST_REMEMBERED)
            return result
        if self._target.guesses:
            self._target.guesses.follower.never_pause()  # each draw's side now decides its stream
        is_repeat = bool(self._to_repeat) and self._to_repeat[0].call == call
        before = self._to_repeat[0].state if is_repeat else self._own.get_state()
        self._host.set_state(before)
        try:
            return draw()
        finally:
            after = self._host.get_state()
            self._host.set_state(host)
            if not is_repeat or self._to_repeat[0].is_continued:
                self._own.set_state(after)
            if self._to_repeat and not torch.equal(before, after):
                self._to_repeat = self._to_repeat[1:] if is_repeat else ()

    def _patch_host_state(self, patches: Patches) -> None:
        """Code that does not see CUDA, such as activation checkpointing, must save and restore the GPU's stream too."""
        saved_with: dict[int, tuple[Any, ...]] = {}

        def make_seed(original: Function) -> Function:
            def seed_both(*args: Any, **kwargs: Any) -> Any:
                self._own, self._first_draws, self._to_repeat = None, (), ()
                self._saved.clear()
                self._is_seeded_alone = False
                return original(*args, **kwargs)

            return seed_both

        def make_get(original: Function) -> Function:
            def get_rng_state() -> torch.Tensor:
                state = original()
                saved_with[id(state)] = self._own and self._own.get_state(), self._first_draws, self._to_repeat
                weakref.finalize(state, saved_with.pop, id(state), None)
                return state

            return get_rng_state

        def make_set(original: Function) -> Function:
            def set_rng_state(new_state: torch.Tensor) -> None:
                before = self._state()
                original(new_state)
                if not self._target.caller_sees_cuda():
                    own, self._first_draws, self._to_repeat = saved_with.get(id(new_state), (None, (), ()))
                    self._own = None if own is None else torch.Generator().set_state(own)
                elif torch.equal(before, new_state):
                    self._own = None
                elif self._own is None:
                    self._own, self._own_seed = _generator_from(_bytes_of(before)), self._host.initial_seed()

            return set_rng_state

        def make_fork(original: Function) -> Function:
            def fork_rng(devices: Any = None, *args: Any, **kwargs: Any) -> Any:
                fork = original(devices, *args, **kwargs)
                is_enabled = args[0] if args else kwargs.get("enabled", True)
                spares_the_gpu = is_enabled and devices in ([], ()) and self._target.caller_sees_cuda()
                return self._fork_the_host(fork) if spares_the_gpu else fork

            return fork_rng

        def make_generators(original: Function) -> Function:
            return lambda **options: {**original(**options), **({"cuda": self} if self._own else {})}

        makers = {"manual_seed": make_seed, "seed": make_seed, "get_rng_state": make_get, "set_rng_state": make_set}
        for owner in (torch, torch.random):
            for name, make in makers.items():
                wrap_method(patches, owner, name, make)
        wrap_method(patches, torch.random, "fork_rng", make_fork)
        patches.when_imported(
            "torchferry.checkpoint.randomness",
            lambda module: patches.wrap(module, "_device_generators", make_generators),
        )

    def _patch_device_states(self, patches: Patches, module: Any) -> None:
        """GradCache and reversible networks replay dropout with these, which pass over tensors on the CPU."""

        def make_get(original: Function) -> Function:
            def get_device_states(*args: Any) -> Any:
                tensors = [leaf for _, leaf in nests.leaves(args) if isinstance(leaf, torch.Tensor)]
                if self._target.caller_sees_cuda() and (count := sum(map(self._target.holds, tensors))):
                    return [self._target.current.index] * count, [self.get_state()] * count
                return original(*args)

            return get_device_states

        def make_set(original: Function) -> Function:
            def set_device_states(devices: Any, states: Any, **options: Any) -> None:
                if states and self._target.caller_sees_cuda():
                    return self.set_state(states[-1])
                return original(devices, states, **options)

            return set_device_states

        wrap_method(patches, module, "get_device_states", make_get)
        wrap_method(patches, module, "set_device_states", make_set)

    @contextlib.contextmanager
    def _fork_the_host(self, fork: contextlib.AbstractContextManager[None]) -> Iterator[None]:
        """The GPU's stream goes on after the block, or its draws in there would be replayed."""
        own, draws = self._own, self._shared_draws
        self._forks_of_the_host += 1
        try:
            with fork:
                try:
                    yield
                finally:
                    if self._own is None and self._shared_draws != draws:
                        own, self._own_seed = _generator_from(_bytes_of(self._state())), self._host.initial_seed()
                    own = self._own or own
        finally:
            self._own = own
            self._forks_of_the_host -= 1


def _bytes_of(state: torch.Tensor) -> bytes:
    return bytes(state.tolist())


def _generator_from(entropy: bytes) -> torch.Generator:
    return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(entropy).digest()[:8], "little"))
