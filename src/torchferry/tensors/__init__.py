"""Nests of tensors: walking, converting and moving them, with identity and shared storage kept.

A nest is any structure of containers and dataclasses. Start with `nests.py`, then `conversion.py`.
"""

from torchferry.tensors.conversion import (  # noqa: F401
    NARROWED,
    WIDENED,
    Retype,
    contents,
    convert,
    detach,
    map_tensors,
    named_tensors,
    overflows,
    restore_role,
    retype_for,
    substitute,
    to_numpy,
    warn_of_retyping,
)
from torchferry.tensors.moving import move  # noqa: F401
