import argparse
import collections
import datetime
import errno
import io
import json
import os
import pathlib
import pickle
import random
import signal
import stat
import subprocess
import time
import zipfile

import numpy as np
import pytest
import torch
from host import IS_LINUX
from hypothesis import given
from strategies import aliased_nests, assert_same_nest
from torch import nn

import torchferry as ferry
from torchferry import _release, errors
from torchferry.checkpoint.formats import archive
from torchferry.tensors import aliasing

formats = pytest.mark.parametrize("name", ["x.pt", "x.safetensors"])
UNRESTRICTED = {"weights_only": False} if _release.VERSION >= (1, 13) else {}


class Named(io.BytesIO):
    def __init__(self, name):
        super().__init__()
        self.name = name


def saved(obj, name="x.pt", **options):
    ferry.save(obj, file := Named(name), **options)
    return file.getvalue()


def loaded(data, *args, **options):
    return ferry.load(io.BytesIO(data), *args, **options)


def by_torch(obj, **options):
    torch.save(obj, file := io.BytesIO(), **options)
    return file.getvalue()


def with_pickle(data, **storages):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as zipped:
        zipped.writestr("a/data.pkl", data)
        for key, content in storages.items():
            zipped.writestr(f"a/data/{key}", content)
    return file.getvalue()


@formats
@given(nest=aliased_nests())
def test_random_aliased_nests_round_trip(name, nest):
    assert_same_nest(loaded(saved(nest, name)), nest)


@given(nest=aliased_nests())
def test_plain_torch_reads_the_same_values(nest):
    theirs = torch.load(io.BytesIO(saved(nest)))
    assert [t.tolist() for t in theirs["all"]] == [t.tolist() for t in nest["all"]]


@pytest.mark.mps
@formats
@given(nest=aliased_nests(dtypes=(torch.float32, torch.int64, torch.bfloat16)))
def test_aliasing_survives_from_and_to_the_device(name, nest):
    on_device = loaded(saved(nest, name), "mps")
    assert all(tensor.is_mps and tensor.is_leaf for tensor in on_device["all"])
    assert_same_nest(loaded(saved(on_device, name)), nest)


def test_the_archive_is_what_safe_loaders_expect(tmp_path, torchferry_device):
    ferry.save(nn.Linear(2, 2).to(torchferry_device).state_dict(), path := tmp_path / "x.pt")
    with zipfile.ZipFile(path) as zipped:
        assert zipped.namelist() == [f"archive/{name}" for name in ("data.pkl", "data/0", "data/1", "version")]
        assert zipped.testzip() is None and json.loads(zipped.comment)["torchferry"] == 1
    tags = []
    torch.load(path, map_location=lambda storage, tag: tags.append(tag))
    assert tags == ["cpu", "cpu"] and ferry.load(path)._metadata


@pytest.mark.torch_from(2, 5)
def test_weights_only_and_mmap_work_and_saving_over_a_mapped_file_is_safe(tmp_path):
    state = {"w": torch.arange(5000.0), "p": nn.Parameter(torch.ones(2)), "b": b"", "n": 2**70}
    ferry.save(state, path := tmp_path / "x.pt")
    mapped = torch.load(path, weights_only=True, mmap=True)
    ferry.save({"tail": mapped["w"][-2:]}, path)
    assert torch.equal(mapped["w"], state["w"]) and ferry.load(path)["tail"].tolist() == [4998, 4999]


def special_tensors():
    tagged = torch.ones(2, requires_grad=True)
    tagged.note = "kept"
    yield from (
        torch.ones(2, requires_grad=True) * 2,
        tagged,
        torch.empty(0, 3),
        torch.tensor(True),
        torch.tensor([1j]).conj().imag,
    )
    yield from (
        torch.eye(3).to_sparse().requires_grad_(),
        torch.eye(3).to_sparse_csr(),
        nn.Parameter(torch.eye(2).to_sparse()),
    )
    yield torch.quantize_per_tensor(torch.ones(3), 0.5, 1, torch.quint8)
    if _release.VERSION >= (2, 6):
        yield from (
            torch.ones(3).to(torch.float8_e4m3fn),
            torch.ones(3).to(torch.uint16),
            torch.eye(4).to_sparse_bsc((2, 2)),
        )


@pytest.mark.filterwarnings("ignore")
def test_every_kind_of_tensor_round_trips():
    def values(tensor):
        tensor = tensor.detach()
        return (
            (
                tensor.dequantize()
                if tensor.is_quantized
                else tensor.to_dense()
                if tensor.layout != torch.strided
                else tensor
            )
            .float()
            .tolist()
        )

    for tensor in special_tensors():
        data = saved([tensor, tensor])
        ours = loaded(data)
        assert ours[0] is ours[1] and ours[0].is_leaf and vars(ours[0]) == vars(tensor)
        assert (type(ours[0]), ours[0].dtype, ours[0].layout) == (type(tensor), tensor.dtype, tensor.layout)
        assert ours[0].requires_grad == tensor.requires_grad and values(ours[0]) == values(tensor)
        if _release.VERSION >= (2, 5):
            assert values(torch.load(io.BytesIO(data))[0]) == values(loaded(by_torch(tensor))) == values(tensor)


@formats
def test_two_types_on_one_storage_still_share_it(name):
    z = torch.tensor([1 + 2j, 3j])
    back = loaded(
        saved({"z": z, "parts": torch.view_as_real(z), "odd": torch.view_as_real(z).view(torch.uint8)[0, :3]}, name)
    )
    back["parts"].mul_(2)
    assert back["z"].tolist() == [2 + 4j, 6j] and aliasing.storage_id(back["odd"]) == aliasing.storage_id(back["z"])


@formats
def test_small_slices_leave_their_storage_behind(name):
    big = torch.randn(1000, 1000)
    for slices in ([big[3, :4]], [big[:4, 7]], [big[0, :4], big[-1, :4]], [big[:, 0], big[:, 1]]):
        data = saved(slices, name)
        assert len(data) < 12_000
        assert_same_nest(loaded(data), slices)


def test_the_safetensors_library_reads_every_key(tmp_path):
    library = pytest.importorskip("safetensors.torch")
    weight = torch.arange(6.0).view(2, 3)
    ferry.save({"model": {"a": weight, "b": weight, "t": weight.t()}, "step": 3}, path := tmp_path / "x.safetensors")
    theirs = library.load_file(path)
    assert {key: value.tolist() for key, value in theirs.items()} == {
        "model.a": weight.tolist(),
        "model.b": weight.tolist(),
        "model.t": weight.t().tolist(),
    }
    library.save_file(theirs, path := tmp_path / "misnamed.pt")
    assert ferry.load(path)["model.t"].tolist() == weight.t().tolist()


def ordinary():
    return {
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs/a")),
        "numpy": [
            np.float64(0.25),
            np.arange(6).reshape(2, 3).T,
            np.str_("é"),
            np.array([1, "a"], dtype=object),
            np.bool_(1),
        ],
        "dates": [np.array(["2020-01-01"], dtype="M8[D]"), datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc)],
        "rng": [
            np.random.RandomState(0).get_state(),
            np.random.default_rng(0).bit_generator.state,
            random.Random(0).getstate(),
        ],
        "parameters": nn.ParameterDict({"*": nn.Parameter(torch.ones(2))}),
        "misc": [
            collections.Counter([1, 1]),
            collections.defaultdict(list, a=[1]),
            collections.deque([1], 2),
            {1},
            b"\xff",
            range(3),
            1j,
        ],
        "torch": [torch.Size([1]), torch.float16, torch.device("cpu"), torch.__version__],
    }


@pytest.mark.parametrize(
    "write",
    [
        saved,
        by_torch,
        lambda obj: by_torch(obj, pickle_protocol=5),
        lambda obj: by_torch(obj, _use_new_zipfile_serialization=False),
    ],
    ids=["torchferry", "torch", "protocol 5", "before 1.6"],
)
def test_ordinary_training_checkpoints_need_no_leave(write):
    assert repr(loaded(write(ordinary()))) == repr(ordinary())


def test_either_numpys_names_and_any_device_tag_open(monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
    data = by_torch([torch.ones(2), np.ones(2)], _use_new_zipfile_serialization=False)
    assert b"cuda:7" in data
    for spelling in (data.replace(b"numpy._core", b"numpy.core"), data.replace(b"numpy.core", b"numpy._core")):
        assert [item.tolist() for item in loaded(spelling)] == [[1, 1], [1, 1]]


def test_what_torch_1_12_wrote_on_mps_opens():
    class OnOldMps:
        def __reduce__(self):
            return torch._utils._rebuild_device_tensor_from_numpy, (np.ones(2, "f"), torch.float32, "mps:0", True)

    tensor = loaded(by_torch(OnOldMps()))
    assert tensor.tolist() == [1, 1] and tensor.requires_grad


@pytest.mark.mps
@formats
def test_loading_onto_mps_narrows_and_names_the_keys(name):
    table = torch.ones(4, dtype=torch.float64)
    with pytest.warns(errors.TorchferryWarning, match="model.table, model.row"):
        back = loaded(saved({"model": {"table": table, "row": table[2:]}}, name), "mps")["model"]
    back["row"].add_(1)
    assert back["table"].dtype is torch.float32 and back["table"].tolist() == [1, 1, 2, 2]


class Config:
    def __init__(self):
        self.weight = torch.ones(2)


def test_classes_need_leave_on_both_sides():
    with pytest.raises(errors.UnsavableError, match=r"run\.configs\[1\].*Config.*allow="):
        saved({"run": {"configs": [1, Config()]}})
    data = saved([Config()], allow=[Config])
    with pytest.raises(errors.UnsafeCheckpointError, match="Config"):
        loaded(data)
    assert loaded(data, allow=[f"{__name__}.Config"])[0].weight.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x.pt", lambda: 1),
        ("x.pt", open),
        ("x.pt", np.zeros(2, dtype=[("a", "f4")])),
        ("x.pt", nn.LazyLinear(1).weight),
        ("x.safetensors", torch.eye(2).to_sparse()),
        ("x.safetensors", torch.ones(1, dtype=torch.complex128)),
        ("x.safetensors", argparse.Namespace()),
    ],
    ids=["lambda", "builtin", "structured", "lazy", "sparse", "complex128", "namespace"],
)
def test_what_cannot_be_stored_is_refused_by_key_and_the_old_file_stays(tmp_path, name, value):
    ferry.save([1], path := tmp_path / name)
    with pytest.raises(errors.UnsavableError, match=f"{name}.*outer.culprit"):
        ferry.save({"outer": {"fine": torch.ones(1), "culprit": value}}, path)
    assert ferry.load(path) == [1] and os.listdir(tmp_path) == [name]


def test_no_code_from_the_file_runs(tmp_path):
    marker = tmp_path / "ran"

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    instance = b"(V%s\nios\nmkdir\n." % str(marker).encode()
    for data in (by_torch(Trap()), by_torch(Trap(), _use_new_zipfile_serialization=False), with_pickle(instance)):
        with pytest.raises(errors.UnsafeCheckpointError):
            loaded(data)
    assert not marker.exists()


STORAGE = b"(X\x07\x00\x00\x00storagectorch\nFloatStorage\nX\x01\x00\x00\x00kX\x03\x00\x00\x00cpu%stQ"
HUGE = b"\x8a\x06\x00\x00\x00\x00\x00\x01"


@pytest.mark.parametrize(
    "instructions",
    [
        b"]" * 50_000 + b"a" * 49_999,
        b"}N" + b"\x85" * 200_000 + b"Ns",
        b"}N" + b"2\x86" * 60 + b"Ns",
        b"c__builtin__\nbytearray\n" + HUGE + b"\x85R",
        b"c__builtin__\nset\nc__builtin__\nrange\n" + HUGE + b"\x85R\x85R",
        b"\x96\xff\xff\xff\xff\xff\x00\x00\x00",
        STORAGE % HUGE,
        b"ctorch._utils\n_rebuild_tensor\n(" + STORAGE % b"K\x01" + b"K\x00" + HUGE + b"\x85K\x01\x85tR",
        b"ccollections\nOrderedDict\n}X\x01\x00\x00\x00aNsb",
        b"ccollections\nOrderedDict\n)R}X\x05\x00\x00\x00itemsNsb",
    ],
    ids=[
        "deep",
        "deep key",
        "wide key",
        "bytearray",
        "range",
        "long bytes",
        "storage",
        "view",
        "class state",
        "hidden method",
    ],
)
def test_impossible_sizes_and_depths_are_refused(instructions):
    with pytest.raises(errors.DamagedCheckpointError):
        loaded(with_pickle(b"\x80\x02" + instructions + b".", k=bytes(4)))


def sample():
    z = torch.tensor([1 + 2j])
    return {"weight": torch.arange(6.0), "z": z, "conj": z.conj(), "step": 7}


@formats
def test_no_flipped_byte_and_no_cut_is_accepted(name):
    data = saved(sample(), name)
    variants = [data[:length] for length in range(len(data))]
    variants += [data[:n] + bytes([data[n] ^ bit]) + data[n + 1 :] for n in range(len(data)) for bit in (1, 128)]
    for variant in variants:
        try:
            back = loaded(variant)
        except errors.CheckpointError:
            continue
        # Only the one metadata field that other libraries read lies outside the checksums.
        assert name == "x.safetensors" and b'"format":"pt"' not in variant
        assert_same_nest(back, sample())


def test_fuzzed_foreign_files_load_or_raise_a_checkpoint_error():
    rng = random.Random(0)
    contents = {**ordinary(), "rng": None, "w": torch.eye(2), "sparse": torch.eye(2).to_sparse()}
    with zipfile.ZipFile(io.BytesIO(by_torch(contents))) as zipped:
        entries = {name.partition("/")[2]: zipped.read(name) for name in zipped.namelist()}
    storages = {name[5:]: data for name, data in entries.items() if name.startswith("data/")}
    header = json.dumps({"w": {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]}}).encode()
    seeds = [
        (entries["data.pkl"], lambda data: with_pickle(data, **storages)),
        (by_torch(contents, _use_new_zipfile_serialization=False), bytes),
        (by_torch([torch.ones(1)]), bytes),
        (header, lambda data: len(data).to_bytes(8, "little") + data + bytes(8)),
    ]
    refused = 0
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 400))):
        for seed, wrap in seeds:
            data = bytearray(seed)
            for _ in range(rng.randint(1, 3)):
                at, other = rng.randrange(len(data)), rng.randrange(len(data))
                data[at : at + rng.choice([0, 1, 1, 4])] = rng.choice(
                    [rng.randbytes(1), data[other : other + 5], b"\xff"]
                )
            try:
                loaded(wrap(bytes(data)))
            except errors.CheckpointError:
                refused += 1
    assert refused > 800


@formats
def test_damage_names_the_file_and_the_tensor(tmp_path, name):
    data = saved({"fine": torch.ones(4), "layers": [torch.full((4,), 7.0)]}, name)
    (path := tmp_path / name).write_bytes(data.replace(b"\x00\x00\xe0\x40", b"\x00\x00\xe0\x41", 1))
    with pytest.raises(errors.DamagedCheckpointError, match=rf"{name}.*checksum of layers\[0\] is"):
        ferry.load(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (pickle.dumps(list(range(20))), "plain pickle"),
    ],
)
def test_things_that_are_no_checkpoint_are_named(tmp_path, content, cause):
    (path := tmp_path / "x.pt").write_bytes(content)
    with pytest.raises(ferry.CheckpointError, match=f"x.pt.*{cause}"):
        ferry.load(path)


def test_a_newer_format_or_type_says_what_is_needed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", 2)
        data = saved([])
    with pytest.raises(errors.UnsupportedCheckpointError, match="Upgrade torchferry"):
        loaded(data)
    monkeypatch.delattr(torch, "float8_e5m2", raising=False)
    with pytest.raises(errors.UnsupportedCheckpointError, match="torch 2.1"):
        loaded(with_pickle(b"ctorch\nfloat8_e5m2\n."))


def test_missing_files_and_folders(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing.pt"):
        ferry.load(tmp_path / "nothing.pt")
    with pytest.raises(ferry.CheckpointError, match="folder does not exist"):
        ferry.save([], tmp_path / "no" / "x.pt")


def test_permissions_and_symlinks_are_as_for_any_file(tmp_path):
    (plain := tmp_path / "plain").touch()
    ferry.save([1], real := tmp_path / "real.pt")
    assert real.stat().st_mode == plain.stat().st_mode
    real.chmod(0o640)
    (link := tmp_path / "link.pt").symlink_to(real)
    ferry.save([2], link)
    assert link.is_symlink() and ferry.load(real) == [2] and stat.S_IMODE(real.stat().st_mode) == 0o640


@pytest.mark.smoke
def test_a_killed_writer_loses_nothing_and_its_leftover_is_cleared(shell):
    script = shell.write("""
        import itertools, torch, torchferry
        for n in itertools.count():
            torchferry.save({"n": n, "w": torch.full((8_000_000,), float(n))}, "out/x.pt")
            print(flush=True)
        """)
    (folder := shell.folder / "out").mkdir()
    leftovers = 0
    for _ in range(3):
        writer = shell.start(script, stdout=subprocess.PIPE)
        writer.stdout.readline()
        while len(os.listdir(folder)) == 1:
            time.sleep(0.001)
        writer.send_signal(signal.SIGKILL)
        writer.communicate()
        leftovers += len(os.listdir(folder)) - 1
        state = ferry.load(folder / "x.pt")
        assert (state["w"] == state["n"]).all()
    ferry.save([], folder / "other.pt")
    assert leftovers and sorted(os.listdir(folder)) == ["other.pt", "x.pt"]


@formats
def test_a_full_disk_loses_nothing(shell, name):
    ferry.save([1], shell.folder / name)
    script = shell.write(f"""
        import resource, torch, torchferry
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            torchferry.save(torch.ones(1_000_000), "{name}")
        except torchferry.CheckpointError as error:
            print(error.errno)
        """)
    assert shell.python(script).stdout.strip() == str(errno.EFBIG)
    assert ferry.load(shell.folder / name) == [1] and sorted(os.listdir(shell.folder)) == ["script.py", name]
    if IS_LINUX:
        with pytest.raises(OSError, match="No space left"):
            ferry.save(torch.ones(1_000_000), "/dev/full")


def test_zip64_records_are_read_by_torch(monkeypatch, tmp_path):
    many = [torch.tensor([n]) for n in range(66_000)]
    ferry.save(many, path := tmp_path / "x.pt")
    assert torch.load(path, **UNRESTRICTED)[-1].item() == ferry.load(path)[-1].item() == 65_999


@pytest.mark.skipif(
    not os.environ.get("TORCHFERRY_TEST_HUGE"), reason="needs 10 GB of memory; set TORCHFERRY_TEST_HUGE=1"
)
def test_a_tensor_over_four_gigabytes(tmp_path):
    huge = torch.zeros(2**32 + 64, dtype=torch.uint8)
    huge[-1] = 7
    ferry.save([huge, torch.ones(2)], path := tmp_path / "x.pt")
    del huge
    for load in (ferry.load, torch.load):
        assert [tensor[-1].item() for tensor in load(path)] == [7, 1]
    path.unlink()


def test_inspect_and_convert(shell, monkeypatch):
    table = torch.full((2, 3), 1e6, dtype=torch.float64)
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    torch.save({"a": table, "b": table, "\x1b[2Jrow": table[1], "step": torch.tensor(4097.0)}, shell.folder / "in.pt")
    torch.save({"config": Config()}, shell.folder / "old.pt", _use_new_zipfile_serialization=False)
    report = json.loads(shell.ferry("inspect", "in.pt", "--json", "--verify").stdout)
    assert [(row["device"], row["same_as"], row["shares_storage_with"]) for row in report["tensors"]][:3] == [
        ("cuda:1", None, None),
        ("cuda:1", "a", None),
        ("cuda:1", None, "a"),
    ]
    assert report["integrity"] == "verified" and len(report["mac_problems"]) == 2
    assert "\x1b" not in shell.ferry("inspect", "in.pt").stdout
    shown = shell.ferry("inspect", "old.pt", "--verify").stdout
    assert "unverifiable" in shown and "config.weight" in shown and ".Config" in shown
    assert "--allow" in shell.ferry("convert", "old.pt", "new.pt", status=2).stderr
    assert "overflowed" in shell.ferry("convert", "in.pt", "out.safetensors", "--dtype", "fp16").stderr
    back = ferry.load(shell.folder / "out.safetensors")
    assert back["a"] is back["b"] and back["a"].dtype is torch.float16 and back["step"] == 4097
    (shell.folder / "cut.pt").write_bytes((shell.folder / "in.pt").read_bytes()[:-30])
    assert "cut short" in shell.ferry("inspect", "cut.pt", status=1).stderr
