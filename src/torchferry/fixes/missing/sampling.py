"""Keeps the draws of torch's samplers on the CPU, with their generator, when MPS is the default device."""

from __future__ import annotations

from typing import Any

import torch

from torchferry import _torch
from torchferry._patch import factories
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings import callsite
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.on_cpu import is_on_mps, names_mps

SAMPLER_GENERATOR = Rule(
    "sampler-generator",
    "unsupported",
    "A shuffling DataLoader, or `random_split`, draws on the CPU although MPS is the default device.",
    "Pass `generator=torch.Generator(device)`, or set no default device.",
    "drew on the CPU, where its generator is",
    "RuntimeError: Expected a 'mps' device type for generator but found 'cpu'",
)


@fix(
    SAMPLER_GENERATOR,
    when=When("mps", torch=Releases("2.0")),
    issue=110820,
    verified="simulator",
    reproducer="""
    with torch.device('mps'):
        assert sum(torch.utils.data.DataLoader(range(4), shuffle=True, generator=torch.Generator())) == 6
    """,
)
def install(patches: Patches, log: Log) -> None:
    def is_a_samplers(generator: Any) -> bool:
        if generator is None or generator.device.type != "cpu":
            return False
        frame = callsite.caller()
        return frame is not None and frame.f_globals.get("__name__", "").startswith("torch.utils.data.")

    def draw_on_cpu(call: factories.Creation) -> None:
        needs_cpu = is_a_samplers(call.kwargs.get("generator")) and "device" not in call.kwargs
        if needs_cpu and names_mps(_torch.default_device()):
            log.record(SAMPLER_GENERATOR, "torch.utils.data")
            call.kwargs["device"] = "cpu"

    def make_random(original: Function) -> Function:
        def random_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            if is_on_mps(tensor) and is_a_samplers(kwargs.get("generator")):
                log.record(SAMPLER_GENERATOR, "torch.utils.data")
                tensor = tensor.cpu()  # only its value is used, as the workers' seed
            return original(tensor, *args, **kwargs)

        return random_

    factories.add_handler(patches, draw_on_cpu, Stage.REPAIR)
    wrap_method(patches, torch.Tensor, "random_", make_random)
