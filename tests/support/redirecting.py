"""What the tests of the redirect share."""

import io

import torch


def in_library(expression, **names):
    """Evaluate as an installed package would."""
    return eval(compile(expression, "/site/site-packages/library/code.py", "eval"), {"torch": torch, **names})


def real_device(tensor):
    """Where a tensor really is, whatever the script is shown."""
    return torch._C._TensorBase.device.__get__(tensor)


def stored(obj):
    torch.save(obj, file := io.BytesIO())
    file.seek(0)
    return file
