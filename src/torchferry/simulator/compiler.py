"""torch.compile on the simulated device: traced in full, then run operator by operator, without Inductor."""

from __future__ import annotations

from typing import Any

import torch
import torch.fx

from torchferry import _torch
from torchferry._patch.ledger import Patches

_SIMULATED = ("mps", "cuda")  # a process that simulates one has neither for real


def install(patches: Patches) -> None:
    patches.wrap(_torch.C, "_conv_determine_backend_memory_format", _make_convolution_format)
    patches.when_imported(
        "torch._dynamo", lambda _: patches.wrap(_torch.TORCH._TorchCompileInductorWrapper, "__call__", _make_compile)
    )


def _make_convolution_format(original: Any) -> Any:
    """Tell tracing a convolution's memory format. torch lacks the device's kernel here, and would say contiguous."""

    def memory_format(input: torch.Tensor, weight: torch.Tensor, backend: Any) -> Any:
        if input.device.type in _SIMULATED:
            formats = set(map(_torch.TORCH._prims_common.suggest_memory_format, (input, weight)))
            return next(iter(formats - {torch.contiguous_format}), torch.contiguous_format)
        return original(input, weight, backend)

    return memory_format


def _make_compile(original: Any) -> Any:
    def compile_graph(wrapper: Any, graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        values = [*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
        if any(isinstance(value, torch.Tensor) and value.device.type in _SIMULATED for value in values):
            backend = _torch.TORCH._dynamo.lookup_backend("aot_eager")
            return backend(graph, inputs, fw_compiler=_as_traced, bw_compiler=_as_traced)
        return original(wrapper, graph, inputs, *args, **kwargs)

    return compile_graph


class _AsTraced(torch.fx.Interpreter):
    """Runs a graph, laying each result out as it was traced. Its views rely on that, and CPU kernels may differ."""

    def run_node(self, node: torch.fx.Node) -> Any:
        result = super().run_node(node)
        schema = getattr(node.target, "_schema", None)
        if schema is None or any(each.alias_info for each in schema.returns):
            return result
        traced = node.meta.get("val")
        if isinstance(result, tuple | list) and isinstance(traced, tuple | list):
            return type(result)(map(_laid_out_as, result, traced))
        return _laid_out_as(result, traced)


def _laid_out_as(result: Any, traced: Any) -> Any:
    if not all(isinstance(each, torch.Tensor) and each.layout is torch.strided for each in (result, traced)):
        return result
    strides = [getattr(getattr(stride, "node", None), "hint", stride) for stride in traced.stride()]
    if result.dim() < 2 or result.dim() != len(strides) or None in strides or 0 in strides:
        return result
    order = sorted(range(result.dim()), key=lambda axis: -strides[axis])
    if result.permute(order).is_contiguous():
        return result
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device).copy_(result)


def _as_traced(graph: torch.fx.GraphModule, inputs: Any) -> Any:
    def run(arguments: list[Any]) -> Any:
        return _AsTraced(graph).boxed_run(arguments)

    vars(run)["_boxed_call"] = True
    return run
