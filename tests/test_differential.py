"""Under `run`, on the CPU and on MPS, random CUDA programs must give what they give on the simulated GPU."""

import json
import os
import re

import numpy as np
import pytest
import random_programs

pytestmark = pytest.mark.simulator
PROGRAMS = int(os.environ.get("FUZZ_ROUNDS", 40))


def differences(on_cpu, on_device):
    values = on_cpu["values"]
    names = [name for name in values if not np.allclose(values[name], on_device["values"][name], 1e-3, 1e-4, True)]
    return names + ["facts"] * (on_cpu["facts"] != on_device["facts"])


def test_random_programs_give_the_devices_values_or_say_that_they_may_not(shell):
    def outcomes(*flags):
        printed = shell.ferry("run", *flags, "--precision=keep", random_programs.__file__, 0, PROGRAMS).stdout
        return json.loads(printed)

    on_mps = outcomes("--simulate")
    on_a_gpu = json.loads(shell.ferry("simulate", "--device=cuda", random_programs.__file__, 0, PROGRAMS).stdout)
    assert not any(differences(*pair) for pair in zip(on_mps, on_a_gpu, strict=True))
    both = zip(outcomes("--device=cpu", "--report=report.json"), on_a_gpu, strict=True)
    wrong = {seed: names for seed, pair in enumerate(both) if (names := differences(*pair))}
    findings = json.loads((shell.folder / "report.json").read_text())["findings"]
    doubted = {int(re.search(r"\d+", f["file"])[0]) for f in findings if f["rule"] == "assumed-transfer"}
    assert all(random_programs.Program(seed).has_loop for seed in doubted) and len(doubted) <= PROGRAMS / 10
    silent = {seed: names for seed, names in wrong.items() if seed not in doubted}
    assert not silent, f"{silent}; the first is:\n{random_programs.Program(min(silent)).source()}"
    print(f"{PROGRAMS} programs: {len(wrong)} differ, and {len(doubted)} were doubted")
