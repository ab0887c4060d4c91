"""flash_attn's padding, rotary embeddings, norms, loss and small layers."""

import plain_attention as plain
import pytest
import torch
import torch.nn.functional as F
from plain_attention import assert_same_with_gradients

from torchferry.errors import UnsupportedError

pytestmark = pytest.mark.usefixtures("real")


def test_padding_goes_there_and_back():
    from flash_attn.bert_padding import pad_input, unpad_input, unpad_input_for_concatenated_sequences

    x, mask = torch.arange(1.0, 7).view(2, 3, 1).cuda().requires_grad_(), torch.tensor([[0, 1, 1], [1, 0, 0]]).cuda()
    tokens, indices, starts, longest = unpad_input(x, mask)  # as before release 2.7
    assert (tokens[:, 0].tolist(), starts.tolist(), starts.dtype, longest) == ([2, 3, 4], [0, 2, 3], torch.int32, 2)
    *_, used = unpad_input(x, mask)
    assert used.tolist() == [2, 1] and len(unpad_input(x, mask)) == 5
    padded = pad_input(tokens, indices, 2, 3)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0][..., 0], mask.float())
    tokens, _, starts, _ = unpad_input_for_concatenated_sequences(x, torch.tensor([[1, 2, 0], [2, 0, 0]]).cuda())
    assert (tokens[:, 0].tolist(), starts.tolist()) == ([1, 2, 3, 4, 5], [0, 1, 3, 5])


def turned(x, angles, interleaved=False, factor=1):
    """By complex multiplication. x is (..., length, heads, width), and the angles (..., length, pairs)."""
    pairs = angles.shape[-1]
    a, b = (x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]) if interleaved else x[..., : 2 * pairs].chunk(2, -1)
    z = torch.complex(a, b) * (torch.exp(1j * angles.double()) * factor).unsqueeze(-2)
    out = torch.view_as_real(z).flatten(-2) if interleaved else torch.cat([z.real, z.imag], -1)
    return torch.cat([out, x[..., 2 * pairs :]], -1)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_functions(interleaved):
    from flash_attn.layers.rotary import apply_rotary_emb
    from flash_attn.ops.triton.rotary import apply_rotary

    angles = torch.randn(9, 2)
    tables = angles.cos().cuda(), angles.sin().cuda()
    for shape, options, positions in [
        ((2, 3, 2, 6), {"seqlen_offsets": 2}, [2, 3, 4]),
        ((2, 3, 2, 4), {"seqlen_offsets": torch.tensor([0, 5]).cuda()}, [[0, 1, 2], [5, 6, 7]]),
        ((5, 2, 6), {"cu_seqlens": torch.tensor([0, 2, 2, 5]).int().cuda(), "max_seqlen": 3}, [0, 1, 0, 1, 2]),
    ]:
        assert_same_with_gradients(
            lambda x, options=options: apply_rotary_emb(x, *tables, interleaved, **options),
            lambda x, positions=positions: turned(x, angles[torch.tensor(positions)], interleaved),
            shape,
        )
    x = torch.randn(1, 3, 2, 4)
    moved = x.cuda()
    assert apply_rotary(moved, *tables, interleaved=interleaved, inplace=True, conjugate=True) is moved
    torch.testing.assert_close(moved.cpu(), turned(x.double(), -angles[:3], interleaved).float())


@pytest.mark.parametrize("scale_base", [None, 4.0])
def test_the_rotary_layer(scale_base):
    from flash_attn.layers.rotary import RotaryEmbedding

    layer = RotaryEmbedding(4, base=100, scale_base=scale_base).cuda()
    angles = (torch.arange(6)[:, None] * torch.tensor([1, 0.1]))[1:]
    decay = torch.tensor([1.6 / 5.6, 3.6 / 5.6]) ** ((torch.arange(1, 6)[:, None] - 3) / 4) if scale_base else 1

    def reference(qkv):
        q, k, v = qkv.unbind(2)
        return torch.stack([turned(q, angles, factor=decay), turned(k, angles, factor=1 / decay), v], 2)

    def apart(qkv):
        q, kv = layer(qkv[:, :, 0], qkv[:, :, 1:], seqlen_offset=1)
        assert torch.equal(kv, qkv[:, :, 1:])  # it also works in place
        return torch.cat([q[:, :, None], kv], 2)

    def on_one_axis(qkv):
        return layer(qkv.flatten(2, 3), seqlen_offset=1, num_heads_q=2).view_as(qkv)

    for stand_in in (lambda qkv: layer(qkv, seqlen_offset=1), apart, on_one_axis):
        assert_same_with_gradients(stand_in, reference, (2, 5, 3, 2, 6))
    assert layer.state_dict() == {}


def rms(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


@pytest.mark.parametrize("is_rms", [False, True])
def test_the_norms(is_rms):
    from flash_attn.ops.layer_norm import dropout_add_layer_norm
    from flash_attn.ops.rms_norm import dropout_add_rms_norm
    from flash_attn.ops.triton.layer_norm import layer_norm_fn, rms_norm_fn

    def normal(x):
        return rms(x if is_rms else x - x.mean(-1, keepdim=True), 0.1)

    def parallel(x, x1, residual, w, b, w1):
        norm = rms_norm_fn if is_rms else layer_norm_fn
        return torch.stack(norm(x, w, b, residual, x1, w1, eps=0.1, prenorm=True, zero_centered_weight=True))

    def parallel_reference(x, x1, residual, w, b, w1):
        total = x + x1 + residual
        return torch.stack([normal(total) * (w + 1) + b, normal(total) * (w1 + 1), total])

    rows, fused = torch.rand(2, 3), dropout_add_rms_norm if is_rms else dropout_add_layer_norm
    assert_same_with_gradients(parallel, parallel_reference, *[(2, 3, 8)] * 3, *[(8,)] * 3)
    assert_same_with_gradients(
        lambda x, residual, w, b, layer: fused(x, residual, w, b, 0.0, 0.1, rows.cuda(), layer),
        lambda x, residual, w, b, layer: normal(x * rows[..., None] * layer + residual) * w + b,
        *[(2, 3, 8)] * 2,
        *[(8,)] * 3,
    )


def test_the_norm_layers_drop_only_in_training_and_keep_the_residual_in_float32():
    from flash_attn.ops.layer_norm import DropoutAddLayerNorm
    from flash_attn.ops.rms_norm import RMSNorm
    from flash_attn.ops.triton.layer_norm import RMSNorm as TritonRMSNorm

    x = torch.full((50, 8), 300.0).cuda().half()  # its square is beyond float16
    assert RMSNorm(8).cuda()(x).float().unique().tolist() == [1] and list(RMSNorm(8).state_dict()) == ["weight"]
    first, second = DropoutAddLayerNorm(8, True, 0.5, residual_in_fp32=True), TritonRMSNorm(8, dropout_p=0.5)
    for layer, options in [(first.cuda(), {}), (second.cuda(), {"prenorm": True, "residual_in_fp32": True})]:
        out, residual = layer(x, **options)
        assert (out.dtype, residual.dtype, residual.unique().tolist()) == (torch.float16, torch.float32, [0, 600])
        assert layer.eval()(x, **options)[1].unique().tolist() == [300]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(reduction):
    from flash_attn.losses.cross_entropy import CrossEntropyLoss

    labels = torch.tensor([1, -1, 4, 0])
    layer = CrossEntropyLoss(-1, reduction, label_smoothing=0.2, logit_scale=0.5, lse_square_scale=0.1)

    def reference(logits):
        rows = F.cross_entropy(logits / 2, labels, ignore_index=-1, reduction="none", label_smoothing=0.2)
        rows = rows + 0.1 * (logits / 2).logsumexp(-1) ** 2 * (labels >= 0)
        return {"mean": rows.sum() / 3, "sum": rows.sum(), "none": rows}[reduction]

    assert_same_with_gradients(lambda logits: layer(logits, labels.cuda()), reference, (4, 5))
    assert layer(torch.randn(4, 5).cuda().half(), labels.cuda()).dtype == torch.float32
    with pytest.raises(UnsupportedError, match="precomputed_lse"):
        layer(torch.randn(4, 5).cuda(), labels.cuda(), torch.ones(4).cuda())


def test_the_small_layers():
    from flash_attn.flash_attention import FlashAttention
    from flash_attn.modules.mha import FlashCrossAttention, FlashSelfAttention
    from flash_attn.ops.activations import swiglu
    from flash_attn.ops.fused_dense import FusedDense

    def causal(qkv):
        return plain.attention(*qkv[0].unbind(1), plain.allowed(qkv.shape[1], qkv.shape[1], causal=True))[None]

    shape, padding = (1, 4, 3, 2, 8), torch.tensor([[True, True, True, False]]).cuda()
    cross = FlashCrossAttention(attention_dropout=0.5).eval()
    assert_same_with_gradients(FlashSelfAttention(causal=True), causal, shape)
    assert_same_with_gradients(lambda qkv: cross(qkv[:, :, 0], qkv[:, :, 1:], True), causal, shape)
    assert_same_with_gradients(
        lambda qkv: FlashAttention()(qkv, padding, causal=True)[0][:, :3], lambda qkv: causal(qkv[:, :3]), shape
    )
    assert_same_with_gradients(swiglu, lambda x, y: x * x.sigmoid() * y, (3,), (3,))
    layer, x = FusedDense(2, 3, return_residual=True).cuda(), torch.randn(2).cuda()
    torch.testing.assert_close(layer(x), (layer.weight @ x + layer.bias, x))
