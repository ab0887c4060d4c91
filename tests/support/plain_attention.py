"""The reference for every attention stand-in: a masked softmax in float64, one head at a time."""

import math

import torch
from hypothesis import strategies as st

WINDOWS = st.tuples(*[st.sampled_from([-1, -1, 0, 1, 3, 50])] * 2)


def allowed(queries, keys, causal=False, window=(-1, -1), top_left=False, chunk=0):
    def sees(query, key):
        at = query if top_left else query + keys - queries
        is_near = (window[0] < 0 or key >= at - window[0]) and (causal or window[1] < 0 or key <= at + window[1])
        return is_near and not (causal and key > at) and (not chunk or key // chunk == at // chunk)

    return torch.tensor([sees(i, j) for i in range(queries) for j in range(keys)]).bool().view(queries, keys)


def scores_of(q, k, mask, scale=None, softcap=0, slopes=None, bias=None):
    """One sequence, of shape (length, heads, width). The result is (heads, queries, keys)."""
    queries, heads, width = q.shape
    distance = (torch.arange(queries)[:, None] + len(k) - queries - torch.arange(len(k))).abs()
    for head in range(heads):
        scores = q[:, head] @ k[:, head // (heads // k.shape[1])].T * (scale or width**-0.5)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores = scores - (0 if slopes is None else slopes[head] * distance) + (0 if bias is None else bias[head])
        yield scores.masked_fill(~mask, -math.inf)


def attention(q, k, v, mask, **options):
    weights = [scores.exp() for scores in scores_of(q, k, mask, **options)]
    values = [v[:, head // (len(weights) // v.shape[1])] for head in range(len(weights))]
    return torch.stack(
        [w @ x / w.sum(-1, keepdim=True).clamp(min=1e-100) for w, x in zip(weights, values, strict=True)], 1
    )


def assert_same_with_gradients(stand_in, reference, *shapes, dtype=torch.float32):
    """Both are called on the same random tensors: the stand-in on the pretended GPU, the reference in float64."""
    torch.manual_seed(0)
    given = [torch.randn(shape).to(dtype) for shape in shapes]
    exact, moved = [x.double().requires_grad_() for x in given], [x.cuda().requires_grad_() for x in given]
    got, want = stand_in(*moved), reference(*exact)
    assert got.dtype == dtype
    weights = torch.randn(want.shape).to(dtype)
    gradients = torch.autograd.grad(got, moved, weights.cuda()), torch.autograd.grad(want, exact, weights.double())
    tolerance = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}[dtype]
    for ours, plain in [(got, want), *zip(*gradients, strict=True)]:
        torch.testing.assert_close(ours.detach().cpu().double(), plain.detach(), atol=tolerance, rtol=tolerance)
