"""`pytest --simulate-mps`, the `torchferry_device` fixture and the `mps` marker. Without them, this does nothing."""

from __future__ import annotations

import os
import re
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from torchferry.errors import SimulatorError, TorchferryError
from torchferry.simulator.options import OPTIONS

if TYPE_CHECKING:
    import torch


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchferry")
    group.addoption("--simulate-mps", action="store_true", help="give the tests a simulated Mac's mps device")
    for flag, details in OPTIONS.items():
        group.addoption(_prefixed(flag), **details)


def _prefixed(flag: str) -> str:
    """A project may have a `--memory` of its own, and two options of one name would stop its pytest from starting."""
    return flag.replace("--", "--simulate-", 1)


def _take_plain_spellings(args: list[str]) -> None:
    """With the simulator on, the options may be spelled as `torchferry simulate` spells them."""
    for position, word in enumerate(args):
        flag, _, value = word.partition("=")
        is_a_size = re.fullmatch(r"(?i)[\d.]+ *[KMGT]I?B?", value or "".join(args[position + 1 : position + 2]))
        if flag in OPTIONS and (flag != "--memory" or is_a_size):
            args[position] = _prefixed(word)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """Before any conftest.py can import torch. xdist's workers inherit the simulator as any child does."""
    if early_config.known_args_namespace.simulate_mps:
        from torchferry import simulator
        from torchferry.check import settings

        _take_plain_spellings(args)
        given = parser.parse_known_args(args)
        try:
            # A simulator that is on already has taken the settings, or the options that replace them.
            found = settings.Settings("") if simulator.is_enabled() else settings.find()
            macos, memory = given.simulate_macos or found.macos, given.simulate_memory or found.memory
            simulator.enable(macos=macos, memory=memory, keep_linux=given.simulate_keep_linux)
        except TorchferryError as error:
            is_late = isinstance(error, SimulatorError) and error.torch_was_imported
            hint = " Another plugin imported it: use `torchferry simulate -m pytest`." * is_late
            raise pytest.UsageError(f"--simulate-mps: {error}{hint}") from None


def pytest_configure(config: pytest.Config) -> None:
    for flag in map(_prefixed, OPTIONS):
        if config.getoption(flag) and not config.getoption("simulate_mps"):
            raise pytest.UsageError(f"{flag} describes the simulated Mac; add --simulate-mps")
    config.addinivalue_line("markers", "mps: needs an mps device, real or simulated; skipped where there is none")


def pytest_report_header(config: pytest.Config) -> str | None:
    if not config.getoption("simulate_mps"):
        return None
    from torchferry import simulator

    return f"torchferry: mps is {'simulated on the CPU' if simulator.is_enabled() else 'the real device'}"


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    """A failure on the device is shown at the user's line, with its cure."""
    is_on = item.config.getoption("simulate_mps") or "TORCHFERRY_SIMULATOR" in os.environ
    if not (is_on and call.excinfo) or item.config.getoption("fulltrace"):
        yield
        return
    from torchferry.launch import cures, tracebacks

    error = call.excinfo.value
    if (cure := cures.of(error)) and tracebacks.strip(error):
        call.excinfo = pytest.ExceptionInfo.from_exc_info((type(error), error, error.__traceback__))  # type: ignore[arg-type]
    report = (yield).get_result()
    if cure and report.failed and hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("torchferry: the cure", cure)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "torchferry_device" in metafunc.fixturenames:
        from torchferry import devices

        present = devices.available()
        if metafunc.definition.get_closest_marker("mps"):
            present = [device for device in present if device.type == "mps"] or present
        names = [str(device).removesuffix(":0") for device in present]
        metafunc.parametrize("torchferry_device", present, ids=names, indirect=True)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("mps"):
        from torchferry import devices

        if not any(device.type == "mps" for device in devices.available()):
            pytest.skip("needs an mps device; on Linux, pass --simulate-mps")


@pytest.fixture
def torchferry_device(request: Any) -> torch.device:
    """Runs the test once on each device that is present."""
    return request.param
