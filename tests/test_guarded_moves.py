"""A move that is made only if the tensor is elsewhere must copy where it would on CUDA."""

import sys

import pytest
import torch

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


GUARDS = [if_it_differs, against_a_stored_device, by_type, by_name, against_a_named_device]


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
