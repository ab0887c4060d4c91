import plain_attention as plain
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from plain_attention import assert_same_with_gradients

pytestmark = pytest.mark.usefixtures("real")
quick = settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])

# How to make each mask, and what it allows within a block.
WHOLE = [
    (lambda m: None, {}),
    (lambda m: m.LowerTriangularMask(), {"causal": True, "top_left": True}),
    (lambda m: m.LowerTriangularFromBottomRightMask(), {"causal": True}),
    (lambda m: m.LowerTriangularFromBottomRightMask().make_local_attention(2), {"window": (1, 0)}),
    (lambda m: m.LocalAttentionFromBottomRightMask(window_left=1, window_right=2), {"window": (1, 2)}),
]
BLOCKS = [
    (lambda mask: mask, {}),
    (lambda mask: mask.make_causal(), {"causal": True, "top_left": True}),
    (lambda mask: mask.make_causal_from_bottomright(), {"causal": True}),
    (lambda mask: mask.make_local_attention(3), {"window": (2, 0), "top_left": True}),
    (lambda mask: mask.make_local_attention_from_bottomright(2), {"window": (1, 0)}),
]


def assert_attends(bias, allowed, head_axes=(2,), batch=1, scale=None):
    from xformers.ops import memory_efficient_attention

    def reference(q, k, v):
        sequences = ([x.reshape(len(x), -1, x.shape[-1]) for x in qkv] for qkv in zip(q, k, v, strict=True))
        return torch.stack([plain.attention(*qkv, allowed, scale=scale) for qkv in sequences]).view(*q.shape[:-1], 6)

    queries, keys = allowed.shape
    shapes = (batch, queries, *head_axes, 4), (batch, keys, *head_axes, 4), (batch, keys, *head_axes, 6)
    assert_same_with_gradients(lambda *qkv: memory_efficient_attention(*qkv, bias, scale=scale), reference, *shapes)
    assert bias is None or torch.equal(bias.materialize((queries, keys)) == 0, allowed)


@quick
@given(
    st.sampled_from(WHOLE), *[st.integers(1, 6)] * 2, st.sampled_from([(), (2,), (2, 3)]), st.sampled_from([None, 1])
)
def test_masks_over_whole_sequences(mask, queries, keys, head_axes, scale):
    from xformers.ops.fmha import attn_bias

    assert_attends(mask[0](attn_bias), plain.allowed(queries, keys, **mask[1]), head_axes, 2, scale)


@quick
@given(st.sampled_from(BLOCKS), st.lists(st.tuples(*[st.sampled_from([1, 2, 2, 6])] * 2), min_size=1, max_size=4))
def test_block_diagonal_masks(mask, lengths):
    from xformers.ops.fmha import BlockDiagonalMask

    allowed = torch.block_diag(*(plain.allowed(*pair, **mask[1]) for pair in lengths))
    assert_attends(mask[0](BlockDiagonalMask.from_seqlens(*zip(*lengths, strict=True))), allowed)


def test_padded_keys_and_a_scripts_own_mask():
    from xformers.ops.fmha import attn_bias

    class Diagonal(attn_bias.LowerTriangularMask):
        def materialize(self, shape, dtype=torch.float32, device="cpu"):
            return torch.eye(3, device=device).log()

    padded = attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 2], 4, [2, 3])
    assert_attends(
        padded, torch.tensor([[1, 1, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1, 1, 0]]) > 0
    )
    assert_attends(Diagonal(), torch.eye(3).bool())


@pytest.mark.parametrize("causal", [False, True])
def test_a_tensor_bias_gets_its_gradient(causal):
    import xformers.ops as xops

    def stand_in(q, k, v, bias):
        bias = xops.LowerTriangularMask().add_bias(bias) if causal else bias
        return xops.memory_efficient_attention(q, k, v, bias, op=xops.MemoryEfficientAttentionCutlassOp)

    def reference(q, k, v, bias):
        return plain.attention(q[0], k[0], v[0], plain.allowed(3, 5, causal, top_left=True), bias=bias[0])[None]

    assert_same_with_gradients(stand_in, reference, (1, 3, 2, 4), *[(1, 5, 2, 4)] * 2, (1, 2, 3, 5))


def test_lists_of_tensors_are_joined_and_split_again():
    from xformers.ops import fmha

    tensors = [torch.randn(2, 3, 1, 4).cuda(), torch.randn(1, 5, 1, 4).cuda()]
    mask, joined = fmha.BlockDiagonalMask.from_tensor_list(tensors)
    got = mask.split(fmha.memory_efficient_attention(joined, joined, joined, mask))
    torch.testing.assert_close(got, [fmha.memory_efficient_attention(x, x, x) for x in tensors])
    assert mask.q_seqinfo.seqstart.tolist() == [0, 3, 6, 11] and mask.q_seqinfo.max_seqlen == 5
    with pytest.raises(ValueError, match="is for 11 queries and 11 keys, not 5 and 5"):
        fmha.memory_efficient_attention(*[tensors[1]] * 3, mask)


def test_swiglu_and_the_tensor_functions():
    from xformers.ops import SwiGLU, index_select_cat, scaled_index_add, unbind

    packed, apart, x = SwiGLU(2, 3, 4).cuda(), SwiGLU(2, 3, _pack_weights=False).cuda(), torch.randn(5, 2).cuda()
    assert list(packed.state_dict()) == ["w12.weight", "w12.bias", "w3.weight", "w3.bias"]
    torch.testing.assert_close(packed(x), packed.w3(F.silu(packed.w12(x)[:, :3]) * packed.w12(x)[:, 3:]))
    torch.testing.assert_close(apart(x), apart.w3(F.silu(apart.w1(x)) * apart.w2(x)))
    ramp, index = torch.arange(6.0).view(3, 2).cuda(), torch.tensor([2, 0]).cuda()
    assert [column.tolist() for column in unbind(ramp, 1)] == [[0, 2, 4], [1, 3, 5]]
    assert index_select_cat([ramp, ramp], [index, index[:1]]).tolist() == [4, 5, 0, 1, 4, 5]
    scaled_index_add(ramp[:, None], index, torch.ones(2, 1, 2).cuda(), torch.tensor([1.0, 2]).cuda(), alpha=10)
    assert ramp.tolist() == [[10, 21], [2, 3], [14, 25]]


@pytest.mark.torch_from(2, 9)
def test_diffusers_switch():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"block_out_channels": (8,), "norm_num_groups": 4, "cross_attention_dim": 8, "attention_head_dim": 2}
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    unet = diffusers.UNet2DConditionModel(layers_per_block=1, **sizes, **blocks).cuda()
    given = torch.randn(2, 4, 4, 4).cuda(), 3, torch.randn(2, 5, 8).cuda()
    mask = torch.tensor([[1, 1, 1, 0, 0], [1] * 5]).cuda()
    want = unet(*given, encoder_attention_mask=mask).sample
    unet.enable_xformers_memory_efficient_attention()
    assert {type(processor).__name__ for processor in unet.attn_processors.values()} == {"XFormersAttnProcessor"}
    torch.testing.assert_close(unet(*given, encoder_attention_mask=mask).sample, want, atol=1e-4, rtol=1e-4)
    assert not diffusers.utils.is_xformers_available()
