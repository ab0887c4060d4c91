"""`--tensor-device cuda`: the script's own code sees CUDA in `.device` and `.type()`."""

import pytest
import torch
from redirecting import in_library, stored
from torch import nn

import torchferry as ferry

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is not redirected where it works")
HINT = "--tensor-device cuda"


@pytest.fixture
def shown(torchferry_device):
    with ferry.activate(torchferry_device, quiet=True, tensor_device="cuda"):
        yield torchferry_device


def test_the_default_is_the_truth(real):
    x = torch.ones(2).cuda()
    assert x.device == real and "cuda" not in x.type()


def test_own_code_sees_cuda_and_nobody_else_does(shown):
    x = torch.ones(2).cuda().half()
    assert (x.device, x.type()) == (torch.device("cuda", 0), "torch.cuda.HalfTensor")
    assert (x.cpu().device, x.cpu().type()) == (torch.device("cpu"), "torch.HalfTensor")
    assert not getattr(x, "is_cpu", False) and getattr(x.cpu(), "is_cpu", True)
    assert in_library("x.device, 'cuda' in x.type()", x=x) == (shown, False)
    assert b"cuda" not in stored(x).read()


def test_what_it_sees_can_be_handed_back(shown):
    x = torch.ones(2).cuda()
    made = [torch.ones(2, device=x.device), torch.ones(2).type(x.type()), nn.Linear(1, 1).to(x.device).weight]
    assert x.to(x.device) is x and {tensor.device.type for tensor in made} == {"cuda"}
    assert torch.rand(1, device=x.device, generator=torch.Generator(x.device)).is_cuda


@pytest.mark.torch_from(2, 4)
def test_a_branch_on_the_type_turns_mixed_precision_on(shown):
    x = torch.ones(2, 2).cuda()
    with (
        ferry.activate(shown, precision="keep", quiet=True, tensor_device="cuda"),
        torch.autocast(x.device.type, enabled=x.device.type != "cpu"),
    ):
        assert (x @ x).dtype is torch.float16


@pytest.mark.torch_from(2, 5)
def test_compiled_code_takes_the_same_branches(shown):
    def branches(x):
        return x + (x.device.type == "cuda") + 10 * (x.type() == "torch.cuda.FloatTensor") + x.new_zeros(1).to(x.device)

    x = torch.zeros(1).cuda()
    assert torch.compile(branches, backend="eager", fullgraph=True)(x).item() == branches(x).item() == 11


@pytest.mark.parametrize(
    "line",
    [
        'assert x.device.type == "cuda"',
        'if x.device.type != "cuda":\n    raise ValueError("needs a GPU")',
        'assert x.type() == "torch.cuda.FloatTensor"',
    ],
)
def test_a_crash_on_such_a_line_suggests_it(shell, line):
    script = f"import torch\nx = torch.ones(1).cuda()\n{line}"
    assert HINT in shell.run(script, status=1).stderr
    shell.run(script, "--device", "cpu", *HINT.split())


def test_another_crash_does_not(shell):
    script = "import torch\nx = torch.ones(1).cuda()\ntorch.zeros(-1, device=x.device)"
    assert HINT not in shell.run(script, status=1).stderr
