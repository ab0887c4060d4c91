"""Where an uncaught exception came from, and what to do about it."""

from __future__ import annotations

import re

from torchferry.findings import records as findings

_ADVICE = {
    r"same device|Placeholder storage|should be the same|but expected (it to be )?on|Passed CPU tensor|is_mps\(\)": (
        "Move every tensor to one device. `Module.to` skips plain tensor attributes: register them as buffers."
    ),
    r"device type tensor to numpy": "Call `.cpu()` before converting to numpy.",
    r"device type for generator": "Make the generator on the device that it draws for: `torch.Generator(device)`.",
    r"out of memory|Invalid buffer size": "Use a smaller batch or model. `--memory` sets the simulated Mac's size.",
    r"float64": "Use float32 on MPS, or do this part on the CPU.",
}

_PLAIN_PATH = "Switch the script to its plain PyTorch implementation."
_ATTENTION = "Use torch.nn.functional.scaled_dot_product_attention."

_PACKAGES = {
    **dict.fromkeys(("flash_attn", "flash_attn_2_cuda", "flash_attn_interface", "xformers", "flashinfer"), _ATTENTION),
    **dict.fromkeys(
        ("apex", "amp_C", "fused_layer_norm_cuda"), "Use torch.amp, and torch's own optimizers and layers."
    ),
    **dict.fromkeys(("cupy", "pycuda"), "Use numpy or torch."),
    **dict.fromkeys(("triton", "tinycudann", "transformer_engine", "mamba_ssm", "causal_conv1d"), _PLAIN_PATH),
    **dict.fromkeys(("selective_scan_cuda", "nvdiffrast", "diff_gaussian_rasterization", "spconv"), _PLAIN_PATH),
}
_CUDA_ONLY_FAILURE = re.compile(
    r"libcu\w+\.so|0 active drivers|must be a CUDA tensor|[Nn]ot implemented on the CPU|only available for.*\[CUDA"
    r"|not compiled with CUDA|Found no NVIDIA driver",
    re.DOTALL,
)


def site_of(error: BaseException) -> findings.Site:
    if isinstance(error, SyntaxError) and error.filename:
        return findings.Site(error.filename, error.lineno or 0)
    frames = []
    entry = error.__traceback__
    while entry is not None:
        frames.append((entry.tb_frame.f_code.co_filename, entry.tb_lineno))
        entry = entry.tb_next
    return findings.site_in(reversed(frames))


def advice(error: BaseException) -> str:
    if explanation := cuda_only(error):
        return explanation[1]
    known = (cure for pattern, cure in _ADVICE.items() if re.search(pattern, str(error)))
    return next(known, "Mend this error, then check again: nothing after it has run.")


def cuda_only(error: BaseException) -> tuple[str, str] | None:
    """What CUDA-only thing an uncaught error stems from, and the way round.

    A failed import is only explained afterwards, since scripts and libraries catch it to choose a fallback.
    """
    package = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
    if package in _PACKAGES:
        return f"The CUDA extension {package!r}", _PACKAGES[package]
    if _CUDA_ONLY_FAILURE.search(str(error)):
        return "A CUDA extension or kernel", _PLAIN_PATH
    return None
