"""mamba_ssm and causal_conv1d, against their recurrences token by token and against transformers' models."""

import random

import pytest
import torch
import torch.nn.functional as F
from plain_attention import assert_same_with_gradients

from torchferry.errors import UnsupportedError
from torchferry.stand_ins.mamba import selective_scan

pytestmark = pytest.mark.usefixtures("real")


def plain_convolution(x, weight, bias, before=None, owners=None):
    width, length = weight.shape[1], x.shape[2]
    x = F.pad(x, (width - 1, 0)) if before is None else torch.cat((before, x), 2)
    out = bias[:, None]
    for back in range(width):
        term = x[..., width - 1 - back :][..., :length] * weight[:, width - 1 - back, None]
        out = out + (term if owners is None else term * (owners == F.pad(owners, (back, 0))[:, :length])[:, None])
    return out


def plain_scan(x, steps, A, B, C, state=0, restarts=None):
    """Each of x, steps, B and C is (batch, length, channels[, states]). Returns the outputs and the last state."""
    outputs = []
    for t in range(x.shape[1]):
        kept = 1 if restarts is None else ~restarts[:, t, None, None]
        state = state * kept * (steps[:, t, :, None] * A).exp() + (steps * x)[:, t, :, None] * B[:, t]
        outputs.append((state * C[:, t]).sum(-1))
    return torch.stack(outputs, 1), state


def joined(*tensors):
    return torch.cat([each.flatten() for each in tensors])


@pytest.mark.parametrize("seed", range(9))
def test_convolution(seed):
    from causal_conv1d import causal_conv1d_fn

    choose = random.Random(seed).choice
    width, length, owners = choose([2, 3, 4]), choose([1, 2, 9]), None
    shapes = [(2, 3, length), (3, width), (3,), *[(2, 3, width - 1)] * (seed % 3 == 1)]
    if seed % 3 == 2:
        owners = (torch.rand(2, length) < 0.4).cumsum(1).int()
    assert_same_with_gradients(
        lambda x, w, b, *before: causal_conv1d_fn(
            x, w, b, owners if owners is None else owners.cuda(), *before, activation="silu"
        ),
        lambda *given: F.silu(plain_convolution(*given, owners=owners)),
        *shapes,
    )


@pytest.mark.parametrize("is_a_ring", [False, True])
def test_convolution_a_token_at_a_time(is_a_ring):
    from causal_conv1d import causal_conv1d_update

    x, weight, bias = torch.randn(2, 3, 9), torch.randn(3, 4), torch.randn(3)
    state, outputs = torch.zeros(2, 3, 5).cuda(), []
    for t in range(9):
        seen = torch.full((2,), t).int().cuda() if is_a_ring else None
        outputs.append(causal_conv1d_update(x[..., t].cuda(), state, weight.cuda(), bias.cuda(), cache_seqlens=seen))
    torch.testing.assert_close(torch.stack(outputs, 2).cpu(), plain_convolution(x, weight, bias))


@pytest.mark.parametrize("seed", range(12))
def test_selective_scan(seed, monkeypatch):
    from mamba_ssm import selective_scan_fn

    monkeypatch.setattr(selective_scan, "_STATES_AT_ONCE", 1)  # so that these lengths span several chunks
    choose = random.Random(seed).choice
    length = choose([1, 7, 37, 70])
    forms = [(4, 3), (2, 3, length), (2, 2, 3, length)]  # the same for every token, by token, and by group too

    def by_channel(each):
        if each.dim() == 2:
            return each.expand(2, length, 4, 3)
        each = each if each.dim() == 4 else each[:, None]
        return each.repeat_interleave(4 // each.shape[1], 1).permute(0, 3, 1, 2)

    def plain(u, delta, A, B, C, D, z, bias):
        y, last = plain_scan(u.mT, F.softplus(delta.mT + bias), -A.exp(), by_channel(B), by_channel(C))
        return joined((y.mT + u * D[:, None]) * F.silu(z), last.detach())

    assert_same_with_gradients(
        lambda u, delta, A, *rest: joined(*selective_scan_fn(u, delta, -A.exp(), *rest, True, True)),
        plain,
        *[(2, 4, length)] * 2,
        (4, 3),
        choose(forms),
        choose(forms),
        (4,),
        (2, 4, length),
        (4,),
    )


@pytest.mark.parametrize("seed", range(8))
def test_chunk_scan(seed):
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    choose = random.Random(seed).choice
    length, groups = choose([1, 9, 64, 135]), choose([1, 2])
    owners = F.pad((torch.rand(2, length - 1) < 0.1 * (seed % 2)).cumsum(1), (1, 0)).int()

    def ours(x, dt, A, B, C, D, z, bias, start):
        options = {"dt_softplus": True, "dt_limit": (0.1, 1.5), "return_final_states": True}
        return joined(
            *mamba_chunk_scan_combined(x, dt, -A.exp(), B, C, 256, D, z, bias, start, owners.cuda(), **options)
        )

    def plain(x, dt, A, B, C, D, z, bias, start):
        steps = F.softplus(dt + bias).clamp(0.1, 1.5).repeat_interleave(2, 2)
        B, C = (each.repeat_interleave(8 // groups, 2) for each in (B, C))
        restarts = F.pad(owners.diff() != 0, (1, 0))
        y, last = plain_scan(
            x.flatten(2), steps, -A.exp().repeat_interleave(2)[:, None], B, C, start.flatten(1, 2), restarts
        )
        return joined((y.view_as(x) + x * D[:, None]) * F.silu(z), last)

    x, shared = (2, length, 4, 2), (2, length, groups, 3)
    assert_same_with_gradients(ours, plain, x, x[:3], (4,), shared, shared, (4,), x, (4,), (2, 4, 2, 3))


@pytest.mark.parametrize("norm_before_gate", [False, True])
def test_gated_norm(norm_before_gate):
    from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn

    def plain(x, weight, z):
        groups = (x if norm_before_gate else x * F.silu(z)).unflatten(-1, (2, 4))
        out = (groups / (groups.square().mean(-1, keepdim=True) + 1e-5).sqrt()).flatten(-2) * weight
        return out * F.silu(z) if norm_before_gate else out

    assert_same_with_gradients(
        lambda x, weight, z: rmsnorm_fn(x, weight, None, z, 1e-5, 4, norm_before_gate), plain, (3, 8), (8,), (3, 8)
    )


def test_the_extensions_give_what_autograd_finds():
    import causal_conv1d_cuda
    import selective_scan_cuda
    from causal_conv1d import causal_conv1d_fn
    from mamba_ssm import selective_scan_fn

    shapes = (2, 4, 9), (2, 4, 9), (4, 3), (2, 1, 3, 9), (2, 1, 3, 9), (4,), (2, 4, 9), (4,)
    given = [(-torch.rand(shape)).cuda().requires_grad_() for shape in shapes]
    of_out = torch.randn(2, 4, 9).cuda()
    want, last = selective_scan_fn(*given, True, True)
    out, saved, gated = selective_scan_cuda.fwd(*given, True)
    torch.testing.assert_close([gated, saved[:, :, -1, 1::2]], [want, last])
    *first, of_z, of_bias = torch.autograd.grad(want, given, of_out)
    found = selective_scan_cuda.bwd(*given, of_out, saved, out, None, True, False)
    torch.testing.assert_close(found, [*first, of_bias, of_z])

    given = given[0], given[2], given[5]
    want = causal_conv1d_fn(*given, activation="silu")
    for rest, later in [((), (None,)), ((None,), (None, None)), ((None,) * 3, (None,) * 4 + (False,))]:
        torch.testing.assert_close(causal_conv1d_cuda.causal_conv1d_fwd(*given, *rest, True), want)
        found = causal_conv1d_cuda.causal_conv1d_bwd(*given, of_out, *later, True)
        torch.testing.assert_close(found[:3], list(torch.autograd.grad(want, given, of_out, retain_graph=True)))
    with pytest.raises(UnsupportedError, match="This release's form of the call"):
        causal_conv1d_cuda.causal_conv1d_fwd(*given, *[None] * 9)


@pytest.mark.parametrize("seed", range(8))
def test_vmambas_extensions(seed):
    import selective_scan_cuda_core
    import selective_scan_cuda_oflex

    choose = random.Random(seed).choice
    extension, options = [(selective_scan_cuda_core, ()), (selective_scan_cuda_oflex, (False,))][seed % 2]
    length, states, sharing = choose([1, 7, 37]), choose([1, 3]), choose([1, 2]) if options else 1

    class Scan(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            out, saved = extension.fwd(*inputs, True, 1, *options)
            ctx.save_for_backward(*inputs, saved)
            return out

        @staticmethod
        def backward(ctx, of_out):
            *inputs, saved = ctx.saved_tensors
            return tuple(extension.bwd(*inputs, of_out, saved, True, 1))

    def plain(u, delta, A, B, C, D, bias):
        B, C = (each.repeat_interleave(2, 1).permute(0, 3, 1, 2) for each in (B, C))
        steps = F.softplus(delta.mT + bias)[..., torch.arange(4) // sharing]
        return plain_scan(u.mT, steps, -A.exp(), B, C)[0].mT + u * D[:, None]

    shapes = (2, 4, length), (2, 4 // sharing, length), (4, states), *[(2, 2, states, length)] * 2
    assert_same_with_gradients(
        lambda u, delta, A, *rest: Scan.apply(u, delta, -A.exp(), *rest), plain, *shapes, (4,), (4 // sharing,)
    )


def test_vmambas_scan_can_give_float32_for_float16():
    import selective_scan_cuda_oflex as oflex

    u, A, B = torch.full((1, 1, 2), 300.0).half().cuda(), torch.zeros(1, 1).cuda(), torch.ones(1, 1, 1, 2).half().cuda()
    inputs = u, u, A, B, B, None, None
    out, saved = oflex.fwd(*inputs, False, 1, True)
    assert out.tolist() == [[[9e4, 18e4]]] and oflex.fwd(*inputs, False, 1, False)[0].dtype == torch.float16
    found = oflex.bwd(*inputs, torch.ones_like(out), saved, False, 1)
    assert found[0].tolist() == [[[600, 300]]] and found[0].dtype == torch.float16 and found[5:] == [None, None]


@pytest.mark.parametrize("rest", [(None, None, True, 1), (None, None, None, True, 1)])
def test_a_scan_that_takes_other_arguments_is_refused(rest):
    import selective_scan_cuda

    x = torch.ones(1, 1, 1).cuda()
    with pytest.raises(UnsupportedError, match="This form of the call"):
        selective_scan_cuda.fwd(x, x, x[0], x, x, *rest)


def language_model(layer):
    from mamba_ssm import MambaLMHeadModel
    from mamba_ssm.models.config_mamba import MambaConfig

    options = {"layer": layer, "d_state": 4, **({"headdim": 8} if layer == "Mamba2" else {})}
    model = MambaLMHeadModel(MambaConfig(d_model=16, n_layer=2, vocab_size=32, ssm_cfg=options), device="cuda")
    with torch.no_grad():  # or the scan would hardly matter
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("layer", ["Mamba1", "Mamba2"])
def test_weights_mean_the_same_in_transformers(layer):
    transformers = pytest.importorskip("transformers", minversion="4.50")
    model, tokens = language_model(layer), torch.randint(32, (2, 21)).cuda()
    sizes = {"vocab_size": 32, "hidden_size": 16, "state_size": 4, "num_hidden_layers": 2, "tie_word_embeddings": True}
    if layer == "Mamba1":
        peer = transformers.MambaForCausalLM(transformers.MambaConfig(**sizes))
    else:
        peer = transformers.Mamba2ForCausalLM(transformers.Mamba2Config(**sizes, num_heads=4, head_dim=8, n_groups=1))
    peer.cuda().load_state_dict({k.replace("embedding.", "embeddings."): v for k, v in model.state_dict().items()})
    got, want = model(tokens).logits, peer(tokens, use_cache=False).logits
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    gradients = []
    for each, logits in ((model, got), (peer, want)):
        F.cross_entropy(logits.mT, tokens).backward()
        gradients.append({name: parameter.grad for name, parameter in each.backbone.layers.named_parameters()})
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("layer", ["Mamba1", "Mamba2"])
@pytest.mark.parametrize("prompt", [1, 6])
def test_decoding_gives_the_logits_of_a_whole_pass(layer, prompt):
    model = language_model(layer)
    out = model.generate(torch.randint(32, (2, prompt)).cuda(), 12, return_dict_in_generate=True, output_scores=True)
    want = model(out.sequences.clone()).logits[:, prompt - 1 : -1]
    torch.testing.assert_close(torch.stack(out.scores, 1), want, atol=1e-4, rtol=1e-4)
    assert torch.equal(out.sequences[:, prompt:], want.argmax(-1))


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", ["Mamba1", "Mamba2"])
def test_a_layer_can_be_traced_as_fvcore_does_to_count_flops(layer):
    mixer, x = language_model(layer).backbone.layers[0].mixer, torch.randn(2, 9, 16).cuda()
    torch.testing.assert_close(torch.jit._get_trace_graph(mixer, (x,))[1], mixer(x))


def test_initial_values():
    from mamba_ssm import Mamba, Mamba2

    first, second = Mamba(64, d_state=3), Mamba2(64, headdim=2)
    torch.testing.assert_close(first.A_log.exp(), torch.tensor([1.0, 2, 3]).expand(128, 3))
    assert first.dt_proj.weight.shape == (128, 4) and 0.45 < first.dt_proj.weight.abs().max() <= 0.5
    assert 1 <= second.A_log.exp().min() < 3 and 14 < second.A_log.exp().max() <= 16
    for layer, steps in ((first, F.softplus(first.dt_proj.bias)), (second, F.softplus(second.dt_bias))):
        assert 0.00099 < steps.min() < 0.002 and 0.05 < steps.max() < 0.101
        assert layer.D.eq(1).all() and layer.A_log._no_weight_decay


ACCEPTED = ("--device", "cpu", "--stand-in", "mamba_ssm")


def test_a_projects_own_copy_keeps_its_code_and_gets_the_kernels(shell):
    shell.write("", "mamba_ssm/__init__.py")
    kernels = """
        def rmsnorm_fn(x, weight, bias, z=None):
            raise RuntimeError("a Triton kernel")

        def changed(x):
            return 2 * rmsnorm_fn(x, x.new_ones(2), None)
    """
    shell.write(kernels, "mamba_ssm/ops/triton/layernorm_gated.py")
    script = """
        import torch
        from mamba_ssm.ops.triton.layernorm_gated import changed
        print(changed(torch.full((2,), 3.0).cuda()).round().tolist())
    """
    assert shell.run(script, *ACCEPTED).stdout == "[2.0, 2.0]\n"


def test_the_guarded_imports_of_a_copy_get_the_kernels_and_the_scripts_do_not(shell):
    shell.write("", "mamba_ssm/__init__.py")
    interface = """
        try:
            from causal_conv1d import causal_conv1d_fn
            from causal_conv1d.cpp_functions import causal_conv1d_fwd_function
            import causal_conv1d_cuda, selective_scan_cuda, triton
        except ImportError:
            causal_conv1d_fn, causal_conv1d_cuda = None
    """
    shell.write(interface, "mamba_ssm/ops/selective_scan_interface.py")
    script = """
        import torch
        from mamba_ssm.ops import selective_scan_interface as copy
        x = torch.ones(1, 1, 3).cuda()
        for forward in (copy.causal_conv1d_cuda.causal_conv1d_fwd, copy.causal_conv1d_fwd_function):
            print(forward(x, x[0], None, None, None, None, False).flatten().tolist())
        try:
            import causal_conv1d
        except ImportError:
            print("absent")
    """
    assert shell.run(script).stdout == "[1.0, 2.0, 3.0]\n" * 2 + "absent\n"


def test_a_copys_order_of_parameters_and_defaults_are_kept_and_its_additions_refused(shell):
    shell.write("", "mamba_ssm/__init__.py")
    kernels = """
        def rms_norm_fn(x, weight, bias, residual=None, prenorm=False, eps=27.0, gate=None):
            raise RuntimeError("a Triton kernel")
    """
    shell.write(kernels, "mamba_ssm/ops/triton/layernorm.py")
    script = """
        import torch
        from mamba_ssm.ops.triton.layernorm import rms_norm_fn
        x = torch.full((2,), 3.0).cuda()
        print(rms_norm_fn(x, x, None).round(decimals=2).tolist(), len(rms_norm_fn(x[None], x, None, None, True)))
        try:
            rms_norm_fn(x, x, None, gate=x)
        except Exception as error:
            print("'gate' has no stand-in" in str(error))
    """
    assert shell.run(script, *ACCEPTED).stdout == "[1.5, 1.5] 2\nTrue\n"
