"""Every fix, as a record. `torchferry doctor`, the manual's table and the tests all read this."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from torchferry import _torch
from torchferry._patch import interceptor
from torchferry._patch.ledger import Patches
from torchferry._torch import Version
from torchferry.findings.records import Log
from torchferry.fixes import collectives, cuda_habits, dtypes, hazards, old_torch, operators, recomputation

_PRELUDE = "import io, torch\nimport torch.nn.functional as F\n"


@dataclass(frozen=True)
class Fix:
    name: str
    summary: str
    issue: int  # in pytorch/pytorch
    install: Callable[[Patches, Log], None]
    # simulator, old torch: the reproducer, or its equivalent on Linux, fails there without the fix and passes with it.
    verified: Literal["simulator", "old torch", "upstream"]
    code: str  # fails on a Mac with one of these torch versions
    since: Version = (1, 12)
    before: Version | None = None  # None while upstream is unfixed
    device: str = "mps"

    @property
    def upstream(self) -> str:
        return f"https://github.com/pytorch/pytorch/issues/{self.issue}"

    @property
    def reproducer(self) -> str:
        return _PRELUDE + textwrap.dedent(self.code).strip() + "\n"

    @property
    def versions(self) -> str:
        since = _torch.version_text(self.since)
        return f"{since} to before {_torch.version_text(self.before)}" if self.before else f"{since} and newer"

    def suits(self, version: Version) -> bool:
        return self.since <= version and (self.before is None or version < self.before)


FIXES = (
    Fix(
        "float64",
        "float64 and complex128 bound for MPS become float32 and complex64",
        122602,
        dtypes.install_narrowing,
        "simulator",
        "assert torch.ones(2, dtype=torch.float64).to('mps').sum() == 2",
    ),
    Fix(
        "float8",
        "float8 types that MPS lacks are widened to float16",
        132624,
        dtypes.install_widening,
        "simulator",
        "assert torch.ones(2).to(torch.float8_e5m2).to('mps').half().sum() == 2",
        since=(2, 1),
    ),
    Fix(
        "missing-operators",
        "Operators with no MPS kernel run on the CPU, forward and backward",
        141287,
        operators.install_fallbacks,
        "simulator",
        "assert torch.fake_quantize_per_tensor_affine(torch.ones(2, device='mps'), 0.5, 0, 0, 255).sum() == 2",
        since=(2, 2),
    ),
    Fix(
        "operator-limits",
        "Calls that an MPS kernel refuses, such as integer `linear` or uneven average pooling, run on the CPU",
        96056,
        operators.install_limits,
        "simulator",
        """
        ones = torch.ones(2, 2, dtype=torch.int64, device='mps')
        assert F.linear(ones, ones).sum() == 8
        """,
        since=(2, 9),
    ),
    Fix(
        "adaptive-avg-pool",
        "Adaptive average pooling with sizes that do not divide runs on the CPU",
        96056,
        operators.install_average_pooling,
        "upstream",
        "assert F.adaptive_avg_pool2d(torch.ones(1, 5, 5, device='mps'), 3).sum() == 9",
        before=(2, 9),
    ),
    Fix(
        "adaptive-max-pool",
        "Adaptive max pooling with sizes that do not divide, which is silently wrong, runs on the CPU",
        190064,
        operators.install_max_pooling,
        "upstream",
        """
        ramp = torch.arange(25.0).view(1, 5, 5)
        assert torch.equal(F.adaptive_max_pool2d(ramp.to('mps'), 3).cpu(), F.adaptive_max_pool2d(ramp, 3))
        """,
        before=(2, 14, 1),
    ),
    Fix(
        "attention-dropout",
        "Attention with dropout and no gradient takes the plain implementation",
        184126,
        operators.install_attention_dropout,
        "simulator",
        """
        ones = torch.ones(1, 2, 16, 8, device='mps')
        assert F.scaled_dot_product_attention(ones, ones, ones, dropout_p=0.5).std() > 0
        """,
        since=(2, 5),
        before=(2, 16),
    ),
    Fix(
        "type-strings",
        "`Tensor.type` accepts names such as `torch.mps.FloatTensor`",
        118517,
        cuda_habits.install_type_strings,
        "simulator",
        "assert torch.ones(1).type(torch.ones(1, device='mps').type()).device.type == 'mps'",
    ),
    Fix(
        "share-memory",
        "`share_memory` passes, and another process gets a copy of an MPS tensor; real sharing is refused",
        87688,
        cuda_habits.install_share_memory,
        "simulator",
        """
        from multiprocessing.reduction import ForkingPickler
        torch.nn.Linear(2, 2).to('mps').share_memory()
        assert ForkingPickler.loads(ForkingPickler.dumps(torch.ones(2, device='mps'))).is_mps
        """,
    ),
    Fix(
        "pinned-memory",
        "Ordinary memory stands in for pinned memory",
        181374,
        cuda_habits.install_pinned_memory,
        "simulator",
        "assert torch.ones(2).pin_memory().device.type == 'cpu'",
        before=(2, 14),
    ),
    Fix(
        "optimizer-flags",
        "`capturable`, and `fused` or a clip's `foreach` where MPS lacks it, are turned off",
        141287,
        cuda_habits.install_optimizer_flags,
        "simulator",
        """
        weight = torch.ones(2, device='mps', requires_grad=True)
        weight.sum().backward()
        torch.optim.Adam([weight], capturable=True).step()
        """,
    ),
    Fix(
        "recurrent-autocast",
        "Recurrent layers take 16-bit input under autocast",
        88415,
        cuda_habits.install_recurrent_autocast,
        "simulator",
        """
        with torch.autocast('mps'):
            torch.nn.GRU(2, 2).to('mps')(torch.ones(1, 2, device='mps').half())
        """,
        since=(2, 5),
        before=(2, 16),
    ),
    Fix(
        "checkpoint-dropout",
        "Activation checkpointing repeats the dropout mask, without which gradients are silently wrong",
        127676,
        recomputation.install,
        "simulator",
        """
        from torch.utils.checkpoint import checkpoint
        for reentrant in (True, False):
            x = torch.ones(64, device='mps', requires_grad=True)
            (y := checkpoint(F.dropout, x, use_reentrant=reentrant)).sum().backward()
            assert torch.equal(y, x.grad)
        """,
        since=(2, 3),
    ),
    Fix(
        "gloo",
        "gloo collectives, DDP and FSDP2 work on MPS tensors, by way of the CPU",
        141287,
        collectives.install,
        "simulator",
        """
        torch.distributed.init_process_group('gloo', store=torch.distributed.HashStore(), rank=0, world_size=1)
        torch.distributed.all_reduce(torch.ones(2, device='mps'))
        torch.distributed.destroy_process_group()
        """,
        since=(2, 4),
    ),
    Fix(
        "non-blocking",
        "Copies to MPS are made blocking, since they can read freed memory",
        189690,
        hazards.install_blocking_copies,
        "upstream",
        """
        moved = [torch.full((4,), float(n)).to('mps', non_blocking=True) for n in range(50)]
        assert torch.stack(moved)[:, 0].tolist() == list(range(50))
        """,
    ),
    Fix(
        "mixed-layer-norm",
        "`layer_norm` of 16-bit input with float32 weights, which is silently wrong, is computed in float32",
        190054,
        hazards.install_mixed_layer_norm,
        "upstream",
        """
        x, weight = torch.randn(4, 8).half(), torch.randn(8)
        on_mps = F.layer_norm(x.to('mps'), (8,), weight.to('mps'))
        assert torch.allclose(on_mps.cpu().float(), F.layer_norm(x.float(), (8,), weight), atol=0.05)
        """,
        since=(2, 1),
        before=(2, 15),
    ),
    Fix(
        "strided-updates",
        "`addcmul_` and `addcdiv_` update tensors that are not contiguous, so Adam does not stall",
        118115,
        hazards.install_strided_updates,
        "upstream",
        """
        x, ones = torch.zeros(2, 3, device='mps').t(), torch.ones(3, 2, device='mps')
        assert x.addcdiv_(ones, ones).sum() == 6
        """,
        before=(2, 4),
    ),
    Fix(
        "strided-copies",
        "Tensors are made contiguous before they are copied to MPS",
        79383,
        hazards.install_strided_copies,
        "upstream",
        """
        x = torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)[1:]
        assert torch.equal(x.to('mps').cpu(), x)
        """,
        before=(1, 13),
    ),
    Fix(
        "strided-layer-norm",
        "`layer_norm` gets contiguous input",
        80800,
        hazards.install_strided_layer_norm,
        "upstream",
        "F.layer_norm(torch.rand(2, 4, 3, device='mps').transpose(1, 2), (4,))",
        before=(1, 13),
    ),
    Fix(
        "half-layer-norm",
        "`layer_norm` of float16 input, which aborts, is computed in float32",
        96113,
        hazards.install_half_layer_norm,
        "upstream",
        "torch.nn.LayerNorm(8).to('mps')(torch.rand(2, 8, device='mps').half())",
        since=(1, 13),
        before=(2, 1),
    ),
    Fix(
        "integer-cumsum",
        "`cumsum` of bool and integer tensors, which is silently wrong, runs on the CPU",
        89784,
        hazards.install_integer_cumsum,
        "upstream",
        "assert torch.ones(200, dtype=torch.bool, device='mps').cumsum(0)[-1] == 200",
        since=(1, 13),
        before=(2, 4),
    ),
    Fix(
        "save-requires-grad",
        "`torch.save` takes MPS tensors that require grad",
        90532,
        old_torch.install_saving,
        "old torch",
        "torch.save(torch.ones(2, device='mps', requires_grad=True), io.BytesIO())",
        before=(1, 13),
    ),
    Fix(
        "autocast",
        "`torch.autocast('mps')` runs in float32 rather than failing",
        88415,
        old_torch.install_autocast,
        "old torch",
        "torch.autocast('mps', dtype=torch.float16)",
        before=(2, 5),
    ),
    Fix(
        "grad-scaler",
        "`torch.amp.GradScaler('mps')`, which casts its scale to float64, is replaced by torchferry's",
        144022,
        old_torch.install_scaler,
        "old torch",
        """
        weight = torch.ones(2, device='mps', requires_grad=True)
        scaler = torch.amp.GradScaler('mps')
        scaler.scale(weight.sum()).backward()
        scaler.step(torch.optim.SGD([weight], lr=0.1))
        """,
        since=(2, 3),
        before=(2, 8),
    ),
)

_in_place: set[str] = set()


def applicable() -> list[Fix]:
    return [fix for fix in FIXES if fix.suits(_torch.VERSION)]


def install(patches: Patches, log: Log, fixes: Iterable[Fix]) -> list[str]:
    """Install those that are not in place already, and return their names."""
    new = [fix for fix in fixes if fix.name not in _in_place]
    if new:
        interceptor.hide_from_compiler(patches, "fixes")
    for fix in new:
        _in_place.add(fix.name)
        patches.on_undo(lambda name=fix.name: _in_place.discard(name))  # type: ignore[misc]
        fix.install(patches, log)
    return [fix.name for fix in new]
