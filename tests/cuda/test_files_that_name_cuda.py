"""TorchScript and exported programs that were written on a GPU."""

import io
import zipfile

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return x * self.weight + torch.arange(3, device=x.device)


class OtherShift(Shift):
    pass


def as_if_from_a_gpu(save, program, *replacements):
    save(program, original := io.BytesIO())
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(edited := io.BytesIO(), "w") as new:
        for name in old.namelist():
            data = old.read(name)
            for cpu, cuda in replacements:
                data = data.replace(cpu, cuda)
            new.writestr(name, data)
    edited.seek(0)
    return edited


@pytest.fixture
def traced():
    model = torch.jit.trace(nn.Sequential(Shift(), OtherShift(), Shift()), torch.ones(3))
    return as_if_from_a_gpu(torch.jit.save, model, (b'"cpu"', b'"cuda:0"'), (b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:0"))


@pytest.fixture
def exported():
    program = torch.export.export(Shift(), (torch.ones(3),))
    return as_if_from_a_gpu(torch.export.save, program, (b'"cpu", "index": null', b'"cuda", "index": 0'))


@pytest.mark.torch_from(2, 0)
@pytest.mark.torchscript
@pytest.mark.parametrize("map_location", [None, "cuda"])
def test_torchscript(traced, real, map_location):
    assert b"cuda:0" in traced.getvalue()
    assert torch.jit.load(traced, map_location)(torch.ones(3).cuda()).tolist() == [1, 4, 7]


@pytest.mark.torch_from(2, 9)
def test_an_exported_program(exported, real):
    assert b'"cuda"' in exported.getvalue()
    assert torch.export.load(exported).module()(torch.ones(3).cuda()).tolist() == [1, 2, 3]
