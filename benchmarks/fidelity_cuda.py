"""Run torch's OpInfo samples on the simulated GPU, and compare with the types that OpInfo gives for CUDA.

PyTorch's `test_dtypes` asserts those types on real GPUs, and this follows its rule: a type is supported if every
sample runs. Only this exam reads OpInfo; the simulator does not.
"""

import argparse
import collections
import itertools
import sys
import warnings

from torchferry import simulator

simulator.enable(device="cuda", gpus=2)

import torch  # noqa: E402
from torch.testing._internal.common_device_type import onlyCPU  # noqa: E402
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map  # noqa: E402

INTEGERS = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
TYPES = *INTEGERS, *FLOATS, torch.complex32, torch.complex64, torch.complex128
DEVICE = "cuda:1"  # not the current one, so that a result on the wrong GPU shows
Pair = collections.namedtuple("Pair", "name dtype on_cuda on_cpu error")


def samples_of(op, dtype, most, **options):
    torch.manual_seed(0)
    return list(itertools.islice(op.sample_inputs(DEVICE, dtype, **options), most))


def first_error(op, dtype, most):
    """Empty if every sample runs, and None if there are none."""
    try:
        samples = samples_of(op, dtype, most)
        for sample in samples:
            op(sample.input, *sample.args, **sample.kwargs)
    except Exception as failure:
        return f"{type(failure).__name__}: {failure}"
    return "" if samples else None


def report_types(operators, most, verbose):
    pairs = [
        Pair(op.full_name, dtype, dtype in op.supported_dtypes("cuda"), dtype in op.supported_dtypes("cpu"), error)
        for op, dtype in itertools.product(operators, TYPES)
        if (error := first_error(op, dtype, most)) is not None
    ]
    wrong = [pair for pair in pairs if bool(pair.error) == pair.on_cuda]
    unlike = [pair for pair in pairs if pair.on_cuda != pair.on_cpu]
    asserting = [pair for pair in pairs if "INTERNAL ASSERT" in pair.error]
    share, refused = 1 - len(wrong) / len(pairs), sum(bool(pair.error) for pair in wrong)
    print(f"types: {len(pairs) - len(wrong)} of {len(pairs)} pairs agree ({share:.1%}; target 95%)")
    print(f"  of the {len(unlike)} in which CUDA differs from the CPU, {len(set(unlike) - set(wrong))} agree")
    print(f"  {refused} fail only here, {len(wrong) - refused} run only here; {len(asserting)} internal assertions")
    listed = dict.fromkeys([*wrong, *asserting] if verbose else ())
    for (name, error), alike in itertools.groupby(listed, key=lambda pair: (pair.name, pair.error[:60])):
        types = " ".join(str(pair.dtype).removeprefix("torch.") for pair in alike)
        print(f"    {name} [{types}]: {error or 'runs'!r}", flush=True)
    return share >= 0.95 and not asserting


def run(op, sample, on_cpu):
    def place(value):
        if isinstance(value, torch.Tensor):
            return value.detach().to("cpu" if on_cpu else value.device, copy=True).requires_grad_(value.requires_grad)
        return "cpu" if on_cpu and isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    first, args, kwargs = tree_map(place, (sample.input, list(sample.args), sample.kwargs))
    outputs = [leaf for leaf in tree_leaves(op(first, *args, **kwargs)) if isinstance(leaf, torch.Tensor)]
    inputs = [t for t in tree_leaves((first, args, kwargs)) if isinstance(t, torch.Tensor) and t.requires_grad]
    if inputs and (ends := [t for t in outputs if t.requires_grad]):
        outputs += torch.autograd.grad(ends, inputs, [torch.ones_like(t) for t in ends], allow_unused=True)
    if "device" not in kwargs and any(t is not None and t.device == torch.device("cuda:0") for t in outputs):
        raise AssertionError("a result is on the wrong GPU")
    return [t.detach().cpu().to_dense() for t in outputs if t is not None]


def fault_in_values(op, most):
    is_seeded = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    is_random = is_seeded or op.has_nondeterministic_output or "empty" in op.name
    for sample in samples_of(op, torch.float32, most, requires_grad=op.supports_autograd):
        try:
            expected = run(op, sample, on_cpu=True)
        except Exception:
            continue
        try:
            actual = run(op, sample, on_cpu=False)
            if not is_random:
                torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-3, atol=1e-3)
        except Exception as failure:
            return f"{type(failure).__name__}: {failure}"
    return ""


def report_values(operators, most, verbose):
    """In float32, forward and backward, against the CPU."""
    operators = [op for op in operators if torch.float32 in op.supported_dtypes("cuda") & op.supported_dtypes("cpu")]
    operators = [op for op in operators if onlyCPU not in op.decorators]
    faults = {op.full_name: fault for op in operators if (fault := fault_in_values(op, most))}
    print(f"values: {len(faults)} of {len(operators)} operators fail or differ from the CPU: {', '.join(faults)}")
    for name, fault in faults.items() if verbose else ():
        print(f"    {name}: {fault[:150]!r}")
    return not faults


def main():
    passes = {"types": report_types, "values": report_values}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("passes", nargs="*", default=list(passes), help=", ".join(passes))
    parser.add_argument("--samples", type=int, default=200, help="at most this many per operator")
    parser.add_argument("--only", nargs="+", help="operator names")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    operators = [op for op in op_db if not options.only or op.name in options.only]
    met = [passes[name](operators, options.samples, options.verbose) for name in options.passes]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
