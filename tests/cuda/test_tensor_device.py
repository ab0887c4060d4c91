"""The script's own code sees CUDA in `.device` and `.type()`, and libraries see the real device."""

import logging

import pytest
import torch
from redirecting import in_library, stored
from torch import nn

import torchferry as ferry

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is not redirected where it works")


def test_the_option_shows_the_real_device(real):
    with ferry.activate(real, quiet=True, tensor_device="real"):
        x = torch.ones(2).cuda()
        assert x.device == real and x.device.type == real.type and "cuda" not in x.type() and x.to(x.device) is x


def test_own_code_sees_cuda_and_nobody_else_does(real):
    x = torch.ones(2).cuda().half()
    assert (x.device, x.type()) == (torch.device("cuda", 0), "torch.cuda.HalfTensor")
    assert (x.cpu().device, x.cpu().type()) == (torch.device("cpu"), "torch.HalfTensor")
    assert not getattr(x, "is_cpu", False) and getattr(x.cpu(), "is_cpu", True)
    assert in_library("x.device == real, str(x.device), 'cuda' in x.type()", x=x, real=real) == (True, str(real), False)
    assert b"cuda" not in stored(x).read()


def test_what_it_sees_can_be_handed_back(real):
    x = torch.ones(2).cuda()
    made = [torch.ones(2, device=x.device), torch.ones(2).type(x.type()), nn.Linear(1, 1).to(x.device).weight]
    assert x.to(x.device) is x and {tensor.device.type for tensor in made} == {"cuda"}
    assert torch.rand(1, device=x.device, generator=torch.Generator(x.device)).is_cuda


@pytest.mark.torch_from(2, 4)
def test_a_branch_on_the_type_turns_mixed_precision_on(real):
    x = torch.ones(2, 2).cuda()
    with (
        ferry.activate(real, precision="keep", quiet=True),
        torch.autocast(x.device.type, enabled=x.device.type != "cpu"),
    ):
        assert (x @ x).dtype is torch.float16


@pytest.mark.torch_from(2, 5)
def test_compiled_code_takes_the_same_branches(real):
    def branches(x):
        return x + (x.device.type == "cuda") + 10 * (x.type() == "torch.cuda.FloatTensor") + x.new_zeros(1).to(x.device)

    x = torch.zeros(1).cuda()
    assert torch.compile(branches, backend="eager", fullgraph=True)(x).item() == branches(x).item() == 11


def test_a_device_that_a_library_hands_over_is_the_gpu(real):
    device, second = in_library("x.device, y.device", x=torch.ones(1).cuda(), y=torch.ones(1).cuda(1))
    assert (device.type, device.index, f"{second}", repr(device)) == ("cuda", 0, "cuda:1", repr(torch.device("cuda:0")))
    assert device == torch.device("cuda:0") == device and device not in (second, torch.device("cpu"), real, "cuda:0")
    assert {torch.device("cuda:1"): "found"}[second] and len({device, torch.device(0), second}) == 2
    assert logging.makeLogRecord({"msg": "on %s", "args": (device,)}).getMessage() == "on cuda:0"


@pytest.mark.parametrize(
    "name", ["x.device", "str(x.device)", "torch.device(x.device)", "torch.device(str(x.device))", "f'{x.device}'"]
)
def test_a_library_keeps_a_tensors_side_under_any_name(real, name):
    for x in (torch.ones(1), torch.ones(1).cuda(), torch.ones(1).cuda(1)):
        made, same = in_library(f"torch.zeros(1, device={name}), x.to({name})", x=x)
        assert made.device == x.device and same is x
    x = torch.ones(1).cuda()
    assert in_library("torch.zeros(1, device=x.device.type)", x=x).device == x.device


def test_a_library_makes_the_move_that_it_guards(real):
    host, gpu = torch.ones(1), torch.ones(1).cuda()
    assert in_library("x if x.device == y.device else x.to(y.device)", x=host, y=gpu).is_cuda


def asked():
    return torch.cuda.is_available(), torch.backends.mps.is_available()


@pytest.mark.mps
def test_on_a_mac_the_first_question_chooses_cuda_or_mps():
    with ferry.activate("mps", quiet=True):
        assert asked() == asked() == (True, False) and in_library("torch.backends.mps.is_available()")
        assert torch.ones(1).cuda().device.type == "cuda" and not torch.ones(1).cuda().is_mps
    with ferry.activate("mps", quiet=True):
        assert torch.backends.mps.is_available() and asked() == (False, True)
        assert torch.ones(1, device="mps").device.type == "mps" and not torch.ones(1, device="mps").is_cuda
        assert torch.ones(1).cuda().is_cuda and asked() == (True, False)  # it was a CUDA script after all
    with ferry.activate("mps", quiet=True, gpus=1):
        assert not torch.backends.mps.is_available()


@pytest.mark.mps
def test_a_script_that_accelerate_gave_the_gpu_sees_no_mps(shell):
    pytest.importorskip("accelerate")
    script = """
        import torch, accelerate
        assert torch.backends.mps.is_available()
        scaling = accelerate.GradScalerKwargs(init_scale=1024)
        accelerator = accelerate.Accelerator(mixed_precision="fp16", kwargs_handlers=[scaling])
        if torch.backends.mps.is_available():  # as in diffusers' examples
            accelerator.native_amp = False
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))
        accelerator.backward(model(torch.full((1, 1), 0.25, device=accelerator.device)).sum())
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        assert model.weight.item() == -0.25 and accelerator.device == torch.device("cuda")
        """
    shell.run(script, "--simulate")


def if_it_differs(x, like):
    if x.device != like.device:
        x = x.to(like.device)
    return x


def on_one_line(x, like):
    return x if x.device == like.device else x.to(like.device)


def against_a_stored_device(x, like):
    device = like.device
    if x.device == device:
        return x
    return x.to(device)


def by_type(x, like):
    if isinstance(x, torch.Tensor) and x.device.type != like.device.type:
        x = x.detach().to(like.device, non_blocking=True)
    return x


def by_name(x, like):
    if like.is_cuda:
        return x.cuda() if str(x.device) == "cpu" else x
    return x.cpu() if x.device.type == "cuda" else x


def against_a_named_device(x, like):
    if like.is_cuda:
        return x.cuda() if x.device == torch.device("cpu") else x
    return x.cpu() if x.device != torch.device("cpu") else x


def against_a_models_device(x, like):
    model = torch.nn.ParameterList([torch.nn.Parameter(like)])
    if x.device != next(model.parameters()).device:
        x = x.to(dtype=like.dtype, device=next(model.parameters()).device)
    return x


def against_a_stored_devices_type(x, like):
    device = like.device
    if x.device.type != device.type:
        x = x.type_as(like)
    return x


def by_other_queries(x, like):
    if like.is_cuda:
        return x.cuda() if x.is_cpu else x
    return x.cpu() if str(x.device).startswith("cuda") else x


GUARDS = [
    *(if_it_differs, on_one_line, against_a_stored_device, by_type, by_name, against_a_named_device),
    *(against_a_models_device, against_a_stored_devices_type),
    pytest.param(by_other_queries, marks=pytest.mark.torch_from(1, 13)),
]


@pytest.mark.parametrize("move", GUARDS)
def test_a_guarded_move_copies_between_sides_and_not_within_one(real, move):
    tensors = [torch.ones(2), torch.ones(2).cuda()]
    for x in tensors:
        for like in tensors:
            moved = move(x, like)
            assert (moved.data_ptr() == x.data_ptr(), moved.is_cuda) == (x is like, like.is_cuda)


def stored_and_tested_later(gpu, host):
    device = gpu.device
    if device.type in ("cpu", "xla"):
        gpu = None
    return gpu is not None


TESTS = {
    "type": (lambda gpu, host: gpu.device.type == "cuda"),
    "text": (lambda gpu, host: "cuda" in str(gpu.device)),
    "not-the-cpu": (lambda gpu, host: gpu.device != torch.device("cpu")),
    "two-tensors": (lambda gpu, host: gpu.device != host.device),
    "a-variable": (lambda gpu, host, first=torch.device("cuda:0"): gpu.device == first),  # noqa: B008
    "stored": (stored_and_tested_later),
    "any-gpu": (lambda gpu, host: gpu.device.type in ("cuda", "mps")),
    "is-cpu": pytest.param(lambda gpu, host: not gpu.is_cpu, marks=pytest.mark.torch_from(1, 13)),
    "host": (lambda gpu, host: host.device.type != "cuda"),
    "same-side": (lambda gpu, host: gpu.device == gpu[0].device),
    "is-cuda": (lambda gpu, host: gpu.is_cuda),
    "not-meta": (lambda gpu, host: gpu.device.type != "meta"),
}


@pytest.mark.parametrize("test", TESTS.values(), ids=TESTS)
def test_each_test_of_a_device_is_answered_as_on_cuda(real, test):
    assert test(torch.ones(2).cuda(), torch.ones(2))
