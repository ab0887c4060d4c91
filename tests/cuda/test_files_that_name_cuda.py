"""TorchScript and exported programs that were written on a GPU, and the sides of what other routes give back."""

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


def there_and_back(save, load):
    save(file := io.BytesIO())
    file.seek(0)
    return load(file)


@pytest.mark.torchscript
def test_scripted_weights_keep_their_sides(real):
    scripted, notes = torch.jit.script(nn.Sequential(nn.Linear(1, 1).cuda(), nn.Linear(1, 1))), {"note": ""}
    loaded = there_and_back(
        lambda file: torch.jit.save(scripted, file, {"note": "kept"}), lambda file: torch.jit.load(file, None, notes)
    )
    assert [weight.is_cuda for weight in loaded.parameters()] == [True, True, False, False]
    assert notes == {"note": b"kept"}


class Noisy(Shift):
    def forward(self, x):
        return x * self.weight, torch.rand(2, device=x.device)


@pytest.mark.torch_from(2, 9)
def test_an_exported_program_keeps_to_the_gpu_and_its_generator(real):
    program = torch.export.export(Noisy().cuda(), (x := torch.ones(3).cuda(),))
    loaded = there_and_back(lambda file: torch.export.save(program, file), torch.export.load).module()
    before = torch.default_generator.get_state()
    assert all(tensor.is_cuda for tensor in (loaded.weight, *loaded(x)))
    assert torch.equal(before, torch.default_generator.get_state())


def test_several_saves_in_the_older_format_keep_their_sides(real):
    def save(file):
        for tensor in (torch.ones(1).cuda(), torch.ones(1), torch.zeros(1).cuda()):
            torch.save(tensor, file, _use_new_zipfile_serialization=False)

    loaded = there_and_back(save, lambda file: [torch.load(file) for _ in range(3)])
    assert [(tensor.is_cuda, tensor.item()) for tensor in loaded] == [(True, 1), (False, 1), (True, 0)]


def test_a_saved_device_is_the_real_one_so_that_plain_python_can_use_it(real):
    torch.save(torch.ones(1).cuda().device, file := io.BytesIO())
    assert b"cuda" not in file.getvalue()


def test_a_capsule_keeps_its_side(real):
    assert torch.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(torch.ones(1).cuda())).is_cuda
    assert not torch.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(torch.ones(1))).is_cuda


@pytest.mark.torch_from(2, 2)
def test_a_functionalized_function_keeps_the_sides(real):
    function = torch.func.functionalize(lambda x: (y := x.clone().add_(1), y.is_cuda))
    for x in (torch.ones(2, 1).cuda(), torch.ones(2, 1)):
        result, inside = function(x)
        assert result.is_cuda == inside == x.is_cuda == torch.vmap(lambda row: function(row)[0])(x).is_cuda
