"""The simulated GPU refuses what a GPU refuses, in its words, and allows what a GPU allows."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytestmark = pytest.mark.two_gpus

TWO = "Expected all tensors to be on the same device, but found at least two devices, "
GOT = "Expected all tensors to be on the same device, but got "

REFUSED = {
    "gpu + cpu": TWO + "cuda:0 and cpu!",
    "cpu + gpu.sum()": TWO + "cuda:0 and cpu!",
    "gpu + other": TWO + "cuda:0 and cuda:1!",
    "gpu + other.sum()": TWO + "cuda:0 and cuda:1!",
    "cpu.sum().add_(gpu.sum())": TWO + "cuda:0 and cpu!",
    "torch.where(cpu > 0, gpu, gpu)": TWO + "cuda:0 and cpu!",
    "torch._foreach_add_([gpu], [cpu])": TWO + "cuda:0 and cpu!",
    "gpu.index_put_((gpu > 0,), torch.ones(4))": TWO + "cuda:0 and cpu!",
    "gpu @ cpu": GOT + "mat2 is on cpu, different from other tensors on cuda:0 (when checking argument in method "
    "wrapper_CUDA_mm)",
    "nn.Linear(2, 2)(gpu)": GOT + "mat1 is on cuda:0, different from other tensors on cpu",
    "nn.Embedding(2, 2).cuda()(cpu.long())": "(when checking argument in method wrapper_CUDA__index_select)",
    "gpu.index_select(0, torch.tensor(0))": GOT + "index is on cpu",
    "torch.cat([gpu, other])": GOT + "tensors is on cuda:1",
    "F.cross_entropy(gpu, cpu[0].long())": GOT + "target is on cpu",
    "gpu.masked_fill(cpu > 0, 1)": "expected self and mask to be on the same device, but got mask on cpu and self on",
    "F.conv1d(gpu, cpu[..., None])": "Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor) should",
    "nn.LSTM(2, 2).cuda()(cpu)": "Input and parameter tensors are not at the same device",
    "cpu[gpu > 0]": "indices should be either on cpu or on the same device as the indexed tensor (cpu)",
    "gpu[other > 0]": "on the same device as the indexed tensor (cuda:0)",
    "nn.utils.rnn.pack_padded_sequence(gpu, gpu[0].long())": "should be a 1D CPU int64 tensor, but got 1D cuda:0 Long",
    "gpu.numpy()": (TypeError, "can't convert cuda:0 device type tensor to numpy"),
    "gpu.pin_memory()": "cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned",
    "gpu.normal_(generator=torch.Generator())": "Expected a 'cuda' device type for generator but found 'cpu'",
    "torch.randperm(2, generator=torch.Generator('cuda'))": "Expected a 'cpu' device type for generator",
    "gpu.to('cuda:9')": ("AcceleratorError", "CUDA error: invalid device ordinal"),
    "torch.arange(2, device=9)": ("AcceleratorError", "CUDA error: invalid device ordinal"),
    "torch.cuda.set_device(9)": ("AcceleratorError", "CUDA error: invalid device ordinal"),
    "torch.cuda.set_rng_state(torch.get_rng_state())": "RNG state is wrong size",
    "torch.empty(2**40, device='cuda:1')": ("OutOfMemoryError", "Tried to allocate 4096.00 GiB. GPU 1 has a total"),
    "gpu[0, 0].expand(2**20, 2**20).exp()": ("OutOfMemoryError", "CUDA out of memory. Tried to allocate 4096.00"),
    "gpu.long() @ gpu.long()": (NotImplementedError, "\"addmm_cuda\" not implemented for 'Long'"),
    "gpu[None].int() @ gpu[None].int()": (NotImplementedError, "\"baddbmm_cuda\" not implemented for 'Int'"),
    "gpu.long()[0] @ gpu.long()[0]": (NotImplementedError, "\"dot\" not implemented for 'Long'"),
    "F.layer_norm(gpu.half(), [2], gpu[0])": "expected scalar type Half but found Float",
    "torch.fft.fft(gpu.new_ones(3).half())": "cuFFT only supports dimensions whose sizes are powers of two",
    "torch.histogram(gpu)": (NotImplementedError, "with arguments from the 'CUDA' backend"),
    "torch.autocast('cuda')(F.binary_cross_entropy)(gpu, gpu)": "are unsafe to autocast",
    "nn.GRU(2, 2).cuda().eval()(gpu)[0].sum().backward()": "cudnn RNN backward can only be called in training mode",
    "F.scaled_dot_product_attention(*[gpu.new_ones(1, 1, 2, 4)] * 3, cpu)": GOT + "attn_bias is on cpu",
    "second_derivative(nn.LSTM(2, 2).cuda(), gpu)": "Double backwards is not supported for CuDNN RNNs",
    "torch._amp_foreach_non_finite_check_and_unscale_([gpu.bfloat16()], *gpu[0])": "not implemented for 'BFloat16'",
    "torch.linalg.lstsq(gpu, gpu, driver='gelsd')": "`driver` other than `gels` is not supported on CUDA",
    "torch._int_mm(gpu.char(), gpu.char())": "self.size(0) needs to be greater than 16",
    "gpu.untyped_storage().resize_(0), gpu + 1": (
        "AcceleratorError",
        "illegal memory access",
    ),
    "flash_only(F.scaled_dot_product_attention)(*[gpu[None, None]] * 3)": "No available kernel. Aborting execution.",
}
ALLOWED = {
    "gpu * torch.tensor(2.0)": 8,
    "torch.tensor(2.0) * gpu": 8,
    "torch.where(gpu > 0, torch.tensor(2.0), gpu)": 8,
    "gpu[torch.tensor([0])]": 2,
    "gpu[cpu > 0]": 4,
    "gpu.index_put_((cpu > 0,), torch.tensor(2.0))": 8,
    "gpu.masked_fill(gpu > 0, torch.tensor(2.0))": 8,
    "gpu.copy_(other * 2)": 8,
    "cpu.fill_(gpu.sum()).cuda()": 16,
    "torch._foreach_mul([gpu, other, cpu], 2)[0]": 8,
    "torch.backends.cudnn.flags(enabled=False)(second_derivative)(nn.LSTM(2, 2).cuda(), gpu)": 4,
    "gpu.double() @ gpu.double()": 8,
    "torch.fft.rfft(gpu.half()).real": 4,
    "F.avg_pool3d(gpu.half()[None, None], 1)": 4,
    "torch.histc(gpu.long(), 1)": 4,
    "torch.mm(gpu.half(), gpu.half(), out_dtype=torch.float32)": 8,
    "F.batch_norm(gpu.half(), gpu[0] * 0, gpu[0], gpu[0], eps=1e-9)": 4,
    "F.ctc_loss(gpu[:, None] * 0, cpu[:1, :1].long(), torch.tensor([1]), torch.tensor([1]))": 0,
}


def second_derivative(layer, x):
    (gradient,) = torch.autograd.grad(layer(x.requires_grad_())[0].square().sum(), x, create_graph=True)
    gradient.sum().backward()
    return x


def evaluate(code):
    tensors = {name: torch.ones(2, 2, device=on) for name, on in {"cpu": "cpu", "gpu": 0, "other": 1}.items()}
    flash_only = nn.attention.sdpa_kernel(nn.attention.SDPBackend.FLASH_ATTENTION)
    return eval(code, {**globals(), "F": F, "flash_only": flash_only, **tensors})


@pytest.mark.parametrize("code", REFUSED)
def test_refused(code):
    kind, message = REFUSED[code] if isinstance(REFUSED[code], tuple) else (RuntimeError, REFUSED[code])
    with pytest.raises(getattr(torch, kind) if isinstance(kind, str) else kind, match=re.escape(message)):
        evaluate(code)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("code", ALLOWED)
def test_allowed(code):
    result = evaluate(code)
    assert (result.device, result.sum().item()) == (torch.device("cuda:0"), ALLOWED[code])


def test_deterministic_mode_refuses_kernels_that_add_atomically():
    def run(device):
        x = torch.ones(1, 1, 4, 4, device=device, requires_grad=True)
        F.adaptive_avg_pool2d(x, 3).sum().backward()
        return x.grad.sum().item()

    torch.use_deterministic_algorithms(True)
    try:
        assert run("cpu") == 9
        with pytest.raises(RuntimeError, match="adaptive_avg_pool2d_backward_cuda does not have a deterministic"):
            run("cuda")
    finally:
        torch.use_deterministic_algorithms(False)
    assert run("cuda") == 9
