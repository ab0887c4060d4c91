"""Run torch's OpInfo samples on the simulated Mac and compare with PyTorch's record of real Macs.

The record is torch/testing/_internal/common_mps.py and the `mps` marks in the OpInfo database.
Only this exam reads it; the simulator does not.
"""

import argparse
import ast
import itertools
import sys
import unittest
import warnings
from pathlib import Path

from torchferry import simulator

simulator.enable()

import torch  # noqa: E402
from torch.testing._internal import common_mps  # noqa: E402
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map  # noqa: E402

PASSES = {
    "float32": (torch.float32, False),
    "backward": (torch.float32, True),
    "float16": (torch.float16, False),
    "bfloat16": (torch.bfloat16, False),
    "int64": (torch.int64, False),
}


INTEGERS = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
TYPES = *INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.complex64


def recorded_lists():
    """The tables inside common_mps.py, which keeps them as local variables."""
    tables = {}
    for node in ast.walk(ast.parse(Path(common_mps.__file__).read_text())):
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            if name.isupper():
                tables[name] = eval(ast.unparse(node.value), vars(common_mps))
    return tables


def is_listed(table, op, dtype):
    types = table.get(op.name + op.variant_test_name, [])
    return types is None or dtype in types


def is_marked(op, dtype):
    """Whether the OpInfo itself says that the operator does not run on MPS in this type."""
    marks = [mark for mark in (*op.skips, *op.decorators) if getattr(mark, "device_type", None) == "mps"]
    return dtype not in op.supported_dtypes("mps") or any(
        mark.active_if
        and unittest.expectedFailure in mark.decorators
        and (mark.dtypes is None or dtype in mark.dtypes)
        and mark.test_name in (None, "test_output_match")
        and mark.cls_name in (None, "TestCommon", "TestConsistency")
        for mark in marks
    )


def run(op, sample, device, backward):
    def place(value):
        if isinstance(value, torch.Tensor):
            return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
        return device if isinstance(value, str | torch.device) and str(value).startswith("mps") else value

    first, args, kwargs = tree_map(place, (sample.input, list(sample.args), sample.kwargs))
    if op.name == "tensor_split":  # torch wants its indices on the CPU on every device
        args[0] = args[0].cpu() if isinstance(args[0], torch.Tensor) else args[0]
    torch.manual_seed(0)
    outputs = [leaf for leaf in tree_leaves(op(first, *args, **kwargs)) if isinstance(leaf, torch.Tensor)]
    inputs = [t for t in tree_leaves((first, args, kwargs)) if isinstance(t, torch.Tensor) and t.requires_grad]
    if backward and (ends := [t for t in outputs if t.requires_grad]):
        outputs = torch.autograd.grad(ends, inputs, [torch.ones_like(t) for t in ends], allow_unused=True)
    return [t.detach().cpu().to_dense() for t in outputs if t is not None]


def examine(op, dtype, backward, most):
    """Returns the first error, and whether any result differed from the CPU's."""
    is_deterministic = not (op.has_nondeterministic_output or "empty" in op.name or "dropout" in op.name)
    error, differs = None, False
    torch.manual_seed(0)
    try:  # made on the device, as in PyTorch's own tests: some samples ask what types it has
        samples = list(itertools.islice(op.sample_inputs("mps:0", dtype, requires_grad=backward), most))
    except Exception as failure:
        return f"{type(failure).__name__}: {failure}", False
    for sample in samples:
        try:
            expected = run(op, sample, "cpu", backward)
        except Exception:
            continue
        try:
            actual = run(op, sample, "mps", backward)
        except Exception as failure:
            if error is None or "INTERNAL ASSERT" in str(failure):
                error = f"{type(failure).__name__}: {failure}"
            continue
        try:
            loose = {"rtol": 2e-2, "atol": 2e-2} if dtype in (torch.float16, torch.bfloat16) else {}
            if is_deterministic:
                torch.testing.assert_close(actual, expected, equal_nan=True, **loose)
        except AssertionError:
            differs = True
    return error, differs


def report(name, tables, operators, most, verbose):
    dtype, backward = PASSES[name]
    missing = [table for title, table in tables.items() if title.startswith("UNIMPLEMENTED") and "SPARSE" not in title]
    troubled = [table for title, table in tables.items() if "SPARSE" not in title and (backward or "GRAD" not in title)]
    listed, others, excused, differing, asserting = {}, {}, 0, [], []
    for op in operators:
        if dtype not in op.supported_dtypes("cpu") or (backward and not op.supports_autograd):
            continue
        error, differs = examine(op, dtype, backward, most)
        differing += [op.full_name] * differs
        asserting += [op.full_name] * ("INTERNAL ASSERT" in (error or ""))
        if any(is_listed(table, op, dtype) for table in missing):
            listed[op.full_name] = error
        elif is_marked(op, dtype) or any(is_listed(table, op, dtype) for table in troubled):
            excused += 1  # it fails on real Macs, for a reason that the record does not call unimplemented
        else:
            others[op.full_name] = error
    missed = [op for op, error in listed.items() if not error]
    false_alarms = {op: error for op, error in others.items() if error}
    caught, alarms = 1 - len(missed) / max(len(listed), 1), len(false_alarms) / max(len(others), 1)
    print(
        f"{name}: {len(listed) - len(missed)} of {len(listed)} unimplemented fail ({caught:.1%}); "
        f"{len(false_alarms)} of {len(others)} others fail ({alarms:.1%}); {excused} marked for other reasons; "
        f"{len(differing)} differ from the CPU; {len(asserting)} internal assertions"
    )
    for title, names in (
        ("run here", missed),
        ("fail here", false_alarms),
        ("differ", differing),
        ("assert", asserting),
    ):
        if names:
            print(f"  {title}: {', '.join(names)}", flush=True)
    for op, error in false_alarms.items() if verbose else ():
        print(f"    {op}: {error[:150]!r}")
    return not asserting and (name != "float32" or (caught >= 0.9 and alarms <= 0.01 and not differing))


def first_error(op, dtype, device, most):
    """Whether or not the samples run on the CPU. Empty if all of them run, and None if there are none."""
    torch.manual_seed(0)
    try:
        samples = list(itertools.islice(op.sample_inputs(device, dtype), most))
        for sample in samples:
            op(sample.input, *sample.args, **sample.kwargs)
    except Exception as failure:
        return f"{type(failure).__name__}: {failure}"
    return "" if samples else None


def report_types(operators, most, verbose):
    """Pairs of an operator and a type for which OpInfo says that MPS, the CPU or both have no kernel."""
    added, lacking, dropped = {}, {}, {}
    for op, dtype in itertools.product(operators, TYPES):
        on_cpu, on_mps = (dtype in op.supported_dtypes(device) for device in ("cpu", "mps"))
        # OpInfo also leaves out types that do run. Only a type that the CPU refuses can be let through by widening.
        if (on_cpu and on_mps) or (not on_mps and on_cpu == bool(first_error(op, dtype, "cpu", most))):
            continue
        if (error := first_error(op, dtype, "mps:0", most)) is not None:
            pairs = added if on_mps else dropped if on_cpu else lacking
            pairs[f"{op.full_name}:{str(dtype).removeprefix('torch.')}"] = error
    shares = []
    for title, pairs, should_run in (
        ("that only MPS has fail", added, True),
        ("that neither has run", lacking, False),
        ("that only the CPU has run", dropped, False),
    ):
        wrong = {pair: error for pair, error in pairs.items() if bool(error) == should_run}
        shares.append(len(wrong) / max(len(pairs), 1))
        print(f"types: {len(wrong)} of {len(pairs)} pairs {title} ({shares[-1]:.1%})\n  {', '.join(wrong)}", flush=True)
        for pair, error in wrong.items() if verbose and should_run else ():
            print(f"    {pair}: {error[:150]!r}")
    return shares[0] < 0.1 and shares[1] < 0.02


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("passes", nargs="*", default=[*PASSES, "types"], help=", ".join([*PASSES, "types"]))
    parser.add_argument("--samples", type=int, default=200, help="at most this many per operator")
    parser.add_argument("--only", nargs="+", help="operator names")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    operators = [op for op in op_db if not options.only or op.name in options.only]
    tables = recorded_lists()
    given = operators, options.samples, options.verbose
    met = [report_types(*given) if name == "types" else report(name, tables, *given) for name in options.passes]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
