"""Libraries that are handed a GPU by name and check for themselves, truthfully, that it exists.

The script saw CUDA and chose these options for it, so they are translated on the way in.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.amp import policy
from torchferry.cuda.precision import AUTOCAST_TYPE
from torchferry.cuda.target import Target
from torchferry.findings.rules import Rule

LIBRARY_OPTION = Rule(
    "library-option",
    "substitute",
    "A training library is given an option that needs CUDA, and gets its equivalent for the real device.",
    "Pass the option only `if torch.cuda.is_available()`.",
)

Options = dict[str, Any]


def install(patches: Patches, target: Target) -> None:
    def translate(module: str, owner: str, method: str, edit: Callable[[Target, Options], None]) -> None:
        def patch(imported: Any) -> None:
            kind = getattr(imported, owner, None)
            member = inspect.getattr_static(kind, method, None)
            if isinstance(member, classmethod):
                patches.set(kind, method, classmethod(_editing(member.__func__, functools.partial(edit, target))))
            elif member is not None:
                wrap_method(patches, kind, method, lambda original: _editing(original, functools.partial(edit, target)))

        patches.when_imported(module, patch)

    if not target.pretend:
        return
    for package in ("lightning.pytorch", "pytorch_lightning"):
        translate(
            f"{package}.trainer.connectors.accelerator_connector", "_AcceleratorConnector", "__init__", _lightning
        )
    for package in ("lightning.fabric", "lightning_fabric"):
        translate(f"{package}.connector", "_Connector", "__init__", _lightning)
    translate("transformers.training_args", "TrainingArguments", "__post_init__", _training_arguments)
    translate("transformers.modeling_utils", "PreTrainedModel", "from_pretrained", _device_map)
    translate("diffusers.models.modeling_utils", "ModelMixin", "from_pretrained", _device_map)


def _editing(original: Function, edit: Callable[[Options], None]) -> Function:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        edit(bound.arguments)
        return original(*bound.args, **bound.kwargs)

    return call


def _region_type(target: Target, operator: str, wanted: torch.dtype) -> torch.dtype:
    choice = policy.choose(target.device, policy.PRECISIONS.get(target.precision, wanted), target.precision != "auto")
    if choice.dtype is not wanted:
        action = f"{wanted} -> {choice.dtype} ({choice.reason or f'--precision {target.precision}'})".replace(
            "torch.", ""
        )
        target.log.record(AUTOCAST_TYPE, operator, action)
    return choice.dtype


def _lightning(target: Target, options: Options) -> None:
    accelerator, count = options.get("accelerator", "auto"), options.get("devices", "auto")
    named_a_gpu = accelerator in ("gpu", *target.absent_types)
    # Under "auto", a list of indices or -1 can only have meant GPUs.
    if not named_a_gpu and not (accelerator == "auto" and (isinstance(count, list | tuple) or count in (-1, "-1"))):
        return
    target.log.record(LIBRARY_OPTION, "Lightning(accelerator)", f"{accelerator} -> {target.device.type}")
    options["accelerator"] = target.device.type
    options["devices"] = target.count() if target.device.type == "cpu" else 1
    if target.device.type != "cpu" and str(options.get("strategy")).startswith("ddp"):
        options["strategy"] = "auto"  # Lightning refuses DDP on MPS, and there is one device
    mixed = {"16": torch.float16, "16-mixed": torch.float16, "bf16": torch.bfloat16, "bf16-mixed": torch.bfloat16}
    if wanted := mixed.get(str(options.get("precision"))):
        dtype = _region_type(target, "Lightning(precision)", wanted)
        options["precision"] = {torch.float16: "16-mixed", torch.bfloat16: "bf16-mixed"}.get(dtype, "32-true")


def _training_arguments(target: Target, options: Options) -> None:
    arguments = options["self"]
    if getattr(arguments, "use_cpu", False):
        return
    if arguments.tf32:
        target.log.record(LIBRARY_OPTION, "TrainingArguments(tf32)", "float32 runs at full precision")
        arguments.tf32 = None
    if arguments.ddp_backend == "nccl":
        target.log.record(LIBRARY_OPTION, "TrainingArguments(ddp_backend)", "nccl -> gloo")
        arguments.ddp_backend = "gloo"
    if arguments.fp16 or arguments.bf16:
        dtype = _region_type(target, "TrainingArguments", torch.float16 if arguments.fp16 else torch.bfloat16)
        arguments.fp16, arguments.bf16 = dtype is torch.float16, dtype is torch.bfloat16
    if target.device.type == "cpu" and (arguments.bf16 or arguments.bf16_full_eval):
        arguments.use_cpu = True  # transformers accepts bfloat16 on the CPU only when told so


def _device_map(target: Target, options: Options) -> None:
    def real(place: Any) -> Any:
        device = target.redirect(place, "from_pretrained(device_map)")
        return place if device is place else device.type

    kwargs = options.get("kwargs", {})
    places = kwargs.get("device_map")
    if places is not None:
        kwargs["device_map"] = (
            {key: real(place) for key, place in places.items()} if isinstance(places, dict) else real(places)
        )
