"""Stand-ins for packages that need an NVIDIA GPU, made of torch's own operators.

Read `definition.py` first, then `installing.py`. This file loads before the script starts, so it imports nothing slow.
"""

# Each package, and the module here that defines its `PACKAGE`.
PACKAGES = {
    "apex": "apex",
    "flash_attn": "flash_attn",
    "flash_attn_3": "flash_attn_3",
    "flash_attn_interface": "flash_attn_3",
    "pynvml": "nvidia.pynvml",
    "triton": "triton.absent",
    "xformers": "xformers",
}
