"""Each rule's example records the rule, and what to write instead does not, and needs no torchferry."""

import contextlib
import json
import os
import runpy
import shlex
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from host import LOOPBACK

from torchferry._patch.session import SESSION
from torchferry.cli import arguments, rule
from torchferry.errors import UnsupportedError
from torchferry.findings import examples
from torchferry.launch import catalogue
from torchferry.launch.child.process import JobScope
from torchferry.launch.job import Job

RULES, EXAMPLES = catalogue.all_rules(), examples.load()

# These are only compiled here. They need:
NOT_RUN = {
    "a command of their own": "autocast-type shared-cores network-interface one-node",
    "the launcher": "idle-gpu crash unseen-error failed-test cuda-only",
    "more processes": "spawned-workers forked-device sync-batch-norm ranks-hang",
    "a slow import": "library-option triton-kernel fsdp-device sharding-memory compiled-autocast",
    "seconds or minutes": "long-attention float64-on-cpu",
    "a real Mac's allocator": "growing-caches",
    "an older torch": "share-memory",
    "Windows": "no-workers",
}
ON_A_GPU = [name for name, example in EXAMPLES.items() if example.subject == "gpu"]
RUNNABLE = [name for name in EXAMPLES if name not in " ".join(NOT_RUN.values()).split()]
ON_THE_CPU = """cuda-figure empty-scaler-state cuda-optimizer-option cuda-pinning attention-kernel eager-compile
    graph-capture unbuilt-extension restricted-load own-file data-parallel gpu-count"""
# The job that finds each rule. For the others, it is `check` on a Mac.
JOBS = {
    **{name: {"device": "cuda", "checking": True} for name in ON_A_GPU},
    **{name: {"device": "cpu"} for name in ON_THE_CPU.split()},
    "shared-model": {"device": "mps"},
}
# What to write instead is CUDA's own code in some, and in others takes a branch that the simulated GPU lacks.
NOT_WITHOUT_CUDA = ("graph-capture", "stream-race")
NOT_WITH_CUDA = ("graph-capture", "cuda-graph", "unbuilt-extension")


def is_python(text):
    return not text.startswith(examples.PROMPT)


def test_each_rule_has_an_example_and_each_example_a_rule():
    assert sorted(EXAMPLES) == list(RULES)
    assert sorted(examples.SUBJECTS) == sorted(file.stem for file in Path(examples.__file__).parent.glob("*.toml"))
    assert {*" ".join(NOT_RUN.values()).split(), *JOBS} <= RULES.keys()


def test_each_text_is_short_and_valid():
    for name, (_, _, example, instead) in EXAMPLES.items():
        assert example != instead and len(example.splitlines()) <= 6, name
        for text in (example, instead):
            assert max(map(len, text.splitlines())) <= 120, name
            if is_python(text):
                compile(text, name, "exec")
            elif "torchferry" in (words := shlex.split(text, comments=True)):
                arguments.parse(words[words.index("torchferry") + 1 :])


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a text as a script, in a folder and a process group that have what the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    if torch.backends.mps.is_available():
        torch.ones(1, device="mps")  # or the allocator would keep an example's ratios for the rest of this process

    def run(text, device):
        script = tmp_path / f"script_{len(os.listdir())}.py"
        script.write_text(f"{examples.PRELUDE}device = torch.device({device!r})\n{text}\n")
        one_rank = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": "0", "WORLD_SIZE": "1"}
        try:
            with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=LOOPBACK, **one_rank):
                del os.environ["PYTEST_CURRENT_TEST"]  # `check` leaves a test's losses to the test
                if "dist.all_reduce" in text:
                    dist.init_process_group("nccl" if device == "cuda" else "gloo")
                runpy.run_path(str(script), run_name="__main__")
        finally:
            if "set_default_device" in text:
                torch.set_default_device(None)
            if dist.is_initialized():
                dist.destroy_process_group()

    with mock.patch.object(torch.serialization, "location_tag", lambda storage: "cuda:0"):
        torch.save(torch.ones(2), "saved_on_a_gpu.pt")
    return run


@contextlib.contextmanager
def watching(name, job):
    """Give the tally of a job or, if this release or Mac does not need the rule's fix, of that fix alone."""
    fix = catalogue.fix_of(RULES[name])
    if fix and fix.verified in ("upstream", "old torch") and not fix.needs_run:
        import upstream_faults as faults

        model = getattr(faults, name.replace("-", "_"), None)
        needs_the_fault = hasattr(model, "is_context") or name == "upper-bounds"  # it is recorded only if it occurs
        mac = faults.modelled(name) if needs_the_fault else faults.posing_as(**getattr(model, "mac", {}))
        with mac, faults.installed(name) as tally:
            yield tally
        return
    (scope := JobScope(Job.create(quiet=True, **job))).begin()
    try:
        yield scope.tally
    finally:
        scope.finish()
        SESSION.close(scope)


@pytest.mark.simulator
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", RUNNABLE, ids=lambda name: name + "-on-a-gpu" * (name in ON_A_GPU))
def test_the_example_records_its_rule_and_the_other_text_does_not(name, run):
    job, fix = JOBS.get(name, {"device": "mps", "checking": True}), catalogue.fix_of(RULES[name])
    is_here = torch.cuda.is_available() if job["device"] == "cuda" else torch.backends.mps.is_available()
    if not is_here:
        pytest.skip(f"needs --simulate-{'cuda' if name in ON_A_GPU else 'mps'}")
    if fix and (fix.needs_run or fix.verified == "simulator") and not fix.when.may_hold():
        pytest.skip("this torch does not need the fix")
    if "torchvision" in EXAMPLES[name].example:
        pytest.importorskip("torchvision")

    def records(text, **options):
        is_shown_cuda = not (job.get("checking") or options)
        is_refused = text is example and RULES[name].kind == "refused"
        with watching(name, {**job, **options}) as tally, contextlib.suppress(*[UnsupportedError] * is_refused):
            run(text, "cuda" if is_shown_cuda else job["device"])
        return name in {finding.rule for finding in tally.findings}

    _, _, example, instead = EXAMPLES[name]
    assert records(example)
    # `run` tells a script that CUDA is here, so only without that can it take its other branch.
    options = {"gpus": 0} if "is_available" in instead and not job.get("checking") else {}
    assert not (is_python(instead) and records(instead, **options))


@pytest.mark.torch_from(2, 13)
@pytest.mark.filterwarnings("ignore")
def test_what_to_write_instead_runs_without_torchferry(torchferry_device, run):
    failures, left_out = {}, NOT_WITH_CUDA if torch.cuda.is_available() else NOT_WITHOUT_CUDA
    for name in RUNNABLE:
        instead = EXAMPLES[name].instead
        if is_python(instead) and name not in left_out and "torchvision" not in instead:
            try:
                run(instead, torchferry_device.type)
            except Exception as error:
                failures[name] = error
    assert failures == {}


def test_the_command_prints_both_texts_unwrapped(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")

    def page(*words):
        assert rule.main(arguments.parse(["rule", *words])) == 0
        return capsys.readouterr().out

    for name, (_, _, example, instead) in EXAMPLES.items():
        said = page(name)
        assert f"Example:\n{textwrap.indent(example, '    ')}\n" in said and "None" not in said.partition("Example:")[0]
        assert said.endswith(f"Write instead:\n{textwrap.indent(instead, '    ')}\n")
    assert "On a GPU: float16" in page("half-overflow") and "results" not in page("crash")
    described = json.loads(page("to-numpy", "--json"))
    assert (described["example"], described["instead"]) == EXAMPLES["to-numpy"][2:]
