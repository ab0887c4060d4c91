"""torch.compile evaluates `is_cuda` and `torch.cuda`'s questions while it traces. It must hear the eager answers."""

from __future__ import annotations

from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function, StandIn, wrap_method
from torchferry._patch.ledger import Patches
from torchferry._substitutes import streams
from torchferry.cuda.target import Target
from torchferry.cuda.tensor_queries import as_cuda_type
from torchferry.findings import callsite

# Their answers hold for a whole compiled function, or there is nothing to do when it runs.
_CONSTANT = frozenset(
    """is_available is_initialized is_built device_count current_device current_device_index current_accelerator
    is_bf16_supported is_tf32_supported get_device_capability get_device_name is_current_stream_capturing
    is_autocast_enabled get_autocast_dtype get_autocast_gpu_dtype version is_nccl_available
    synchronize empty_cache range_push range_pop mark""".split()  # noqa: SIM905
)


def install(patches: Patches, target: Target) -> None:
    if target.pretend and _torch.VERSION >= (2, 2):
        patches.when_imported("torch._dynamo", lambda dynamo: _patch_tracer(patches, target, dynamo))


def _patch_tracer(patches: Patches, target: Target, dynamo: Any) -> None:
    variables = dynamo.variables
    device_blocks = torch.cuda.device, getattr(getattr(torch, "accelerator", None), "device_index", torch.cuda.device)

    def is_own(tracer: Any) -> bool:
        return callsite.is_own_file(tracer.f_code.co_filename)

    def shows_cuda(tensor: Any, tracer: Any) -> bool:
        return tensor.device == target.device and target.cuda_was_mentioned and is_own(tracer.output.current_tx)

    def make_call(original: Function) -> Function:
        def call_function(tracer: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
            value = getattr(function, "value", None)
            if isinstance(value, StandIn) and value in target.answers and is_own(tracer):
                if value.__name__ in _CONSTANT and all(arg.is_python_constant() for arg in [*args, *kwargs.values()]):
                    answer = target.answers[value](
                        *(arg.as_python_constant() for arg in args),
                        **{name: arg.as_python_constant() for name, arg in kwargs.items()},
                    )
                    return tracer.push(variables.ConstantVariable.create(answer))
                function = variables.SkipFunctionVariable(value)  # a graph break, so that it runs eagerly
            elif value is torch.cuda.Event or value is torch.cuda.Stream:
                function = variables.SkipFunctionVariable(value)
            elif any(value is block for block in device_blocks):  # every index is the one device
                return tracer.push(variables.ctx_manager.NullContextVariable())
            return original(tracer, function, args, kwargs)

        return call_function

    def make_getattr(original: Function) -> Function:
        def get_attribute(tensor: Any, tracer: Any, *args: Any) -> Any:
            if isinstance(tensor.device, torch.device) and is_own(tracer.output.current_tx):
                return variables.ConstantVariable.create(tensor.device == target.device and target.cuda_was_mentioned)
            return original(tensor, tracer, *args)

        return get_attribute

    def make_get_device(original: Function) -> Function:
        def get_device(tensor: Any, tracer: Any, *args: Any) -> Any:
            if shows_cuda(tensor, tracer):
                return variables.ConstantVariable.create(torch.device("cuda", target.current.index))
            return original(tensor, tracer, *args)

        return get_device

    def make_call_method(original: Function) -> Function:
        def call_method(tensor: Any, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
            result = original(tensor, tracer, name, args, kwargs)
            if name != "type" or args or kwargs or not (result.is_python_constant() and shows_cuda(tensor, tracer)):
                return result
            return variables.ConstantVariable.create(as_cuda_type(result.as_python_constant()))

        return call_method

    def make_wrap(original: Function) -> Function:
        """On a CUDA build our events and streams pass for torch's, which the compiler would ask the driver about."""

        def wrap(builder: Any, value: Any) -> Any:
            return builder.wrap_user_defined(value) if streams.is_stand_in(value) else original(builder, value)

        return wrap

    wrap_method(patches, variables.builder.VariableBuilder, "_wrap", make_wrap)
    if target.tensor_device == "cuda":
        wrap_method(patches, variables.TensorVariable, "call_method", make_call_method)
        wrap_method(patches, variables.TensorVariable, "method_attr_device", make_get_device)
    wrap_method(patches, dynamo.symbolic_convert.InstructionTranslatorBase, "call_function", make_call)
    wrap_method(patches, variables.TensorVariable, "method_attr_is_cuda", make_getattr)
