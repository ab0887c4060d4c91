import collections
import copy
import functools
import io
import warnings

import pytest
import torch
from torch import nn

import torchferry as ferry
from torchferry import _release
from torchferry.errors import CheckpointError, ExportError, TorchferryWarning, UnsupportedError

pytestmark = [pytest.mark.filterwarnings("ignore::torchferry.errors.TorchferryWarning")]
needs_export = pytest.mark.torch_from(2, 9)
both_modes = pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])
X = torch.tensor([1.0, 2.0])


def model_of(forward, **attributes):
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def counter():
    return model_of(lambda self, x: x * self.a.add_(1), a=torch.zeros(2))


def non_leaf():
    return model_of(lambda self, x: x + self.a, a=torch.ones(2, requires_grad=True) * 2)


def detached_parameter():
    p = nn.Parameter(torch.ones(2))
    return model_of(lambda self, x: (self.c.add_(1), x * self.p)[1], p=p, c=p.detach())


def tied():
    p = nn.Parameter(torch.randn(2))
    return model_of(lambda self, x: x * self.p + self.q, p=p, q=p)


def parameter_in_containers():
    p = nn.Parameter(torch.randn(2))
    return model_of(lambda self, x: x * self.table["w"] + self.items[0], p=p, table={"w": p}, items=[p])


def views():
    base = torch.arange(8.0)

    def forward(self, x):
        self.odd.mul_(2)
        return x + self.tail + self.nest["rows"][0][1]

    return model_of(forward, odd=base[1::2], tail=base[6:], nest={"rows": (base.view(4, 2),)})


def silent_buffer():
    def forward(self, x):
        with torch.no_grad():
            self.calls.add_(1)
        return x * 2

    model = model_of(forward)
    model.register_buffer("calls", torch.zeros(()))
    return model


def batch_norm():
    return model_of(lambda self, input: self.norm(torch.stack([input, input * 3])), norm=nn.BatchNorm1d(2))


def complex_views():
    z = torch.tensor([1 + 2j, 3 - 1j])
    return model_of(
        lambda self, x: (self.parts.add_(1), x * self.z.imag + self.c.imag)[1],
        z=z,
        c=z.conj(),
        parts=torch.view_as_real(z),
    )


MODELS = [
    counter,
    non_leaf,
    detached_parameter,
    tied,
    parameter_in_containers,
    views,
    silent_buffer,
    batch_norm,
    complex_views,
]


def values_of(model):
    return {path: tensor.detach().clone() for path, tensor in ferry.tensors.named_tensors(model)}


def reloaded(program, **options):
    ferry.export.save(program, file := io.BytesIO())
    file.seek(0)
    return ferry.export.load(file, **options)


@needs_export
@both_modes
@pytest.mark.parametrize("build", MODELS)
def test_program_follows_the_eager_model_through_every_trip(build, strict, torchferry_device):
    model = build()
    before = values_of(model)
    exported = ferry.export.export(model, (X,), strict=strict)
    there = ferry.to(copy.deepcopy(exported), torchferry_device)
    trips = {"copy": copy.deepcopy(exported), "file": reloaded(exported), "moved file": reloaded(there, device="cpu")}
    trips.update({"there": there, "back": ferry.to(copy.deepcopy(there), "cpu"), "export": exported})
    modules = {name: program.module() for name, program in trips.items()}
    outputs = {
        name: [module(X.to(torchferry_device if name == "there" else "cpu")).cpu() for _ in range(3)]
        for name, module in modules.items()
    }
    torch.testing.assert_close(values_of(model), before)
    expected = [model(X).detach() for _ in range(3)]
    for name in trips:
        torch.testing.assert_close(outputs[name], expected, msg=lambda text, name=name: f"{name}: {text}")
        state = {key: value.cpu() for key, value in modules[name].state_dict().items()}
        torch.testing.assert_close(state, {key: model.state_dict()[key] for key in state})


@needs_export
@pytest.mark.parametrize("build", MODELS)
def test_plain_torch_opens_the_file(build, tmp_path):
    model = build()
    ferry.export.save(ferry.export.export(model, (X,)), tmp_path / "model.pt2")
    assert torch.export.load(tmp_path / "model.pt2").module()(X).shape == model(X).shape


@needs_export
def test_torch_alone_has_the_faults_that_are_mended():
    model = counter()
    torch.export.export(model, (X,))
    assert model.a.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="deepcopy"):
        copy.deepcopy(torch.export.export(non_leaf(), (X,)))


@needs_export
@both_modes
def test_tied_parameters_stay_one_object_and_unwritten_ones_are_not_copied(strict, torchferry_device):
    model = tied()
    program = ferry.export.export(model, (X,), strict=strict)
    assert program.state_dict["p"] is model.p
    for other in (reloaded(program), ferry.to(program, torchferry_device), copy.deepcopy(program)):
        assert other.state_dict["p"] is other.state_dict["q"]
        assert isinstance(other.state_dict["p"], nn.Parameter) and other.state_dict["p"].requires_grad


@needs_export
@both_modes
def test_parameter_reached_through_a_container_is_no_constant(strict):
    with warnings.catch_warnings():
        warnings.simplefilter("error", TorchferryWarning)
        program = ferry.export.export(parameter_in_containers(), (X,), strict=strict)
    assert not program.constants and list(program.graph_signature.parameters) == ["p"]
    module = program.run_decompositions().module()
    module(X).sum().backward()
    assert module.p.grad.tolist() == [2, 3]


def with_gains():
    gain = torch.ones(4, requires_grad=True)
    block = model_of(lambda self, x: x * self.gains[1][:2] + self.tail + self.other["k"], gains=[torch.ones(2), gain])
    block.tail, block.other = gain[2:], {"k": torch.ones(2, requires_grad=True)}
    return model_of(lambda self, x: self.blocks[0](x), blocks=nn.ModuleList([block]))


@needs_export
@both_modes
def test_one_warning_for_each_group_names_the_attributes(strict):
    with pytest.warns(TorchferryWarning) as caught:
        program = ferry.export.export(with_gains(), (X,), strict=strict)
    messages = sorted(str(w.message) for w in caught if w.category is TorchferryWarning)
    assert len(messages) == 2 and all("nn.Parameter" in message for message in messages)
    assert sum("blocks.0.gains[1]" in m and "blocks.0.tail" in m for m in messages) == 1
    assert sum("blocks.0.other['k']" in m for m in messages) == 1
    assert not any(constant.requires_grad for constant in program.constants.values())
    assert program.constants["blocks.0.tail"].storage_offset() == 2


@needs_export
@both_modes
def test_constants_that_require_grad_can_be_an_error_or_parameters(strict):
    model = with_gains()
    with pytest.raises(ExportError, match=r"blocks\.0\.gains\[1\]"):
        ferry.export.export(model, (X,), strict=strict, grad_constants="error")
    program = reloaded(ferry.export.export(model, (X,), strict=strict, grad_constants="promote"))
    module = program.module()
    module(X).sum().backward()
    assert module.get_parameter("blocks.0.gains_1").grad.tolist() == [1, 2, 0, 0]
    assert sorted(dict(module.named_parameters())) == ["blocks.0.gains_1", "blocks.0.other_k", "blocks.0.tail"]
    assert not list(model.parameters()) and model.blocks[0].gains[1].grad is None


@needs_export
def test_a_failed_export_leaves_the_model_as_it_was():
    def forward(self, x):
        self.a.add_(1)
        self.seen.append(x)
        self.calls += 1
        raise KeyError("broken")

    a = torch.zeros(2)
    model = model_of(forward, a=a, seen=[], calls=0)
    with pytest.raises((KeyError, ValueError)):  # torch 2.9 hides it behind an error about the list
        ferry.export.export(model, (X,))
    assert model.a is a and a.tolist() == [0, 0] and a._version == 0 and model.seen == [] and model.calls == 0


class Helper:
    def __init__(self, total):
        self.total = total

    def __call__(self):
        return self.total


class Slotted:
    __slots__ = ("__total",)

    def __init__(self, total):
        self.__total = total

    def get(self):
        return self.__total


# How a tensor is held, and how `forward` gets it back.
HOLDERS = {
    "callable": (Helper, lambda holder: holder()),
    "slots": (Slotted, lambda holder: holder.get()),
    "method": (lambda total: Slotted(total).get, lambda holder: holder()),
    "set": (lambda total: {total}, lambda holder: next(iter(holder))),
    "deque": (lambda total: collections.deque([total], 2), lambda holder: holder[0]),
    "helper in a deque": (lambda total: collections.deque([(Helper(total),)]), lambda holder: holder[0][0]()),
    "helper in a set": (lambda total: {Helper(total)}, lambda holder: next(iter(holder))()),
    "user dict": (lambda total: collections.UserDict(a=total), lambda holder: holder["a"]),
    "closure": (lambda total: lambda: total, lambda holder: holder()),
    "default": (lambda total: lambda kept=total: kept, lambda holder: holder()),
    "partial": (lambda total: functools.partial(lambda kept: kept, total), lambda holder: holder()),
    "class": (lambda total: type("Shared", (), {"total": total})(), lambda holder: holder.total),
    "class's dict": (lambda total: type("Shared", (), {"all": {"a": total}})(), lambda holder: holder.all["a"]),
}


@needs_export
@pytest.mark.parametrize("kind", HOLDERS)
def test_a_tensor_is_left_as_it_was_wherever_the_model_keeps_it(kind):
    (hold, get), total = HOLDERS[kind], torch.zeros(2)
    model = model_of(lambda self, x: get(self.holder).add_(1) * x, holder=hold(total))
    run = ferry.export.export(model, (X,)).module()
    assert [run(X).tolist() for _ in range(2)] == [[1, 2], [2, 4]]
    assert get(model.holder) is total and total.tolist() == [0, 0]


@needs_export
@pytest.mark.parametrize("kind", ["callable", "set", "deque", "closure"])
def test_a_buffer_that_is_written_through_a_holder_is_left_as_it_was(kind):
    (hold, get), total = HOLDERS[kind], torch.zeros(2)
    model = model_of(lambda self, x: get(self.holder).add_(1) * x + self.total, holder=hold(total))
    model.register_buffer("total", total)
    run = ferry.export.export(model, (X,)).module()
    assert total.tolist() == [0, 0] and [run(X).tolist() for _ in range(2)] == [[2, 3], [4, 6]]
    assert get(model.holder) is model.total is total and total.tolist() == [0, 0]


@needs_export
def test_what_forward_adds_to_a_helper_a_set_or_a_deque_is_taken_out_again():
    def forward(self, x):
        self.recent.append(x)
        self.sizes.add(len(x))
        self.helper.total = x
        return x + 1

    model = model_of(forward, recent=collections.deque([1], 1), sizes=set(), helper=Helper(None))
    ferry.export.export(model, (X,))
    assert (list(model.recent), model.sizes, model.helper.total) == ([1], set(), None)


@needs_export
def test_a_cache_on_the_class_keeps_no_fake_tensor():
    class Masked(torch.nn.Module):
        mask = None

        def forward(self, x):
            if Masked.mask is None:
                Masked.mask = Masked.latest = torch.arange(2.0) * 2
            return x + Masked.mask

    run = ferry.export.export(model := Masked(), (X,)).module()
    assert not hasattr(Masked, "latest") and model(X).tolist() == run(X).tolist() == [1, 4]


@needs_export
def test_dynamic_shapes_survive_a_move_and_a_file(torchferry_device):
    model = model_of(lambda self, x: x * self.a + torch.ones(x.shape[0], 1, device=x.device), a=torch.ones(2))
    program = ferry.export.export(model, (torch.ones(3, 2),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    moved = reloaded(program, device=torchferry_device)
    assert moved.module()(torch.ones(7, 2, device=torchferry_device)).sum() == 28
    assert reloaded(moved).module()(torch.ones(5, 2, device=torchferry_device)).device == torchferry_device


def mixed(device_type):
    def forward(self, x):
        with torch.autocast(device_type, dtype=torch.bfloat16):
            low = x[None] @ self.weight
        return low, (x + torch.arange(2, device=x.device)).cpu().double()

    return model_of(forward, weight=nn.Parameter(torch.eye(2)))


@needs_export
@pytest.mark.mps
def test_an_explicit_cpu_stays_while_autocast_regions_move():
    program = ferry.export.export(mixed("mps").to("mps"), (X.to("mps"),))
    on_cpu = ferry.to(program, "cpu")
    assert "mps" not in on_cpu.graph_module.code and on_cpu.module()(X)[0].dtype is torch.bfloat16
    for again in (ferry.to(on_cpu, "mps"), reloaded(program), reloaded(on_cpu, device="mps")):
        low, host = again.module()(X.to("mps"))
        assert (low.device.type, low.dtype, host.device.type, host.dtype) == (
            "mps",
            torch.bfloat16,
            "cpu",
            torch.float64,
        )
    assert program.state_dict["weight"].device.type == "mps"


@needs_export
@pytest.mark.mps
def test_float64_is_narrowed_with_a_warning():
    table = torch.ones(4, dtype=torch.float64)
    model = model_of(lambda self, x: x.double() * self.head + self.table[2:], table=table, head=table[:2])
    with pytest.warns(TorchferryWarning) as caught:
        moved = ferry.to(ferry.export.export(model, (X,)), "mps")
    assert any("head" in str(w.message) and "float64" in str(w.message) for w in caught)
    assert moved.module()(X.to("mps")).tolist() == [2, 3]
    assert moved.constants["head"].data_ptr() == moved.constants["table"].data_ptr()


@needs_export
@pytest.mark.mps
@pytest.mark.simulator
def test_a_program_from_mps_loads_where_there_is_none(shell):
    program = ferry.export.export(mixed("mps").to("mps"), (X.to("mps"),))
    ferry.export.save(program, shell.folder / "ours.pt2")
    torch.export.save(program, shell.folder / "theirs.pt2")
    shell.python(
        shell.write("""
        import torch, torchferry
        assert not torch.backends.mps.is_available()
        load = torchferry.export.load
        for program in (load("ours.pt2"), load("theirs.pt2"), torch.export.load("ours.pt2")):
            low, host = program.module()(torch.ones(2))
            assert low.dtype is torch.bfloat16 and host.tolist() == [1, 2]
        """)
    )


@needs_export
def test_damage_is_named_and_a_failed_save_keeps_the_old_file(tmp_path):
    path = tmp_path / "model.pt2"
    program = ferry.export.export(model_of(lambda self, x: x + self.a[:2], a=torch.full((64,), 7.0)), (X,))
    ferry.export.save(program, path, extra_files={"note": "hello"})
    whole = path.read_bytes()
    with pytest.raises(Exception, match="(?i)str|type"):
        ferry.export.save(program, path, extra_files={"note": object()})
    assert path.read_bytes() == whole and list(tmp_path.iterdir()) == [path]
    ferry.export.load(path, extra_files=(extra := {}))
    assert extra == {"note": "hello"}
    flipped = whole.replace(torch.full((64,), 7.0).numpy().tobytes(), torch.full((64,), 8.0).numpy().tobytes())
    for damaged in (b"", whole[:-200], flipped):
        path.write_bytes(damaged)
        with pytest.raises(CheckpointError, match="model.pt2"):
            ferry.export.load(path)


@needs_export
def test_a_transformers_model_with_tied_embeddings_makes_the_whole_trip(torchferry_device):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, n_positions=16, use_cache=False)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (2, 6))
    program = copy.deepcopy(ferry.export.export(model, (ids,)))
    program = reloaded(ferry.to(reloaded(program), torchferry_device))
    assert program.state_dict["lm_head.weight"] is program.state_dict["transformer.wte.weight"]
    torch.testing.assert_close(program.module()(ids.to(torchferry_device)).logits.cpu(), model(ids).logits)


@needs_export
def test_onnx_gives_the_same_output(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = with_gains()
    torch.onnx.export(ferry.export.export(model, (X,)), (X,), tmp_path / "model.onnx", verbose=False)
    (output,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": X.numpy()})
    assert output.tolist() == model(X).tolist()


@pytest.mark.skipif(_release.CAN_EXPORT, reason="for releases that are too old")
def test_an_old_torch_is_named():
    with pytest.raises(UnsupportedError, match="needs torch"):
        ferry.export.export(counter(), (X,))


class Attending(torch.nn.Module):
    """Attention's result has other strides on a GPU than on the CPU, where `contiguous` does nothing."""

    def __init__(self, finish):
        super().__init__()
        self.finish = finish

    def forward(self, x):
        heads = x.view(-1, 2, 2, 8).permute(1, 2, 0, 3)
        return self.finish(torch.nn.functional.scaled_dot_product_attention(heads, heads, heads).permute(2, 0, 1, 3))


@pytest.mark.parametrize(
    "finish",
    [
        lambda out: out.contiguous().view(-1, 16),
        lambda out: out.contiguous().as_strided((4, 4), (16, 3)),
        lambda out: out.contiguous(),
    ],
)
@pytest.mark.parametrize("stored", [False, True])
@needs_export
def test_a_moved_program_does_not_rely_on_the_cpus_strides(tmp_path, torchferry_device, finish, stored):
    x, model = torch.randn(8, 2, 16), Attending(finish)
    program = ferry.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    moved = ferry.to(program, torchferry_device)
    if stored:
        ferry.export.save(moved, tmp_path / "program.pt2")
        moved = ferry.export.load(tmp_path / "program.pt2")
    result = moved.module()(x.to(torchferry_device))
    torch.testing.assert_close(result.cpu(), expected := model(x))
    assert result.stride() == expected.stride()


@needs_export
def test_writes_still_go_through_a_moved_programs_views(torchferry_device):
    def forward(self, x, counts):
        (doubled := (x * 2).contiguous()).view(-1)[1] = 7
        counts.t().add_(1)
        return doubled

    program = ferry.export.export(model_of(forward), (torch.ones(2, 2), torch.zeros(2, 2)))
    for each in (program, program.run_decompositions()):
        x, counts = (torch.ones(2, 2, device=torchferry_device) for _ in range(2))
        turned = x if torchferry_device.type == "cpu" else x.t()  # a program that does not move is left as it is
        assert ferry.to(each, torchferry_device).module()(turned, counts.t()).tolist() == [[2, 7], [2, 2]]
        assert counts.sum() == 8
