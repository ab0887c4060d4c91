"""CUDA code under `activate`, on each device present."""

import _ctypes
import copy
import io
import pickle
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
import torch.fx
import torch.nn.functional as F
from redirecting import in_library, real_device, stored
from torch import nn

import torchferry as ferry
from torchferry._patch import factories
from torchferry.cuda.api import name_table
from torchferry.errors import StrictError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
FIRST = torch.device("cuda:0")

PLACEMENTS = {
    "string": lambda: torch.ones(2).to("cuda:3"),
    "device": lambda: torch.ones(2).to(torch.device("cuda", 1), torch.float32, True),
    "keyword": lambda: torch.ones(2).to(device="cuda", non_blocking=True),
    "index": lambda: torch.ones(2).to(1),
    "numpy index": lambda: torch.ones(2, device=np.int64(0)),
    "device from index": lambda: torch.ones(2, device=torch.device(1)),
    "method": lambda: torch.ones(2).cuda(0, non_blocking=True),
    "like": lambda: torch.ones_like(torch.zeros(2), device="cuda"),
    "as_tensor": lambda: torch.as_tensor([1.0, 1.0], device="cuda"),
    "new": lambda: torch.zeros(1).new_ones(2, device="cuda"),
    "normal": lambda: torch.normal(1.0, 0.0, (2,), device="cuda"),
    "generator": lambda: torch.rand(2, device="cuda", generator=torch.Generator("cuda")).ceil(),
    "module": lambda: nn.LayerNorm(2).cuda().weight,
    "module to": lambda: nn.LayerNorm(2).to(0).weight,
    "constructor": lambda: nn.LayerNorm(2, device="cuda").weight,
    "to_empty": lambda: nn.init.ones_(nn.LayerNorm(2, device="meta").to_empty(device="cuda").weight),
    "legacy type": lambda: torch.cuda.FloatTensor([1, 1]),
    "lazy": lambda: nn.LazyBatchNorm1d(eps=0.5).cuda().eval()(torch.zeros(1, 2).cuda())[0] + 1,
    "storage": lambda: torch.empty(0, device="cuda").set_(torch.ones(2).storage().cuda()),
    "legacy sparse": lambda: torch.cuda.sparse.FloatTensor(torch.arange(2)[None], torch.ones(2), (2,)).to_dense(),
    "legacy size": lambda: torch.cuda.LongTensor(2).fill_(1),
    "type": lambda: torch.ones(2).type(torch.cuda.HalfTensor),
    "type string": lambda: torch.ones(2).type("torch.cuda.ByteTensor"),
    "own type": lambda: torch.ones(2).type(torch.ones(1).cuda().type()),
    "sparse": lambda: torch.sparse_coo_tensor([[0, 1]], [1.0, 1.0], device="cuda").to_dense(),
    "pinned": lambda: torch.ones(2, pin_memory=True).pin_memory().cuda(),
    "map_location": lambda: torch.load(stored(torch.ones(2)), map_location=torch.device("cuda:1")),
    "map function": lambda: torch.load(stored(torch.ones(2)), map_location=lambda storage, _: storage.cuda(0)),
    "map table": lambda: torch.load(stored(torch.ones(2)), map_location={"cpu": "cuda:0"}),
    "mps": lambda: torch.ones(2, device="cuda" if torch.backends.mps.is_available() else "mps"),
}


@pytest.mark.parametrize("name", PLACEMENTS)
def test_every_way_to_name_cuda(real, name):
    tensor = PLACEMENTS[name]()
    assert real_device(tensor) == real and tensor.device.type == "cuda" and tensor.is_cuda and tensor.tolist() == [1, 1]


@pytest.mark.torch_from(2, 1)
def test_defaults(real):
    with torch.device("cuda"):
        assert torch.ones(1).device == nn.Linear(1, 1).weight.device == FIRST
    torch.set_default_device("cuda")
    assert torch.arange(2).device == FIRST
    torch.set_default_device(None)
    torch.set_default_tensor_type("torch.cuda.HalfTensor")
    made = [torch.ones(1), torch.Tensor([1.0])]
    torch.set_default_tensor_type(torch.FloatTensor)
    assert [(t.device, t.dtype) for t in made] == [(FIRST, torch.float16)] * 2 and torch.Tensor(1).device.type == "cpu"


@pytest.mark.torch_from(2, 0)
def test_no_factory_that_torch_lists_is_missed():
    from torch.utils._device import _device_constructors

    wrapped = {getattr(owner, name) for owner, name in factories.functions()}
    assert {factory.__name__ for factory in _device_constructors() - wrapped} <= {"empty_quantized", "vander", "fill"}


def test_files_that_name_cuda(real, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
        file = stored(torch.ones(2))
    assert torch.load(file).device == torch.device("cuda:1")
    library = pytest.importorskip("safetensors.torch")
    library.save_file({"w": torch.ones(2)}, tmp_path / "w")
    assert library.load_file(tmp_path / "w", device="cuda")["w"].device == FIRST
    with pytest.importorskip("safetensors").safe_open(tmp_path / "w", framework="pt", device=0) as opened:
        assert opened.get_tensor("w").device == opened.get_slice("w")[:1].device == FIRST


def test_only_own_code_sees_cuda(real):
    tensor = torch.ones(1).cuda()
    assert torch.cuda.is_available() and torch.cuda.device_count() == 1 and isinstance(tensor, torch.cuda.FloatTensor)
    assert in_library("torch.cuda.is_available(), torch.cuda.device_count(), t.is_cuda", t=tensor) == (False, 0, False)
    assert in_library("torch.ones(1).to(d).device == real, torch.cuda.synchronize(d)", d=FIRST, real=real) == (
        True,
        None,
    )
    assert torch.device("cuda").type == "cuda" and type(torch.device(0)) is torch.device is type(tensor.device)


def test_a_package_can_count_as_own_code(real):
    with ferry.activate(real, quiet=True, own=["library"], gpus=4):
        assert in_library("torch.cuda.device_count()") == 4
    assert in_library("torch.cuda.device_count()") == 0 and torch.cuda.device_count() == 1


def test_what_needs_no_cuda_is_not_harmed(real):
    class Table(torch.Tensor):
        factory = torch.zeros

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.zeros_like or func in {torch.sum}:
                return "handled"
            return super().__torch_function__(func, types, args, kwargs)

    assert not torch.ones(1).is_cuda
    table = torch.ones(1).as_subclass(Table)
    assert torch.zeros_like(table) == torch.sum(table) == "handled" and table.factory(3).shape == (3,)
    assert pickle.loads(pickle.dumps(torch.randn)) is copy.deepcopy(torch.randn) is torch.randn
    assert torch.fx.symbolic_trace(lambda x: torch.ones_like(x) + x.to("cpu"))(torch.ones(1)).item() == 2
    with pytest.raises(RuntimeError, match="(?i)device"):
        torch.ones(1, device="cuda:x")


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is not redirected where it works")
def test_undo_restores_torch_and_prints_the_summary(capsys):
    def everything():
        return [
            dict(vars(owner))
            for owner in (torch.Tensor, torch.nn.Module, torch.device, torch.Generator, torch.cuda.nvtx)
        ]

    before, zeros = everything(), torch.zeros
    with ferry.activate("cpu"):
        kept = torch.zeros
        for _ in range(3):
            kept(1, device="cuda")
    assert everything() == before and torch.zeros is zeros and not torch.cuda.is_available()
    with pytest.raises((AssertionError, RuntimeError)):
        kept(1, device="cuda")
    said = capsys.readouterr().err
    assert "running on cpu" in said and "test_redirect.py:" in said and "torch.zeros: cuda -> cpu (3x)" in said


def test_gpus_0_leaves_cuda_absent(real):
    with ferry.activate(real, quiet=True, gpus=0):
        assert not torch.cuda.is_available()
        with pytest.raises((AssertionError, RuntimeError)):
            torch.ones(1).cuda()


def test_threads_are_redirected(real):
    seen = []
    thread = threading.Thread(target=lambda: seen.append((torch.ones(1).cuda().device, torch.cuda.is_available())))
    thread.start()
    thread.join()
    assert seen == [(FIRST, True)]


def test_no_public_name_of_torch_cuda_is_unclassified():
    classified = {name for group in name_table.GROUPS for name in group.names.split()}
    public = set(torch.cuda.__all__) if hasattr(torch.cuda, "__all__") else set()
    public |= {
        name
        for name, value in vars(torch.cuda).items()
        if str(getattr(value, "__module__", "")).startswith("torch.cuda")
    }
    names = {
        name for name in public if name[0] != "_" and not isinstance(getattr(torch.cuda, name, None), types.ModuleType)
    }
    for module in ("amp", "nvtx", "profiler", "nccl", "gds"):
        names |= {f"{module}.{name}" for name in getattr(getattr(torch.cuda, module, None), "__all__", ())}
    assert names - classified == set()


@pytest.mark.parametrize(
    "group", [group for group in name_table.GROUPS if group.verdict == "refused"], ids=lambda g: g.behaviour
)
def test_refusals_name_the_feature_and_the_way_round(real, group):

    for name in group.names.split():
        try:
            feature = eval(f"torch.cuda.{name}")
        except AttributeError:
            continue
        with pytest.raises(UnsupportedError, match=f"{group.behaviour}.*--gpus 0"):
            feature()


def test_a_cuda_extension_is_refused_when_it_is_called(real):
    extensions = pytest.importorskip("torch.utils.cpp_extension")
    fused = extensions.load("fused", ["a.cpp", "b.cu"])

    def twice(x):
        return x * 2 if x.device.type == "cpu" else fused.twice(x)

    assert twice(torch.ones(1)) == 2
    with pytest.raises(UnsupportedError, match="CUDA extension 'fused'.*--tensor-device real"):
        twice(torch.ones(1).cuda())
    with ferry.activate("cpu", quiet=True, tensor_device="real"):
        assert twice(torch.ones(1).cuda()) == 2


def test_a_script_that_catches_a_failed_build_takes_its_plain_path(real):
    extensions = pytest.importorskip("torch.utils.cpp_extension")
    try:
        fused = extensions.load("guarded", ["b.cu"])
    except Exception:
        fused = None
    assert fused is None


def test_properties_memory_and_tools(real):
    cuda = torch.cuda
    assert real.type in cuda.get_device_name(0) and cuda.get_device_properties("cuda").total_memory > 2**28
    before, held = cuda.memory_allocated(), torch.ones(2**24, device="cuda")
    assert cuda.max_memory_allocated() >= before + held.numel() * 3 and cuda.memory_stats()["num_ooms"] == 0
    assert 0 < cuda.mem_get_info()[0] < cuda.mem_get_info()[1] and "MiB" in cuda.memory_summary()
    with cuda.device(2), cuda.nvtx.range("step"):
        assert (cuda.current_device(), held.get_device(), held.cuda().get_device()) == (2, 0, 2)
    assert (
        cuda.current_device() == cuda.utilization() == 0
        and torch.version.cuda.split(".")
        and torch.backends.cudnn.version() >= 0
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        held.sum()
    assert "aten::sum" in profile.key_averages().table()


def test_events_measure_time_and_streams_keep_order(real):
    start, end, side = torch.cuda.Event(enable_timing=True), torch.cuda.Event(True), torch.cuda.Stream()
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() is side and isinstance(side, torch.cuda.Stream)
        torch.ones(1).cuda().record_stream(side)
        time.sleep(0.02)
    side.record_event(end).synchronize()
    assert start.elapsed_time(end) >= 20 and torch.cuda.current_stream() is torch.cuda.default_stream()


def test_a_stream_is_current_in_its_own_thread_and_can_be_subclassed(real):
    class Named(torch.cuda.Stream):
        def __init__(self, priority):
            super().__init__()
            self.name = "copy"

        def synchronize(self):
            return super().synchronize() or self.name

    side, seen = Named(priority=-1), []
    with torch.cuda.StreamContext(side), torch.cuda.device(1):
        thread = threading.Thread(
            target=lambda: seen.extend([torch.cuda.current_stream(), torch.cuda.current_device()])
        )
        thread.start()
        thread.join()
        assert torch.cuda.current_stream() is side
    assert seen == [torch.cuda.default_stream(), 0]
    assert isinstance(side, Named) and (side.synchronize(), side.priority) == ("copy", -1)


def test_seeds_and_rng_state(real):
    torch.manual_seed(1)
    on_host = torch.rand(2)
    torch.manual_seed(1)
    torch.cuda.manual_seed_all(5)
    assert torch.equal(torch.rand(2), on_host)
    first = torch.rand(2, device="cuda")
    torch.cuda.manual_seed(5)
    state = torch.cuda.get_rng_state_all()
    assert torch.equal(torch.rand(2, device="cuda"), first) and torch.cuda.initial_seed() == 5
    torch.cuda.set_rng_state_all(state)
    assert torch.equal(torch.rand(2, device="cuda"), first)
    with pytest.warns(UserWarning, match="not a GPU generator's"):
        torch.cuda.set_rng_state(torch.get_rng_state())


def test_data_parallel_keeps_its_module_and_key_names(real):
    model = nn.DataParallel(nn.Linear(2, 1), device_ids=[0, 1]).cuda()
    assert model(torch.ones(4, 2)).device == FIRST and list(model.state_dict()) == ["module.weight", "module.bias"]
    assert model.device_ids == [0, 1] and b"torchferry" not in pickle.dumps(model)


def test_a_data_parallel_subclass_can_use_the_building_blocks(real):
    class Custom(nn.DataParallel):
        def forward(self, *inputs):
            inputs, kwargs = self.scatter(inputs, {}, self.device_ids)
            replicas = self.replicate(self.module, self.device_ids[: len(inputs)])
            return self.gather(self.parallel_apply(replicas, inputs, kwargs), self.output_device)

    assert Custom(nn.Linear(2, 1).cuda(), device_ids=[0, 1])(torch.ones(4, 2)).shape == (4, 1)


@pytest.mark.torch_from(2, 0)
def test_a_script_for_the_mac_runs_too(real):
    torch.mps.synchronize()
    assert torch.ones(2**16, device="mps").sum() == 2**16 and torch.mps.driver_allocated_memory() > 0


@pytest.mark.torch_from(2, 3)
@pytest.mark.parametrize("flag", ["fused", "capturable"])
def test_optimizer_flags(real, flag):
    weight = torch.ones(2, device="cuda", requires_grad=True)
    weight.sum().backward()
    torch.optim.AdamW([{"params": iter([weight])}], lr=0.5, weight_decay=0, **{flag: True}).step()
    assert weight.tolist() == pytest.approx([0.5, 0.5])


@pytest.mark.torch_from(2, 4)
@pytest.mark.parametrize("precision", ["keep", "bf16", "fp32"])
def test_a_replaced_type_does_not_break_the_script(real, precision):
    from torch.utils.checkpoint import checkpoint

    expected = {"keep": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}[precision]
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)).cuda()
    x, buffer = torch.ones(2, 4).cuda().half(), torch.zeros(2, 4).cuda().half()
    with ferry.activate(real, precision=precision, quiet=True), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with torch.cuda.amp.autocast():
            assert torch.is_autocast_enabled() and torch.get_autocast_gpu_dtype() is expected
            out = checkpoint(model, x, use_reentrant=False)
            buffer[torch.tensor([0, 1])] = out.detach()
            assert torch.cat([x, out]).shape == (4, 4) and copy.deepcopy(model).half()(x).dtype is expected
            with torch.autocast("cuda", enabled=False):
                assert model(x.float()).dtype is torch.float32
        out.sum().backward()
        assert out.dtype is expected and np.allclose(out.detach().cpu().numpy(), buffer.cpu().numpy(), atol=0.01)


def test_a_disabled_autocast_may_name_a_type_that_the_device_lacks(real):
    x = torch.ones(2, 2).cuda()
    with torch.cuda.amp.autocast(enabled=False):
        assert (x @ x).dtype is torch.float32


@pytest.mark.torch_from(2, 4)
def test_strict_refuses_a_precision_change_and_keep_avoids_it(real):
    with (
        ferry.activate(real, precision="fp32", strict=True, quiet=True),
        pytest.raises(StrictError, match="float16 -> float32"),
    ):
        torch.autocast("cuda")
    with ferry.activate(real, precision="keep", strict=True, quiet=True), torch.autocast("cuda"):
        assert (torch.ones(1, 1).cuda() @ torch.ones(1, 1).cuda()).dtype is torch.float16


@pytest.mark.torch_from(2, 4)
def test_a_nested_region_inherits_the_type(real):
    one = torch.ones(1, 1).cuda()
    with (
        ferry.activate(real, precision="keep", quiet=True),
        torch.autocast("cuda", torch.bfloat16),
        torch.autocast("cuda"),
    ):
        assert (one @ one).dtype is torch.bfloat16


@pytest.mark.torch_from(2, 4)
def test_custom_functions_follow_the_region(real):
    class Double(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            return x * 2

    with torch.autocast("cuda"):
        assert Double.apply(torch.ones(1).cuda().half()).dtype is torch.float32


def test_the_scaler_really_scales_and_pickles_as_torchs(real):
    scaler, weight = torch.cuda.amp.GradScaler(init_scale=4.0), torch.ones(1, device="cuda", requires_grad=True)
    scaler.scale(weight * float("inf")).backward()
    scaler.step(torch.optim.SGD([weight], lr=1))
    scaler.update()
    assert isinstance(scaler, torch.cuda.amp.GradScaler) and weight.item() == 1 and scaler.get_scale() == 2
    assert b"torchferry" not in pickle.dumps(scaler) and pickle.loads(pickle.dumps(scaler)).get_scale() == 2


@pytest.mark.torch_from(2, 4)
def test_a_request_for_flash_attention_is_met(real):
    x = torch.ones(1, 1, 2, 8, device="cuda", requires_grad=True)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        assert torch.allclose(F.scaled_dot_product_attention(x, x, x), x)


class Scripted(nn.Module):
    def forward(self, x: torch.Tensor, device: torch.device):
        total = torch.ones(2, device="cuda") + torch.zeros(2).cuda() + torch.ones_like(x, device=device)
        return total + x.to("cuda:0") if x.is_cuda else total


@pytest.mark.torch_from(2, 0)
@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript(real):
    def function(x):
        return x + torch.ones(2, device=torch.device("cuda"))

    x = torch.ones(2).cuda()
    assert torch.jit.script(function)(x).tolist() == [2, 2]
    torch.jit.save(torch.jit.script(Scripted()), file := io.BytesIO())
    file.seek(0)
    assert torch.jit.load(file, map_location="cuda")(x, torch.device("cuda")).tolist() == [3, 3]


@pytest.mark.torch_from(2, 5)
def test_compiled_code_gets_the_eager_answers_in_one_graph(real):
    library = in_library("lambda t: t + (10 if t.is_cuda or torch.cuda.is_available() else 0)")

    def step(x, weight):
        torch.cuda.nvtx.range_push("step")
        with torch.autocast("cuda", dtype=torch.bfloat16):
            x = x.cuda() @ weight.to("cuda") + torch.tensor([1.0], device="cuda") + x.new_zeros(1, device=0)
        return library(x + torch.cuda.device_count() if x.is_cuda and torch.cuda.is_available() else -x)

    arguments = torch.ones(1, 2).cuda(), torch.ones(2, 1)
    assert (
        torch.compile(step, fullgraph=True, backend="aot_eager")(*arguments).tolist()
        == step(*arguments).tolist()
        == [[4]]
    )


@pytest.mark.torch_from(2, 5)
def test_compiled_code_may_break_its_graph_for_an_event(real):
    def timed(x):
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return x.cuda() + (torch.cuda.mem_get_info()[1] > 0)

    assert torch.compile(timed, backend="eager")(torch.ones(1)).item() == 2


@pytest.mark.torch_from(2, 5)
def test_compiled_code_may_choose_its_device_in_a_block(real):
    def launch(x):
        with torch.cuda.device(x.device), torch.cuda.device(x.device.index), torch.cuda.device(0):
            y = x + 1
            torch._dynamo.graph_break()
            return y * 2

    assert torch.compile(launch, backend="eager")(torch.ones(1).cuda()).item() == 4


def test_a_librarys_own_parameter_can_parse_an_index(real):
    assert torch.ones(2).to(torch._C._nn._parse_to(0)[0]).is_cuda


def test_the_cuda_version_has_the_capability_that_is_reported(real):
    assert torch.cuda.get_device_capability() == (8, 0) and tuple(map(int, torch.version.cuda.split("."))) >= (11, 0)


def test_a_scaler_takes_the_empty_state_of_a_disabled_one(real):
    scaler = torch.cuda.amp.GradScaler(init_scale=4.0)
    scaler.load_state_dict(torch.cuda.amp.GradScaler(enabled=False).state_dict())
    assert scaler.get_scale() == 4


@pytest.mark.torch_from(2, 4)
def test_generic_events_and_streams_take_cuda(real):
    start, end = torch.Event("cuda", enable_timing=True), torch.Event(device="cuda:0", enable_timing=True)
    start.record()
    time.sleep(0.02)
    end.record(torch.Stream("cuda"))
    end.synchronize()
    assert start.elapsed_time(end) >= 20


@pytest.mark.torch_from(2, 0)
def test_a_kernel_may_be_registered_before_its_schema(real):
    library = torch.library.Library("later", "IMPL")
    library.impl("op", lambda x: x, "CPU")
    torch.ops.load_library(_ctypes.__file__)  # any shared library: loading one makes the fixes look for new operators
    assert _ctypes.__file__ in torch.ops.loaded_libraries
    library._destroy()


@pytest.mark.parametrize("nothing", ["", "-1"])
def test_a_script_can_hide_the_gpu_from_itself(torchferry_device, monkeypatch, nothing):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with ferry.activate(torchferry_device, quiet=True):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", nothing)
        assert (torch.cuda.is_available(), torch.cuda.device_count()) == (False, 0)
    with ferry.activate(torchferry_device, quiet=True):  # now it was set from outside
        assert (torch.cuda.is_available(), torch.cuda.device_count()) == (True, 1)
