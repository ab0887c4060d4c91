"""`torch.cuda`'s functions, answered by the real device. Each method has the name of the one it replaces."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch

from torchferry._substitutes.streams import Queue
from torchferry.cuda import ranks, sides
from torchferry.cuda.sides.generators import Generators
from torchferry.cuda.target import GUARD_THE_CALL, Target
from torchferry.findings.rules import Rule

CUDA_FIGURE = Rule(
    "cuda-figure",
    "substitute",
    "A figure or limit of CUDA's is asked for, and the real device has a rough equivalent or none.",
    GUARD_THE_CALL,
)

# The first generation with bfloat16, so that scripts take their modern path. No kernel depends on it.
_CAPABILITY = (8, 0)
# Releases that support that generation, since scripts test these too.
CUDA_VERSION, CUDNN_VERSION = "12.1", 90100


class _Identity:
    def __init__(self, target: Target) -> None:
        self.target = target

    def is_available(self) -> bool:
        return not self.target.is_hidden() and self.target.view.settle_on("cuda") == "cuda"

    is_initialized = is_available

    def init(self) -> None:
        self.is_available()

    def device_count(self) -> int:
        ranks.note_listed_gpus(self.target)
        return self.target.count() if self.is_available() else 0

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        if including_emulation:
            return torch.bfloat16 in self.target.backend.autocast_types(self.target.device)
        return self.target.capabilities.native_bfloat16

    def is_tf32_supported(self) -> bool:
        return False

    def get_arch_list(self) -> list[str]:
        return []

    def can_device_access_peer(self, device: Any, peer_device: Any) -> bool:
        return True

    def get_device_name(self, device: Any = None) -> str:
        return f"{self.target.backend.name(self.target.device)} ({self.target.device.type}, through torchferry)"

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return _CAPABILITY

    def get_device_properties(self, device: Any = None) -> SimpleNamespace:
        return SimpleNamespace(
            name=self.get_device_name(),
            major=_CAPABILITY[0],
            minor=_CAPABILITY[1],
            total_memory=self.target.budget.total(),
            multi_processor_count=os.cpu_count() or 1,
            max_threads_per_multi_processor=1,
            warp_size=1,
            L2_cache_size=0,
            is_integrated=1,
            is_multi_gpu_board=0,
            gcnArchName=self.get_device_name(),
            uuid=f"torchferry-{self.target.device.type}",
        )

    def current_device(self) -> int:
        return sides.current.index

    def set_device(self, device: Any) -> None:
        if (index := sides.index_of(device)) >= 0:
            sides.current.index = index

    def device(self, device: Any) -> Any:
        index = sides.index_of(device)
        return sides.making_current(index) if index >= 0 else contextlib.nullcontext()

    def device_of(self, obj: Any) -> Any:
        side = sides.of(obj) if isinstance(obj, torch.Tensor) else None
        return self.device(side if sides.is_gpu(side) else -1)


class _Random:
    target: Target
    generators: Generators | None  # None where CUDA is only repaired, and the real device's generator serves

    def generator(self, device: Any = None) -> Any:
        return self.generators[device] if self.generators else self.target.backend.generator(self.target.device)

    def manual_seed(self, seed: int) -> None:
        self.generator().manual_seed(int(seed))

    def manual_seed_all(self, seed: int) -> None:
        (self.generators.seed_all if self.generators else self.manual_seed)(int(seed))

    def seed(self) -> None:
        self.generator().seed()

    def seed_all(self) -> None:
        self.manual_seed_all(torch.Generator().seed())

    def initial_seed(self) -> int:
        return self.generator().initial_seed()

    def get_rng_state(self, device: Any = "cuda") -> torch.Tensor:
        return self.generator(device).get_state()

    def get_rng_state_all(self) -> list[torch.Tensor]:
        return [self.get_rng_state(index) for index in range(self.target.count())]

    def set_rng_state(self, new_state: torch.Tensor, device: Any = "cuda") -> None:
        if self.generators or new_state.numel() == self.get_rng_state().numel():
            self.generator(device).set_state(new_state.cpu())

    def set_rng_state_all(self, new_states: Iterable[torch.Tensor]) -> None:
        for index, state in enumerate(new_states):
            self.set_rng_state(state, index)


class _Memory:
    target: Target
    _peak = 0
    _fraction = 1.0

    def memory_allocated(self, device: Any = None) -> int:
        on_cpu = self.target.device.type == "cpu"
        meaning = "the process's resident memory" if on_cpu else f"memory allocated on {self.target.device.type}"
        self.target.log.record(
            CUDA_FIGURE, "torch.cuda memory figures", f"{meaning}; the peak is the highest that was read"
        )
        used = self.target.backend.used_memory(self.target.device)
        self._peak = max(self._peak, used)
        return used

    memory_reserved = memory_cached = device_memory_used = memory_allocated

    def max_memory_allocated(self, device: Any = None) -> int:
        return max(self.memory_allocated(), self._peak)

    max_memory_reserved = max_memory_cached = max_memory_allocated

    def reset_peak_memory_stats(self, device: Any = None) -> None:
        self._peak = 0

    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats

    def mem_get_info(self, device: Any = None) -> tuple[int, int]:
        budget = self.target.budget
        return max(min(budget.limit(), budget.total()) - budget.used(), 0), budget.total()

    def memory_stats_as_nested_dict(self, device: Any = None) -> dict[str, Any]:
        figures = {"current": self.memory_allocated(), "peak": self._peak}
        return {f"{kind}_bytes": {"all": dict(figures)} for kind in ("allocated", "reserved", "active", "requested")}

    def memory_stats(self, device: Any = None) -> dict[str, int]:
        nested = self.memory_stats_as_nested_dict()
        flat = {f"{kind}.all.{when}": n for kind, pools in nested.items() for when, n in pools["all"].items()}
        return defaultdict(int, flat)  # the caching allocator's other counters stay at zero

    def memory_summary(self, device: Any = None, abbreviated: bool = False) -> str:
        used = self.memory_allocated() / 2**20
        return f"torchferry: no CUDA allocator here. {used:.0f} MiB in use on {self.target.device.type}."

    def empty_cache(self) -> None:
        self.target.backend.empty_cache()

    def set_per_process_memory_fraction(self, fraction: float, device: Any = None) -> None:
        budget = self.target.budget
        self._fraction, budget.scripts_cap = fraction, int(fraction * budget.total()) or 1
        if limit := getattr(budget.backend.module, "set_per_process_memory_fraction", None):
            limit(float(fraction) * budget.total() / budget.backend.total_memory(budget.device))

    def get_per_process_memory_fraction(self, device: Any = None) -> float:
        return self._fraction


class Answers(_Identity, _Random, _Memory):
    def __init__(self, target: Target, generators: Generators | None) -> None:
        super().__init__(target)
        self.generators = generators
        self.queue = queue = Queue(target.device, torch.cuda.Stream, torch.cuda.Event)
        queue.Event.ipc_handle = self._refuse_ipc
        self.Stream, self.Event, self.synchronize = queue.Stream, queue.Event, queue.synchronize
        self.stream = self.StreamContext = queue.stream
        self.current_stream, self.default_stream = queue.current_stream, queue.default_stream
        self.set_stream = queue.set_stream

    def _refuse_ipc(self) -> None:
        raise self.target.refuse("torch.cuda.Event.ipc_handle", "CUDA IPC", "Use a multiprocessing.Event.")

    def is_current_stream_capturing(self) -> bool:
        return False  # a capture answers this itself

    def caching_allocator_disabled(self) -> Any:
        return contextlib.nullcontext()

    def cudart(self) -> Any:
        return _Runtime(self.target)

    def without_figure(self, name: str) -> Any:
        """Answer for a figure that only NVIDIA's tools know."""
        empty: dict[str, Any] = {
            "host_memory_stats": {},
            "host_memory_stats_as_nested_dict": {},
            "memory_snapshot": [],
            "list_gpu_processes": "torchferry: there is no CUDA device here",
            "get_allocator_backend": "native",
            "nccl.version": (0, 0, 0),
        }
        self.target.log.record(
            CUDA_FIGURE,
            f"torch.cuda.{name}",
            f"{self.target.device.type} has no such figure; gave {empty.get(name, 0)!r}",
        )
        return empty.get(name, 0)


class _Runtime:
    def __init__(self, target: Target) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        if name.startswith("cudaProfiler"):
            return lambda *args: 0
        if name.startswith("_"):
            raise AttributeError(name)
        raise self._target.refuse(f"torch.cuda.cudart().{name}", "The CUDA runtime", "Use torch's own operators.")
