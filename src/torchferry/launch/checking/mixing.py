"""Calls that mix devices, or hand a device's tensor to numpy, are listed and repaired, so that the run goes on."""

from __future__ import annotations

import functools
import re
import sys
import threading
from typing import Any

import torch

from torchferry import _release
from torchferry._patch import call_hooks, modes
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.errors import TorchferryError
from torchferry.findings import enclosure
from torchferry.findings.enclosure import Handler
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.on_cpu import map_items
from torchferry.launch.reporting import crashes, cures
from torchferry.tensors import nests

MIXED_DEVICES = Rule(
    "mixed-devices",
    "unsupported",
    "One call is given tensors, or a generator, on different devices. Only `check` repairs it.",
    cures.MOVE_THEM,
    "moved the arguments to one device",
)
TO_NUMPY = Rule(
    "to-numpy",
    "unsupported",
    "A tensor on MPS or CUDA is converted to numpy. Only `check` repairs it.",
    cures.CPU_FIRST,
    "copied it to the CPU first",
)
CUDA_LACKS_TYPE = Rule(
    "cuda-lacks-type",
    "unsupported",
    "An operator is given a type that its CPU kernel has and its CUDA kernel lacks. Only `check` repairs it.",
    cures.ANOTHER_TYPE,
    "ran it on the CPU",
)

_CPU = torch.device("cpu")
# The result of these belongs where their first tensor is.
_STAYS = re.compile(r"\w*[^_]_$|__(i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor)|[gs]etitem|set)__$")
_Mode: Any = torch.overrides.TorchFunctionMode if _release.CAN_PAUSE_COMPILED_CODE else object


class _Mender(_Mode):  # type: ignore[misc]
    def __init__(self, log: Log) -> None:
        self._log = log

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if call_hooks.operands and len(args) > 1:
            args = call_hooks.operands(name, args)
        try:
            if call_hooks.around is None or name.startswith(("__get__", "__set__")):
                return func(*args, **kwargs) if kwargs else func(*args)
            return call_hooks.make(func, args, kwargs)
        except (RuntimeError, TypeError, ValueError) as error:
            handler = enclosure.handler_of(type(error), sys._getframe())
            if handler is Handler.MEANT or isinstance(error, TorchferryError):
                raise
            if repaired := self._repair(func, args, kwargs or {}, error):
                return repaired[0]
            if cures.of(error) and (handler is Handler.BROAD or _is_in_a_worker()):
                crashes.record_unseen(error, self._log)
            raise

    def _repair(self, func: Any, args: Any, kwargs: dict[str, Any], error: Exception) -> list[Any]:
        """Retry a failed call with its arguments moved. Return its result in a list, or [] if that does not help."""
        name, cure = getattr(func, "__name__", str(func)), cures.of(error)
        given = [leaf for _, leaf in nests.leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        places = [tensor.device for tensor in given if tensor.device.type != "meta"]
        devices = [place for place in places if place.type != "cpu"]
        is_in_place = bool(_STAYS.match(name)) or "out" in kwargs
        rule, call = MIXED_DEVICES, func
        home: torch.device | None
        if cure is cures.CPU_FIRST:
            rule, home = TO_NUMPY, _CPU
        elif cure is cures.OWN_GENERATOR:
            home = torch.device(re.findall(r"Expected a '(\w+)'", str(error))[0])
            home = next((place for place in places if place.type == home.type), home)
        elif cure is cures.KEEP_ON_CPU and len(args) > 1:
            home, call = None, lambda first, second, *rest, **more: func(first, second.cpu(), *rest, **more)
        elif cure is cures.GPU_FOR_NCCL and torch.cuda.is_available():
            home, call = None, functools.partial(_there_and_back, func, torch.device("cuda"))
        elif cure is cures.ANOTHER_TYPE and {place.type for place in places} == {"cuda"} and not is_in_place:
            rule, home = CUDA_LACKS_TYPE, _CPU
        elif len(set(places)) > 1 and name not in ("backward", "grad"):
            first = kwargs["out"].device if isinstance(kwargs.get("out"), torch.Tensor) else places[0]
            home, cure = first if is_in_place else devices[0], None
            if name in ("batch_norm", "instance_norm"):
                call, home = functools.partial(_there_and_back, func, home), None
        else:
            return []
        try:
            result = call(*_all_moved(home, args), **{key: _all_moved(home, value) for key, value in kwargs.items()})
        except (RuntimeError, TypeError, ValueError, IndexError):
            return []
        problem = f"{type(error).__name__}: {error}"
        self._log.record(rule, "Tensor.numpy" if rule is TO_NUMPY else name, problem=problem, cure=cure)
        return [_all_moved(devices[0], result) if rule is CUDA_LACKS_TYPE else result]


def _there_and_back(function: Any, home: torch.device, *args: Any, **kwargs: Any) -> Any:
    """Call on `home` and copy the arguments back, for a collective or a norm that keeps running statistics."""
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def lend(value: Any) -> Any:
        if (lent := _moved(home, value)) is not value:
            pairs.append((value, lent))
        return lent

    result = function(*map_items(args, lend), **{key: map_items(value, lend) for key, value in kwargs.items()})
    if hasattr(result, "wait") and not isinstance(result, torch.Tensor):
        result.wait()
    for original, lent in pairs:
        original.data.copy_(lent.data)
    return result


def _all_moved(home: torch.device | None, values: Any) -> Any:
    return values if home is None else map_items(values, convert=functools.partial(_moved, home))


def _moved(home: torch.device, value: Any) -> Any:
    if isinstance(value, torch.Generator) and value.device.type != home.type:
        seed = torch.randint(2**31 - 1, (), generator=value, device=value.device)
        return torch.Generator(home).manual_seed(int(seed))
    return value.to(home) if isinstance(value, torch.Tensor) else value


def _is_in_a_worker() -> bool:
    """Return whether this is a child process or a thread, whose error a pool may keep and nobody ask for."""
    processes: Any = sys.modules.get("multiprocessing.process")
    is_a_child = processes is not None and processes.parent_process() is not None
    return is_a_child or type(threading.current_thread()).__name__ not in ("_MainThread", "_DummyThread")


def install(patches: Patches, log: Log) -> None:
    if not _release.CAN_PAUSE_COMPILED_CODE:
        return
    mender = _Mender(log)

    def make_with_mender(original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            was_added = modes.add_lowest(mender)
            try:
                return original(*args, **kwargs)
            finally:
                if was_added:
                    modes.remove(mender)

        return call

    modes.add_lowest(mender)
    patches.on_undo(lambda: modes.remove(mender))
    patches.wrap(threading.Thread, "_bootstrap_inner", make_with_mender)  # each thread has its own modes
    patches.wrap(torch.autograd, "_engine_run_backward", make_with_mender)  # checkpointing repeats the forward pass
    patches.when_imported("torch._dynamo", lambda dynamo: _step_aside_for_compiled_code(patches, dynamo, mender))


def _step_aside_for_compiled_code(patches: Patches, dynamo: Any, mender: _Mender) -> None:
    """Take the mode off during compiled calls, or the compiler would trace it."""
    # A compiled function switches the compiler on as it starts, and back as it ends.
    calls = threading.local()

    def make(original: Function) -> Function:
        def switch(callback: Any) -> Any:
            frame = sys._getframe(1)
            if frame.f_code.co_name == "compile_wrapper" or "saved_dynamic_layer_stack_depth" in frame.f_locals:
                if getattr(calls, "outermost", None) is frame:
                    calls.outermost = None
                    modes.add_lowest(mender)
                elif getattr(calls, "outermost", None) is None and modes.remove(mender):
                    calls.outermost = frame
            return original(callback)

        return switch

    patches.wrap(dynamo.eval_frame, "_maybe_set_eval_frame", make)
