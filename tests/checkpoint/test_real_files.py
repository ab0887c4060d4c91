"""Files as other programs write them. A whole one loads, or gets an error that says what it is and what opens it."""

import bz2
import collections
import datetime
import errno
import fractions
import functools
import gc
import gzip
import io
import json
import lzma
import pickle
import sys
import tarfile
import types
import warnings
import weakref
import zipfile

import numpy as np
import pytest
import torch
from test_checkpoint_files import by_torch, loaded, saved, with_pickle
from torch import nn

import torchferry as ferry
from torchferry import errors
from torchferry.checkpoint import inspection
from torchferry.checkpoint.disk import raw

old_format = pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}], ids=["zip", "old"])


@pytest.fixture
def library():
    return pytest.importorskip("safetensors.torch")


def object_array(*items):
    array = np.empty(len(items), dtype=object)
    for index, item in enumerate(items):
        array[index] = item
    return array


def test_unusual_containers_load_and_save():
    value = [
        *(collections.defaultdict(kind) for kind in (collections.deque, collections.Counter, frozenset, bytes)),
        collections.defaultdict(collections.deque, loss=collections.deque([1.5], 9)),
        collections.deque([collections.deque([collections.deque([1])]), collections.deque()]),
        object_array(object_array(1, "a"), np.ones(2)),
        {tuple(range(20_000)): 1},
        slice(np.int64(1), None, (2,)),
        [b"", np.zeros(0), bytearray()],
    ]
    assert repr(loaded(by_torch(value))) == repr(loaded(saved(value))) == repr(value)


@pytest.mark.parametrize("nest", [lambda inner: [inner], lambda inner: collections.deque([inner]), object_array])
def test_a_whole_file_that_is_too_deep_is_not_called_damaged(nest):
    value = None
    for _ in range(110):
        value = nest(value)
    with pytest.raises(errors.UnsupportedCheckpointError, match="100 levels.*torch.load"):
        loaded(by_torch(value))
    with pytest.raises(errors.UnsavableError, match="100 levels"):
        saved(value)


def test_a_deeply_shared_nest_is_saved_or_refused_at_once():
    nest, culprit = [torch.ones(1)], [lambda: None]
    for _ in range(60):
        nest, culprit = [nest, nest], {"a": culprit, "b": culprit}
    back = loaded(saved(nest))
    assert back[0] is back[1] and back[0][0] is back[0][1]
    with pytest.raises(errors.UnsavableError, match="shared so often.*does not end in .safetensors"):
        saved(nest, "x.safetensors")
    with pytest.raises(errors.UnsavableError, match=r"a\.a\.a"):
        saved(culprit)


class Stats:
    def __init__(self):
        self.counts = torch.full((50_000,), 3)  # large enough to be read in another thread

    def __setstate__(self, state):
        vars(self).update(counts=state["counts"].add_(1), total=int(state["counts"].sum()))

    def summary(self):
        return self.total


class Scaled(torch.Tensor):
    def __getstate__(self):
        return {"text": str(self.factor)}

    def __setstate__(self, state):
        self.factor = int(state["text"])


class Rescaled(Scaled):
    pass


class Broken:
    def __init__(self):
        self.path = "absent"

    def __setstate__(self, state):
        open(state["path"]).close()


class OldParameter:
    def __reduce__(self):
        return nn.Parameter, (torch.ones(1), False)


@old_format
def test_an_allowed_class_sees_its_tensors_values(tmp_path, options):
    torch.save([Stats()], tmp_path / "x.pt", **options)
    assert ferry.load(tmp_path / "x.pt", allow=[Stats])[0].total == 200_000


def test_save_takes_the_allowed_classes_that_load_takes():
    stats, tensor = Stats(), torch.ones(2).as_subclass(Rescaled)
    tensor.factor = 7
    back = loaded(saved([stats, tensor, torch.ones(9)[:1]], allow=[Stats, Rescaled]), allow=[Stats, Rescaled])
    assert back[0].total == 200_000 and stats.counts[0] == 3 and (type(back[1]), back[1].factor) == (Rescaled, 7)
    lazy = [nn.UninitializedParameter]
    assert type(loaded(saved(nn.LazyLinear(1).weight, allow=lazy), allow=lazy)) is nn.UninitializedParameter
    masked, names = np.ma.array([1, 2], mask=[0, 1]), [np.ma.MaskedArray, np.ma.core._mareconstruct, np.matrix]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PendingDeprecationWarning)
        assert repr(loaded(saved([masked, np.matrix(1)], allow=names), allow=names)) == repr([masked, np.matrix(1)])


@pytest.mark.torch_from(2, 5)
def test_generators_and_wrapping_tensors_are_saved_if_allowed():
    from torch.testing._internal.two_tensor import TwoTensor

    names = [torch.Generator, TwoTensor, "torch._utils._rebuild_wrapper_subclass"]
    generator, pair = torch.Generator().manual_seed(5), TwoTensor(torch.ones(2), torch.zeros(2))
    back = loaded(saved([generator, pair], allow=names), allow=names)
    assert torch.rand(1, generator=back[0]) == torch.rand(1, generator=generator)
    assert (back[1].a.tolist(), back[1].b.tolist()) == ([1, 1], [0, 0])
    assert inspection.names_to_allow(io.BytesIO(by_torch(pair)))[0] == names[-1]  # as `inspect` reads it
    with pytest.raises(errors.UnsavableError, match="special kind of tensor"):
        saved(pair)


def test_an_allowed_class_that_fails_is_named_on_both_sides():
    with pytest.raises(errors.UnsupportedCheckpointError, match="Broken failed to rebuild it .FileNotFoundError"):
        loaded(by_torch(Broken()), allow=[Broken])
    with pytest.raises(errors.UnsavableError, match=r"cannot store \[0\].*Broken failed"):
        saved([Broken()], allow=[Broken])


@pytest.mark.parametrize("lacks", ["module", "class"])
def test_an_allowed_class_that_cannot_be_imported(monkeypatch, lacks):
    if lacks == "class":
        monkeypatch.setitem(sys.modules, "settings_of_old", types.ModuleType("settings_of_old"))
    with pytest.raises(errors.UnsupportedCheckpointError, match="settings_of_old.Config, which cannot be imported"):
        loaded(with_pickle(b"\x80\x02csettings_of_old\nConfig\n)\x81."), allow=["settings_of_old.Config"])


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_classes_that_protocol_2_renames_and_classes_that_hold_a_storage():
    table, kinds = torch.arange(3.0), [collections.UserDict, ValueError]
    value = collections.UserDict(error=ValueError("x"), storage=table.storage(), tail=table[1:])
    for data in (by_torch(value), saved(value, allow=kinds)):
        back = loaded(data, allow=kinds)
        back["tail"].zero_()
        assert repr(back["error"]) == "ValueError('x')" and back["storage"].tolist() == [0, 0, 0]


def test_calling_what_may_only_be_mentioned_needs_allowing():
    with pytest.raises(errors.UnsafeCheckpointError) as caught:
        loaded(by_torch(OldParameter()))
    assert loaded(by_torch(OldParameter()), allow=[caught.value.name]).tolist() == [1]


class Keyword:
    def __new__(cls, *, size):
        (made := super().__new__(cls)).size = size
        return made

    def __getnewargs_ex__(self):
        return (), {"size": self.size}


def test_a_class_that_protocol_2_builds_through_a_partial():
    names = [Keyword, functools.partial, getattr]
    assert loaded(saved(Keyword(size=3), allow=names), allow=names).size == 3


@pytest.mark.torch_from(2, 9)
def test_a_checkpoint_is_not_called_a_damaged_program():
    for data in (OLD, saved({}, "x.safetensors")):
        with pytest.raises(errors.UnsupportedCheckpointError, match="not an exported program"):
            ferry.export.load(io.BytesIO(data))


def test_getattr_reaches_only_the_methods_of_what_is_allowed():
    class Reaching:
        def __init__(self, function, *args):
            self.call = function, args

        def __reduce__(self):
            return self.call

        def __call__(self): ...

    def method_call(owner, name, *args):
        return by_torch(Reaching(Reaching(getattr, owner, name), *args))

    assert loaded(method_call(fractions.Fraction, "from_float", 0.5), allow=[getattr, fractions.Fraction]) == 0.5
    with pytest.raises(errors.UnsafeCheckpointError, match="today"):
        loaded(method_call(datetime.date, "today"), allow=[getattr])


@pytest.mark.parametrize(
    "dtype", [name for name in ("float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2") if hasattr(torch, name)]
)
def test_narrow_safetensors_types_pass_both_ways(library, dtype):
    bits = torch.arange(6, dtype=torch.uint8).view(2, 3)
    state = {"w": bits.view(getattr(torch, dtype))}
    theirs, ours = library.save(state), saved(state, "x.safetensors")
    header = json.loads(ours[8 : 8 + int.from_bytes(ours[:8], "little")])
    assert json.dumps(header["w"], separators=(",", ":")).encode() in theirs
    for back in (loaded(theirs)["w"], loaded(ours)["w"]):
        assert back.dtype is state["w"].dtype and torch.equal(back.view(torch.uint8), bits)


def test_a_safetensors_type_that_torch_lacks_is_named():
    header = json.dumps({"w": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    with pytest.raises(errors.UnsupportedCheckpointError, match="no type for its 'w', which is F6_E2M3"):
        loaded(len(header).to_bytes(8, "little") + header + bytes(3))


def test_our_safetensors_file_after_another_program_rewrote_it(library):
    weight = torch.ones(2)
    data = saved({"model": {"a": weight, "b": weight}, "step": 3}, "x.safetensors")
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]

    def rewritten(changes, **more):
        return loaded(library.save({**library.load(data), **changes}, {**metadata, **more}))

    annotated = rewritten({}, licence="MIT")
    assert annotated["step"] == 3 and annotated["model"]["a"] is annotated["model"]["b"]
    with pytest.warns(errors.TorchferryWarning, match="without its checksums"):
        retyped = rewritten({"model.b": torch.zeros(2).half()})
    assert retyped["step"] == 3 and [t.tolist() for t in retyped["model"].values()] == [[1, 1], [0, 0]]
    with pytest.warns(errors.TorchferryWarning, match="nesting and other values"):
        assert sorted(rewritten({"new": torch.ones(1)})) == ["model.a", "model.b", "new"]
    with pytest.raises(errors.UnsupportedCheckpointError, match="rewrote it, and model.b.*load_file"):
        rewritten({"model.b": torch.zeros(2)})


def entries_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as zipped:
        return {name: zipped.read(name) for name in zipped.namelist()}, zipped.comment


def zip_of(entries, comment=b"", method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as zipped:
        zipped.comment = comment
        for name, content in entries.items():
            zipped.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
@pytest.mark.parametrize("folder", ["archive/", "", "runs/best/"])
def test_our_zip_after_another_program_packed_it_again(tmp_path, method, folder):
    z = torch.tensor([1j])
    entries, comment = entries_of(saved({"zeros": torch.zeros(100_000), "z": z, "conj": z.conj()}))
    entries = {folder + name.removeprefix("archive/"): content for name, content in entries.items()}
    entries.update({"__MACOSX/archive/._data.pkl": b"", f"{folder}.DS_Store": b""})
    (path := tmp_path / "x.pt").write_bytes(zip_of(entries, comment, method))
    back = ferry.load(path)
    assert back["zeros"].tolist() == [0] * 100_000 and back["conj"].tolist() == [-1j]


def test_damage_to_a_repacked_zip_is_still_found_and_an_added_note_is_named():
    data = saved(torch.full((16,), ord("x"), dtype=torch.uint8))
    with pytest.raises(errors.DamagedCheckpointError, match="checksum"):
        loaded(zip_of(*entries_of(data)).replace(b"x" * 16, b"y" * 16))
    with zipfile.ZipFile(file := io.BytesIO(data), "a") as zipped:
        zipped.writestr("archive/NOTES.txt", "trained on Tuesday")
    with pytest.warns(errors.TorchferryWarning, match="NOTES.txt"):
        assert loaded(file.getvalue())[0] == ord("x")


def written(write, *args):
    write(file := io.BytesIO(), *args)
    return file.getvalue()


def tar_of(file, content):
    with tarfile.open(fileobj=file, mode="w") as archive:
        (member := tarfile.TarInfo("model.pt")).size = len(content)
        archive.addfile(member, io.BytesIO(content))


def without_magic(tar):
    """As `tar --format=v7` writes it: only the header's checksum shows that it is a tar."""
    header = tar[:148] + b" " * 8 + tar[156:257] + bytes(255)
    return header[:148] + b"%06o\0 " % sum(header) + header[156:] + tar[512:]


ONE = by_torch({"w": torch.ones(1)})
OLD = by_torch({"w": torch.ones(1)}, _use_new_zipfile_serialization=False)
UNPACKED = entries_of(ONE)[0]
OTHER_FILES = {
    "holds.zip": (zip_of({"run/model.pt": ONE}), "holds run/model.pt. Unpack"),
    "two.zip": (zip_of({**UNPACKED, **{f"b{name}": data for name, data in UNPACKED.items()}}), "not one checkpoint"),
    "beside.zip": (zip_of({**UNPACKED, "archive/ema.pt": ONE}), "ema.pt"),
    "dataset.zip": (zip_of({"set/data.pkl": pickle.dumps([1]), "set/labels.csv": b"1"}), "not one checkpoint"),
    "appended.pt": (ONE + ONE, "several checkpoints"),
    "appended.pth": (OLD + OLD, "several checkpoints"),
    "x.tar": (written(tar_of, ONE), "tar archive. Unpack"),
    "v7.tar": (without_magic(written(tar_of, ONE)), "tar archive. Unpack"),
    "x.pt.gz": (gzip.compress(ONE), "gzip"),
    "x.pt.bz2": (bz2.compress(ONE), "bzip2"),
    "x.pt.xz": (lzma.compress(ONE), "xz"),
    "x.npy": (written(np.save, np.ones(2)), "numpy.load"),
    "x.npz": (written(np.savez, np.ones(2)), "numpy.load"),
    "x.pkl": (pickle.dumps(list(range(20))), "pickle.load"),
    "x.gguf": (b"GGUF\x03" + bytes(40), "GGUF"),
    "x.onnx": (b"\x08\x0a\x12\x07pytorch", "onnx.load"),
    "config.json": (b'{"hidden_size": 8}', "text file"),
    "__0_0.distcp": (ONE, "distributed checkpoint.*dcp_to_torch"),
}


@pytest.mark.parametrize("name", OTHER_FILES)
def test_a_whole_file_of_another_kind_is_named(tmp_path, name):
    content, expected = OTHER_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(errors.UnsupportedCheckpointError, match=expected) as caught:
        ferry.load(tmp_path / name)
    assert caught.value.cure and "download" not in str(caught.value)


def test_a_cut_archive_does_not_pass_for_the_checkpoint_in_it():
    with pytest.raises(errors.DamagedCheckpointError):
        loaded(zip_of({"model.pt": ONE})[:-70])


def test_old_checkpoints_in_one_open_file_are_read_in_turn():
    file = io.BytesIO(OLD + by_torch("second", _use_new_zipfile_serialization=False))
    assert (list(ferry.load(file)), ferry.load(file)) == (["w"], "second")


def sharded(folder, suffix="safetensors", encoding="utf-8"):
    state = {"b": torch.ones(2), "a": torch.arange(3), "c": torch.zeros(1)}
    names = [f"model-0000{n}-of-00002.{suffix}" for n in (1, 2)]
    weight_map = {"b": names[1], "a": names[0], "c": names[1]}
    for name in names:
        ferry.save({key: state[key] for key, file in weight_map.items() if file == name}, folder / name)
    text = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2).replace("\n", "\r\n")
    (index := folder / f"model.{suffix}.index.json").write_bytes(text.encode(encoding))
    return state, index


@pytest.mark.parametrize(("suffix", "encoding"), [("safetensors", "utf-8-sig"), ("bin", "utf-16")])
def test_shards_load_by_index_or_folder(tmp_path, suffix, encoding):
    state, index = sharded(tmp_path, suffix, encoding)
    assert repr(ferry.load(index)) == repr(ferry.load(tmp_path)) == repr(state)


def test_faults_of_a_sharded_model_name_the_file(tmp_path):
    _, index = sharded(tmp_path)
    second = tmp_path / "model-00002-of-00002.safetensors"
    ferry.save({"b": torch.ones(2)}, second)
    with pytest.raises(errors.DamagedCheckpointError, match="shards lack c") as caught:
        ferry.load(tmp_path)
    assert (caught.value.path, caught.value.keys) == (str(index), ("c",))
    second.unlink()
    with pytest.raises(errors.CheckpointNotFoundError, match=second.name):
        ferry.load(index)
    index.write_text(json.dumps({"weight_map": {"a": "../elsewhere.safetensors"}}))
    with pytest.raises(errors.UnsupportedCheckpointError, match="outside its own folder"):
        ferry.load(index)
    index.write_text('{"weight_map": {"a": ')
    with pytest.raises(errors.DamagedCheckpointError, match="cut short"):
        ferry.load(index)
    index.unlink()
    with pytest.raises(errors.UnsupportedCheckpointError, match="without their index"):
        ferry.load(tmp_path)


def test_a_folder_is_never_taken_for_one_of_its_files_in_silence(tmp_path):
    ferry.save({"w": torch.ones(1)}, tmp_path / "model.safetensors")
    ferry.save({}, tmp_path / "optimizer.pt")
    with pytest.warns(errors.TorchferryWarning, match="only model.safetensors.*also holds optimizer.pt"):
        assert list(ferry.load(tmp_path)) == ["w"]
    ferry.save({}, tmp_path / "model.fp16.safetensors")
    with pytest.raises(errors.UnsupportedCheckpointError, match="2 models"):
        ferry.load(tmp_path)
    ferry.Checkpoints(tmp_path / "run").save(1)
    with pytest.raises(errors.UnsupportedCheckpointError, match=r"Checkpoints\(...\).restore"):
        ferry.load(tmp_path / "run")


@pytest.mark.torch_from(2, 6)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_distributed_checkpoint_is_named_whichever_part_is_given(tmp_path):
    import torch.distributed.checkpoint as distributed

    distributed.save({"a": torch.ones(2), "b": torch.ones(3)}, checkpoint_id=tmp_path)
    for path in (tmp_path, *tmp_path.iterdir()):
        with pytest.raises(errors.UnsupportedCheckpointError, match="distributed checkpoint"):
            ferry.load(path)


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors"])
def test_a_failed_allocation_is_not_damage(tmp_path, monkeypatch, name):
    ferry.save([torch.ones(12_345)], tmp_path / name)
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda size, **kwargs: empty(2**60 if size == 4 * 12_345 else size, **kwargs))
    with pytest.raises(errors.CheckpointIOError, match="does not fit in memory") as caught:
        ferry.load(tmp_path / name)
    assert caught.value.errno == errno.ENOMEM


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors"])
def test_tensors_read_in_threads_are_whole_verified_and_freed_at_once(tmp_path, name):
    state = {f"w{n}": torch.randn(20_000 * n) for n in range(1, 9)} | {"large": torch.randn(9_000_000)}
    ferry.save(state, path := tmp_path / name)
    gc.disable()
    try:
        back = ferry.load(path)
        assert all(torch.equal(back[key], state[key]) for key in state)
        watched = weakref.ref(back.pop("w1"))
        assert watched() is None
    finally:
        gc.enable()
    data = bytearray(path.read_bytes())
    for key in ("w5", "large"):
        data[data.index(state[key][-8:].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(errors.DamagedCheckpointError) as caught:
        ferry.load(path)
    assert caught.value.keys == ("w5", "large")


def test_reading_goes_on_when_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("threading.Thread.start", refuse)
    assert raw.in_threads([lambda n=n: n for n in range(5)]) == [0, 1, 2, 3, 4]


def test_what_lies_below_a_folder_or_after_a_zip_is_not_passed_over(tmp_path):
    (tmp_path / "dense").mkdir()
    ferry.save({"w": torch.ones(1)}, tmp_path / "last.ckpt")
    with open(tmp_path / "dense/two.pt", "wb") as file:
        torch.save({"v": torch.ones(1)}, file)
        pickle.dump({"options": 1}, file)
    with pytest.warns(errors.TorchferryWarning, match="only last.ckpt.*also holds dense/two.pt"):
        assert list(ferry.load(tmp_path)) == ["w"]
    with pytest.warns(errors.TorchferryWarning, match="goes on after"):
        assert list(ferry.load(tmp_path / "dense/two.pt")) == ["v"]
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(errors.UnsupportedCheckpointError, match="diffusers pipeline"):
        ferry.load(tmp_path)


def test_unpacked_checkpoints_old_pickles_and_long_names_in_tars_are_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ferry.save({"w": torch.ones(1)}, "a.pt")
    with zipfile.ZipFile("a.pt") as packed, tarfile.open("long.tar", "w") as tar:
        packed.extractall()
        tar.add("a.pt", "x" * 100 + ".pt")
    torch.save({}, "old.pt", pickle_protocol=1, _use_new_zipfile_serialization=False)
    named = {"archive": "unpacked", "archive/data.pkl": "unpacked", "long.tar": "tar archive", "old.pt": "torch.load"}
    for protocol in range(3):
        (tmp_path / f"{protocol}.pkl").write_bytes(pickle.dumps({}, protocol))
        named[f"{protocol}.pkl"] = "plain pickle"
    for name, description in named.items():
        with pytest.raises(errors.UnsupportedCheckpointError, match=description):
            ferry.load(name)
