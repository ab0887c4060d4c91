"""The pretended GPUs' random numbers.

Each GPU has a generator of its own, whose state is CUDA's: a seed, and an offset that counts its draws. Few operators
take a generator, so for each draw the real device's is seeded from those two, and then put back as it was.
"""

from __future__ import annotations

import functools
import hashlib
import os
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from torchferry import _release, _torch, devices
from torchferry.cuda import sides
from torchferry.errors import TorchferryWarning
from torchferry.findings import callsite

_STATE = struct.Struct("<QQ")
_STEP = 4  # CUDA's offsets are multiples of this
_OLD_STATE_BYTES = 816  # in old releases, CUDA's state began with 800 unused bytes
_are_equal = _torch.C._TensorBase.equal
_Real: Any = torch.Generator


class GpuGenerator(torch.Generator):
    """What `torch.Generator("cuda")` gives. Make one with `new_generator`."""

    _side: torch.device
    _words: list[int]  # the seed and the offset; two generators may share the list

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._side

    def manual_seed(self, seed: int) -> GpuGenerator:
        self._words[:] = _Real.initial_seed(_Real.manual_seed(self, seed)), 0  # torch checks it, and wraps it round
        return self

    def seed(self) -> int:
        return self.manual_seed(int.from_bytes(os.urandom(7), "little")).initial_seed()

    def initial_seed(self) -> int:
        return self._words[0]

    def get_offset(self) -> int:
        return self._words[1]

    def set_offset(self, offset: int) -> GpuGenerator:
        if offset % _STEP:
            raise RuntimeError("offset must be a multiple of 4")
        self._words[1] = offset
        return self

    def get_state(self) -> torch.Tensor:
        return _torch.C._VariableFunctions.tensor(list(_STATE.pack(*self._words)), dtype=torch.uint8, device="cpu")

    def set_state(self, new_state: torch.Tensor) -> GpuGenerator:
        """Take a real GPU's state or ours. Any other kind of generator's becomes a seed."""
        if not isinstance(new_state, torch.Tensor) or new_state.dtype is not torch.uint8:
            raise TypeError("RNG state must be a torch.ByteTensor")
        state = bytes(new_state.tolist())
        if len(state) == _OLD_STATE_BYTES:
            state = state[-_STATE.size :]
        if len(state) not in (_STATE.size, _STATE.size // 2):
            message = "this state is not a GPU generator's, so its random stream cannot be continued, and starts afresh"
            callsite.warn(message, TorchferryWarning)
            state = hashlib.sha256(state).digest()[: _STATE.size // 2]
        self._words[:] = _STATE.unpack(state.ljust(_STATE.size, b"\0"))
        return self

    def clone_state(self) -> GpuGenerator:
        return new_generator(self._side, [*self._words])

    def graphsafe_get_state(self) -> GpuGenerator:
        return new_generator(self._side, self._words)

    def graphsafe_set_state(self, other: Any) -> GpuGenerator:
        self._words = other._words
        return self

    def __deepcopy__(self, memo: Any) -> GpuGenerator:
        return self.clone_state()

    def __reduce__(self) -> Any:
        """Plain torch loads it as the real device's generator, and `run` as this one."""
        state = _Real.get_state(self)
        state.gpu_state = self.get_state()
        return torch.Generator, (_DeviceOf(torch.empty(0, device=self._side)),), (self.initial_seed(), None, state)

    def __setstate__(self, state: Any) -> None:
        self.set_state(getattr(state[2], "gpu_state", state[2]))

    def next_seed(self, shard: int = 0) -> int:
        """Return the seed of the next draw. It is unrelated to the host's stream of the same seed."""
        # The CPU's generator takes 32 bits. Adding the count last keeps one seed's draws from ever sharing a stream.
        return (_key(self._words[0], shard) + self._words[1] // _STEP * 0x9E3779B1) % 2**32

    def advance(self) -> None:
        self._words[1] += _STEP


class _DeviceOf(NamedTuple):
    """Loads as a tensor's device, since a file keeps the side of a tensor and not of a device."""

    tensor: torch.Tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        return getattr, (self.tensor, "device")


_GENERATORS = (_Real, GpuGenerator)


@functools.lru_cache(maxsize=64)
def _key(seed: int, shard: int) -> int:
    return int.from_bytes(hashlib.sha256(_STATE.pack(seed, shard)).digest()[:4], "little")


def new_generator(side: torch.device, words: list[int] | None = None) -> GpuGenerator:
    generator = GpuGenerator(side if _release.MPS_HAS_ITS_MODULE else "cpu")  # before that, MPS drew from the CPU's
    generator._side, generator._words = side, words or [_Real.initial_seed(generator), 0]
    return generator


class Generators:
    """The default generator of each GPU, by its index."""

    drawing: GpuGenerator | None = None  # that of the draw which is running

    def __init__(self, device: torch.device, is_cuda_shown: Callable[[], bool]) -> None:
        self.is_cuda_shown = is_cuda_shown  # a script that is shown MPS draws from MPS's own generator
        self._kind = sides.real_type(device)
        self._by_index: dict[int, GpuGenerator] = {}
        self._seed_of_all: int | None = None
        # A fix may compute on the CPU what the real device cannot, and must leave the host's stream alone too.
        real = devices.backend_of(device).generator(device) if self._kind != "cpu" else None
        self.real = [torch.default_generator, real] if real else [torch.default_generator]
        self._lock, self._process = threading.RLock(), os.getpid()
        # Returns which part of a tensor this process holds, or None if it is not a distributed one.
        self.shard_of: Callable[[Any], int | None] = lambda tensor: None
        self[0].manual_seed(torch.initial_seed())  # a notebook may have set it before the redirect began

    def __getitem__(self, device: Any) -> GpuGenerator:
        if (generator := self._by_index.get(index := sides.index_of(device))) is None:
            generator = self._by_index[index] = new_generator(sides.gpu(self._kind, index))
            generator.seed() if self._seed_of_all is None else generator.manual_seed(self._seed_of_all)
        return generator

    def by_name(self, count: int) -> dict[str, torch.Generator]:
        """Return the current GPU's as "cuda", and as "cuda:N" each of the first `count` and any other that was used."""
        others = {*range(count), *self._by_index} - {sides.current.index}
        return {"cuda": self[None], **{f"cuda:{index}": self[index] for index in others}}

    def seed_all(self, seed: int) -> None:
        self._seed_of_all = seed
        for generator in list(self._by_index.values()):
            generator.manual_seed(seed)

    def states(self) -> dict[Any, Any]:
        """Return the state of them all, in plain numbers."""
        return {"seed": self._seed_of_all, **{index: [*g._words] for index, g in list(self._by_index.items())}}

    def restore(self, states: dict[Any, Any], indices: Iterable[int] | None = None) -> None:
        """Go back to what `states` returned, on every GPU or on those of `indices`."""
        if indices is None:
            self._seed_of_all, indices = states["seed"], {*self._by_index, *states} - {"seed"}
        for index in indices:
            if index in states or states["seed"] is not None:
                self[index]._words[:] = states.get(index) or (states["seed"] % 2**64, 0)

    def draw(self, side: torch.device, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make a call that may draw random numbers on a side."""
        given = next((value for value in (*args, *kwargs.values()) if type(value) in _GENERATORS), None)
        if type(given) is _Real:  # the host's or the real device's, which has a stream of its own already
            return func(*args, **kwargs)
        if given is not None:
            args = [None if value is given else value for value in args]
            kwargs = {name: value for name, value in kwargs.items() if value is not given}
        shard = self.shard_of(args[0] if args else next(iter(kwargs.values()), None))
        if self._process != os.getpid():  # another thread may have held the lock at a fork
            self._lock, self._process = threading.RLock(), os.getpid()
        with self._lock:  # the host's draws take it too, or they could meet the GPU's seed
            if given is None and (side is sides.HOST or not self.is_cuda_shown()):
                return func(*args, **kwargs)
            generator = self.drawing = given or self[side]
            before, seed = list(map(_Real.get_state, self.real)), generator.next_seed(shard or 0)
            seeded = [_Real.get_state(_Real.manual_seed(lender, seed)) for lender in self.real]
            try:
                result = func(*args, **kwargs)  # a call that fails draws nothing, so it can be made again
                with _torch.C.DisableTorchFunction(), _torch.without_dispatch_modes():
                    # Dropout in evaluation draws nothing. Nor does an empty shard, but its rank must keep in step.
                    if shard is not None or not all(map(_are_equal, seeded, map(_Real.get_state, self.real))):
                        generator.advance()
                return result
            finally:
                self.drawing = None
                for lender, state in zip(self.real, before, strict=True):
                    _Real.set_state(lender, state)
