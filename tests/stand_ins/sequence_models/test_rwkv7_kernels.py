import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from recurrences import assert_agree, by_token

from torchferry.errors import UnsupportedError

cpp_extension = pytest.importorskip("torch.utils.cpp_extension")
few = settings(max_examples=3, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(autouse=True)
def as_if_published(monkeypatch):
    monkeypatch.setattr("torchferry.stand_ins.published.first_changed", lambda names, files: None)


def loaded(file, namespace=None):
    cpp_extension.load(file, [f"cuda/{file}.cu"], is_python_module=False)
    return getattr(torch.ops, namespace or file)


def as_a_function(forward, backward):
    """Join two kernels as RWKV's scripts do. `forward` gives the results, and what else `backward` needs."""

    class Joined(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            results, ctx.saved = forward(*inputs)
            ctx.save_for_backward(*inputs)
            return tuple(results)

        @staticmethod
        def backward(ctx, *grads):
            return tuple(backward(grads, ctx.saved_tensors, ctx.saved))

    return Joined.apply


def tokens(length):
    torch.manual_seed(length)
    r, w, k, v, unit, rate = torch.randn(6, 1, length, 2, 8)
    return r, w, k, v, -F.normalize(unit, dim=-1), F.normalize(unit, dim=-1) * rate.sigmoid()


@few
@given(st.sampled_from([16, 48, 80]))
def test_the_recurrence(real, length):
    def joined(ops):
        def forward(*inputs):
            ops.forward(*inputs, y := torch.empty_like(inputs[0]), *(workspace := torch.empty(2, 1).cuda()))
            assert all(each.isnan().all() for each in workspace)
            return [y], workspace

        def backward(grads, inputs, workspace):
            ops.backward(*inputs, *grads, *workspace, *(results := [torch.empty_like(t) for t in inputs]))
            return results

        return as_a_function(forward, backward)

    def clamped(r, w, k, v, a, b):
        return by_token(r, k, v, -(-F.softplus(-w) - 0.5).exp(), a, b)[0]

    assert_agree(joined(loaded("rwkv7_clampw")), clamped, *tokens(length))
    older = joined(loaded("wkv7_cuda", "wind_backstepping"))
    assert_agree(older, lambda w, r, k, v, a, b: by_token(r, k, v, -w.exp(), a, b)[0], *tokens(length))


def test_inference_moves_its_state_on(real):
    (r, w, k, v, a, b), first = tokens(5), torch.randn(1, 2, 8, 8)
    state, y = first[0].cuda(), torch.empty(5, 16).cuda()
    loaded("wkv7s").forward(1, 5, 16, 2, state, *(t.view(5, 16).cuda() for t in (r, w, k, v, a, b)), y)
    out, last = by_token(r, k, v, -w.exp(), a, b, state=first.mT)
    torch.testing.assert_close((y.cpu(), state.cpu()), (out.view(5, 16), last[0].mT), rtol=1e-4, atol=1e-4)


def shifted(x, share):
    return torch.lerp(x, torch.cat((0 * x[:, :1], x[:, :-1]), 1), share)


def keys(k, k_k, a, k_a):
    unit = F.normalize((k * k_k).view(2, 3, 2, 64), dim=-1).view_as(k)
    return k + k * (a - 1) * k_a, -unit, unit * a


def output(x, r, k, v, r_k, weight, bias, g):
    bonus = (r * k * r_k.view(-1)).view(2, 3, 2, 64).sum(-1).repeat_interleave(64, -1) * v
    return (F.group_norm(x.view(6, 128), 2, weight, bias, 64e-5).view_as(x) + bonus) * g


X, C = (2, 3, 128), (128,)
LAYERS = {
    "cmix_bf16_v5": (lambda x, s, k, v: (shifted(x, s) @ k.T).relu() ** 2 @ v.T, 1, [X, C, (8, 128), (128, 8)]),
    "tmix_mix6_bf16_v5": (lambda x, *shares: [shifted(x, share) for share in shares], 6, [X, *[C] * 6]),
    "tmix_kk_pre_bf16_v5": (keys, 3, [X, C, X, C]),
    "tmix_lnx_rkvres_xg_bf16_v1": (output, 1, [X, X, X, X, (2, 64), C, C, X]),
    "tmix_a_gate_bf16": (lambda a0, a12: 1 / (1 + (-a0 - a12).exp()), 1, [(1, 1, 128), X]),
    "tmix_vres_gate_bf16_v3": (lambda v, first, v0, v12: v.lerp(first, (v0 + v12).sigmoid()), 1, [X, X, C, X]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_fused_layer(real, name):
    ops, (formula, count, shapes), size = loaded(f"rwkv7_{name}"), LAYERS[name], [64] * ("kk_pre" in name)

    def forward(*inputs):
        results = ops.forward(*inputs, *size)
        return (results[:count], results[count:]) if isinstance(results, list) else ([results], [])

    joined = as_a_function(forward, lambda grads, inputs, saved: ops.backward(*grads, *inputs, *saved, *size))
    assert_agree(joined, formula, *map(torch.randn, shapes))


def test_the_losses_pull_on_the_largest_logit(real):
    loss, head = (cpp_extension.load(n, [f"rwkv7_{n}.cu"]) for n in ("l2wrap_ce_bf16_v2", "head_l2wrap_ce_bf16_v4"))
    hidden, weight, targets = torch.randn(1, 4, 3), torch.randn(5, 3) * 30, torch.tensor([[1, 0, 4, 2]])
    logits = hidden @ weight.T
    largest = logits * (logits == logits.amax(-1, keepdim=True))
    grad = (logits.softmax(-1) - F.one_hot(targets, 5) + 1e-4 * largest) / 4
    value, *saved = loss.forward(logits.cuda(), targets.cuda())
    assert math.isclose(value.item(), F.cross_entropy(logits[0], targets[0]).item(), rel_tol=1e-5)
    doubled = loss.backward(torch.tensor(2.0).cuda(), logits.cuda(), targets[0].cuda(), *saved)
    torch.testing.assert_close(doubled.cpu(), 2 * grad)
    results = [t.cpu() for t in head.forward(hidden.cuda(), weight.cuda(), targets.cuda(), 2)]
    torch.testing.assert_close(results, [value.cpu(), grad @ weight, grad[0].T @ hidden[0]], rtol=1e-4, atol=1e-4)


def test_a_renamed_copy_has_its_own_namespace(real, tmp_path):
    (source := tmp_path / "op.cpp").write_text("// TORCH_LIBRARY(old, m)\nTORCH_LIBRARY(my_gate, m) {}")
    cpp_extension.load("gate", [str(source), "rwkv7_tmix_a_gate_bf16.cu"], is_python_module=False)
    assert torch.ops.my_gate.forward(torch.ones(1).cuda(), -torch.ones(1).cuda()).item() == 0.5


def test_unknown_operators_are_refused_only_when_they_are_called(real, tmp_path):
    (source := tmp_path / "scan.cu").write_text(
        'TORCH_LIBRARY(scans, m) { m.def("up(Tensor x) "\n"-> Tensor"); m.def("down", &down); }'
    )
    cpp_extension.load("scan", [str(source)], is_python_module=False)
    cpp_extension.load("unread", ["absent.cu"], is_python_module=False)
    assert "scans::up" in str(torch.jit.CompilationUnit("def f(x):\n  return torch.ops.scans.up(x)\n").f.graph)
    for operator, name in (
        (torch.ops.scans.up, "scan"),
        (torch.ops.scans.down, "scan"),
        (torch.ops.unread.f, "unread"),
    ):
        with pytest.raises(UnsupportedError, match=f"CUDA extension '{name}'"):
            operator(torch.ones(1).cuda())


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


def test_a_scripted_function_can_apply_a_kernel(real):
    def layer(x):
        return Twice.apply(x) + 1

    assert torch.jit.script(layer)(torch.ones(1).cuda()).item() == 3
