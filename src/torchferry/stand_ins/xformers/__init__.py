"""xformers' `ops`: memory-efficient attention, its masks, and SwiGLU.

This file maps xformers' modules to ours. Read `operators.py` first.
"""

from torchferry.stand_ins.definition import Package, named
from torchferry.stand_ins.xformers import masks, operators

_ATTENTION = named(
    operators.memory_efficient_attention,
    operators.memory_efficient_attention_forward,
    masks.AttentionBias,
    masks.LowerTriangularMask,
    **{f"MemoryEfficientAttention{name}Op": (operators.Kernel,) * 2 for name in ("Cutlass", "FlashAttention")},
)
_MASKS = named(
    masks.AttentionBias,
    masks.LowerTriangularMask,
    masks.LowerTriangularMaskWithTensorBias,
    masks.LowerTriangularFromBottomRightMask,
    masks.LowerTriangularFromBottomRightLocalAttentionMask,
    masks.LocalAttentionFromBottomRightMask,
    masks.BlockDiagonalMask,
    masks.BlockDiagonalCausalMask,
    masks.BlockDiagonalCausalFromBottomRightMask,
    masks.BlockDiagonalCausalLocalAttentionMask,
    masks.BlockDiagonalCausalLocalAttentionFromBottomRightMask,
    masks.BlockDiagonalPaddedKeysMask,
    masks.BlockDiagonalCausalWithOffsetPaddedKeysMask,
)
_SWIGLU = named(operators.SwiGLU, operators.swiglu)

PACKAGE = Package(
    {
        "xformers": {"__version__": "0.0.29"},
        "xformers.ops": named(
            operators.unbind,
            operators.index_select_cat,
            operators.scaled_index_add,
            AttentionMask=masks.AttentionBias,
            **_ATTENTION,
            **_SWIGLU,
        ),
        "xformers.ops.fmha": named(masks.BlockDiagonalMask, **_ATTENTION),
        "xformers.ops.fmha.attn_bias": _MASKS,
        "xformers.ops.swiglu_op": _SWIGLU,
        "xformers.ops.unbind": named(operators.unbind),
    },
    "Use torch.nn.functional.scaled_dot_product_attention, and torch's own layers.",
    refused="xformers.components xformers.factory xformers.profiler xformers.sparse xformers.triton "
    "xformers.ops.rope_padded xformers.ops.sparsify24 xformers.ops.fmha.memory_efficient_attention_partial "
    "xformers.ops.fmha.attn_bias.PagedBlockDiagonalPaddedKeysMask "
    "xformers.ops.fmha.attn_bias.BlockDiagonalGappyKeysMask",
    limits="Any `op` is accepted, since it only picks a CUDA kernel. The lower-triangular masks are not tensors.",
)
