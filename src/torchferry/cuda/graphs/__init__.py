"""CUDA graphs: a capture records the GPU's operators and changes no tensor. A replay runs them on the same memory.

Read `interface.py` first, then `recorder.py`, which records the steps, and `program.py`, which replays them.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda.api.answers import Answers
from torchferry.cuda.graphs.interface import AcceleratorGraph, CaptureBlock, CUDAGraph, Graphs


def install(patches: Patches, answers: Answers) -> None:
    """Replace torch's graph classes. Every caller gets ours, since a real graph would miss the redirected work."""
    graphs = Graphs(answers)
    patches.on_undo(graphs.abandon_capture)

    def stand_in(base: type, replaced: type) -> type:
        members = {"_graphs": graphs, "_replaces": replaced, "__module__": replaced.__module__}
        return type(replaced.__name__, (base,), members)

    graph, block = stand_in(CUDAGraph, torch.cuda.CUDAGraph), stand_in(CaptureBlock, torch.cuda.graph)
    for owner in (torch.cuda, torch.cuda.graphs):
        patches.set(owner, "CUDAGraph", graph)
        patches.set(owner, "graph", block)
        wrap_method(patches, owner, "graph_pool_handle", functools.partial(_make_pool_handle, graphs))
        wrap_method(patches, owner, "make_graphed_callables", functools.partial(_make_graphed_callables, graphs))
    patches.wrap(getattr(torch, "accelerator", None), "Graph", functools.partial(stand_in, AcceleratorGraph))


def _make_pool_handle(graphs: Graphs, original: Function) -> Function:
    def graph_pool_handle() -> tuple[int, int]:
        graphs.admit("torch.cuda.graph_pool_handle")
        return graphs.new_pool()

    return graph_pool_handle


def _make_graphed_callables(graphs: Graphs, original: Function) -> Function:
    """Add the check of autocast's cache to torch's function, which looks only at CUDA's autocast."""

    def make_graphed_callables(*args: Any, **kwargs: Any) -> Any:
        graphs.admit("torch.cuda.make_graphed_callables")
        if torch.is_autocast_enabled(graphs.target.device.type) and torch.is_autocast_cache_enabled():
            problem = "make_graphed_callables does not support the autocast caching"
            raise graphs.misuse("capture_begin", problem, "Set `cache_enabled=False`.")
        return original(*args, **kwargs)

    return make_graphed_callables
