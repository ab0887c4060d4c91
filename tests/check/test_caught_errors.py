"""What `check` expects a program to do with an error, told before the error is raised."""

import runpy
import sys
import textwrap

import pytest

from torchferry.findings import catching
from torchferry.findings.handlers import Fate

HANDLED, GIVEN_UP, UNCAUGHT = Fate.HANDLED, Fate.GIVEN_UP, Fate.UNCAUGHT
START = """
import contextlib, logging, sys, traceback, unittest, pytest
def on_the_cpu(): pass
def train(): fails()
class cuda: pass
"""
CASES = {
    "no handler": (UNCAUGHT, "fails()"),
    "only finally": (UNCAUGHT, "try: fails()\nfinally: pass"),
    "another class": (UNCAUGHT, "try: fails()\nexcept KeyError: on_the_cpu()"),
    "raised again": (UNCAUGHT, "try: fails()\nexcept RuntimeError:\n print(1)\n raise"),
    "raised as another": (UNCAUGHT, "try: fails()\nexcept RuntimeError as e: raise ValueError from e"),
    "in the else": (UNCAUGHT, "try: pass\nexcept RuntimeError: on_the_cpu()\nelse: fails()"),
    "another message": (UNCAUGHT, "try: fails()\nexcept RuntimeError as e:\n if 'memory' not in str(e): raise"),
    "this message": (HANDLED, "try: fails()\nexcept RuntimeError as e:\n if 'MPS' not in str(e): raise"),
    "a fallback": (HANDLED, "try: y = fails()\nexcept NotImplementedError: y = on_the_cpu()"),
    "a catch-all's fallback": (HANDLED, "try: y = fails()\nexcept Exception: y = on_the_cpu()"),
    "a long block": (HANDLED, "try:\n" + " a = 1\n # why\n" * 30 + " fails()\nexcept Exception: on_the_cpu()"),
    "a probe": (HANDLED, "try:\n fails()\n works = True\nexcept Exception: works = False"),
    "in a caller": (HANDLED, "def f(): fails()\ntry: f()\nexcept (KeyError, RuntimeError): on_the_cpu()"),
    "caught further out": (
        HANDLED,
        "try:\n try: fails()\n except RuntimeError: raise KeyError\nexcept KeyError: on_the_cpu()",
    ),
    "suppress": (HANDLED, "with contextlib.suppress(NotImplementedError): fails()"),
    "pytest.raises": (HANDLED, "with pytest.raises(RuntimeError):\n fails()\n raise RuntimeError"),
    "assertRaises": (HANDLED, "with unittest.TestCase().assertRaises(RuntimeError):\n fails()\n raise RuntimeError"),
    "pytest.raises of another": (UNCAUGHT, "with pytest.raises(KeyError):\n fails()\n raise KeyError"),
    "logs and gives up": (GIVEN_UP, "try: train()\nexcept Exception: logging.exception('failed')"),
    "prints a traceback": (GIVEN_UP, "try: fails()\nexcept Exception: traceback.print_exc()"),
    "logs and notes no result": (GIVEN_UP, "r = {}\ntry: r[1] = fails()\nexcept Exception as e: print(e); r[1] = None"),
    "logs and scores nan": (GIVEN_UP, "try: s = fails()\nexcept Exception as e: print(e); s = float('nan')"),
    "asks about the GPU": (HANDLED, "cuda.name = fails\ntry: n = cuda.name(0)\nexcept Exception: print('no GPU')"),
    "exits": (GIVEN_UP, "try: fails()\nexcept RuntimeError: sys.exit(0)"),
    "skips each batch": (GIVEN_UP, "for _ in 'a':\n try: train()\n except RuntimeError: continue"),
    "suppresses training": (GIVEN_UP, "with contextlib.suppress(Exception): train()"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_fate_of_an_error(tmp_path, case):
    expected, program = CASES[case]
    fates = []

    def fails(*args):
        fates.append(catching.fate_of(NotImplementedError("not on MPS"), sys._getframe(1)))

    (tmp_path / "script.py").write_text(textwrap.dedent(START) + program + "\n")
    runpy.run_path(str(tmp_path / "script.py"), {"fails": fails})
    assert fates == [expected]
