"""Saves that could replace, hide or silently fail to write somebody's state."""

import os
import stat
import sys
import threading

import pytest
import torch
from host import IS_LINUX
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchferry as ferry
from torchferry import errors
from torchferry._files import atomic
from torchferry.checkpoint.formats import torch_format


def filled(value):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, value)
    return layer


def restored(folder, *step):
    return ferry.Checkpoints(folder, model=(model := filled(-1))).restore(*step), model.weight.item()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("name", ["model", "critic"])
@pytest.mark.parametrize("step", [1, 5, 9])
def test_another_run_is_refused_before_anything_is_lost(tmp_path, step, name, background):
    first, second = ferry.Checkpoints(tmp_path, model=filled(1)), ferry.Checkpoints(tmp_path, 1, **{name: filled(2)})
    assert first.restore() == second.restore() == 0
    first.save(5, background=background)
    with pytest.raises(errors.CheckpointConflictError, match=r"step-00000005.pt.*restore\(\) first.*own folder"):
        second.save(step, background=background)
    assert os.listdir(tmp_path) == ["step-00000005.pt"] and restored(tmp_path) == (5, 1)
    first.save(6)


def test_of_two_runs_that_save_at_one_moment_one_is_refused(tmp_path, monkeypatch):
    write, refused = torch_format.write, []

    def rival():
        try:
            ferry.Checkpoints(tmp_path, model=filled(2)).save(1)
        except errors.CheckpointConflictError as error:
            refused.append(error)

    def write_late(*args):
        monkeypatch.undo()
        thread.start()
        thread.join(0.2)
        write(*args)

    thread = threading.Thread(target=rival)
    monkeypatch.setattr(torch_format, "write", write_late)
    ferry.Checkpoints(tmp_path, model=filled(1)).save(1)
    thread.join()
    assert refused and restored(tmp_path) == (1, 1)


def test_the_same_objects_go_on_under_a_new_manager_and_with_more(tmp_path):
    model = filled(1)
    for step in (1, 2):
        ferry.Checkpoints(tmp_path, model=model).save(step)
    ferry.Checkpoints(tmp_path, model=model, average=filled(1)).save(3)
    with pytest.raises(errors.CheckpointConflictError):  # it would leave the average out
        ferry.Checkpoints(tmp_path, model=model).save(3)


def test_two_managers_of_one_model_do_not_share_a_folder(tmp_path):
    model = filled(1)
    best, last = (ferry.Checkpoints(tmp_path, keep=1, model=model) for _ in range(2))
    best.save(1)
    with pytest.raises(errors.CheckpointConflictError):
        last.save(2)
    del best
    with pytest.raises(errors.CheckpointConflictError):  # as in a sweep that starts the same model afresh
        last.save(1)


@pytest.mark.parametrize("keep", [None, 1])
def test_damage_after_going_back_does_not_bring_the_later_steps_back(tmp_path, keep):
    for step in (10, 30):
        (checkpoints := ferry.Checkpoints(tmp_path, model=filled(step))).restore()
        checkpoints.save(step)
    (checkpoints := ferry.Checkpoints(tmp_path, keep, model=filled(0))).restore(10)
    checkpoints.save(11).write_bytes(b"")
    with pytest.raises(errors.DamagedCheckpointError) if keep else pytest.warns(errors.TorchferryWarning, match="11"):
        assert checkpoints.restore() == 10
    checkpoints.save(30)
    assert restored(tmp_path)[0] == 30 and not (tmp_path / "abandoned.json").exists()


def test_touching_copying_and_deleting_files_does_not_stop_a_run(tmp_path):
    checkpoints = ferry.Checkpoints(tmp_path, model=filled(1))
    first, second = checkpoints.save(1), checkpoints.save(2)
    os.utime(first, (1, 1))
    (tmp_path / "copy").write_bytes(first.read_bytes())
    os.replace(tmp_path / "copy", first)
    second.unlink()
    assert restored(tmp_path)[0] == 1 and checkpoints.save(3).exists()


def test_a_file_of_another_program_is_not_overwritten(tmp_path):
    torch.save([1], tmp_path / "step-00000001.pt")
    with pytest.raises(errors.CheckpointConflictError):
        ferry.Checkpoints(tmp_path, model=filled(1)).save(1)


def test_state_that_was_not_restored_is_dropped_only_on_request(tmp_path):
    ferry.Checkpoints(tmp_path, model=filled(1), average=filled(2)).save(1)
    before, checkpoints = contents(tmp_path), ferry.Checkpoints(tmp_path, keep=1, model=filled(0))
    with pytest.warns(errors.TorchferryWarning, match="also holds 'average'"):
        checkpoints.restore()
    with pytest.raises(errors.CheckpointConflictError, match=r"may_drop=\['average'\]"):
        checkpoints.save(2)
    assert contents(tmp_path) == before
    checkpoints.restore(may_drop=["average"])
    checkpoints.save(2)
    assert restored(tmp_path) == (2, 1)


def test_going_back_keeps_the_later_steps_and_resumes_from_the_earlier(tmp_path):
    checkpoints = ferry.Checkpoints(tmp_path, model=(model := filled(0)))
    for step in (10, 20, 30):
        model.weight.data.fill_(step)
        checkpoints.save(step)
    again = ferry.Checkpoints(tmp_path, model=(model := filled(0)))
    assert again.restore(10) == 10 and model.weight.item() == 10
    again.save(11)
    assert restored(tmp_path) == (11, 10) and restored(tmp_path, 30) == (30, 30)
    with pytest.raises(errors.CheckpointNotFoundError, match=r"no step 12.*\[10, 11, 20, 30\]"):
        again.restore(12)


@given(steps=st.lists(st.integers(0, 6), min_size=1, max_size=8), keep=st.sampled_from([None, 1, 2]))
def test_the_last_save_is_what_resumes(tmp_path_factory, steps, keep):
    folder = tmp_path_factory.mktemp("run")
    for number, step in enumerate(steps):
        checkpoints = ferry.Checkpoints(folder, keep, model=(model := filled(0)))
        assert checkpoints.restore() == [0, *steps][number] and model.weight.item() == number
        model.weight.data += 1
        checkpoints.save(step)


def test_a_background_save_raises_its_error_once(tmp_path):
    (tmp_path / "blocked").touch()
    checkpoints = ferry.Checkpoints(tmp_path / "blocked/run", model=filled(1))
    checkpoints.save(1, background=True)
    with pytest.raises(ferry.CheckpointError, match="blocked"):
        checkpoints.wait()
    checkpoints.wait()


@pytest.mark.smoke
def test_a_failed_last_save_fails_the_process_and_nothing_else(shell):
    script = shell.write("""
        import atexit, multiprocessing, torch, torchferry
        model, log = torch.nn.Linear(3000, 3000), open("blocked", "w")
        def save(folder):
            torchferry.Checkpoints(folder, model=model).save(5, background=True)
        if "fork" in multiprocessing.get_all_start_methods():
            (child := multiprocessing.get_context("fork").Process(target=save, args=["blocked/child"])).start()
            child.join()
            assert child.exitcode == 1
        atexit.register(save, "at exit")
        atexit.register(log.write, "not flushed")
        save("run")
        save("blocked/run")
        """)
    done = shell.python(script, status=120, env={"PYTHONPATH": ""})  # quick_start would stop the last collection
    assert "the last background save failed" in done.stderr
    assert (shell.folder / "blocked").read_text() == "not flushed"
    for folder in ("run", "at exit"):
        assert ferry.Checkpoints(shell.folder / folder, model=nn.Linear(3000, 3000)).restore() == 5


def test_a_save_that_fails_in_an_exit_handler_fails_the_process(shell):
    script = shell.write("""
        import atexit, torchferry
        atexit.register(torchferry.Checkpoints(__file__ + "/run").save, 1, background=True)
        """)
    shell.python(script, status=120)


def save_under_run(obj, path):
    with ferry.activate("cpu", quiet=True):
        torch.save(obj, path)


savers = pytest.mark.parametrize("save", [ferry.save, save_under_run])


@savers
def test_a_save_does_not_list_its_folder(tmp_path, monkeypatch, save):
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(str(path)) or listdir(path))
    save([1], tmp_path / "model.pt")
    assert str(tmp_path) not in listed and listdir(tmp_path) == ["model.pt"]


def test_a_temporary_file_is_private_from_its_start(tmp_path):
    with atomic.replacing(tmp_path / "model.pt") as file:
        assert stat.S_IMODE(os.stat(os.path.dirname(file.name)).st_mode) == 0o700 or sys.platform == "win32"


needs_root = pytest.mark.skipif(not IS_LINUX or os.geteuid() != 0, reason="only root can give a file away")


@savers
@needs_root
def test_a_file_keeps_its_owner_and_group(tmp_path, save):
    save([1], path := tmp_path / "model.pt")
    os.chown(path, 1234, 4321)
    path.chmod(0o640)
    os.utime(path, (1, 1))
    save([2], path)
    found = path.stat()
    assert (found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)) == (1234, 4321, 0o640)
    assert found.st_mtime > 1 and torch.load(path) == [2]


@needs_root
def test_a_colleagues_file_stays_theirs_under_run(tmp_path, monkeypatch):
    def refuse(*args):
        raise PermissionError

    torch.save([1], path := tmp_path / "model.pt")
    os.chown(path, 1234, 4321)
    monkeypatch.setattr(os, "chown", refuse)
    save_under_run([2], path)
    assert path.stat().st_uid == 1234 and torch.load(path) == [2]


@needs_root
def test_a_hidden_folder_that_somebody_else_made_is_not_used(tmp_path):
    (theirs := tmp_path / ".ferry-partial-0").mkdir()
    os.chown(theirs, 1234, 4321)
    with atomic.replacing(tmp_path / "model.pt"):
        assert not os.listdir(theirs)
    assert sorted(os.listdir(tmp_path)) == [theirs.name, "model.pt"]
