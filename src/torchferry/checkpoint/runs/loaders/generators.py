"""The random generators that loading data can draw from, and their states as small plain values."""

from __future__ import annotations

import array
import random
from typing import Any

import numpy as np
import torch

Generators = dict[str, Any]

_KINDS = random.Random | torch.Generator | np.random.RandomState | np.random.Generator


def is_generator(node: Any) -> bool:
    return isinstance(node, _KINDS) and not isinstance(node, random.SystemRandom)


def default() -> Generators:
    """Return the global generators of Python, numpy and torch's CPU."""
    return {"python": random, "numpy": np.random, "torch": torch.default_generator}


def capture(generators: Generators) -> dict[str, Any]:
    return {name: _state_of(generator) for name, generator in generators.items()}


def restore(generators: Generators, states: dict[str, Any]) -> None:
    for name in generators.keys() & states.keys():
        _set_state(generators[name], states[name])


def new_for(state: Any) -> Any:
    """Return a new generator of the kind that `state` is from."""
    if not isinstance(state, dict):
        return torch.Generator() if isinstance(state, bytes) else random.Random()
    bits = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}[state["bit_generator"]]()
    return np.random.RandomState(bits) if "has_gauss" in state else np.random.Generator(bits)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if hasattr(generator, "getstate"):
        version, words, gaussian = generator.getstate()
        return version, array.array("I", words).tobytes(), gaussian
    return _packed(_numpys_state(generator))


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(np.frombuffer(state, np.uint8).copy()))
    elif hasattr(generator, "getstate"):
        generator.setstate((state[0], tuple(array.array("I", state[1])), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _unpacked(state, _numpys_state(generator))
    else:
        generator.set_state(_unpacked(state, _numpys_state(generator)))


def _numpys_state(generator: Any) -> Any:
    is_new = isinstance(generator, np.random.Generator)
    return generator.bit_generator.state if is_new else generator.get_state(legacy=False)


def _packed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _packed(value) for key, value in state.items()}
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _unpacked(state: Any, like: Any) -> Any:
    if isinstance(like, dict):
        return {key: _unpacked(state[key], value) for key, value in like.items()}
    return np.frombuffer(state, like.dtype).copy() if isinstance(like, np.ndarray) else state
