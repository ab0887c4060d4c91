"""flex_attention against a plain masked softmax, forward and backward."""

import json
import math
import random

import pytest
import torch

import torchferry as ferry

flex = pytest.importorskip("torch.nn.attention.flex_attention")
pytestmark = [pytest.mark.torch_from(2, 9), pytest.mark.filterwarnings("ignore:.*(return_lse|_compile flag)")]


def causal(b, h, i, j):
    return i >= j


def plain_attention(query, key, value, allowed, change=lambda scores: scores, scale=None):
    """The output and the scores, in float64 on the host."""
    query, key, value = (x.cpu().double() for x in (query, key, value))
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = change(query @ key.mT * (scale or query.shape[-1] ** -0.5))
    weights = scores.exp() * allowed
    total = weights.sum(-1, keepdim=True)
    return weights / torch.where(total > 0, total, 1) @ value, scores.masked_fill(~allowed, -math.inf)


def leaves(*shapes):
    return [torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes]


def assert_same_with_gradients(got, want, inputs):
    got, weights = got.cpu().double(), torch.randn_like(want)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad((x * weights).sum(), inputs, retain_graph=True) for x in (got, want)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_masks_and_options(real, seed):
    choose = random.Random(seed).choice
    batch, shared_heads, groups = choose([1, 3]), choose([1, 2]), choose([1, 2])
    heads, rows, columns, scale = shared_heads * groups, choose([1, 7, 20]), choose([5, 16, 23]), choose([None, 0.3])
    shared = choose([1, batch]), shared_heads, columns
    inputs = query, key, value = leaves((batch, heads, rows, 8), (*shared, 8), (*shared, choose([4, 8])))
    allowed = torch.rand(batch, heads, rows, columns) < choose([0.1, 0.7])  # some rows are empty
    table, (bias, slopes) = allowed.cuda(), leaves((heads, rows + columns), (heads,))
    mask = flex.create_block_mask(
        lambda b, h, i, j: table[b][h, i, j], batch, heads, rows, columns, BLOCK_SIZE=choose([2, (4, 8), 128])
    )
    score_mod, change = None, lambda scores: scores
    if choose([True, False]):
        inputs = [*inputs, bias, slopes]
        distance = torch.arange(rows)[:, None] - torch.arange(columns)

        def score_mod(score, b, h, i, j):
            return score.tanh() * slopes[h] + bias[h, i - j]

        def change(scores):
            return scores.tanh() * slopes.cpu()[:, None, None] + bias.cpu()[:, distance]

    want, scores = plain_attention(query, key, value, allowed, change, scale)
    arguments = query, key, value, score_mod, mask, scale, groups > 1
    assert_same_with_gradients(flex.flex_attention(*arguments, kernel_options={"BLOCK_M": 16}), want, inputs)
    out, aux = flex.flex_attention(*arguments, return_aux=flex.AuxRequest(lse=True, max_scores=True))
    assert_same_with_gradients(out, want, inputs)
    torch.testing.assert_close(aux.max_scores.cpu(), scores.amax(-1).float())
    torch.testing.assert_close(aux.lse.cpu(), scores.logsumexp(-1).float())
    filled = allowed.any(-1)
    assert_same_with_gradients(aux.lse.cpu()[filled], scores[filled].logsumexp(-1), inputs[:2])


def test_blocks_that_are_not_listed_are_skipped_and_full_ones_are_not_masked(real):
    def listing(*rows):
        return torch.tensor([[rows]], dtype=torch.int32, device="cuda")

    partial = listing(1, 1, 1), listing([0, 1, 2], [1, 0, 2], [2, 0, 1])
    full = listing(1, 0, 1), listing([2, 0, 1], [0, 1, 2], [1, 0, 2])
    mask = flex.BlockMask.from_kv_blocks(*partial, *full, BLOCK_SIZE=4, mask_mod=causal)
    allowed = torch.block_diag(*[torch.ones(4, 4).tril()] * 3).bool()
    allowed[:4, 8:] = allowed[8:, 4:8] = True
    inputs = leaves(*[(2, 2, 12, 8)] * 3)
    got = flex.flex_attention(*inputs, block_mask=mask)
    assert_same_with_gradients(got, plain_attention(*inputs, allowed)[0], inputs)


def test_a_score_mod_need_not_be_finite_where_it_is_masked(real):
    inputs, allowed = leaves(*[(1, 1, 6, 8)] * 3), torch.ones(6, 6).tril().bool()
    mask = flex.create_block_mask(causal, None, None, 6, 6)
    got, _ = flex.flex_attention(*inputs, lambda s, b, h, i, j: s * (i - j).sqrt(), mask, return_lse=True)
    roots = (torch.arange(6)[:, None] - torch.arange(6)).clamp(min=0).sqrt()
    assert_same_with_gradients(got, plain_attention(*inputs, allowed, lambda scores: scores * roots)[0], inputs)


@pytest.mark.torch_from(2, 13)  # 2.9 refuses mixed types on any device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_the_inputs_and_keeps_the_scores_in_float32(torchferry_device, dtype):
    with ferry.activate(torchferry_device, precision="keep", quiet=True):
        query, key, value = leaves(*[(1, 2, 9, 16)] * 3)
        with torch.autocast("cuda", dtype):
            got = flex.flex_attention(query, key, value.to(dtype), lambda score, *_: score + 70_000 - 70_000)
        got.sum().backward()
        want, _ = plain_attention(*(x.to(dtype) for x in (query, key, value)), torch.tensor(True))
        assert (got.dtype, query.grad.dtype) == (dtype, torch.float32)
        torch.testing.assert_close(got.cpu().double(), want, atol=0.01, rtol=0.01)


def test_compiling_the_functions_themselves_builds_nothing(real):
    def no_backend(graph, inputs):
        pytest.fail("it was compiled")

    inputs = leaves(*[(1, 2, 10, 8)] * 3)
    mask = flex.create_block_mask(causal, None, None, 10, 10, device="cuda", _compile=True)
    got = torch.compile(flex.flex_attention, backend=no_backend, fullgraph=True)(*inputs, block_mask=mask)
    assert_same_with_gradients(got, plain_attention(*inputs, torch.ones(10, 10).tril().bool())[0], inputs)


@pytest.mark.torch_from(2, 13)  # 2.9 cannot trace its own create_block_mask on a nested function
def test_a_whole_graph_with_its_mask_and_a_learned_bias_compiles(real):
    *inputs, bias = leaves(*[(1, 2, 10, 8)] * 3, (2, 10))
    documents = torch.tensor([0] * 4 + [1] * 6, device="cuda")

    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(query, key, value):
        def same_document(b, h, i, j):
            return (documents[i] == documents[j]) & (i // 16 == 0)

        mask = flex.create_block_mask(flex.and_masks(causal, same_document), None, None, 10, 10, device="cuda")
        return flex.flex_attention(query, key, value, lambda score, b, h, i, j: score + bias[h, j], mask)

    allowed = torch.block_diag(torch.ones(4, 4), torch.ones(6, 6)).tril().bool()
    want, _ = plain_attention(*inputs, allowed, lambda scores: scores + bias.cpu()[:, None])
    assert_same_with_gradients(layer(*inputs), want, [*inputs, bias])


@pytest.mark.torch_from(2, 13)  # 2.9 does not refuse a backward on the CPU
@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is not redirected where it works")
def test_a_name_that_was_imported_earlier_follows_and_undo_restores_it():
    attention, x = flex.flex_attention, torch.ones(1, 1, 2, 4, requires_grad=True)
    with ferry.activate("cpu", quiet=True):
        assert attention(x, x, x).sum() == 8
    with pytest.raises(NotImplementedError, match="backward on CPU"):
        attention(x, x, x)


@pytest.mark.simulator
def test_check_reports_what_a_mac_refuses(shell):
    script = shell.write(
        """
        import torch
        from torch.nn.attention.flex_attention import flex_attention
        x = torch.ones(1, 1, 2, 16, device="mps")
        flex_attention(x, x, x)
        with torch.autocast("mps"):
            flex_attention(x, x, x)
        flex_attention(x.requires_grad_(), x, x)
        """
    )
    found = json.loads(shell.ferry("check", "--format", "json", script, status=1).stdout)["findings"]
    assert [(finding["rule"], finding["line"]) for finding in found] == [("flex-attention", 6), ("flex-attention", 7)]
    assert "does not support backward on MPS" in found[1]["problem"]
