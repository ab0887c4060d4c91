"""A test of a tensor's device is answered as on CUDA if it guards a move, and is otherwise reported if it differs."""

import io
import sys

import pytest
import torch

import torchferry as ferry

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is not redirected where it works")
NEEDS_COLUMNS = pytest.mark.skipif(sys.version_info < (3, 11), reason="the test and the move share a line")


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
    *(if_it_differs, against_a_stored_device, by_type, by_name, against_a_named_device, against_a_models_device),
    against_a_stored_devices_type,
    pytest.param(by_other_queries, marks=pytest.mark.torch_from(1, 13)),
]


@pytest.mark.parametrize("move", [*GUARDS, pytest.param(on_one_line, marks=NEEDS_COLUMNS)])
def test_it_copies_between_sides_and_not_within_one(real, move):
    tensors = [torch.ones(2), torch.ones(2).cuda()]
    for x in tensors:
        for like in tensors:
            moved = move(x, like)
            assert (moved.data_ptr() == x.data_ptr(), moved.is_cuda) == (x is like, like.is_cuda)


def test_a_branch_that_does_anything_else_sees_the_truth(real):
    x = torch.ones(2).cuda()
    if x.device.type == "cuda":
        x = x.cpu()
        pytest.fail("this might have needed CUDA")
    cast = x.to(torch.float16) if x.device.type == "cuda" else x
    assert cast is x and type(x.device) is torch.device


def test_a_workaround_for_the_mac_is_still_taken(real):
    x = torch.ones(2).cuda()
    moved = x.cpu() if x.device.type == "mps" else x
    assert (moved is x) == (real.type == "cpu")


@pytest.mark.parametrize("by_flag", [True, False])
def test_a_guard_moves_a_tensor_whose_side_is_unknown(real, by_flag):
    torch.save(torch.full((4,), 255.0), file := io.BytesIO())
    weight = torch.ones(1).cuda()
    images = torch.load(io.BytesIO(file.getvalue()))
    batch = images[:2]
    if by_flag and not batch.is_cuda:
        batch = batch.cuda()
    if not by_flag and batch.device != weight.device:
        batch = batch.to(weight.device)
    batch /= 255
    assert images.tolist() == [255] * 4


def stored_and_tested_later(gpu, host):
    device = gpu.device
    if device.type in ("cpu", "xla"):
        gpu = None
    return gpu is not None


# Each with the devices on which its answer is not CUDA's.
TESTS = {
    "type": (lambda gpu, host: gpu.device.type == "cuda", "cpu mps"),
    "text": (lambda gpu, host: "cuda" in str(gpu.device), "cpu mps"),
    "not-the-cpu": (lambda gpu, host: gpu.device != torch.device("cpu"), "cpu"),
    "two-tensors": (lambda gpu, host: gpu.device != host.device, "cpu"),
    "a-variable": (lambda gpu, host, first=torch.device("cuda:0"): gpu.device == first, "cpu mps"),  # noqa: B008
    "stored": (stored_and_tested_later, "cpu"),
    "any-gpu": (lambda gpu, host: gpu.device.type in ("cuda", "mps"), "cpu"),
    "is-cpu": pytest.param(lambda gpu, host: not gpu.is_cpu, "cpu", marks=pytest.mark.torch_from(1, 13)),
    "host": (lambda gpu, host: host.device.type != "cuda", ""),
    "same-side": (lambda gpu, host: gpu.device == gpu[0].device, ""),
    "is-cuda": (lambda gpu, host: gpu.is_cuda, ""),
    "not-meta": (lambda gpu, host: gpu.device.type != "meta", ""),
}


@pytest.mark.parametrize("tensor_device", ["real", "cuda"])
@pytest.mark.parametrize(("test", "differs_on"), TESTS.values(), ids=TESTS)
def test_any_other_test_is_announced_exactly_if_cuda_would_answer_otherwise(
    torchferry_device, capsys, test, differs_on, tensor_device
):
    with ferry.activate(torchferry_device, strict=True, tensor_device=tensor_device):
        answer = test(torch.ones(2).cuda(), torch.ones(2))
    differs = tensor_device == "real" and torchferry_device.type in differs_on
    assert (answer, "torchferry rule device-test" in capsys.readouterr().err) == (not differs, differs)
