"""Calls that give wrong results, or abort the process, on MPS in some releases."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch import moves
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, Stage, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes import on_cpu
from torchferry.fixes.definition import fix
from torchferry.fixes.on_cpu import is_on_mps, names_mps


def _uploads(move: moves.Move) -> bool:
    return names_mps(move.device) and move.tensor.device.type == "cpu"


NON_BLOCKING = Rule(
    "non-blocking",
    "hazard",
    "Copies to MPS are made blocking, since they can read freed memory.",
    "Pass `non_blocking=True` only on CUDA.",
    "made the copy blocking",
    "Wrong values, silently, if the CPU tensor is freed or changed before the copy has run.",
)


@fix(
    NON_BLOCKING,
    when=When("mps", torch=Releases("1.12")),
    issue=189690,
    verified="upstream",
    reproducer="""
    moved = [torch.full((4,), float(n)).to('mps', non_blocking=True) for n in range(50)]
    assert torch.stack(moved)[:, 0].tolist() == list(range(50))
    """,
)
def install_blocking_copies(patches: Patches, log: Log) -> None:
    def block(move: moves.Move) -> bool:
        if not (move.options and move.options.get("non_blocking") and _uploads(move)):
            return False
        log.record(NON_BLOCKING, "Tensor.to(non_blocking=True)")
        move.options["non_blocking"] = False
        return True

    def make_copy(original: Function) -> Function:
        def copy_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if args[1] if len(args) > 1 else kwargs.get("non_blocking"):
                source = args[0] if args else kwargs.get("other", kwargs.get("src"))
                if is_on_mps(tensor) and not is_on_mps(source):
                    log.record(NON_BLOCKING, "Tensor.copy_(non_blocking=True)")
                    return original(tensor, source)
            return original(tensor, *args, **kwargs)

        return copy_

    moves.add_handler(patches, block, Stage.REPAIR)
    wrap_method(patches, torch.Tensor, "copy_", make_copy)


STRIDED_UPDATES = Rule(
    "strided-updates",
    "hazard",
    "`addcmul_` and `addcdiv_` update tensors that are not contiguous, so Adam does not stall.",
    "Make the parameter contiguous, or upgrade to torch 2.4.",
    "updated a contiguous copy, and copied it back",
    "The update is silently lost on a tensor that is not contiguous, so Adam stops learning.",
)


@fix(
    STRIDED_UPDATES,
    when=When("mps", torch=Releases("1.12", before="2.4")),
    issue=118115,
    verified="upstream",
    reproducer="""
    x, ones = torch.zeros(2, 3, device='mps').t(), torch.ones(3, 2, device='mps')
    assert x.addcdiv_(ones, ones).sum() == 6
    """,
)
def install_strided_updates(patches: Patches, log: Log) -> None:
    def make(name: str, original: Function) -> Function:
        def update(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensor.is_contiguous() or not is_on_mps(tensor):
                return original(tensor, *args, **kwargs)
            log.record(STRIDED_UPDATES, f"Tensor.{name}")
            others = (arg.contiguous() if isinstance(arg, torch.Tensor) else arg for arg in args)
            return tensor.copy_(original(tensor.contiguous(), *others, **kwargs))

        return update

    for name in ("addcmul_", "addcdiv_"):
        wrap_method(patches, torch.Tensor, name, functools.partial(make, name))


STRIDED_COPIES = Rule(
    "strided-copies",
    "hazard",
    "Tensors are made contiguous before they are copied to MPS.",
    "Call `.contiguous()` first.",
    "made the tensor contiguous first",
    "Wrong values, silently, when a tensor that is not contiguous is copied to MPS.",
)


@fix(
    STRIDED_COPIES,
    when=When("mps", torch=Releases("1.12", before="1.13")),
    issue=79383,
    verified="upstream",
    reproducer="""
    x = torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)[1:]
    assert torch.equal(x.to('mps').cpu(), x)
    """,
)
def install_strided_copies(patches: Patches, log: Log) -> None:
    def make_contiguous(move: moves.Move) -> bool:
        if not (_uploads(move) and move.tensor.layout is torch.strided and not move.tensor.is_contiguous()):
            return False
        log.record(STRIDED_COPIES, "Tensor.to")
        move.tensor = move.tensor.contiguous()
        return True

    moves.add_handler(patches, make_contiguous, Stage.REPAIR)


STRIDED_LAYER_NORM = Rule(
    "strided-layer-norm",
    "hazard",
    "`layer_norm` gets contiguous input.",
    "Call `.contiguous()` first.",
    "made the input contiguous first",
    "RuntimeError: view size is not compatible with input tensor's size and stride",
)


@fix(
    STRIDED_LAYER_NORM,
    when=When("mps", torch=Releases("1.12", before="1.13")),
    issue=80800,
    verified="upstream",
    reproducer="F.layer_norm(torch.rand(2, 4, 3, device='mps').transpose(1, 2), (4,))",
)
def install_strided_layer_norm(patches: Patches, log: Log) -> None:
    def make(original: Function) -> Function:
        def layer_norm(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if is_on_mps(input) and not input.is_contiguous():
                log.record(STRIDED_LAYER_NORM, "layer_norm")
                input = input.contiguous()
            return original(input, *args, **kwargs)

        return layer_norm

    wrap_function(patches, torch, "layer_norm", make)


HALF_LAYER_NORM = Rule(
    "half-layer-norm",
    "hazard",
    "`layer_norm` of float16 input, which aborts, is computed in float32.",
    "Give the input and the weights one type.",
    "computed in float32",
    "The process aborts on 16-bit input.",
)


@fix(
    HALF_LAYER_NORM,
    when=When("mps", torch=Releases("1.13", before="2.1")),
    issue=96113,
    verified="upstream",
    reproducer="torch.nn.LayerNorm(8).to('mps')(torch.rand(2, 8, device='mps').half())",
)
def install_half_layer_norm(patches: Patches, log: Log) -> None:
    _layer_norm_in_float32(patches, log, HALF_LAYER_NORM, only_mixed=False)


MIXED_LAYER_NORM = Rule(
    "mixed-layer-norm",
    "hazard",
    "`layer_norm` of 16-bit input with float32 weights, which is silently wrong, is computed in float32.",
    "Give the input and the weights one type.",
    "computed in float32",
    "Wrong values, silently, for 16-bit input with float32 weights; the backward pass aborts.",
)


@fix(
    MIXED_LAYER_NORM,
    when=When("mps", torch=Releases("2.1", before="2.14")),
    issue=190054,
    verified="upstream",
    reproducer="""
    x, weight = torch.randn(4, 8).half(), torch.randn(8)
    on_mps = F.layer_norm(x.to('mps'), (8,), weight.to('mps'))
    assert torch.allclose(on_mps.cpu().float(), F.layer_norm(x.float(), (8,), weight), atol=0.05)
    """,
)
def install_mixed_layer_norm(patches: Patches, log: Log) -> None:
    _layer_norm_in_float32(patches, log, MIXED_LAYER_NORM, only_mixed=True)


def _layer_norm_in_float32(patches: Patches, log: Log, rule: Rule, only_mixed: bool) -> None:
    def make(original: Function) -> Function:
        def layer_norm(
            input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, *args: Any, **kwargs: Any
        ) -> Any:
            is_at_risk = input.dtype in (torch.float16, torch.bfloat16) and is_on_mps(input)
            if is_at_risk and only_mixed:  # autocast already runs it in float32
                is_mixed = any(tensor is not None and tensor.dtype is torch.float32 for tensor in (weight, bias))
                is_at_risk = is_mixed and not _is_autocasting()
            if not is_at_risk:
                return original(input, normalized_shape, weight, bias, *args, **kwargs)
            log.record(rule, "layer_norm")
            weight, bias = (None if tensor is None else tensor.float() for tensor in (weight, bias))
            return original(input.float(), normalized_shape, weight, bias, *args, **kwargs).to(input.dtype)

        return layer_norm

    wrap_function(patches, torch, "layer_norm", make)


def _is_autocasting() -> bool:
    return _torch.VERSION >= (2, 5) and torch.is_autocast_enabled("mps")


INTEGER_CUMSUM = Rule(
    "integer-cumsum",
    "fallback",
    "`cumsum` of bool and integer tensors, which is silently wrong, runs on the CPU.",
    "Sum on the CPU, or upgrade to torch 2.4.",
    "ran on the CPU",
    "Wrong sums, silently, for bool and integer tensors.",
)


@fix(
    INTEGER_CUMSUM,
    when=When("mps", torch=Releases("1.13", before="2.4")),
    issue=96614,
    verified="upstream",
    reproducer="assert torch.ones(200, dtype=torch.bool, device='mps').cumsum(0)[-1] == 200",
)
def install_integer_cumsum(patches: Patches, log: Log) -> None:
    def make(original: Function) -> Function:
        def cumsum(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            dtype = kwargs.get("dtype") or input.dtype
            if dtype.is_floating_point or dtype.is_complex or not is_on_mps(input):
                return original(input, *args, **kwargs)
            log.record(INTEGER_CUMSUM, "cumsum")
            out = kwargs.pop("out", None)
            result = on_cpu.call_on_cpu(original, input, *args, **kwargs)
            return result if out is None else out.resize_(result.shape).copy_(result)

        return cumsum

    wrap_function(patches, torch, "cumsum", make)
    wrap_method(patches, torch.Tensor, "cumsum", make)
