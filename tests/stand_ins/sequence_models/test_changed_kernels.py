"""A stand-in takes the place of a project's kernel only if the sources are published ones."""

import importlib
import runpy
import sys

import pytest
import torch

import torchferry
from torchferry.errors import UnsupportedError
from torchferry.stand_ins import PACKAGES, published
from torchferry.stand_ins.extensions.loading import KERNELS

cpp_extension = pytest.importorskip("torch.utils.cpp_extension")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is not redirected where it works")

KERNEL = "__global__ void k(float* x) { x[0] *= 2; }\n"
RESPELLED = "// Ours.\r\n__global__ void k(float *x)\r\n{\r\n\tx[0] *= 2; /* twice */\r\n}"
CHANGED = KERNEL.replace("2", "3")
MODULE = "def rmsnorm_fn(x, weight, bias):\n    return 'its own'\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a file of a project. KERNEL and MODULE count as every package's published sources."""
    digests = f"{published.digest(KERNEL.encode(), '.cu')} {published.digest(MODULE.encode(), '.py')}"
    table = {name: {"digests": digests} for name in published.table()}
    monkeypatch.setattr(published, "table", lambda: table)
    (tmp_path / ".git").mkdir()

    def write(name, text):
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.encode())
        return str(file)

    return write


def test_the_table_has_each_kernel_and_nothing_without_a_stand_in():
    assert {*KERNELS} <= {*published.table()} <= {*KERNELS, *PACKAGES}


@pytest.mark.parametrize(
    ("cu", "cpp", "accepted", "refused"),
    [
        (RESPELLED, KERNEL, [], None),
        (CHANGED, KERNEL, [], "kernel.cu"),
        (KERNEL, CHANGED, [], "op.cpp"),
        (CHANGED, KERNEL, ["fused_bias_act_kernel"], None),
    ],
)
def test_a_loaded_kernel(write, cu, cpp, accepted, refused):
    with torchferry.activate("cpu", quiet=True, stand_ins=accepted):
        fused = cpp_extension.load("fused", [write("op.cpp", cpp), write("fused_bias_act_kernel.cu", cu)])
        arguments = torch.ones(1, 1), torch.empty(0), torch.empty(0), 3, 0, 0.2, 2
        if refused:
            with pytest.raises(UnsupportedError, match=f"{refused} is not a publ.*--stand-in fused_bias_act_kernel"):
                fused.fused_bias_act(*arguments)
        else:
            assert fused.fused_bias_act(*arguments).item() == 2


def test_a_changed_kernels_operators_are_refused(write):
    source = write("rwkv7_tmix_a_gate_bf16.cu", 'TORCH_LIBRARY(changed_gate, m) { m.def("forward", forward); }')
    with torchferry.activate("cpu", quiet=True):
        cpp_extension.load("gate", [source], is_python_module=False)
        with pytest.raises(UnsupportedError, match="not a published version"):
            torch.ops.changed_gate.forward(torch.ones(1), torch.ones(1))


@pytest.mark.parametrize(("header", "accepted"), [(RESPELLED, []), (CHANGED, ["causal_conv1d"]), (CHANGED, [])])
def test_a_kernel_that_the_project_builds(write, header, accepted):
    write("third_party/conv/setup.py", "CUDAExtension(name='causal_conv1d_cuda')")
    write("third_party/conv/csrc/fwd.cu", KERNEL)
    write("third_party/conv/csrc/common.h", header)
    with torchferry.activate("cpu", quiet=True, stand_ins=accepted):
        convolve = runpy.run_path(write("app/train.py", "from causal_conv1d import causal_conv1d_fn as f"))["f"]
        if header is CHANGED and not accepted:
            with pytest.raises(UnsupportedError, match=r"common\.h is not a published version"):
                convolve(torch.ones(1, 1, 2), torch.ones(1, 2))
        else:
            assert convolve(torch.ones(1, 1, 2), torch.ones(1, 2)).tolist() == [[[1, 2]]]


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_changed_module_keeps_its_own_functions(write, tmp_path, monkeypatch, is_changed):
    write("mamba_ssm/__init__.py", "")
    write("mamba_ssm/ops/triton/layernorm_gated.py", MODULE + ("eps = 1\n" if is_changed else "# Ours.\n"))
    monkeypatch.syspath_prepend(tmp_path)
    try:
        with torchferry.activate("cpu", quiet=True):
            norms = importlib.import_module("mamba_ssm.ops.triton.layernorm_gated")
            assert isinstance(norms.rmsnorm_fn(torch.ones(2), torch.ones(2), None), str) is is_changed
    finally:
        for name in [name for name in sys.modules if name.startswith("mamba_ssm")]:
            del sys.modules[name]
