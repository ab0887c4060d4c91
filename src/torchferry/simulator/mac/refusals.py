"""The errors that a Mac raises, for the core to consult: missing types and kernels, mixed devices, limits and memory.

Paths are under aten/src/ATen in PyTorch's source. The messages are those in its macOS wheels.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._versions import version_text
from torchferry.findings import callsite
from torchferry.simulator.consulting import TWO_DEVICES, Consultant, by_name, check_generator, tensors_among
from torchferry.simulator.limit import Limit
from torchferry.simulator.mac import device_limits
from torchferry.simulator.mac.memory import Allocator
from torchferry.simulator.mac.settings import oldest_macos

MOST_DIMENSIONS = 16

# mps/MPSFallback.mm sends these to the CPU, with a warning, whatever the environment says.
ALWAYS_ON_CPU = ("embedding_renorm_", *(("linalg_svd", "linalg_svd.U") if not _release.MPS_HAS_SVD else ()))

# getMPSDataType in native/mps/OperationUtils.mm.
MPS_TYPES = "Float Half BFloat16 Char Short Int Long Byte UInt16 UInt32 UInt64 Bool ComplexHalf ComplexFloat"
if _release.MPS_HAS_FLOAT8:
    MPS_TYPES += " Float8_e4m3fn Float8_e8m0fnu Float4_e2m1fn_x2"

_INDEXING = ("index.", "index_put", "_index_put_impl", "_unsafe_index")
_CANNOT_KNOW = (
    " (torchferry: this operator is not torch's own. Its Linux build has no MPS kernel, and the simulated Mac cannot "
    "know whether its macOS build has one.)"
)


class Refusals(Consultant):
    def __init__(self, allocator: Allocator, limits: dict[str, list[Limit]], falls_back: bool) -> None:
        self._allocator, self._limits, self._falls_back = allocator, limits, falls_back
        self._warned_of: set[str] = set()

    def _on_unavailable(self, _: str, arguments: list[Any]) -> None:
        # From mps/EmptyTensor.cpp.
        oldest = version_text(oldest_macos(_release.VERSION))
        raise RuntimeError(
            f"The MPS backend is supported on macOS {oldest}+. Current OS version can be queried using `sw_vers`"
        )

    def _on_forked(self, _: str, arguments: list[Any]) -> None:
        raise RuntimeError(
            "MPS cannot be used in a forked process: on a Mac, this one hangs or aborts. Use the 'spawn' start method."
        )

    def _on_dtype(self, name: str, arguments: list[Any]) -> None:
        # From mps/EmptyTensor.cpp and native/mps/OperationUtils.mm.
        if name in ("Double", "ComplexDouble"):
            raise device_limits.FLOAT64.refusal()
        raise TypeError(f"Trying to convert {name} to the MPS backend but it does not have support for that dtype.")

    def _on_dimensions(self, _: str, arguments: list[Any]) -> None:
        raise device_limits.DIMENSIONS.refusal(f"{arguments[0]}.")

    def _on_start(self, _: str, arguments: list[Any]) -> None:
        self._allocator.start()

    def _on_buffer(self, _: str, arguments: list[Any]) -> None:
        self._allocator.check_buffer(arguments[0])

    def _on_freed(self, _: str, arguments: list[Any]) -> None:
        raise RuntimeError("Placeholder storage has not been allocated on MPS device!")

    def _on_memory(self, _: str, arguments: list[Any]) -> None:
        raise self._allocator.out_of_memory(arguments[0])

    def _on_missing(self, operator: str, arguments: list[Any]) -> None:
        """Refuse an operator that has no MPS kernel, or warn that it falls back, as mps/MPSFallback.mm does."""
        is_distributed = operator.startswith("c10d::")
        if self._falls_back and not is_distributed:
            return self._warn_of_fallback(operator)
        raise NotImplementedError(
            f"The {'distributed ' * (is_distributed and self._falls_back)}operator '{operator}' is not currently "
            "implemented for the MPS device. If you want this op to be considered for addition please comment on "
            "https://github.com/pytorch/pytorch/issues/141287 and mention use-case, that resulted in missing op "
            f"as well as commit hash {torch.version.git_version}. "
            + (
                "Please note, that distributed operators can not fall back to CPU"
                if self._falls_back
                else "As a temporary fix, you can set the environment variable `PYTORCH_ENABLE_MPS_FALLBACK=1` to use "
                "the CPU as a fallback for this op. WARNING: this will be slower than running natively on MPS."
            )
            + ("" if _torch.has_known_mps_kernels(operator) else _CANNOT_KNOW)
        )

    def _warn_of_fallback(self, operator: str) -> None:
        if operator not in self._warned_of:
            self._warned_of.add(operator)
            callsite.warn(
                f"The operator '{operator}' is not currently supported on the MPS backend and will fall back to run "
                "on the CPU. This may have performance implications.",
                UserWarning,
            )

    def _on_limits(self, operator: str, arguments: list[Any]) -> None:
        name = operator.removeprefix("aten::")
        if name in ALWAYS_ON_CPU:
            self._warn_of_fallback(operator)
        call = SimpleNamespace(**by_name(operator, arguments))
        for limit in self._limits.get(name, ()):
            if limit.is_hit_by(call):
                raise limit.refusal(limit.rest(call))

    def _on_mixed(self, operator: str, arguments: list[Any]) -> None:
        """Check a call that has a non-scalar CPU tensor or a CPU generator."""
        name, named = operator.removeprefix("aten::"), by_name(operator, arguments)
        check_generator(named, "mps")
        if name == "copy_":
            device_limits.check_copy(named["self"], named["src"])
        if name == "copy_" or name in ALWAYS_ON_CPU:
            return
        if name.startswith(_INDEXING):
            # native/TensorAdvancedIndexingUtils.h moves CPU indices to the indexed tensor.
            if not named["self"].is_mps and any(index is not None and index.is_mps for index in named["indices"]):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
            values = named.get("values")
            if named["self"].is_mps and (values is None or values.is_mps or values.numel() == 1):
                return
            if values is not None and values.dim() == 0:
                return
            raise RuntimeError(TWO_DEVICES.format("mps:0", "cpu"))
        raise RuntimeError(_mixed_message(operator, tensors_among(named)))


def _mixed_message(operator: str, tensors: list[tuple[str, torch.Tensor]]) -> str:
    name = operator.removeprefix("aten::").partition(".")[0]
    position, stray = next((number, key) for number, (key, tensor) in enumerate(tensors, 1) if not tensor.is_mps)
    in_order = list(dict.fromkeys(str(tensor.device) for _, tensor in tensors))
    if name.startswith("torchvision::"):
        return f"{stray} must be a MPS tensor"
    if name == "linear":  # native/mps/operations/Linear.mm
        return f"Tensor for argument {stray} is on cpu but expected on mps"
    if name in ("mm", "addmm"):  # checkAllSameGPU in TensorUtils.cpp
        return (
            f"Tensor for argument #{position} '{stray}' is on CPU, but expected it to be on GPU "
            f"(while checking arguments for {name})"
        )
    if "convolution" in name:  # native/Convolution.cpp and mps/MPSFallback.mm
        if stray == "input":
            return "slow_conv2d_forward_mps: input(device='cpu') and weight(device=mps:0')  must be on the same device"
        kinds = {key: tensor.type() for key, tensor in tensors}
        input_type = kinds[tensors[0][0]].replace("torch.mps.", "MPS").replace("Tensor", "Type")
        return f"Input type ({input_type}) and {stray} type ({kinds[stray]}) should be the same"
    if name == "cat":  # native/mps/operations/Shape.mm
        return "Passed CPU tensor to MPS op"
    if _is_elementwise(operator):  # TensorIterator.cpp
        return TWO_DEVICES.format(*in_order[:2]) if len(in_order) > 1 else TWO_DEVICES.format("mps:0", "cpu")
    return "Placeholder storage has not been allocated on MPS device!"  # native/mps/OperationUtils.mm


def _is_elementwise(operator: str) -> bool:
    packet = getattr(torch.ops.aten, operator.removeprefix("aten::").partition(".")[0].rstrip("_"), None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)
