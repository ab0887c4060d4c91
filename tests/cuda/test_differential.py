"""Under `run`, on the CPU and on MPS, CUDA programs must give what they give on the simulated GPU."""

import json
import os

import numpy as np
import pytest
import random_programs
import real_models

pytestmark = pytest.mark.simulator
PROGRAMS = int(os.environ.get("FUZZ_ROUNDS", 150))
DEVICES = ("--device=cpu", "--simulate")


def printed_by(shell, *command):
    return json.loads(shell.ferry(*command, timeout=240 + PROGRAMS).stdout)


def differences(ours, gpus):
    values = ours["values"]
    names = [name for name in values if not np.allclose(values[name], gpus["values"][name], 1e-3, 1e-4, True)]
    return names + ["facts"] * (ours["facts"] != gpus["facts"])


def test_random_programs_give_a_gpus_values_and_answers(shell):
    program = "--gpus=2", random_programs.__file__, 0, PROGRAMS
    on_a_gpu = printed_by(shell, "simulate", "--device=cuda", *program)
    for device in DEVICES:
        both = zip(printed_by(shell, "run", device, *program), on_a_gpu, strict=True)
        wrong = {seed: names for seed, pair in enumerate(both) if (names := differences(*pair))}
        assert not wrong, f"{device}: {wrong}; the first is:\n{random_programs.Program(min(wrong)).source()}"


@pytest.mark.smoke
def test_real_models_train_as_on_a_gpu(shell):
    pytest.importorskip("transformers")
    program = "--gpus=2", real_models.__file__
    on_a_gpu = printed_by(shell, "simulate", "--device=cuda", *program)
    for device in DEVICES:
        for name, run in printed_by(shell, "run", device, *program).items():
            expected, tolerance = on_a_gpu[name], real_models.TOLERANCES[name]
            assert np.mean(expected["losses"][-4:]) < 0.9 * expected["losses"][0], f"{name} does not learn"
            np.testing.assert_allclose(run["losses"], expected["losses"], tolerance, err_msg=f"{name} {device}")
            start, ours, theirs = (np.array(weights) for weights in (run["start"], run["end"], expected["end"]))
            assert np.linalg.norm(ours - theirs) < 10 * tolerance * np.linalg.norm(theirs - start), (name, device)
