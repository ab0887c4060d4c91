"""What works on a GPU works on the simulated one, with the CPU's numbers."""

import copy
import io
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchferry as ferry

pytestmark = pytest.mark.two_gpus


def results_and_gradients(module, inputs, device):
    module = copy.deepcopy(module).to(device)
    output = module(*(each.to(device) for each in inputs))
    output = output[0] if isinstance(output, tuple) else output
    assert output.device == torch.device(device)
    (output * torch.linspace(-1, 1, output.numel(), device=device).view(output.shape)).sum().backward()
    return [each.cpu().to_dense() for each in (output, *(parameter.grad for parameter in module.parameters()))]


MODULES = {
    "convolutions": lambda: (nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.GroupNorm(2, 4)), torch.randn(2, 4, 6, 6)),
    "batch norm": lambda: (nn.BatchNorm1d(4), torch.randn(5, 4)),
    "rms norm": lambda: (nn.RMSNorm(4), torch.randn(5, 4)),
    "lstm": lambda: (nn.LSTM(4, 3, 2, bidirectional=True, proj_size=2), torch.randn(5, 2, 4)),
    "gru": lambda: (nn.GRU(4, 3, 2), torch.randn(5, 2, 4)),
    "gru without bias": lambda: (nn.GRU(4, 3, bias=False), torch.randn(5, 2, 4)),
    "rnn": lambda: (nn.RNN(4, 3), torch.randn(5, 2, 4)),
    "lstm cell": lambda: (nn.LSTMCell(4, 3), torch.randn(2, 4)),
    "transformer": lambda: (nn.TransformerEncoderLayer(16, 2, 8, dropout=0.0), torch.randn(5, 2, 16)),
    "sparse embedding": lambda: (nn.Embedding(9, 4, sparse=True), torch.tensor([1, 1, 5])),
    "embedding bag": lambda: (nn.EmbeddingBag(9, 4), torch.tensor([[1, 1, 5]])),
    "weight norm": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), torch.randn(2, 4)),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_gives_the_cpus_results_and_gradients(name):
    module, *inputs = MODULES[name]()
    expected = results_and_gradients(module, inputs, "cpu")
    assert_close(results_and_gradients(module, inputs, "cuda:1"), expected, atol=1e-4, rtol=1e-4)


def test_a_padded_transformer_takes_its_nested_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 8, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        assert_close(encoder.cuda()(x.cuda(), src_key_padding_mask=padding.cuda()).cpu(), expected)
    assert not expected[1, 3:].any()


def test_packed_sequences_keep_their_lengths_on_the_cpu():
    lstm, x, lengths = nn.LSTM(4, 3), torch.randn(5, 2, 4), torch.tensor([3, 5])

    def run(lstm, x):
        return nn.utils.rnn.pad_packed_sequence(lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, False, False))[0])

    expected = run(lstm, x)
    assert_close(run(lstm.cuda(), x.cuda()), expected, check_device=False)


@pytest.mark.parametrize(
    "dtype, mask, heads",
    [
        *itertools.product([torch.float32, torch.bfloat16], [None, "causal", "bool", "learned"], [4]),
        (torch.float16, "causal", 2),
    ],
)
def test_fused_attention_agrees_with_the_plain_one(dtype, mask, heads):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    tensors = [
        torch.randn(2, count, 5, 8, device="cuda", dtype=dtype, requires_grad=True) for count in (4, heads, heads)
    ]
    options = {"is_causal": mask == "causal", "enable_gqa": heads != 4}
    if mask == "bool":
        options["attn_mask"] = torch.ones(5, 5, dtype=torch.bool, device="cuda").triu()
    if mask == "learned":
        tensors.append(torch.randn(5, 5, device="cuda", dtype=dtype, requires_grad=True))

    def run(*backends):
        with sdpa_kernel(list(backends)):
            output = F.scaled_dot_product_attention(*tensors, **options)
        return output, *torch.autograd.grad(output.square().sum(), tensors)

    loose = {"atol": 1e-4, "rtol": 1e-4} if dtype is torch.float32 else {"atol": 0.1, "rtol": 0.05}
    assert_close(run(SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION), run(SDPBackend.MATH), **loose)


def test_attention_drops_the_same_weights_in_its_backward_pass():
    query, key = (torch.randn(1, 2, 8, 8, device="cuda", requires_grad=True) for _ in range(2))
    value = torch.eye(8, device="cuda").repeat(1, 2, 1, 1).requires_grad_()  # so the result is the weights
    weights = F.scaled_dot_product_attention(query, key, value, dropout_p=0.5)
    expected = ((query @ key.mT / 8**0.5).softmax(-1) * (weights != 0) * 2) @ value
    assert 30 < (weights == 0).sum() < 100
    gradient = torch.randn_like(weights)
    assert_close(*((each, *torch.autograd.grad(each, (query, key, value), gradient)) for each in (weights, expected)))


def test_fused_attention_keeps_no_scores_in_memory():
    query = torch.randn(1, 1, 512, 8, device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    F.scaled_dot_product_attention(query, query, query, dropout_p=0.1).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 512 * 512


def test_autocast_follows_cudas_table():
    x = torch.randn(3, 4, device="cuda")
    with torch.autocast("cuda"):
        product = x @ x.t()
        assert [each.dtype for each in (product, product.softmax(0), product.sum())] == [torch.half, *[torch.float] * 2]
        assert (x.cpu() @ x.cpu().t()).dtype is torch.float32
    with torch.autocast("cuda", torch.bfloat16):
        assert nn.LSTM(4, 2).cuda()(x)[0].dtype is torch.float16


def test_a_softmax_from_half_to_float_has_a_half_gradient():
    x = torch.randn(3, 4, dtype=torch.half)
    for function in (torch.softmax, torch.log_softmax):
        leaves = [x.to(device, copy=True).requires_grad_() for device in ("cpu", "cuda")]
        for leaf in leaves:
            function(leaf, 1, torch.float32)[:, 0].sum().backward()
        assert_close(leaves[1].grad.cpu(), leaves[0].grad)


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {"capturable": True}, {}])
def test_torchs_scaler_steps_and_skips(options):
    weight = nn.Parameter(torch.ones(2, device="cuda"))
    optimizer, scaler = torch.optim.Adam([weight], lr=0.1, **options), torch.amp.GradScaler("cuda", init_scale=8.0)
    for factor in (1.0, float("inf")):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == (pytest.approx([0.9, 0.9], abs=1e-5), 4.0)


def test_each_generator_has_its_own_state():
    on_cpu, on_first = torch.get_rng_state(), torch.cuda.get_rng_state(0)
    drawn = torch.rand(4, device="cuda:1"), F.dropout(torch.ones(64, device="cuda:1"))
    assert torch.equal(on_cpu, torch.get_rng_state()) and torch.equal(on_first, torch.cuda.get_rng_state(0))
    torch.manual_seed(0)
    assert not torch.equal(drawn[0].cpu(), torch.rand(4))
    assert_close((torch.rand(4, device="cuda:1"), F.dropout(torch.ones(64, device="cuda:1"))), drawn)
    assert not torch.equal(torch.rand(4, device="cuda:1"), drawn[0])


def test_a_generators_state_is_a_seed_and_an_offset():
    generator = torch.Generator("cuda").manual_seed(7)
    torch.rand(1, device="cuda", generator=generator)
    assert generator.get_state().view(torch.int64).tolist() == [7, 4]
    twin = pickle.loads(pickle.dumps(generator))
    assert torch.equal(*(torch.randperm(9, device="cuda", generator=each) for each in (generator, twin)))


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_file_keeps_each_tensors_device(as_zip):
    shared = torch.arange(4.0, device="cuda:1")
    torch.save(
        [shared, shared[2:], torch.ones(1, device="cuda")], file := io.BytesIO(), _use_new_zipfile_serialization=as_zip
    )
    whole, view, other = torch.load(io.BytesIO(file.getvalue()))
    whole.add_(1)
    assert (str(whole.device), view.tolist(), str(other.device)) == ("cuda:1", [3, 4], "cuda:0")
    assert torch.load(io.BytesIO(file.getvalue()), map_location={"cuda:1": "cpu"})[0].is_cpu


def test_the_current_device_decides_where_cuda_is():
    with torch.cuda.device(1):
        made = torch.ones(1).cuda(), torch.zeros(1, device="cuda"), torch.cuda.FloatTensor([1]), torch.eye(1, device=1)
    assert {each.get_device() for each in made} == {1} and torch.cuda.current_device() == 0
    assert made[0].resize_(9).get_device() == made[0].untyped_storage().device.index == 1


def test_legacy_types():
    x = torch.cuda.LongTensor(2, 3)
    assert isinstance(x, torch.cuda.LongTensor) and torch.cuda.LongTensor.is_cuda and not torch.LongTensor.is_cuda
    assert torch.ones(1).type(torch.cuda.HalfTensor).type() == "torch.cuda.HalfTensor"
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    try:
        assert torch.Tensor([1]).is_cuda and torch.rand(1).is_cuda
    finally:
        torch.set_default_tensor_type("torch.FloatTensor")


def test_pinned_memory():
    (batch,) = torch.utils.data.DataLoader([torch.ones(2)], pin_memory=True)
    assert batch.is_pinned() and torch.empty(2, pin_memory=True).is_pinned() and not torch.ones(2).is_pinned()
    assert batch.cuda(non_blocking=True).to("cpu", non_blocking=True).is_pinned()


def test_streams_and_events():
    side, (start, end) = torch.cuda.Stream(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    x = torch.ones(2, device="cuda", requires_grad=True)
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.cuda.nvtx.range("side"):
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
        x.record_stream(side)
        (x * 3).sum().backward()
    end.record(side)
    end.synchronize()
    assert torch.cuda.current_stream() == torch.cuda.default_stream() and torch.cuda.Stream(1).device.index == 1
    assert start.elapsed_time(end) > 0 and x.grad.tolist() == [3, 3]


def test_data_parallel():
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Tanh()).cuda(), torch.randn(6, 4)
    seen = set()
    model[1].register_forward_hook(lambda _, inputs, output: seen.add((output.get_device(), len(output))))
    actual = torch.autograd.grad(nn.DataParallel(model)(x).sum(), model.parameters())
    assert seen == {(0, 3), (1, 3)}
    assert_close(actual, torch.autograd.grad(model(x.cuda()).sum(), model.parameters()))


def test_compiled_code_is_traced_and_trains():
    layer = nn.TransformerEncoderLayer(16, 2, 8, dropout=0.0, batch_first=True).cuda()
    x = torch.randn(2, 5, 16, device="cuda")

    def run(module):
        with torch.autocast("cuda"):
            output = module(x)
        return output, *torch.autograd.grad(output[..., 0].sum(), layer.parameters())

    assert_close(run(torch.compile(layer, fullgraph=True, mode="reduce-overhead")), run(layer), atol=0.02, rtol=0.02)


def test_memory_figures_are_each_gpus_own():
    torch.cuda.reset_peak_memory_stats(1)
    before = [torch.cuda.memory_allocated(index) for index in (0, 1)]
    kept = torch.ones(1, device="cuda:1")
    torch.ones(1024, device="cuda:1").exp()
    assert [torch.cuda.memory_allocated(index) for index in (0, 1)] == [before[0], before[1] + 512]
    assert torch.cuda.max_memory_allocated(1) == before[1] + 512 + 2 * 4096
    kept.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated(1) == before[1]
    assert "Allocated memory" in torch.cuda.memory_summary(1)


def test_a_resized_storage_keeps_its_values():
    x = torch.arange(4, dtype=torch.uint8, device="cuda:1")
    storage = x.untyped_storage().resize_(4096)
    assert (x.tolist(), storage.nbytes(), storage.device) == ([0, 1, 2, 3], 4096, x.device)


def test_the_profiler_runs():
    activities = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[activities.CPU, activities.CUDA], profile_memory=True) as profile:
        torch.ones(2, device="cuda").exp()
    assert "aten::exp" in profile.key_averages().table(sort_by="cuda_time_total")


def test_libraries_choose_the_gpu(tmp_path):
    accelerate, lightning, transformers = map(pytest.importorskip, ("accelerate", "lightning", "transformers"))

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear, self.seen = nn.Linear(2, 1), set()

        def forward(self, x, labels):
            self.seen.add(((output := self.linear(x)).device.type, output.dtype))
            return {"loss": F.mse_loss(output, labels)}

        def training_step(self, batch):
            return self(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    rows = [{"x": torch.randn(2), "labels": torch.randn(1)} for _ in range(4)]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=2, devices=1, precision="16-mixed", **quiet)
    trainer.fit(first := Model(), torch.utils.data.DataLoader(rows, 2))
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, bf16=True, report_to=[], save_strategy="no")
    transformers.Trainer(second := Model(), arguments, train_dataset=rows).train()
    assert first.seen == {("cuda", torch.float16)} and {device for device, _ in second.seen} == {"cuda"}
    assert accelerate.Accelerator().device.type == "cuda"


def test_our_scaler_follows_a_model_from_the_cpu_to_two_gpus():
    layers, scaler = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(2)), ferry.GradScaler(init_scale=8.0)
    optimizer = torch.optim.SGD([nn.init.ones_(layer.weight) for layer in layers], lr=0.25)
    for devices, last in [(("cpu", "cpu"), 1.0), ((1, 1), 1.0), ((0, 1), 1.0), ((0, 1), float("inf"))]:
        optimizer.zero_grad()
        first, second = (layer.to(device).weight.sum() for layer, device in zip(layers, devices, strict=True))
        scaler.scale(first + (second * last).to(first.device)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert [layer.weight.item() for layer in layers] == [0.25, 0.25] and scaler.get_scale() == 4


def test_checkpoints_restore_every_gpus_generator(tmp_path):
    checkpoints = ferry.Checkpoints(tmp_path, model=nn.Linear(1, 1).cuda())
    checkpoints.save(1)
    drawn = [torch.rand(2, device=index) for index in (0, 1)]
    checkpoints.restore()
    assert_close([torch.rand(2, device=index) for index in (0, 1)], drawn)


def test_our_scaler_takes_bfloat16_gradients_which_cudas_kernel_lacks():
    weight = nn.Parameter(torch.ones(1, device="cuda", dtype=torch.bfloat16))
    scaler = ferry.GradScaler()
    scaler.scale(weight.sum()).backward()
    scaler.step(torch.optim.SGD([weight], lr=0.25))
    assert weight.item() == 0.75


def test_compiled_checkpoints_drop_the_same_values_again():
    x = torch.ones(64, device="cuda", requires_grad=True)
    output = torch.compile(lambda x: checkpoint(lambda x: F.dropout(x).square(), x, use_reentrant=False))(x)
    output.sum().backward()
    torch.compiler.cudagraph_mark_step_begin()
    assert 0 < output.count_nonzero() < 64 and torch.equal(x.grad, 2 * output)


def test_torchscript_runs_more_than_once():
    function, x = torch.jit.trace(lambda x: x * (1 + x.erf()), torch.ones(2).cuda()), torch.zeros(2).cuda()
    assert [function(x).tolist() for _ in range(3)] == [[0, 0]] * 3
