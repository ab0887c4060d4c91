"""The attention functions of flash_attn and flash_attn_interface, against a plain masked softmax."""

import itertools
import math

import plain_attention as plain
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from torchferry.errors import UnsupportedError
from torchferry.stand_ins.attention import dense, packed

quick = settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
HEADS = st.sampled_from([(1, 1), (2, 2), (4, 2), (3, 1)])
TYPES = st.sampled_from(
    [torch.float32, torch.float32, torch.float16, torch.bfloat16][: 2 if torch.__version__ < "2.3" else 4]
)
COMMON = st.fixed_dictionaries(
    {
        "causal": st.booleans(),
        "window_size": plain.WINDOWS,
        "softcap": st.sampled_from([0.0, 0.0, 1.5]),
        "softmax_scale": st.sampled_from([None, 0.7]),
    }
)
SLOPES = st.sampled_from(["none", "none", "shared", "own"])
LENGTHS = st.lists(st.tuples(*[st.sampled_from([0, 1, 3, 3, 3, 8])] * 2), min_size=1, max_size=5)


@pytest.fixture(params=["whole", "in blocks"])
def gpu(request, real, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr(dense, "_FEWEST_ROWS", 3)
        for module, name in [
            (dense, "_SCORES_IN_A_BLOCK"),
            (dense, "_MOST_KEPT_SCORES"),
            (packed, "_MOST_KEPT_SCORES"),
        ]:
            monkeypatch.setattr(module, name, 0)


def slopes_for(kind, batch, heads):
    """For each sequence, and as the argument."""
    own = torch.linspace(0.1, 0.9, batch * heads).view(batch, heads)
    return {"none": ([None] * batch, None), "shared": ([own[0]] * batch, own[0].cuda()), "own": (own, own.cuda())}[kind]


def expected(options, slopes, qs, ks, vs, **mask):
    def one(q, k, v, slope):
        allowed = plain.allowed(len(q), len(k), options["causal"], options["window_size"], **mask)
        return plain.attention(
            q, k, v, allowed, scale=options["softmax_scale"], softcap=options["softcap"], slopes=slope
        )

    return [one(*sequence) for sequence in zip(qs, ks, vs, slopes, strict=True)]


def starts(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).cuda()


@quick
@given(COMMON, HEADS, st.integers(1, 9), st.integers(1, 9), SLOPES, TYPES, st.booleans())
def test_the_plain_and_packed_functions(gpu, options, heads, queries, keys, kind, dtype, is_packed):
    import flash_attn

    slopes, argument = slopes_for(kind, 2, heads[0])

    def stand_in(q, k, v):
        if is_packed and q.shape == k.shape:
            return flash_attn.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), alibi_slopes=argument, **options)
        if is_packed:
            return flash_attn.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), alibi_slopes=argument, **options)
        out = flash_attn.flash_attn_func(q, k, v, alibi_slopes=argument, **options)
        assert out.is_contiguous()
        return out

    shapes = (2, queries, heads[0], 4), *[(2, keys, heads[1], 4)] * 2
    plain.assert_same_with_gradients(
        stand_in, lambda *qkv: torch.stack(expected(options, slopes, *qkv)), *shapes, dtype=dtype
    )


@quick
@given(COMMON, HEADS, LENGTHS, SLOPES, st.booleans())
def test_the_variable_length_functions(gpu, options, heads, lengths, kind, is_packed):
    import flash_attn

    (of_q, of_k), (slopes, argument) = zip(*lengths, strict=True), slopes_for(kind, len(lengths), heads[0])
    bounds, given = (starts(of_q), starts(of_k), 8, 8), {"alibi_slopes": argument, **options}

    def stand_in(q, k, v):
        if is_packed and q.shape == k.shape and of_q == of_k:
            return flash_attn.flash_attn_varlen_qkvpacked_func(torch.stack([q, k, v], 1), bounds[0], 8, **given)
        if is_packed:
            return flash_attn.flash_attn_varlen_kvpacked_func(q, torch.stack([k, v], 1), *bounds, **given)
        return flash_attn.flash_attn_varlen_func(q, k, v, *bounds, **given)

    def reference(q, k, v):
        return torch.cat(expected(options, slopes, q.split(of_q), k.split(of_k), v.split(of_k)))

    plain.assert_same_with_gradients(stand_in, reference, (sum(of_q), heads[0], 4), *[(sum(of_k), heads[1], 4)] * 2)


@quick
@given(COMMON, HEADS, st.integers(1, 9), st.integers(1, 9), st.sampled_from([0, 2, 4]), st.sampled_from([4, 6]))
def test_version_3_with_chunks_wider_values_and_unused_tokens(gpu, options, heads, queries, keys, chunk, width):
    from flash_attn_interface import flash_attn_func, flash_attn_varlen_func

    def reference(*qkv):
        return torch.stack(expected(options, [None] * 2, *qkv, chunk=chunk))

    def with_unused_tokens(*qkv):
        q, k, v = (torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 2), value=9).flatten(0, 1) for x in qkv)
        used = [torch.tensor([length] * 2).cuda() for length in (queries, keys)]
        bounds = starts([queries + 2] * 2), starts([keys + 2] * 2), 11, 11
        out = flash_attn_varlen_func(q, k, v, *bounds, *used, attention_chunk=chunk, **options)
        return out.unflatten(0, (2, queries + 2))[:, :queries]

    shapes = (2, queries, heads[0], 4), (2, keys, heads[1], 4), (2, keys, heads[1], width)
    for stand_in in (lambda *qkv: flash_attn_func(*qkv, attention_chunk=chunk, **options), with_unused_tokens):
        plain.assert_same_with_gradients(stand_in, reference, *shapes)


def test_version_1_aligns_its_causal_mask_top_left(gpu):
    from flash_attn.flash_attn_interface import flash_attn_unpadded_kvpacked_func

    plain.assert_same_with_gradients(
        lambda q, kv: flash_attn_unpadded_kvpacked_func(q, kv, starts([2]), starts([5]), 2, 5, 0.0, causal=True),
        lambda q, kv: plain.attention(q, *kv.unbind(1), plain.allowed(2, 5, causal=True, top_left=True)),
        (2, 2, 4),
        (5, 2, 2, 4),
    )


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.torch_from(2, 9))])
def test_code_for_version_3s_early_pair_does_not_split_the_batch(gpu, compiled):
    from flash_attn_interface import flash_attn_func

    def block(x):
        first, _ = flash_attn_func(x, x, x)
        second, *_ = flash_attn_func(x, x, x, causal=False)
        return first, second, flash_attn_func(x, x, x)[0], flash_attn_func(x[:1], x[:1], x[:1])[0]

    x = torch.randn(2, 6, 2, 8).cuda()
    *outs, alone = (torch.compile(block, backend="eager", fullgraph=True) if compiled else block)(x)
    torch.testing.assert_close([*outs, alone], [want := flash_attn_func(x, x, x), want, want, want[0]])


def test_the_log_sum_exp(gpu):
    import flash_attn
    import flash_attn_interface

    q, k = torch.randn(1, 7, 2, 4), torch.randn(1, 5, 1, 4)
    want = torch.stack(list(plain.scores_of(q[0], k[0], plain.allowed(7, 5, causal=True)))).logsumexp(-1)
    q, k = q.cuda(), k.cuda()
    _, early = flash_attn_interface.flash_attn_func(q, k, k, causal=True)
    torch.testing.assert_close(early.cpu()[0], want)
    want[:, :2] = math.inf
    torch.testing.assert_close(
        flash_attn.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)[1].cpu()[0], want
    )
    bounds = starts([7]), starts([5]), 7, 5
    got = flash_attn.flash_attn_varlen_func(q[0], k[0], k[0], *bounds, causal=True, return_attn_probs=True)[1]
    torch.testing.assert_close(got.cpu(), want)


@pytest.mark.parametrize("options", [{}, {"causal": True, "window_size": (9, 0)}, {"softcap": 5.0}])
def test_dropout_drops_weights_and_the_backward_pass_drops_the_same(gpu, options):
    from flash_attn import flash_attn_func

    q, v = torch.randn(1, 32, 1, 32).cuda(), torch.eye(32).view(1, 32, 1, 32).cuda().requires_grad_()
    whole, dropped = (flash_attn_func(q / 4, q / 4, v, p, **options)[0, :, 0] for p in (0.0, 0.25))
    kept = dropped != 0
    assert 0.65 < kept.sum() / (whole != 0).sum() < 0.85
    torch.testing.assert_close(dropped, whole * kept / 0.75)
    torch.testing.assert_close(torch.autograd.grad(dropped[:, 0].sum(), v)[0][0, :, 0, 0], dropped.sum(0))


@quick
@given(COMMON, HEADS, st.integers(1, 3), st.sampled_from(["rows", "pages", "left padding"]), st.booleans(), SLOPES)
def test_the_cache(real, options, heads, new, layout, is_rotary, kind):
    from flash_attn import flash_attn_with_kvcache

    def turned(x, at, step):
        angle = angles[at + step * torch.arange(len(x))][:, None]
        pairs = torch.view_as_complex(x.unflatten(-1, (2, 2))) * torch.polar(torch.ones_like(angle), angle)
        return torch.view_as_real(pairs).flatten(-2) if is_rotary else x

    lengths, first, rows = [2, 5], [1, 3] if layout == "left padding" else [0, 0], [2, 0]
    q, (k, v), angles = torch.randn(2, new, heads[0], 4), torch.randn(2, 2, new, heads[1], 4), torch.randn(8, 2)
    want, (slopes, argument) = torch.randn(2, 3, 8, heads[1], 4), slopes_for(kind, 2, heads[0])
    caches = want.cuda()
    given = {"cache_batch_idx": torch.tensor(rows).cuda(), "cache_leftpad": torch.tensor(first).cuda()}
    given = {"block_table": torch.tensor([[4, 5], [0, 1]]).cuda()} if layout == "pages" else given
    given |= {"rotary_cos": angles.cos().cuda(), "rotary_sin": angles.sin().cuda()} if is_rotary else {}
    held = caches.view(2, 6, 4, heads[1], 4) if layout == "pages" else caches
    given |= {"cache_seqlens": torch.tensor(lengths).cuda(), "alibi_slopes": argument, **options}
    out = flash_attn_with_kvcache(q.cuda(), *held, k.cuda(), v.cuda(), **given)
    for n, (row, at) in enumerate(zip(rows, lengths, strict=True)):
        want[0, row, at : at + new], want[1, row, at : at + new] = turned(k[n], at, 1), v[n]
        query = turned(q[n], at, int(options["causal"] or options["window_size"] != (-1, -1)))
        keys, values = want[:, row, first[n] : at + new].double()
        (reference,) = expected(options, [slopes[n]], [query.double()], [keys], [values])
        torch.testing.assert_close(out[n].cpu(), reference.float(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(caches.cpu(), want)


@pytest.mark.torch_from(2, 5)
def test_autocast_does_not_change_the_type(real):
    from flash_attn import flash_attn_func

    q = torch.randn(1, 4, 2, 8).cuda().half()
    with torch.autocast("cuda", torch.bfloat16):
        inside, mixed = flash_attn_func(q, q, q), flash_attn_func(q, q.float(), q)
    assert torch.equal(inside, flash_attn_func(q, q, q))
    torch.testing.assert_close(mixed, inside, atol=0.01, rtol=0.01)


@pytest.mark.torch_from(2, 9)
def test_they_compile_into_one_graph(real):
    from flash_attn import flash_attn_func, flash_attn_varlen_func

    def both(q, bounds):
        plain = flash_attn_func(q[None], q[None], q[None], causal=True, window_size=(2, 0))[0]
        return plain + flash_attn_varlen_func(q, q, q, bounds, bounds, 6, 6, causal=True)

    compiled, q = torch.compile(both, fullgraph=True, backend="aot_eager"), torch.randn(8, 2, 4).cuda().requires_grad_()
    for bounds in (starts([3, 5]), starts([6, 2])):
        got, want = compiled(q, bounds), both(q, bounds)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), q) for out in (got, want)))


@pytest.mark.torch_from(2, 3)
@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.1}, {"softcap": 9.0}, {"window_size": (700, 0)}])
def test_what_is_kept_for_the_backward_pass_grows_only_with_the_tokens(real, options):
    from flash_attn import flash_attn_varlen_func

    q, kept = torch.randn(1600, 1, 8).cuda().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        flash_attn_varlen_func(q, q, q, starts([1600]), starts([1600]), 1600, 1600, causal=True, **options)
    assert 0 < sum(kept) < 10 * q.numel()


def test_what_cannot_be_honoured_is_named(real):
    import flash_attn
    import flash_attn_interface

    q, long = torch.randn(1, 4, 2, 8).cuda(), torch.randn(200, 1, 8).cuda()
    with pytest.raises(UnsupportedError, match="return_attn_probs with dropout"):
        flash_attn.flash_attn_func(q, q, q, 0.1, return_attn_probs=True)
    with pytest.raises(UnsupportedError, match="q_descale"):
        flash_attn_interface.flash_attn_func(q, q, q, q_descale=q)
    with pytest.raises(UnsupportedError, match="cu_seqlens_q"):
        flash_attn_interface.flash_attn_with_kvcache(q, q, q, cu_seqlens_q=starts([4]))
    with pytest.raises(ValueError, match="max_seqlen is 100, but a sequence has 200"):
        flash_attn.flash_attn_varlen_func(long, long, long, starts([200]), starts([200]), 100, 100)
    with pytest.raises(RuntimeError, match="end within the 4 tokens"):
        flash_attn.flash_attn_varlen_func(q[0], q[0], q[0], starts([5]), starts([5]), 5, 5)
    with pytest.raises(RuntimeError, match="room for 4 tokens"):
        flash_attn.flash_attn_with_kvcache(q, q, q, q, q, cache_seqlens=1)
