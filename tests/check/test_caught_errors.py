"""What `check` expects a program to do with an error, told before the error is raised."""

import runpy
import sys
import textwrap

import pytest

from torchferry.findings import enclosure
from torchferry.findings.enclosure import Handler

MEANT, BROAD, NONE = Handler.MEANT, Handler.BROAD, Handler.NONE
START = """
import contextlib, sys, unittest, pytest
def on_the_cpu(): pass
def train(): fails()
def boom():
    fails()
    raise RuntimeError
ERRORS = (KeyError, RuntimeError)
"""
CASES = {
    "no handler": (NONE, "fails()"),
    "only finally": (NONE, "try: fails()\nfinally: pass"),
    "another class": (NONE, "try: fails()\nexcept KeyError: on_the_cpu()"),
    "raised again": (NONE, "try: fails()\nexcept RuntimeError:\n print(1)\n raise"),
    "raised as another": (NONE, "try: fails()\nexcept RuntimeError as e: raise ValueError from e"),
    "in the else": (NONE, "try: pass\nexcept RuntimeError: on_the_cpu()\nelse: fails()"),
    "only defined inside": (NONE, "try:\n def f(): fails()\nexcept RuntimeError: pass\nf()"),
    "it decides for itself": (MEANT, "try: fails()\nexcept RuntimeError as e:\n if fails(e): raise"),
    "a fallback": (MEANT, "try: y = fails()\nexcept NotImplementedError: y = on_the_cpu()"),
    "a tuple by name": (MEANT, "try: fails()\nexcept ERRORS: pass"),
    "in a caller": (MEANT, "try: train()\nexcept (KeyError, RuntimeError): on_the_cpu()"),
    "further out": (MEANT, "try:\n try: fails()\n except RuntimeError: raise KeyError\nexcept KeyError: pass"),
    "a skipped test": (MEANT, "try: fails()\nexcept RuntimeError: raise unittest.SkipTest('no')"),
    "suppress": (MEANT, "with contextlib.suppress(NotImplementedError): fails()"),
    "pytest.raises": (MEANT, "with pytest.raises(Exception):\n fails()\n raise RuntimeError"),
    "assertRaises": (MEANT, "unittest.TestCase().assertRaises(RuntimeError, boom)"),
    "pytest.raises of another": (NONE, "with pytest.raises(KeyError):\n fails()\n raise KeyError"),
    "a catch-all's fallback": (BROAD, "try: y = fails()\nexcept Exception: y = on_the_cpu()"),
    "whatever it says": (BROAD, "try: train()\nexcept: print('falling back to the CPU instead')"),
    "the first that matches": (BROAD, "try: fails()\nexcept Exception: pass\nexcept RuntimeError: pass"),
    "exits": (BROAD, "try: fails()\nexcept RuntimeError: sys.exit(0)"),
    "suppresses all": (BROAD, "with contextlib.suppress(Exception): train()"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_handler_that_an_error_would_meet_and_that_none_of_it_runs(tmp_path, case):
    expected, program = CASES[case]
    handlers = []

    def fails(*args):
        handlers.append(enclosure.handler_of(NotImplementedError, sys._getframe(1)))

    (tmp_path / "script.py").write_text(textwrap.dedent(START) + program + "\n")
    runpy.run_path(str(tmp_path / "script.py"), {"fails": fails})
    assert handlers == [expected]
