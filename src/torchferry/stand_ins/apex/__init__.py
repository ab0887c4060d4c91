"""NVIDIA's apex: its fused optimizers and norms, and `amp` and `parallel` as they were until it removed them.

This file maps apex's modules to ours. Start at `optimizer.py` for the optimizers, and at `amp.py` for mixed precision.
"""

import torch

from torchferry.stand_ins.apex import (
    adam,
    amp,
    amp_casts,
    amp_state,
    larc,
    layerwise,
    norms,
    parallel,
    sgd,
    sync_batch_norm,
    utilities,
)
from torchferry.stand_ins.definition import Package, named

_OPTIMIZERS = {
    "fused_adagrad": sgd.FusedAdagrad,
    "fused_adam": adam.FusedAdam,
    "fused_lamb": layerwise.FusedLAMB,
    "fused_novograd": layerwise.FusedNovoGrad,
    "fused_sgd": sgd.FusedSGD,
}
_NORMS = named(norms.FusedLayerNorm, norms.FusedRMSNorm, norms.MixedFusedLayerNorm, norms.MixedFusedRMSNorm)
_NORM_FUNCTIONS = named(
    norms.fused_layer_norm,
    norms.fused_layer_norm_affine,
    norms.fused_rms_norm,
    norms.fused_rms_norm_affine,
    norms.mixed_dtype_fused_layer_norm_affine,
    norms.mixed_dtype_fused_rms_norm_affine,
    norms.FusedLayerNormFunction,
    norms.FusedLayerNormAffineFunction,
    norms.FusedLayerNormAffineMixedDtypesFunction,
    norms.FusedRMSNormFunction,
    norms.FusedRMSNormAffineFunction,
    norms.FusedRMSNormAffineMixedDtypesFunction,
)
_AMP = named(
    amp.initialize,
    amp.scale_loss,
    amp.master_params,
    amp.state_dict,
    amp.load_state_dict,
    amp_casts.disable_casts,
    amp_casts.half_function,
    amp_casts.float_function,
    amp_casts.promote_function,
    amp_casts.register_half_function,
    amp_casts.register_float_function,
    amp_casts.register_promote_function,
    _amp_state=amp_state.STATE,
)
_DISTRIBUTED = named(parallel.DistributedDataParallel, parallel.Reducer)
_SYNC_BATCH_NORM = named(sync_batch_norm.SyncBatchNorm)

PACKAGE = Package(
    {
        "apex.amp": _AMP,
        "apex.amp._amp_state": named(amp.master_params, _amp_state=amp_state.STATE),
        "apex.contrib.clip_grad": named(clip_grad_norm_=torch.nn.utils.clip_grad_norm_),
        "apex.contrib.layer_norm": named(norms.FastLayerNorm),
        "apex.contrib.layer_norm.layer_norm": named(norms.FastLayerNorm, norms.FastLayerNormFN),
        "apex.fp16_utils": named(amp_casts.convert_network, utilities.to_python_float),
        "apex.multi_tensor_apply": named(
            utilities.MultiTensorApply, multi_tensor_applier=utilities.MultiTensorApply(2**16)
        ),
        "apex.normalization": _NORMS,
        "apex.normalization.fused_layer_norm": {**_NORMS, **_NORM_FUNCTIONS},
        "apex.optimizers": named(*_OPTIMIZERS.values()),
        **{f"apex.optimizers.{module}": named(optimizer) for module, optimizer in _OPTIMIZERS.items()},
        "apex.parallel": named(
            sync_batch_norm.convert_syncbn_model,
            sync_batch_norm.create_syncbn_process_group,
            **_DISTRIBUTED,
            **_SYNC_BATCH_NORM,
        ),
        "apex.parallel.LARC": named(larc.LARC),
        "apex.parallel.distributed": named(parallel.flat_dist_call, **_DISTRIBUTED),
        "apex.parallel.optimized_sync_batchnorm": _SYNC_BATCH_NORM,
        "apex.parallel.sync_batchnorm": _SYNC_BATCH_NORM,
    },
    "Use torch.optim, torch.nn, torch.autocast or torch.nn.parallel, which have taken over most of apex.",
    refused="apex.amp.init apex.fp16_utils.FP16_Optimizer apex.optimizers.FusedMixedPrecisionLamb "
    "apex.contrib.optimizers apex.contrib.xentropy apex.fused_dense apex.mlp apex.transformer",
    limits="Level O1 runs each model's `forward` in `torch.autocast`, so `--precision` applies. Its outputs, and "
    "whatever is computed outside it, are float32. A 16-bit tensor that leaves it another way, as through a hook, "
    "fails in a float32 layer; `--precision fp32` avoids that. O2 and O3 use float16 as a script's own `.half()` does. "
    "`DistributedDataParallel` reduces once the backward pass is over, and refuses `retain_allreduce_buffers`, "
    "`allreduce_communicators` and `prof`. Options that only trade time or memory, such as `message_size` and "
    "`memory_efficient`, save none. "
    "`multi_tensor_applier.available` is false, because `amp_C` is not supplied.",
)
