"""A GPU's float64 keeps its type and its values, also where MPS plays the GPU. The reference is plain torch."""

import json
import textwrap

import pytest
import torch
from redirecting import real_device, stored
from torch import nn

import torchferry as ferry
from torchferry.errors import StrictError

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning", "error::torchferry.errors.TorchferryWarning"),
    pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS; pass --simulate-mps"),
]
WIDE = (torch.float64, torch.complex128)

PRELUDE = """
import copy, io, pickle
import numpy as np
from torch.utils.checkpoint import checkpoint
f64, F = torch.float64, nn.functional
array = 1.7e9 + np.arange(6).reshape(2, 3) * 1e-3
wide, narrow = torch.from_numpy(array.copy()).to(device), torch.arange(1.0, 7, device=device).view(2, 3)
scalar, index = torch.tensor(0.1, dtype=f64, device=device), torch.tensor([1, 0], device=device)
"""
# Each leaves tensors of the GPU in `out`.
PROGRAMS = {
    "gaps": "out = (wide[:, 1:] - wide[:, :-1]).float()",
    "factories": """out = [torch.tensor(array, device=device), torch.arange(3, dtype=f64, device=device) / 3,
        torch.linspace(0, 1, 4, dtype=float, device=device), torch.full_like(narrow, 0.1, dtype=f64), wide.new_ones(2),
        wide.new_zeros(2, dtype=torch.long), torch.zeros_like(wide), torch.ones_like(wide, dtype=torch.half),
        narrow.new_tensor([0.1], dtype=f64), torch.tensor(wide, dtype=torch.float32), wide.new([0.1, 0.2]),
        torch.as_tensor([np.float64(0.1)], device=device), torch.eye(2, dtype=torch.complex128, device=device)]""",
    "casts": """out = [narrow.double() / 3, narrow.to(f64), narrow.type(f64), narrow.type_as(wide), narrow.to(wide),
        wide.to(narrow), wide.long(), wide.bool(), wide.type(torch.int32), narrow.cdouble(),
        wide.to(torch.bfloat16)]""",
    "a type as an argument": """out = [narrow.sum(dtype=f64), narrow.softmax(0, f64), narrow.cumsum(1, dtype=f64),
        torch.linalg.norm(narrow, dtype=f64), F.log_softmax(narrow, 1, dtype=f64), narrow.float_power(0.1)]""",
    "promotion": """out = [wide + narrow, narrow - wide, narrow * scalar, scalar / narrow, index * scalar, 2**scalar,
        narrow.half() * scalar, index * torch.tensor(0.1, dtype=f64), index ** torch.tensor(0.1, dtype=f64),
        torch.where(narrow > 2, wide, narrow), torch.cat([wide, narrow]), narrow.sum() * scalar, narrow > scalar]""",
    "results of other types": "out = [wide > 1.7e9, wide.argmax(), *wide.sort(descending=True), wide.nonzero()]",
    "indices": "out = [wide[index], wide[narrow > 2], wide.gather(1, index[:, None]), F.embedding(index, wide)]",
    "complex": "z = torch.fft.rfft(wide); out = [z, z.abs(), z.real, z.conj() * 2, torch.view_as_real(z), z.cfloat()]",
    "views share memory": """out = [wide, wide[0], wide.T, wide.view(-1), wide.data, *wide.unbind()]
        out[1].add_(narrow[0]); out[2][1] = 0.1; out[4].mul_(3)""",
    "writes into float64": """wide[narrow > 4] = 0.1; wide[0] += narrow[1]; wide[:, :1].copy_(narrow[:, :1])
        scalar += narrow.sum(); out = [wide, scalar, torch.add(narrow, 0.1, out=wide.new_empty(0))]""",
    "writes of float64": """row = narrow[0]; row.add_(wide[1] - wide[0]); narrow[1, :2] = wide[0, :2] - 1.7e9
        narrow.mul_(scalar); other = torch.mul(wide, 2, out=narrow.new_empty(0))
        out = [narrow, row, other, narrow.clone().copy_(wide), narrow.clone().fill_(scalar)]""",
    "a view that takes its shape": "view = narrow[0].expand_as(wide); narrow.add_(1); out = [view]",
    "bits": """bits = wide.view(torch.int64); bits += 1
        source = bits + 1; read = source.view(f64); source += 1; first = read.clone(); read.mul_(2)
        out = [wide, source, first, read]""",
    "inference mode": """with torch.inference_mode(): out = [(narrow + 1).add_(wide - 1.7e9), wide * narrow]""",
    "lists": """torch._foreach_mul_([wide, narrow], scalar); torch._foreach_add_([wide, narrow], [narrow, narrow])
        out = [wide, narrow, *torch._foreach_norm([wide, narrow])]""",
    "gradients": """wide.requires_grad_(), narrow.requires_grad_(), scalar.requires_grad_()
        ((wide - 1.7e9) * narrow).sin().sum().add((narrow * scalar).sum()).backward()
        out = [wide.grad, narrow.grad, scalar.grad]""",
    "gradients through a write": """wide.requires_grad_(); buffer = narrow.requires_grad_() * 1
        buffer[0].mul_(wide[0] - 1.7e9); buffer[1] = wide[1] - 1.7e9; buffer.square().sum().backward()
        out = [wide.grad, narrow.grad]""",
    "a given gradient of another type": """(wide.requires_grad_() * 2).backward(narrow)
        (narrow.requires_grad_() * 2).backward(wide.detach()); out = [wide.grad, narrow.grad]""",
    "second derivatives": """(slope,) = torch.autograd.grad((narrow.requires_grad_().double() ** 3).sum(), narrow,
        create_graph=True); out = [slope, *torch.autograd.grad(slope.double().sum(), narrow)]""",
    "a hook": """out = []; wide.requires_grad_().register_hook(lambda g: out.append(g * narrow))
        wide.mean().backward()""",
    "a custom function": """narrow.requires_grad_(), wide.requires_grad_()
        InFloat64.apply(narrow, wide).sum().backward(); out = [narrow.grad, wide.grad]""",
    "recomputation": """checkpoint(lambda x: (x.double() / 3).sin().float(), narrow.requires_grad_(),
        use_reentrant=False).sum().backward(); out = [narrow.grad]""",
    "torch.func": """out = [torch.func.grad(lambda x: (x.double() / 3).sin().sum())(narrow),
        torch.func.vmap(lambda x, y: x * y)(wide, narrow)]""",
    "a function of torch's that makes tensors": """layer = nn.MultiheadAttention(3, 1).double().to(device)
        x = narrow.double()[:, None]; out = list(layer(x, x, x, key_padding_mask=index[None] > 0))""",
    "packed sequences": """layer = nn.LSTM(1, 2).to(device, f64)
        packed = nn.utils.rnn.pack_padded_sequence(narrow.double().T[..., None], [3, 2])
        out = [nn.utils.rnn.pad_packed_sequence(layer(packed)[0])[0]]""",
    "modules": """net = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).to(device).double(); net(wide - 1.7e9)
        out = [*copy.deepcopy(net).state_dict().values(), *copy.deepcopy(net).float().parameters()]""",
    "sparse": "out = [torch.sparse.mm(wide.to_sparse(), wide.T), wide.to_sparse().to_dense()]",
    "files": """out = [*torch.load(stored([wide, wide[1]])), *pickle.loads(pickle.dumps([wide, narrow])),
        torch.load(stored(torch.from_numpy(array)), map_location=device)]; out[0].add_(1)""",
    "the older format": """torch.save([wide, wide[1]], file := io.BytesIO(), _use_new_zipfile_serialization=False)
        out = torch.load(io.BytesIO(file.getvalue()), map_location=device); out[0].add_(1)""",
    "the library's moves": """host = torch.from_numpy(array); out = ferry.to([host, host[1], host + 1], wide.device)
        out[0].add_(1)""",
    "TorchScript": "out = [torch.jit.trace(lambda x, y: x * y + 0.1, (torch.ones(1), torch.ones(1)))(wide, narrow)]",
}


class InFloat64(torch.autograd.Function):
    """Hands back each gradient in the other argument's type, which autograd accepts."""

    @staticmethod
    def forward(context, narrow, wide):
        context.save_for_backward(narrow, wide)
        return narrow * wide

    @staticmethod
    def backward(context, gradient):
        narrow, wide = context.saved_tensors
        return gradient * wide, gradient.float() * narrow


def outputs_of(program, device):
    variables = {**globals(), "device": device}
    torch.manual_seed(0)
    first, _, rest = program.partition("\n")
    exec(f"{PRELUDE}{first}\n{textwrap.dedent(rest)}", variables)
    return [variables["out"]] if isinstance(variables["out"], torch.Tensor) else variables["out"]


@pytest.fixture
def mac():
    with ferry.activate("mps", quiet=True):
        yield


@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_plain_torchs_types_and_values(name, device):
    if name == "TorchScript" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    expected = outputs_of(PROGRAMS[name], "cpu")
    with ferry.activate("mps", quiet=True):
        assert (torch.backends.mps if device == "mps" else torch.cuda).is_available()
        outputs = outputs_of(PROGRAMS[name], device)
        for number, (ours, theirs) in enumerate(zip(outputs, expected, strict=True)):
            assert (ours.device.type, getattr(ours, f"is_{device}"), ours.is_cpu) == (device, True, False), number
            assert real_device(ours).type == ("cpu" if ours.dtype in WIDE else "mps"), number
            tolerance = 1e-14 if ours.dtype in WIDE else 1e-6
            torch.testing.assert_close(ours.detach().cpu(), theirs.detach(), rtol=tolerance, atol=0, msg=f"{number}")


def test_a_default_type_of_float64(mac):
    torch.set_default_dtype(torch.float64)
    try:
        whole = torch.arange(1, 3, device="cuda")
        results = [whole / 3, 1 / (3 * whole), whole**-1.0 / 3, torch.ones(1, device="cuda") / 3]
        with torch.device("cuda"):
            results.append(torch.ones(1) / 3)
    finally:
        torch.set_default_dtype(torch.float32)
    assert [(result.is_cuda, result[0].item()) for result in results] == [(True, 1 / 3)] * 5


@pytest.mark.parametrize(
    "move",
    [lambda x: x.cuda(), lambda x: torch.as_tensor(x, device="cuda"), lambda x: torch.as_tensor(x.numpy(), device=0)],
)
def test_a_move_copies_both_ways(mac, move):
    host = torch.zeros(2, dtype=torch.float64)
    gpu = move(host)
    for back in (gpu.cpu(), torch.as_tensor(gpu, device="cpu")):
        back.add_(1)
    gpu.add_(10)
    assert (host.tolist(), gpu.tolist(), host.is_cuda, back.is_cuda) == ([0, 0], [10, 10], False, False)
    assert gpu.cuda() is gpu.double() is gpu.to(gpu.device, torch.float64) is gpu
    assert gpu.type() == "torch.cuda.DoubleTensor"
    assert "cuda:0" in repr(gpu) or "mps:0" in repr(gpu)


def test_a_gradient_returns_to_the_host(mac):
    host = torch.ones(2, dtype=torch.float64, requires_grad=True)
    gpu = host.cuda()
    gpu.retain_grad()
    (gpu / 3 + host.to("cuda", torch.float32)).sum().backward()
    assert (host.grad.tolist(), host.grad.is_cuda, gpu.grad.is_cuda) == ([1 + 1 / 3] * 2, False, True)


def test_draws_follow_the_gpus_seed_and_leave_the_hosts_stream(mac):
    def draw(**options):
        return torch.rand(3, dtype=torch.float64, device="cuda", **options).tolist()

    torch.cuda.manual_seed(1)
    state, first = torch.get_rng_state(), draw()
    torch.cuda.manual_seed(1)
    assert first == draw() != draw()
    for kind in ("cuda", "mps"):
        assert draw(generator=torch.Generator(kind).manual_seed(2)) == draw(
            generator=torch.Generator(kind).manual_seed(2)
        )
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_a_model_of_both_types_trains_under_a_scaler(kind, options):
    def train(device):
        torch.manual_seed(0)
        first, second = nn.Linear(3, 3).to(device), nn.Linear(3, 1).to(device).double()
        parameters = [*first.parameters(), *second.parameters()]
        optimizer = getattr(torch.optim, kind)(parameters, 0.1, **options)
        scaler = torch.amp.GradScaler(device, init_scale=4.0)
        for step in range(4):
            optimizer.zero_grad()
            loss = second(first(torch.ones(2, 3, device=device)).double()).square().mean()
            scaler.scale(loss).backward()
            if step == 1:
                second.bias.grad.fill_(float("inf"))
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.load_state_dict(torch.load(stored(optimizer.state_dict())))
        return [parameter.detach().cpu() for parameter in parameters], scaler.get_scale()

    expected = train("cpu")
    with ferry.activate("mps", quiet=True):
        torch.testing.assert_close(train("cuda"), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_the_librarys_files(mac, tmp_path, suffix):
    ferry.save({"wide": torch.full((2,), 0.1, dtype=torch.float64, device="cuda")}, path := tmp_path / f"a{suffix}")
    loaded = ferry.load(path, device=ferry.device())["wide"]
    assert (loaded.tolist(), loaded.is_cuda) == ([0.1, 0.1], True)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_safetensors_loads_types_that_mps_lacks(mac, tmp_path, device):
    safetensors = pytest.importorskip("safetensors.torch")
    wide = torch.full((2,), 0.1, dtype=torch.float64, device=device)
    safetensors.save_file({"wide": wide, "small": torch.ones(2).to(torch.float8_e5m2)}, path := tmp_path / "a")
    loaded = safetensors.load_file(path, device=device)
    assert (loaded["wide"].tolist(), loaded["wide"].device) == ([0.1, 0.1], wide.device)
    assert loaded["small"].half().tolist() == [1, 1]


def test_plain_torch_opens_a_saved_tensor():
    with ferry.activate("mps", quiet=True):
        file = stored(torch.full((1,), 0.1, dtype=torch.float64, device="cuda"))
    assert torch.load(file).tolist() == [0.1]


def test_narrowing_is_an_option_and_an_applied_fix_does_not_choose_it():
    with ferry.activate("mps", quiet=True, float64="narrow"):
        assert torch.ones(1, dtype=torch.float64).cuda().dtype is torch.float32
    with ferry.activate("mps", quiet=True), ferry.fixes.apply():
        assert torch.ones(1, device="cuda").sum(dtype=torch.float64).cuda().dtype is torch.float64


def test_strict_mode_refuses_the_cpu():
    with ferry.activate("mps", quiet=True, strict=True), pytest.raises(StrictError, match="on the CPU"):
        torch.ones(1, device="cuda").double()


@pytest.mark.simulator
def test_counters_and_conversions_get_no_word(shell):
    done = shell.run(
        """
        import numpy as np, torch
        net, total = torch.nn.Linear(256, 256).cuda(), torch.zeros((), dtype=torch.float64, device="cuda")
        for _ in range(2000):
            total += net(torch.from_numpy(np.ones((64, 256))).cuda().float()).mean().detach()
        """,
        "--simulate",
    )
    assert "float64" not in done.stderr


@pytest.mark.simulator
def test_a_large_share_of_the_time_is_named_with_its_line(shell):
    source = """import time, torch
matrix, end = torch.rand(600, 600, device="cuda").double(), time.time() + 3
while time.time() < end:
    matrix.sum(), matrix @ matrix
"""
    said = shell.run(source, "--simulate", "--report", "report.json").stderr
    assert said.count("script.py:4: float64, which MPS lacks, has taken") == 1
    assert "--float64 narrow" in said
    findings = json.loads((shell.folder / "report.json").read_text())["findings"]
    assert [(each["operator"], each["line"]) for each in findings if each["rule"] == "float64-on-cpu"] == [
        ("matmul", 4)
    ]


@pytest.mark.simulator
def test_ranks_exchange_float64_exactly(shell):
    script = shell.write("""
        import torch, torch.distributed as dist
        from torch import nn
        dist.init_process_group("nccl")
        torch.cuda.set_device(rank := dist.get_rank())
        mine = torch.tensor([1e9 + rank * 1e-3], dtype=torch.float64, device="cuda")
        total, parts, whole = mine.clone(), [torch.empty_like(mine) for _ in range(2)], mine.new_empty(2)
        dist.all_reduce(total, async_op=True).wait()
        dist.all_gather(parts, mine), dist.all_gather_into_tensor(whole, mine)
        assert total.item() == 1e9 + (1e9 + 1e-3) and total.is_cuda
        assert torch.cat(parts).tolist() == whole.tolist() == [1e9, 1e9 + 1e-3]

        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x) + self.offset * mine

        net = Net(1, 1)
        net.offset = nn.Parameter(torch.tensor([rank + 0.1], dtype=torch.float64))
        net.register_buffer("count", torch.tensor(rank + 0.1, dtype=torch.float64))
        parallel = nn.parallel.DistributedDataParallel(net.cuda(), device_ids=[rank])
        for _ in range(3):
            net.zero_grad()
            parallel(torch.full((1, 1), float(rank), device="cuda")).sum().backward()
            assert (net.offset.item(), net.count.item(), net.weight.grad.item()) == (0.1, 0.1, 0.5)
            assert net.offset.grad.is_cuda and net.offset.grad.item() == total.item() / 2
        dist.destroy_process_group()
    """)
    shell.ferry("run", "--simulate", *shell.torchrun(2), script)


@pytest.mark.torch_from(2, 3)
def test_float8_keeps_its_type_its_bytes_and_its_rounding(mac):
    small = torch.empty(2, dtype=torch.float8_e5m2, device="cuda").copy_(torch.tensor([1.1, 3.3]).cuda())
    for each in (small, torch.load(stored(small))):
        assert each.is_cuda and torch.finfo(each.dtype).max == 57344
        assert (each.float().tolist(), each.view(torch.uint8).tolist()) == ([1, 3.5], [60, 67])
