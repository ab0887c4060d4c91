"""Lets `x.type(y.type())`, an old way to match a tensor, work on MPS, whose type names torch cannot read back."""

from __future__ import annotations

from torchferry._patch import moves
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Stage
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix

TYPE_STRINGS = Rule(
    "type-strings",
    "unsupported",
    "`Tensor.type` accepts names such as `torch.mps.FloatTensor`.",
    "Use `x.to(y)`, or `x.to(device, dtype)`.",
)


@fix(
    TYPE_STRINGS,
    when=When("mps", torch=Releases("1.12")),
    issue=118517,
    verified="simulator",
    reproducer="assert torch.ones(1).type(torch.ones(1, device='mps').type()).device.type == 'mps'",
)
def install(patches: Patches, log: Log) -> None:
    def read_the_name(move: moves.Move) -> bool:
        if move.operator != "Tensor.type" or move.device != "mps":
            return False
        name = repr(move.type_name)
        log.record(
            TYPE_STRINGS, "Tensor.type", f"read {name} as a device and a type", f"ValueError: invalid type: {name}"
        )
        return True  # it then runs as `Tensor.to`

    moves.add_handler(patches, read_the_name, Stage.REPAIR, ["type"])
