import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from strategies import aliased_nests, assert_same_nest
from torch import nn

import torchferry as ferry
from torchferry import tensors
from torchferry.errors import TorchferryWarning

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Batch:
    inputs: torch.Tensor
    label: str = "kept"


@given(nest=aliased_nests())
def test_copies_keep_values_identity_and_overlap(nest):
    twins = tensors.convert((tensor for _, tensor in tensors.named_tensors(nest)), None, {}, copy=True)
    assert_same_nest(tensors.substitute(nest, twins), nest)


@pytest.mark.mps
@given(nest=aliased_nests(dtypes=(torch.float32, torch.int64, torch.float16)))
def test_a_round_trip_over_the_device_keeps_aliasing(nest):
    moved = ferry.to(nest, "mps")
    assert all(tensor.device.type == "mps" for _, tensor in tensors.named_tensors(moved))
    assert_same_nest(ferry.to(moved, "cpu"), nest, flags=False)


def test_every_container_keeps_its_type_and_the_original_is_untouched():
    x = torch.ones(2)
    state = collections.OrderedDict(w=x)
    state._metadata = {"": {"version": 1}}
    nest = [Pair(x, 1), Batch(x), state, collections.defaultdict(list, a=[x]), collections.UserDict(a=x), {x}]
    nest += [collections.deque([x], 3), types.SimpleNamespace(a=x), types.MappingProxyType({"a": x}), x.max(0), "text"]
    nest.append(nest)
    moved = ferry.to(nest, "meta")
    assert list(map(type, moved)) == list(map(type, nest)) and moved[-1] is moved
    assert all(tensor.is_meta for _, tensor in tensors.named_tensors(moved))
    assert not any(tensor.is_meta for _, tensor in tensors.named_tensors(nest))
    assert moved[0].left is moved[1].inputs and moved[2]._metadata and moved[3].default_factory is list


@pytest.mark.mps
def test_a_module_and_its_optimizer_move_in_place_and_train_on():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model.mixer, model.extra = torch.eye(2), {"row": model[0].weight.detach()[1]}
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    weight = model[0].weight
    assert ferry.to([model, optimizer], "mps")[0] is model
    assert model[1].weight is weight and weight.is_mps and weight.grad.is_mps and model.mixer.is_mps
    assert optimizer.state[weight]["exp_avg"].is_mps and not optimizer.state[weight]["step"].is_mps
    before = model.extra["row"].clone()
    (model(torch.ones(2, device="mps")) @ model.mixer).sum().backward()
    optimizer.step()
    assert torch.equal(model.extra["row"], weight[1]) and not torch.equal(before, weight[1])


def test_parameters_that_cannot_move_in_place_are_replaced_in_the_optimizer_too():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    ferry.to((model, optimizer), "meta")
    assert model.weight.is_meta and optimizer.param_groups[0]["params"][0] is model.weight


@pytest.mark.mps
def test_gradients_flow_back_through_a_move():
    leaf = torch.ones(4, requires_grad=True)
    doubled = leaf * 2
    whole, half = ferry.to([doubled, doubled[2:]], "mps")
    (whole.sum() + half.sum()).backward()
    assert leaf.grad.tolist() == [2, 2, 4, 4] and half.data_ptr() == whole[2:].data_ptr()


@pytest.mark.mps
def test_float64_is_narrowed_with_a_warning_that_names_the_keys():
    z = torch.tensor([1 + 2j], dtype=torch.complex128)
    with pytest.warns(TorchferryWarning) as caught:
        moved = ferry.to(
            {"huge": torch.tensor([1e300], dtype=torch.float64), "z": z, "parts": torch.view_as_real(z)}, "mps"
        )
    assert any("huge (some values overflow" in str(w.message) for w in caught)
    moved["parts"].add_(1)
    assert moved["z"].cpu().tolist() == [2 + 3j]


@pytest.mark.mps
def test_packed_sequences_keep_their_sizes_on_the_cpu():
    moved = ferry.to(nn.utils.rnn.pack_sequence([torch.ones(2, 1)]), "mps")
    assert moved.data.is_mps and moved.batch_sizes.device.type == "cpu"


class Graph:
    def __init__(self):
        self.nodes = torch.ones(1)

    def to(self, device):
        self.nodes = self.nodes.to(device)  # in place, and with no result


@dataclasses.dataclass
class Padded:
    tokens: torch.Tensor
    lengths: torch.Tensor

    def to(self, where):
        self.tokens = self.tokens.to(where)
        return self


@dataclasses.dataclass
class Delegating:
    tokens: torch.Tensor

    def to(self, device):
        return ferry.to(self, device)


@dataclasses.dataclass
class Typed:
    tokens: torch.Tensor

    def to(self, dtype=torch.int8, device=None):
        return Typed(self.tokens.to(device, dtype))


@dataclasses.dataclass
class Demanding:
    tokens: torch.Tensor

    def to(self, device, dtype): ...


class Metres(float):
    def to(self, unit):
        raise ValueError(f"no such unit: {unit}")


def test_an_objects_own_to_decides_what_moves():
    tokens, holder = torch.ones(2), nn.Module()
    holder.graph, padded = Graph(), Padded(tokens, torch.ones(1))
    moved = ferry.to([Graph(), padded, Delegating(tokens), tokens, Metres(2), holder], "meta")
    assert moved[0].nodes.is_meta and holder.graph.nodes.is_meta and moved[4] == 2
    assert moved[1].tokens.is_meta and not moved[1].lengths.is_meta and padded.tokens is tokens
    assert moved[1].tokens is moved[2].tokens is moved[3]
    typed, demanding = (batch.tokens for batch in ferry.to([Typed(tokens), Demanding(tokens)], "meta"))
    assert typed.is_meta and typed.dtype is torch.int8 and demanding.is_meta


@pytest.mark.mps
def test_a_container_that_moves_itself_is_still_narrowed():
    transformers = pytest.importorskip("transformers")
    ids = torch.arange(4)
    batch = transformers.BatchEncoding({"ids": ids, "tail": ids[2:], "weights": torch.ones(1, dtype=torch.float64)})
    with pytest.warns(TorchferryWarning, match="weights"):
        moved = ferry.to(batch, "mps")
    moved["ids"].zero_()
    assert moved["weights"].is_mps and moved["tail"].tolist() == [0, 0] and not batch["ids"].is_mps


class Cached(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.cache = type("Opaque", (), {})()
        self.cache.row = self.weight.detach()[0]

    def _apply(self, function):
        self.cache.row = function(self.cache.row)
        return super()._apply(function)


class Offloaded(nn.Embedding):
    def _apply(self, function):
        return self


@pytest.mark.mps
def test_a_modules_own_apply_decides_what_moves():
    model = nn.Sequential(Cached(), Offloaded(2, 2))
    optimizer = torch.optim.Adagrad(model.parameters())
    ferry.to([model, optimizer], "mps")
    assert [state["sum"].is_mps for state in optimizer.state.values()] == [True, True, False]
    model[0].weight.data.fill_(7)
    assert model[0].cache.row.is_mps and model[0].cache.row.tolist() == [7] and not model[1].weight.is_mps


class HeadOnly(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head, self.calls = nn.Embedding(2, 2), nn.Linear(2, 2, dtype=torch.float64), 0
        self.head.row = self.head.weight.detach()[1]

    def to(self, device):
        self.head.to(device)
        self.calls, self.home = self.calls + 1, self.head.weight.device
        return self


@pytest.mark.mps
def test_a_modules_own_to_decides_what_moves():
    optimizer = torch.optim.Adagrad((model := HeadOnly()).parameters())
    with pytest.warns(TorchferryWarning, match="head.weight"):
        ferry.to([optimizer, model], "mps")
    model.head.weight.data.fill_(7)
    assert (model.calls, model.home.type, model.head.row.tolist()) == (1, "mps", [7, 7])
    assert [(p.is_mps, state["sum"].is_mps) for p, state in optimizer.state.items()] == [(n > 0,) * 2 for n in range(3)]
    assert not any("_apply" in vars(module) for module in model.modules())


def test_a_lightning_module_knows_its_device():
    lightning = pytest.importorskip("lightning")
    outer = nn.Sequential(lightning.LightningModule())
    outer[0].table = torch.ones(1)
    assert ferry.to(outer, "meta")[0].device.type == outer[0].table.device.type == "meta"
    assert ferry.to(lightning.LightningModule(), "meta").device.type == "meta"


def test_a_lazy_module_moves_and_stays_lazy():
    assert ferry.to(nn.LazyLinear(2), "meta")(torch.ones(3, device="meta")).shape == (2,)


def test_a_tensors_own_to_is_used():
    class Packed(torch.Tensor):
        def to(self, device):
            moved = super().to(device)
            moved.scale = self.scale.to(device)
            return moved

    packed = torch.ones(1).as_subclass(Packed)
    packed.scale = torch.ones(1)
    assert ferry.to([packed], "meta")[0].scale.is_meta


def test_detach_shares_memory_and_keeps_identity():
    weight = torch.ones(2, requires_grad=True)
    result = ferry.detach({"a": weight, "b": Batch(weight)})
    assert result["a"] is result["b"].inputs and not result["a"].requires_grad
    assert result["a"].data_ptr() == weight.data_ptr()


def test_to_numpy_takes_what_numpy_refuses(torchferry_device):
    base = torch.arange(4.0, device=torchferry_device, requires_grad=True)
    arrays = ferry.to_numpy(
        {"base": base, "tail": base[2:], "low": base.cpu().bfloat16(), "c": torch.tensor([1j]).conj()}
    )
    assert arrays["low"].dtype == np.float32 and arrays["low"].tolist() == [0, 1, 2, 3] and arrays["c"] == [-1j]
    assert np.shares_memory(arrays["base"], arrays["tail"])


class Cache:
    __slots__ = ("__dict__", "keys")

    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


def test_an_ordinary_objects_tensors_move(torchferry_device):
    keys = torch.ones(2, 2)
    layer = Cache(keys=keys, values=[keys[0]], device=keys.device)
    layer.owner = cache = Cache(layers=[layer], prior=torch.distributions.Normal(keys, keys))
    moved = ferry.to({"cache": cache, "keys": keys}, torchferry_device)
    assert moved["cache"] is cache and layer.keys is moved["keys"] and layer.device == layer.keys.device
    layer.values[0].zero_()
    assert layer.keys.sum() == 2 and cache.prior.loc.device.type == torchferry_device.type


def test_a_modules_cache_moves_and_its_trainer_does_not():
    model, other = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    model.cache = Cache(keys=torch.ones(2), layer=model)
    model.trainer = Cache(keys=torch.ones(2), models=[model, other])
    ferry.to(model, "meta")
    assert model.cache.keys.is_meta and not model.trainer.keys.is_meta and not other.weight.is_meta
    ferry.to(model.trainer, "meta")
    assert model.trainer.keys.is_meta and other.weight.is_meta


def test_a_container_that_a_module_shares_with_a_hook_stays_shared():
    model, features = torch.nn.Linear(1, 1), {"outputs": [torch.ones(1)]}
    model.features, outputs = features, features["outputs"]
    assert ferry.to(model, "meta").features is features and features["outputs"] is outputs and outputs[0].is_meta


def test_the_attributes_of_a_dict_subclass_move():
    batch = type("Batch", (dict,), {})(x=torch.ones(1))
    batch.mask = torch.ones(1)
    assert ferry.to(batch, "meta").mask.is_meta and not batch.mask.is_meta


def test_a_librarys_object_in_a_module_keeps_its_tensors_on_the_host():
    model = torch.nn.Linear(1, 1)
    model.scheduler = pytest.importorskip("diffusers").EulerDiscreteScheduler()
    ferry.to(model, "meta").scheduler.set_timesteps(2)
    assert len(model.scheduler.timesteps) == 2


@pytest.mark.mps
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_language_model_goes_on_with_its_moved_cache(kind):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=10)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.arange(4)[None]
    cache = transformers.StaticCache(config, 8) if kind == "static" else transformers.DynamicCache()
    with torch.no_grad():
        expected = model(tokens).logits[:, 3:]
        model(tokens[:, :3], past_key_values=cache)
        model, cache, tokens = ferry.to((model, cache, tokens), "mps")
        torch.testing.assert_close(model(tokens[:, 3:], past_key_values=cache).logits.cpu(), expected)
