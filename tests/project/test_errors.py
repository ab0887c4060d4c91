"""Errors carry their facts as attributes, so that no caller has to parse a message."""

import errno
import fractions
import io
import json
import pickle

import pytest
import torch

import torchferry as ferry
from torchferry import errors

CLASSES = [
    kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, errors.TorchferryError)
]
COPY_AGAIN = "Copy or download it again, or use an earlier checkpoint"


def raised(kind, function, *args, **kwargs):
    """The error, after a trip through pickle as from a worker process."""
    with pytest.raises(kind) as caught:
        function(*args, **kwargs)
    error = pickle.loads(pickle.dumps(caught.value))
    assert type(error) is type(caught.value) and str(error) == str(caught.value)
    return error


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_one_message_builds_an_error_and_every_fact_survives_pickle(kind):
    assert str(kind("what went wrong")) == "what went wrong"
    facts = {name: f"the {name}" for base in kind.__mro__ for name in vars(base).get("__annotations__", ())}
    copy = pickle.loads(pickle.dumps(kind("what went wrong", **facts)))
    assert "cure" in facts and {name: getattr(copy, name) for name in facts} == facts
    assert str(copy) == "what went wrong"


@pytest.mark.parametrize("name", ["state.pt", "run no. 2.pt", "state.safetensors"])
@pytest.mark.parametrize("key", ["weight", "layer no. 1"])
def test_damage_names_the_file_the_key_and_the_same_cure_whatever_they_are_called(tmp_path, name, key):
    path = tmp_path / name
    ferry.save({"whole": torch.zeros(4), key: torch.full((16,), ord("x"), dtype=torch.uint8)}, path)
    path.write_bytes(path.read_bytes().replace(b"x" * 16, b"y" * 16))
    error = raised(errors.DamagedCheckpointError, ferry.load, path)
    assert (error.path, error.keys, error.cure) == (str(path), (key,), COPY_AGAIN)
    assert str(error) == f"cannot load {path}: the checksum of {key} is wrong. {COPY_AGAIN}."


def test_a_specific_cure_replaces_the_general_one():
    error = raised(errors.DamagedCheckpointError, ferry.load, io.BytesIO(b"version https://git-lfs.github.com/spec/v1"))
    assert (error.path, error.keys, error.cure) == ("", (), "Run `git lfs pull`")
    assert (
        str(error) == "cannot load the file object: it is a Git LFS pointer, not the file itself. Run `git lfs pull`."
    )


def test_a_missing_folder_has_a_path_a_cure_and_an_errno(tmp_path):
    error = raised(errors.CheckpointNotFoundError, ferry.save, {}, tmp_path / "absent/state.pt")
    assert (error.path, error.cure, error.errno) == (str(tmp_path / "absent/state.pt"), "Create it first", errno.ENOENT)


def test_the_refused_name_is_what_allow_takes(tmp_path):
    torch.save({"ratio": fractions.Fraction(1, 3)}, tmp_path / "state.pt")
    error = raised(errors.UnsafeCheckpointError, ferry.load, tmp_path / "state.pt")
    assert error.cure == "If you trust the file, pass allow=['fractions.Fraction']"
    assert ferry.load(error.path, allow=[error.name]) == {"ratio": fractions.Fraction(1, 3)}


def test_convert_names_its_own_flag_and_quotes_the_file_name_unchanged(shell):
    torch.save(fractions.Fraction(1, 3), shell.folder / "allow=[1].pt")
    assert shell.ferry("convert", "allow=[1].pt", "out.pt", status=2).stderr == (
        "torchferry: cannot load allow=[1].pt: it names 'fractions.Fraction', and loading that could run code. "
        "If you trust the file, pass --allow 'fractions.Fraction'.\n"
    )


@pytest.mark.parametrize(
    ("name", "value", "cure"),
    [
        ("state.pt", fractions.Fraction(1, 3), "allow=['fractions.Fraction'] to both save and load"),
        ("state.pt", torch.nn.UninitializedParameter(), "Run one forward pass first"),
        ("state.safetensors", {1}, "does not end in .safetensors"),
    ],
    ids=["class", "lazy", "safetensors"],
)
def test_an_unsavable_value_is_found_by_its_key(tmp_path, name, value, cure):
    error = raised(errors.UnsavableError, ferry.save, {"extras": [0, value]}, tmp_path / name)
    assert (error.path, error.keys) == (str(tmp_path / name), ("extras[1]",))
    assert error.cure.endswith(cure) and str(error).endswith(f". {error.cure}.")


def test_a_mismatch_has_every_key_though_its_message_lists_only_some(tmp_path):
    def layers(count, width):
        return torch.nn.Sequential(*(torch.nn.Linear(width, 1, bias=False) for _ in range(count)))

    path = ferry.Checkpoints(tmp_path, model=layers(1, 2)).save(1)
    checkpoints = ferry.Checkpoints(tmp_path, model=layers(12, 3), noise=torch.Generator())
    error = raised(errors.CheckpointMismatchError, checkpoints.restore)
    assert error.path == str(path) and "and 3 more" in str(error)
    assert sorted(error.keys) == sorted(["noise", *(f"model.{n}.weight" for n in range(12))])


def test_a_folder_of_damaged_checkpoints_is_the_path(tmp_path):
    ferry.Checkpoints(tmp_path).save(1).write_bytes(b"")
    error = raised(errors.DamagedCheckpointError, ferry.Checkpoints(tmp_path).restore)
    assert (error.path, error.cure) == (str(tmp_path), "To start afresh, move them away")


def test_the_facts_of_one_ranks_failure_reach_the_other(shell):
    script = shell.write("""
        import json, os, pathlib, torch.distributed as dist, torchferry as ferry
        dist.init_process_group("gloo")
        class Loader:
            def state_dict(self):
                return {"hook": (lambda: 0) if dist.get_rank() else None}
            def load_state_dict(self, state): ...
        try:
            ferry.Checkpoints("run", loader=Loader()).save(1)
        except ferry.errors.UnsavableError as error:
            pathlib.Path(f"{dist.get_rank()}.json").write_text(json.dumps([error.path, error.keys, str(error)]))
        dist.barrier()
        os._exit(0)  # gloo's teardown can abort on a busy machine
        """)
    shell.python(*shell.torchrun(2), script)
    told, (path, keys, message) = (json.loads((shell.folder / f"{rank}.json").read_text()) for rank in range(2))
    assert path.endswith("rank-1.pt") and keys == ["state.loader.hook"]
    assert told == [path, keys, f"on rank 1: {message}"]


@pytest.mark.torch_from(2, 9)
def test_an_export_error_names_the_attributes():
    class Gain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gains = [torch.ones(2), torch.ones(2, requires_grad=True)]

        def forward(self, x):
            return x * self.gains[0] * self.gains[1]

    error = raised(errors.ExportError, ferry.export.export, Gain(), (torch.ones(2),), grad_constants="error")
    assert error.names == ("gains[1]",) and str(error).endswith(f"gains[1]. {error.cure}.")


@pytest.mark.parametrize(
    ("requested", "call"),
    [
        ("cuda:99", ferry.device),
        ("meta", ferry.capabilities),
        ("cpu", lambda device: ferry.GradScaler(on_cpu="error").scale(torch.ones(1, device=device))),
    ],
)
def test_a_device_error_says_what_was_asked_for_and_what_works(requested, call):
    error = raised(errors.DeviceError, call, requested)
    assert error.requested == requested and error.available[-1] == "cpu"
    assert all(ferry.device(name) == torch.device(name) for name in error.available)
