"""Near the budget, saved tensors go to disk, and every result stays the same, bit for bit."""

import gc

import pytest
import torch
import torch.nn.functional as F
from host import IS_LINUX
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchferry as ferry
from torchferry import _heap, _release
from torchferry.cuda.memory import disk

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is not redirected where it works"),
    pytest.mark.skipif(not _release.SHOWS_SAVED_TENSORS, reason="this torch does not show what it has saved"),
]
ROWS, WIDTH, LAYERS = 2**15, 64, 24  # each activation takes 8 MB


@pytest.fixture
def written(monkeypatch):
    """The size of each storage that goes to disk."""
    sizes, write = [], disk.Disk.write
    monkeypatch.setattr(
        disk.Disk, "write", lambda self, storage: sizes.append(storage.nbytes()) or write(self, storage)
    )
    return sizes


def within(memory, device, program):
    gc.collect()
    _heap.trim()
    with ferry.activate(device, memory=memory, quiet=True):
        torch.manual_seed(0)
        weights = [torch.randn(WIDTH, WIDTH).div(6).cuda().requires_grad_() for _ in range(LAYERS)]
        return [each.detach().cpu() for each in program(torch.randn(ROWS, WIDTH).cuda(), weights)]


def layer(x, weight):
    return (x @ weight).tanh()


def chain(x, weights, layer=layer):
    for weight in weights:
        x = layer(x, weight)
    return x.float().square().mean()


def gradients_with(layer):
    return lambda x, weights: torch.autograd.grad(chain(x, weights, layer), weights)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x, None)
        return x * x

    @staticmethod
    def backward(context, gradient):
        x, _ = context.saved_tensors
        assert x.is_cuda
        return 2 * x * gradient


def in_autocast(x, weights):
    with torch.autocast("cuda", torch.bfloat16):
        loss = chain(x, weights, lambda x, weight: F.dropout(F.layer_norm(F.linear(x, weight), [WIDTH]), 0.1))
    return torch.autograd.grad(loss, weights)


def with_views(x, weight):
    left, right = (x @ weight).chunk(2, 1)
    return torch.cat(
        [left * right.sigmoid(), torch.view_as_complex(x.view(ROWS, -1, 2)).conj().square().imag], 1
    ).tanh()


def with_own_hooks(x, weights):
    calls = []
    hooks = (lambda t: calls.append("pack") or (t.device, t.detach())), (lambda p: calls.append("unpack") or p[1])
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        loss = chain(x, weights)
    gradients = torch.autograd.grad(loss, weights)
    assert calls.count("pack") == calls.count("unpack") > LAYERS
    return gradients


def with_checkpoints(use_reentrant):
    def program(x, weights):
        block = lambda x, weight: F.dropout(layer(x, weight), 0.1)  # noqa: E731
        chain(x, weights, lambda *args: checkpoint(block, *args, use_reentrant=use_reentrant)).backward()
        return [weight.grad for weight in weights]

    return program


def with_a_second_derivative(x, weights):
    (gradient,) = torch.autograd.grad(chain(x.requires_grad_(), weights[:10]), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), weights[:10])


def twice(x, weights):
    loss = chain(x, weights)
    return [*torch.autograd.grad(loss, weights, retain_graph=True), *torch.autograd.grad(loss, weights)]


def in_two_graphs(x, weights):
    losses = [chain(x, weights[:12]), chain(x, weights[12:])]
    return [*torch.autograd.grad(losses[0], weights[:12]), *torch.autograd.grad(losses[1], weights[12:])]


def by_vjp(x, weights):
    _, pull_back = torch.func.vjp(lambda weights: chain(x, weights), [weight.detach() for weight in weights])
    return pull_back(torch.ones((), device="cuda"))[0]


def by_grad(x, weights):
    return torch.func.grad(lambda weights: chain(x, weights))([weight.detach() for weight in weights])


def for_each_sample(x, weights):
    gradient = torch.func.grad(lambda weights, x: chain(x, weights))
    return torch.func.vmap(gradient, (None, 0))([weight.detach() for weight in weights], x.view(4, -1, WIDTH))


PROGRAMS = {
    "plain": gradients_with(layer),
    "in place": gradients_with(lambda x, weight: (x @ weight).relu_()),
    "custom function": gradients_with(lambda x, weight: Square.apply(layer(x, weight)) - 0.5),
    "views": gradients_with(with_views),
    "autocast and dropout": in_autocast,
    "own hooks": with_own_hooks,
    "checkpoints": with_checkpoints(False),
    "reentrant checkpoints": with_checkpoints(True),
    "second derivative": with_a_second_derivative,
    "retained graph": twice,
    "two graphs": in_two_graphs,
    "vjp": by_vjp,
    "grad": by_grad,
    "vmap of grad": for_each_sample,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "plain")) for name in PROGRAMS]
)
def test_what_does_not_fit_gives_the_same_bits(torchferry_device, written, name):
    free = within(None, torchferry_device, PROGRAMS[name])
    assert not written
    capped = within("160MB", torchferry_device, PROGRAMS[name])
    assert sum(written) > 2**24 and free[0].any()
    torch.testing.assert_close(capped, free, rtol=0, atol=0)


def test_a_run_that_fits_gets_no_hooks(torchferry_device):
    def program(x, weights):
        loss = chain(x, weights[:4])
        gradients = torch.autograd.grad(loss, weights[:4], retain_graph=True)
        assert loss.grad_fn.next_functions[0][0]._raw_saved_self.unpack_hook is None
        return gradients

    assert len(within("1GB", torchferry_device, program)) == 4


@pytest.mark.parametrize("when", ["before memory is short", "after"])
def test_a_change_to_a_saved_tensor_is_still_an_error(torchferry_device, written, when):
    def program(x, weights):
        first = layer(x, weights[0])
        if when != "after":
            first.detach().mul_(2)
        loss = chain(first, weights[1:])
        if when == "after":
            first.detach().mul_(2)
        assert written
        loss.backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        within("160MB", torchferry_device, program)


def test_a_tensor_that_the_script_holds_stays_in_memory(torchferry_device, written):
    def program(x, weights):
        row = (first := layer(x, weights[0]))[5]
        expected, loss = row.clone(), chain(first, weights[1:])
        del first
        chain(x, weights), loss
        return row, expected

    row, expected = within("160MB", torchferry_device, program)
    assert written and torch.equal(row, expected)


def test_a_graph_outlives_its_activation(written):
    _heap.trim()
    with ferry.activate("cpu", memory="160MB", quiet=True):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS))).cuda()
        loss = model(torch.ones(ROWS, WIDTH).cuda()).mean()
    loss.backward()
    assert written and model[0][0].weight.grad.any()


@pytest.mark.skipif(not IS_LINUX, reason="only there does the CPU's allocation fail")
@pytest.mark.parametrize(
    ("flag", "call"),
    [
        ("--device=cpu", "torch.nn.functional.dropout(x[0, :1].expand(2**26))"),
        pytest.param("--simulate", "torch.rand(2**26, device='cuda')", marks=pytest.mark.simulator),
    ],
)
def test_a_call_that_runs_out_is_made_again_with_the_same_random_numbers(shell, flag, call):
    script = f"""
        import sys, torch
        torch.manual_seed(0)
        x = torch.ones(2**11, 2**11, device="cuda", requires_grad=True)
        for _ in range(24):
            x = x.tanh()
        print("still in memory", file=sys.stderr)
        print({call}[:64].tolist(), torch.rand(3, device="cuda").tolist())
        """
    free, capped = shell.run(script, flag), shell.run(script, flag, "--memory=560MB")
    assert capped.stdout == free.stdout and capped.stderr.index("still in memory") < capped.stderr.index("disk")
