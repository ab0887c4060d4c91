"""FlashAttention 2, and the layers that come with it.

This file maps flash_attn's modules to ours. Read `functions.py` first; the arithmetic is in `stand_ins/attention/`.
"""

from torchferry.stand_ins.definition import Package, named
from torchferry.stand_ins.flash_attn import cache, functions, layers, loss, norms, padding, rotary

ATTENTION = named(
    functions.flash_attn_func,
    functions.flash_attn_qkvpacked_func,
    functions.flash_attn_kvpacked_func,
    functions.flash_attn_varlen_func,
    functions.flash_attn_varlen_qkvpacked_func,
    functions.flash_attn_varlen_kvpacked_func,
    cache.flash_attn_with_kvcache,
)
PADDING = named(
    padding.pad_input,
    padding.unpad_input,
    padding.unpad_input_for_concatenated_sequences,
    padding.index_first_axis,
    padding.index_first_axis_residual,
    padding.index_put_first_axis,
)

PACKAGE = Package(
    {
        "flash_attn": {**ATTENTION, "__version__": "2.8.3"},
        "flash_attn.flash_attn_interface": named(
            functions.flash_attn_unpadded_func,
            functions.flash_attn_unpadded_qkvpacked_func,
            functions.flash_attn_unpadded_kvpacked_func,
            **ATTENTION,
        ),
        "flash_attn.bert_padding": PADDING,
        "flash_attn.flash_attention": named(layers.FlashAttention),
        "flash_attn.layers.rotary": named(
            rotary.RotaryEmbedding,
            rotary.apply_rotary_emb,
            rotary.apply_rotary_emb_qkv_,
            rotary.apply_rotary_emb_kv_,
            rotary.apply_rotary_emb_torch,
            rotary.rotate_half,
            apply_rotary_emb_func=rotary.apply_rotary_emb,
        ),
        "flash_attn.losses.cross_entropy": named(loss.CrossEntropyLoss),
        "flash_attn.modules.mha": named(layers.FlashSelfAttention, layers.FlashCrossAttention),
        "flash_attn.ops.activations": named(layers.swiglu),
        "flash_attn.ops.fused_dense": named(layers.FusedDense),
        "flash_attn.ops.layer_norm": named(
            norms.DropoutAddLayerNorm, norms.layer_norm, dropout_add_layer_norm=norms.dropout_add_layer_norm
        ),
        "flash_attn.ops.rms_norm": named(
            norms.RMSNorm, norms.DropoutAddRMSNorm, norms.rms_norm, dropout_add_rms_norm=norms.dropout_add_rms_norm
        ),
        "flash_attn.ops.triton.cross_entropy": named(loss.cross_entropy_loss),
        "flash_attn.ops.triton.layer_norm": named(norms.layer_norm_fn, norms.rms_norm_fn, RMSNorm=norms.TritonRMSNorm),
        "flash_attn.ops.triton.rotary": named(rotary.apply_rotary),
    },
    "Use torch.nn.functional.scaled_dot_product_attention, and torch's own layers.",
    refused="flash_attn.modules.mha.MHA flash_attn.modules.mlp flash_attn.modules.block flash_attn.models "
    "flash_attn.ops.fused_dense.FusedMLP flash_attn.flash_attn_triton flash_attn.cute "
    "flash_attn.flash_attn_interface._flash_attn_forward",
    limits="Refused arguments: `return_attn_probs` and `return_softmax_lse` with dropout or causal ALiBi; "
    "`block_table` outside `flash_attn_with_kvcache`; the norms' `out` and `residual_out`, and `return_dropout_mask` "
    "in `dropout_add_*`; `precomputed_lse`; a `process_group` that splits a layer or a loss. `unpad_input` returns "
    "four values to a line that unpacks four, as it did before release 2.7, unless that line is compiled. "
    "`flash_attn_with_kvcache` reads its lengths on the host, so it breaks a compiled graph and cannot be captured. "
    "The same holds for the variable-length functions with dropout.",
)
