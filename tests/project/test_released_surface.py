"""What release 0.1.0 offered. A later release may add to it, but never remove or change any of it.

The tables are that release's own data. Add to them after a release; do not edit them to make a test pass.
"""

import builtins
import functools
import importlib
import inspect
import json
import re

import pytest
import torch
from host import ROOT

import torchferry as ferry

STORED = ROOT / "tests/stored"

NAMES = {
    "torchferry": "CheckpointError Checkpoints GradScaler activate autocast capabilities detach device load save "
    "to to_numpy",
    "torchferry.amp": "GradScaler ThincGradScaler autocast",
    "torchferry.export": "export load save",
    "torchferry.fixes": "apply undo",
    "torchferry.simulator": "enable is_enabled",
}
ERROR_BASES = {
    "TorchferryError": "RuntimeError",
    "DeviceError": "TorchferryError",
    "UnsupportedError": "TorchferryError",
    "StrictError": "TorchferryError",
    "SimulatorError": "TorchferryError",
    "ExportError": "TorchferryError",
    "CheckpointError": "TorchferryError",
    "CheckpointIOError": "CheckpointError OSError",
    "CheckpointNotFoundError": "CheckpointIOError FileNotFoundError",
    "DamagedCheckpointError": "CheckpointError",
    "UnsafeCheckpointError": "CheckpointError",
    "UnsupportedCheckpointError": "CheckpointError",
    "UnsavableError": "CheckpointError",
    "CheckpointMismatchError": "CheckpointError",
    "TorchferryWarning": "UserWarning",
}
SIGNATURES = {
    "Checkpoints": "folder, keep=None, *, allow=(), **stateful",
    "Checkpoints.restore": "self",
    "Checkpoints.save": "self, step, *, background=False",
    "Checkpoints.wait": "self",
    "GradScaler": "device=None, init_scale=65536.0, growth_factor=2.0, backoff_factor=0.5, growth_interval=2000, "
    "enabled=True, *, on_cpu='scale'",
    "GradScaler.get_backoff_factor": "self",
    "GradScaler.get_growth_factor": "self",
    "GradScaler.get_growth_interval": "self",
    "GradScaler.get_scale": "self",
    "GradScaler.is_enabled": "self",
    "GradScaler.load_state_dict": "self, state_dict",
    "GradScaler.scale": "self, outputs",
    "GradScaler.set_backoff_factor": "self, new_factor",
    "GradScaler.set_growth_factor": "self, new_factor",
    "GradScaler.set_growth_interval": "self, new_interval",
    "GradScaler.state_dict": "self",
    "GradScaler.step": "self, optimizer, *args, **kwargs",
    "GradScaler.unscale_": "self, optimizer",
    "GradScaler.update": "self, new_scale=None",
    "activate": "device='auto', *, precision='auto', gpus=None, strict=False, quiet=False, own=()",
    "autocast": "device=None, precision='auto'",
    "capabilities": "device='auto'",
    "detach": "obj",
    "device": "request='auto'",
    "load": "path, device='cpu', *, allow=()",
    "save": "obj, path, *, allow=()",
    "to": "obj, device",
    "to_numpy": "obj",
    "amp.ThincGradScaler": "enabled=True, init_scale=65536.0, backoff_factor=0.5, growth_factor=2.0, "
    "growth_interval=2000, *, on_cpu='scale'",
    "amp.ThincGradScaler.get_scale": "self",
    "amp.ThincGradScaler.scale": "self, tensors, inplace=False",
    "amp.ThincGradScaler.to_": "self, device",
    "amp.ThincGradScaler.unscale": "self, tensors",
    "amp.ThincGradScaler.update": "self",
    "export.export": "mod, args, kwargs=None, *, dynamic_shapes=None, strict=False, grad_constants='detach', **options",
    "export.load": "f, device=None, *, extra_files=None, **options",
    "export.save": "ep, f, *, extra_files=None, **options",
    "fixes.apply": "*names, strict=False",
    "fixes.undo": "",
    "simulator.enable": "*, macos=None, memory=None",
    "simulator.is_enabled": "",
}
FIXES = """float64 float8 missing-operators operator-limits adaptive-avg-pool adaptive-max-pool attention-dropout
    type-strings share-memory pinned-memory optimizer-flags recurrent-autocast checkpoint-dropout gloo non-blocking
    mixed-layer-norm strided-updates strided-copies strided-layer-norm half-layer-norm integer-cumsum
    save-requires-grad autocast grad-scaler"""

# A flag is a switch, takes any value, or takes one of a set of choices.
SWITCH, VALUE = "switch", "value"
MAC = {"--macos": VALUE, "--memory": VALUE}
FLAGS = {
    "": {"--version": SWITCH},
    "run": {
        "--device": {"auto", "cpu", "mps", "xpu", "cuda"},
        "--precision": {"auto", "keep", "fp32", "bf16", "fp16"},
        "--gpus": VALUE,
        "--strict": SWITCH,
        "--quiet": SWITCH,
        "--report": VALUE,
        "--simulate": SWITCH,
        "--own": VALUE,
        **MAC,
    },
    "check": {"--steps": VALUE, "--format": {"text", "json", "github"}, "--accept": VALUE, "--own": VALUE, **MAC},
    "simulate": MAC,
    "doctor": {"--json": SWITCH},
    "inspect": {"--verify": SWITCH, "--json": SWITCH},
    "convert": {"--dtype": {"float32", "float16", "bfloat16", "float64", "fp32", "fp16", "bf16"}, "--allow": VALUE},
}

# JSON is described by its types. A list holds the description of each of its items.
CAPABILITIES = {
    **dict.fromkeys(["float64", "float8", "native_float16", "native_bfloat16", "pinned_memory"], bool),
    "distributed_backend": str | None,
}
DOCTOR = {
    **dict.fromkeys(["torchferry", "torch", "python", "platform", "default_device"], str),
    "devices": [{"device": str, "name": str, "simulated": bool, "capabilities": CAPABILITIES}],
    "fixes": [{"applies": bool, **dict.fromkeys(["name", "why", "summary", "device", "upstream", "verified"], str)}],
}
INSPECT = {
    **dict.fromkeys(["file", "format", "integrity"], str),
    "bytes": int,
    "torchferry_format": int,
    "tensors": [
        {
            **dict.fromkeys(["key", "dtype", "layout", "device"], str),
            **dict.fromkeys(["same_as", "shares_storage_with"], str | None),
            "shape": [int],
            "bytes": int,
            "requires_grad": bool,
        }
    ],
    "other_keys": {"step": str},
    "needs_allow": list,
    "mac_problems": list,
}
CHECK = {  # and `findings`, as in the stored report
    **dict.fromkeys(["simulated", "used_device", "cut_short"], bool),
    "version": int,
    "torch": str,
    "stopped_after": int | None,
    "accepted": int,
    "summary": str,
}


def types_of(value):
    if isinstance(value, dict):
        return {key: types_of(item) for key, item in value.items()}
    return [types_of(value[0])] if isinstance(value, list) else type(value)


REPORT = types_of(json.loads((STORED / "v1-report.json").read_text()))


def assert_has_fields(value, expected, where="the JSON"):
    if isinstance(expected, dict):
        for key, inner in expected.items():
            assert key in value, f"{where} has lost {key!r}"
            assert_has_fields(value[key], inner, f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert isinstance(value, list) and value, where
        for item in value:
            assert_has_fields(item, expected[0], f"an item of {where}")
    else:
        assert isinstance(value, expected), where


@pytest.mark.parametrize("name", NAMES)
def test_public_names(name):
    module = importlib.import_module(name)
    assert [name for name in NAMES[name].split() if name not in module.__all__ or not hasattr(module, name)] == []


def test_classes_and_their_bases():
    known = {**vars(builtins), **{name: getattr(ferry.errors, name) for name in ERROR_BASES}}
    for name, bases in ERROR_BASES.items():
        assert all(issubclass(known[name], known[base]) for base in bases.split()), name
    assert ferry.CheckpointError is ferry.errors.CheckpointError and isinstance(ferry.__version__, str)
    assert ferry.amp.GradScaler is ferry.GradScaler and ferry.amp.autocast is ferry.autocast
    assert issubclass(ferry.GradScaler, getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler))
    assert inspect.isclass(ferry.Checkpoints) and inspect.isclass(ferry.amp.ThincGradScaler)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    current = inspect.signature(functools.reduce(getattr, name.split("."), ferry)).parameters
    kept = [parameter.replace(annotation=parameter.empty) for key, parameter in current.items() if key in released]
    assert kept == list(released.values())
    for position, (key, added) in enumerate(current.items()):
        if key not in released and added.kind not in (added.VAR_POSITIONAL, added.VAR_KEYWORD):
            assert added.default is not added.empty, f"old calls do not pass {key}"
            shifted = [old for old in list(current.values())[position:] if old.name in released]
            assert added.kind is added.KEYWORD_ONLY or all(old.kind >= old.KEYWORD_ONLY for old in shifted), key


def test_members_of_what_is_returned():
    with ferry.activate("cpu", quiet=True) as activation:
        assert activation.device == torch.device("cpu")
    ferry.activate("cpu", quiet=True).undo()
    with ferry.autocast("cpu", "bf16") as region:
        assert region.dtype is ferry.autocast("cpu", "bf16").dtype is torch.bfloat16
    assert ferry.autocast("cpu", "bf16")(lambda x: x @ x)(torch.ones(1, 1)).dtype is torch.bfloat16
    assert_has_fields({name: getattr(ferry.capabilities("cpu"), name) for name in CAPABILITIES}, CAPABILITIES)
    assert ferry.GradScaler().last_step_skipped is False and ferry.GradScaler().skipped_steps == 0
    assert ferry.amp.ThincGradScaler().found_inf is False


def test_fix_names_and_the_handle():
    with ferry.fixes.apply(*FIXES.split()) as applied:
        assert isinstance(applied.names, tuple) and "float64" in applied.names
    ferry.fixes.apply("float64").undo()


def test_the_pytest_plugin(pytestconfig, torchferry_device):
    assert isinstance(pytestconfig.getoption("--simulate-mps"), bool)
    assert any(line.startswith("mps:") for line in pytestconfig.getini("markers"))
    assert isinstance(torchferry_device, torch.device)


@pytest.mark.smoke
@pytest.mark.parametrize("command", FLAGS, ids=lambda command: command or "torchferry")
def test_flags_and_choices(shell, command):
    text = shell.ferry(*command.split(), "--help", env={"NO_COLOR": "1"}).stdout
    offered = {}
    for line in re.findall(r"(?m)^  (-\S+(?: \S+)*)", text):  # two spaces end the flags and start their help
        for flag, _, value in (spelling.partition(" ") for spelling in line.split(", ")):
            offered[flag] = set(value[1:-1].split(",")) if value.startswith("{") else VALUE if value else SWITCH
    for flag, takes in FLAGS[command].items():
        now = offered.get(flag)
        assert now == takes or (isinstance(takes, set) and isinstance(now, set) and now > takes), flag


@pytest.mark.smoke
def test_run_passes_on_the_scripts_status_and_writes_its_report(shell):
    script = shell.write("import torch\ntorch.ones(2).cuda()\nraise SystemExit(7)")
    shell.ferry("run", "--device", "cpu", "--report", "report.json", script, status=7)
    assert_has_fields(json.loads((shell.folder / "report.json").read_text()), REPORT)
    shell.ferry("run", "absent.py", status=2)


@pytest.mark.simulator
def test_checks_exit_codes_and_json(shell):
    shell.ferry("check", shell.write("import torch\ntorch.ones(2, device='mps') + 1"), status=0)
    done = shell.ferry("check", "--format", "json", shell.write("import torch\ntorch.ones(2).cuda()"), status=1)
    assert_has_fields(json.loads(done.stdout), {**CHECK, "findings": REPORT["findings"]})
    shell.ferry("check", "absent.py", status=2)


def test_inspects_exit_codes_and_json(shell):
    assert_has_fields(json.loads(shell.ferry("inspect", "--json", STORED / "v1.pt", status=0).stdout), INSPECT)
    damaged = json.loads(shell.ferry("inspect", "--json", shell.write("", "empty.pt"), status=1).stdout)
    assert_has_fields(damaged, {"file": str, "integrity": str, "error": str})
    shell.ferry("inspect", "absent.pt", status=2)


def test_converts_exit_codes(shell):
    shell.ferry("convert", STORED / "v1.pt", "out.pt", status=0)
    shell.ferry("convert", shell.write("", "empty.pt"), "out.pt", status=2)


def test_doctors_json(shell):
    assert_has_fields(json.loads(shell.ferry("doctor", "--json").stdout), DOCTOR)
