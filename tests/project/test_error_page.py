"""Each heading of the page of common errors is what torch, Python or torchferry says."""

import ast
import io
import multiprocessing.spawn
import pickle
import re
from argparse import Namespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from host import ROOT
from redirecting import stored

from torchferry._release import VERSION

PAGE = ROOT / "docs/reference/errors.md"
HEADINGS = {
    section.partition("\n")[0]: re.findall(r"(?m)^### `(.+)`$", section)
    for section in PAGE.read_text(encoding="utf-8").split("\n## ")[1:]
}


def saved_on_a_gpu():
    with mock.patch.object(torch.serialization, "location_tag", lambda storage: "cuda:0"):
        return stored(torch.ones(2))


def start_a_worker_in_a_worker():
    with mock.patch.object(multiprocessing.current_process(), "_inheriting", True, create=True):
        multiprocessing.spawn.get_preparation_data("worker")


def fill_the_mac():
    torch.mps.set_per_process_memory_fraction(1e-6)
    try:
        torch.empty(2**26, device="mps")
    finally:
        torch.mps.set_per_process_memory_fraction(1.7)


def mistakes_on(device):
    return [lambda: torch.ones(2, device=device) + torch.ones(2), lambda: torch.ones(2, device=device).numpy()]


# For each section of others' errors, the device that it needs and the calls that give them.
MISTAKES = {
    "Without CUDA": ("mps", [
        lambda: torch.ones(2).cuda(),
        lambda: torch.cuda.set_device(0),
        lambda: torch.load(saved_on_a_gpu()),
        lambda: torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1),
        lambda: __import__("flash_attn"),
    ]),
    "On a Mac": ("mps", [
        lambda: torch.ones(2).double().to("mps"),
        lambda: torch.linalg.eigvals(torch.eye(2, device="mps")),
        lambda: F.adaptive_avg_pool2d(torch.ones(1, 5, 5, device="mps"), 3),
        lambda: F.embedding(torch.tensor([0]), torch.eye(2, device="mps")),
        lambda: torch.randn(2, device="mps", generator=torch.Generator()),
        fill_the_mac,
        lambda: torch.empty(2**40, device="mps"),
        lambda: pickle.dumps(lambda: 0),
        start_a_worker_in_a_worker,
    ]),
    "On a GPU or a Mac": ("mps", mistakes_on("mps")),
    "On a GPU": ("cuda", [
        lambda: torch.empty(2**40, device="cuda"),
        lambda: F.embedding(torch.tensor([5], device="cuda"), torch.eye(2, device="cuda")).cpu(),
        lambda: torch.ones(2, device="cuda:63"),
    ]),
    "Old code and old files": ("cpu", [
        lambda: torch.load(stored(Namespace())),
        lambda: torch.load(io.BytesIO(stored(torch.ones(2)).read(300))),
        lambda: np.int,
    ]),
}  # fmt: skip


def pattern_of(heading):
    return ".*".join(re.escape(part.strip()) for part in heading.split("…"))


@pytest.mark.simulator
@pytest.mark.skipif(VERSION[:2] != (2, 13), reason="the page has the words of torch 2.13")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("section", MISTAKES)
def test_others_errors_are_raised_in_these_words(section):
    device, calls = MISTAKES[section]
    if not getattr(torch, device).is_available():
        pytest.skip(f"needs --simulate-{device}")
    for heading, call in zip(HEADINGS[section], calls, strict=True):
        with pytest.raises(Exception) as raised:
            call()
        assert re.search(pattern_of(heading), " ".join(str(raised.value).split()))


def test_torchferrys_errors_are_in_its_source():
    def texts(file):
        """Yield each string, with nothing for the fields of an f-string."""
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            yield "".join(part.value for part in parts if isinstance(part, ast.Constant) and type(part.value) is str)

    sources = {file: file.read_text(encoding="utf-8") for file in (ROOT / "src").rglob("*.py")}
    for heading in (each for section in HEADINGS.keys() - MISTAKES.keys() for each in HEADINGS[section]):
        for part in map(str.strip, heading.split("…")):
            files = (file for file, source in sources.items() if part[:15] in source)
            assert any(part in text for file in files for text in texts(file)), heading


@pytest.mark.parametrize("page", [PAGE, PAGE.with_name("rules.md")], ids=lambda page: page.name)
def test_links_name_headings_that_exist(page):
    for name, anchor in re.findall(r"\]\(([\w.-]*)#(.+?)\)", page.read_text(encoding="utf-8")):
        headings = re.findall(r"(?m)^#+ (.+)", page.with_name(name or page.name).read_text(encoding="utf-8"))
        assert anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}, (name, anchor)
