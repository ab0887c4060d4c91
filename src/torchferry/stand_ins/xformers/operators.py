"""xformers' attention, its gated feed-forward layer, and its small tensor functions. `op` only picks a CUDA kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchferry.stand_ins.attention import dense, packed
from torchferry.stand_ins.attention.dense import Options
from torchferry.stand_ins.xformers import masks


class Kernel:
    """A value for `op`. diffusers reads its types."""

    SUPPORTED_DTYPES = (torch.float16, torch.bfloat16)


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Attend over (batch, length, ..., width), where the dots are no axis, the heads, or groups and their heads."""
    head_axes = query.shape[2:-1]
    if not 3 <= query.dim() <= 5 or any(x.dim() != query.dim() or x.shape[2:-1] != head_axes for x in (key, value)):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
        raise ValueError(f"query, key and value must all be BMK, BMHK or BMGHK with the same heads, not {shapes}")
    q, k, v = (x.unsqueeze(2) if x.dim() == 3 else x.flatten(2, -2) for x in (query, key, value))
    options, bias = Options(scale=None if scale is None else float(scale), dropout=p), attn_bias
    scores = (len(query), *head_axes, q.shape[1], k.shape[1])
    if _is_only_a_band(attn_bias):
        options, bias = options._replace(band=attn_bias.band), getattr(attn_bias, "_bias", None)
    elif hasattr(attn_bias, "materialize"):
        bias = attn_bias.materialize(scores, dtype=q.dtype, device=q.device)
    if bias is not None:
        if not bias.is_floating_point():
            raise ValueError(f"attn_bias is added to the scores, so it cannot be of type {bias.dtype}")
        options = options._replace(bias=bias.expand(scores).reshape(len(q), q.shape[2], *scores[-2:]))
    if isinstance(attn_bias, masks.Blocks) and bias is None:
        if len(q) != 1:
            raise ValueError("Expected batch_size=1 when using block-diagonal bias")
        attn_bias.check_size(q.shape[1], k.shape[1])
        out = packed.attend(q[0], k[0], v[0], attn_bias.q_seqinfo.spans, attn_bias.k_seqinfo.spans, options)
    else:
        out = dense.attend(q, k, v, options)
    out = out.view(*query.shape[:-1], value.shape[-1])
    return out if output_dtype is None else out.to(output_dtype)


def _is_only_a_band(attn_bias: Any) -> bool:
    """Return whether the mask is one of our bands, and not a script's subclass with its own `materialize`."""
    ours = masks.Banded.materialize, masks.LowerTriangularMaskWithTensorBias.materialize
    return isinstance(attn_bias, masks.Banded) and type(attn_bias).materialize in ours


def memory_efficient_attention_forward(*args: Any, **kwargs: Any) -> Tensor:
    with torch.no_grad():
        return memory_efficient_attention(*args, **kwargs)


def swiglu(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    w3: Tensor,
    b3: Tensor | None,
    *,
    op: Any = None,
) -> Tensor:
    return F.linear(F.silu(F.linear(x, w1, b1)) * F.linear(x, w2, b2), w3, b3)


class SwiGLU(torch.nn.Module):
    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        *,
        _pack_weights: bool = True,
    ) -> None:
        super().__init__()
        self.in_features, self.op = in_features, None
        self.hidden_features, self.out_features = hidden_features or in_features, out_features or in_features
        self.w12 = torch.nn.Linear(in_features, 2 * self.hidden_features, bias) if _pack_weights else None
        if not _pack_weights:
            self.w1 = torch.nn.Linear(in_features, self.hidden_features, bias)
            self.w2 = torch.nn.Linear(in_features, self.hidden_features, bias)
        self.w3 = torch.nn.Linear(self.hidden_features, self.out_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        # The real layer reads the weights and never calls the sublayers, so their hooks and adapters do not run.
        if self.w12 is None:
            return swiglu(x, self.w1.weight, self.w1.bias, self.w2.weight, self.w2.bias, self.w3.weight, self.w3.bias)
        gate, signal = F.linear(x, self.w12.weight, self.w12.bias).chunk(2, dim=-1)
        return F.linear(F.silu(gate) * signal, self.w3.weight, self.w3.bias)


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return x.unbind(dim)


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    return torch.cat([source[index.long()].flatten() for source, index in zip(sources, indices, strict=True)])


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    added = source if scaling is None else source * scaling
    return input.index_add_(0, index, added.to(input.dtype), alpha=alpha)
